"""Writing the scores file, from shards or from a result, and opening it."""

import json
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Schema
from fitlight.io.files import check_format_version
from fitlight.io.hdf5 import create_hdf5, open_hdf5
from fitlight.results.data import ResultData
from fitlight.results.layout import FORMAT_VERSION, LAYOUT, STEP_AXES, TEXT_ARRAYS
from fitlight.results.statistics.chance import add_chance_warning
from fitlight.results.storage.shards import STEPS_PER_CHUNK, ShardHeader, read_chunks, read_summaries
from fitlight.results.time_axis import build_time_attributes


def merge_shards(shards: Sequence[Path], output_path: Path) -> None:
    """Merge `shards` into a scores file, in the data set's row order. A row that occurs twice is stored once."""
    if not shards:
        raise FitlightError("there were no series to explain")
    first_header = ShardHeader.from_shard(shards[0])
    shard_rows = []
    step_count = 0
    for header in map(ShardHeader.from_shard, shards):
        if header.attributes.get("checkpoints") != first_header.attributes.get("checkpoints"):
            raise FitlightError("the processes loaded different checkpoints: name them with --blackbox and --generator")
        shard_rows.append(np.array(header.rows))
        step_count = max(step_count, *header.per_series["length"])
    rows = np.unique(np.concatenate(shard_rows))
    with create_hdf5(output_path) as file:
        file.attrs.update({**first_header.attributes, "format_version": FORMAT_VERSION})
        for name in first_header.per_series:
            file.create_dataset(name, rows.shape, np.int64 if name in ("length", "patient") else h5py.string_dtype())
        step_datasets = {
            name: _create_step_dataset(file, name, (len(rows), step_count, *shape))
            for name, shape in first_header.shapes.items()
        }
        for shard in shards:
            _copy_shard(shard, file, step_datasets, rows)
        _attach_dimension_scales(file, first_header.subsets)
        if warnings := add_chance_warning(ResultData(file, file.attrs)):
            file.attrs["warnings"] = json.dumps(warnings)


def _copy_shard(shard: Path, file: h5py.File, step_datasets: dict[str, h5py.Dataset], rows: np.ndarray) -> None:
    """Copy `shard` into `file`, which holds the sorted data set `rows`. Chunks are copied without decompression."""
    header = ShardHeader.from_shard(shard)
    file_rows = rows.searchsorted(header.rows).tolist()
    sorted_rows, order = np.unique(file_rows, return_index=True)
    for name, values in header.per_series.items():
        file[name][sorted_rows] = np.array(values, file[name].dtype)[order]
    for name, summary in read_summaries(shard).items():
        if name not in file:
            shape = (len(rows), *summary.shape[1:])
            file.create_dataset(name, shape, np.float32, chunks=(min(shape[0], 32), *shape[1:]), compression=1)
        file[name][sorted_rows] = summary[order]
    chunk_offsets = header.list_chunk_offsets()
    for name, dataset in step_datasets.items():
        write_chunk = dataset.id.write_direct_chunk
        trailing_offsets = (0,) * (dataset.ndim - 2)
        for (series, step), chunk in zip(chunk_offsets, read_chunks(shard, name), strict=True):
            write_chunk((file_rows[series], step, *trailing_offsets), chunk)


def write_scores_file(result: ResultData, output_path: Path) -> None:
    """Write `result` as a scores file, one block of series at a time."""
    with create_hdf5(output_path, result.source_files) as file:
        file.attrs.update({**result.attrs, "format_version": FORMAT_VERSION})
        for name in (name for name in LAYOUT if name in result):
            if name in STEP_AXES:
                dataset = _create_step_dataset(file, name, result[name].shape)
                start = 0
                for (block,) in result.iterate_blocks(name):
                    dataset[start : start + len(block), : block.shape[1]] = block
                    start += len(block)
            else:
                dtype = h5py.string_dtype() if name in TEXT_ARRAYS else None
                file.create_dataset(name, data=result.read_array(name), dtype=dtype, compression=None if dtype else 1)
        _attach_dimension_scales(file, result.subsets)


def open_scores_file(path: str | Path) -> h5py.File:
    """Open a scores file for reading. Raise `FitlightError` for any other file, and for a newer format version."""
    if not Path(path).is_file():
        raise FitlightError(f"the scores file {path} does not exist")
    file = open_hdf5(path)
    try:
        check_format_version(path, file.attrs.get("format_version", 0), FORMAT_VERSION)
        if "format_version" not in file.attrs or "time" not in file:
            raise FitlightError(f"{path} is not a fitlight scores file")
    except FitlightError:
        file.close()
        raise
    return file


def _create_step_dataset(file: h5py.File, name: str, shape: tuple[int, ...]) -> h5py.Dataset:
    """Create a NaN-filled dataset shaped [series, time, ...], with the same chunking as the shards."""
    return file.create_dataset(
        name,
        shape,
        np.float32,
        maxshape=(None, None, *shape[2:]),
        chunks=(1, STEPS_PER_CHUNK, *shape[2:]),
        compression=1,
        fillvalue=np.nan,
    )


def _attach_dimension_scales(file: h5py.File, subsets: list[str]) -> None:
    """Write each axis' coordinates and attach them as HDF5 dimension scales, which xarray reads."""
    schema = Schema.from_dict(json.loads(file.attrs["schema"]))
    labels_by_axis = {"feature": schema.names, "output": schema.outputs, "subset": subsets}
    file["time"] = np.arange(file["scores"].shape[1]) * schema.step
    # `unit` is the name that earlier releases wrote and documented.
    file["time"].attrs.update(build_time_attributes(schema), unit=schema.time_unit)
    for axis, labels in labels_by_axis.items():
        if labels:
            file.create_dataset(axis, data=list(labels), dtype=h5py.string_dtype())
    if "lag_scores" in file:
        file["lag"] = np.arange(file["lag_scores"].shape[3])
    if "episode_start" in file:
        file["episode"] = np.arange(file["episode_start"].shape[1])
    for axis in {"series", "time", "lag", "episode", *labels_by_axis} & file.keys():
        file[axis].make_scale(axis)
    for name in (name for name in LAYOUT if name in file and name != "series"):
        for dimension, axis in zip(file[name].dims, LAYOUT[name], strict=True):
            dimension.attach_scale(file[axis])
