"""The cancellation of nested work in the thread pool."""

import threading
import time

import pytest

from fitlight.attribution.engine.threads import map_in_threads


@pytest.mark.usefixtures("two_threads")
def test_worker_failure_cancels_nested_tasks_of_other_workers():
    completed_tiles = []
    tile_started = threading.Event()

    def process_tile(tile):
        tile_started.set()
        time.sleep(0.01)
        completed_tiles.append(tile)

    def process_chunk(chunk_index):
        if chunk_index == 0:
            tile_started.wait()
            raise KeyboardInterrupt
        map_in_threads(process_tile, range(1000), 1)

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(process_chunk, [0, 1], 2)
    assert 0 < len(completed_tiles) < 500
