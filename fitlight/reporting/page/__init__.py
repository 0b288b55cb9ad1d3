"""A self-contained HTML page of a result."""

import json
import zlib
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files

import numpy as np

from fitlight.reporting.page.payload import build_cohort_payload, build_metadata, build_series_payload
from fitlight.results.data import MAX_BLOCK_ELEMENTS, ResultData
from fitlight.results.selection import select_arrays
from fitlight.results.series_view import SeriesView
from fitlight.results.statistics.audit import DEFAULT_THRESHOLD

MAX_SERIES_BYTES = 14_500_000
"""The maximum encoded size of the data of all series. The first block of series is included regardless."""
MAX_OUTPUTS = 10
MAX_BLOCK_SERIES = 50
"""The maximum number of series that are compressed, and decompressed by the browser, together."""
SCRIPT_NAMES = ("drawing.js", "cohort.js", "stay.js", "page.js")


def render_page(
    result: ResultData,
    series_ids: Sequence[str] | None = None,
    output: int | None = None,
    by: str = "",
    threshold: float = DEFAULT_THRESHOLD,
) -> tuple[str, int]:
    """Return the page's HTML, and the number of series that it holds.

    Args:
        result: The result to show.
        series_ids: The series to add, in order, up to `MAX_SERIES_BYTES`. By default all, by descending range of their
            predictions.
        output: The index of the only output to show. By default the `MAX_OUTPUTS` that vary most are shown.
        by: The grouping with which the page opens, as in `Audit.group_series`.
        threshold: The minimum prediction that counts as an alarm.
    """
    ids = list(dict.fromkeys(series_ids)) if series_ids else result.most_moved(len(result), output)
    variation = sum(np.nanstd(block, (0, 1)) for (block,) in result.iterate_blocks("prediction"))
    outputs = np.argsort(-variation, kind="stable")[:MAX_OUTPUTS].tolist() if output is None else [output]
    audits, effects = zip(*(build_cohort_payload(result, index, by, threshold) for index in outputs), strict=True)
    elements_per_series = 8 * len(outputs) * np.prod(result["scores"].shape[1:])
    block_size = int(max(1, min(MAX_BLOCK_SERIES, MAX_BLOCK_ELEMENTS // elements_per_series)))
    index: list[dict[str, object]] = []
    encoded_blocks: list[str] = []
    byte_count = 0
    for start in range(0, len(ids), block_size):
        rows = result.find_rows(ids[start : start + block_size])
        block = ResultData(*select_arrays(result, rows))
        payloads = [
            build_series_payload([SeriesView(block, series_id, output) for output in outputs], effects, row)
            for series_id, row in zip(block.ids, rows, strict=True)
        ]
        entries, details = zip(*payloads, strict=True)
        encoded_block = _encode_payload(details)
        byte_count += len(encoded_block) + len(_encode_payload(entries))
        if byte_count > MAX_SERIES_BYTES and encoded_blocks:
            break
        encoded_blocks.append(encoded_block)
        index += entries
    report = build_metadata(result, outputs) | {
        "audits": audits,
        "initialGrouping": by,
        "threshold": threshold,
        "isOutputSelected": output is not None,
        "index": index,
        "blockSize": block_size,
        "chosen": "were asked for" if series_ids else "moved most",
    }
    script = "\n".join(files(__package__).joinpath(name).read_text(encoding="utf-8") for name in SCRIPT_NAMES)
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8").replace("/*script*/", script)
    return template.replace("/*report*/", "\n".join([_encode_payload(report), *encoded_blocks])), len(index)


def _encode_payload(payload: object) -> str:
    """Return `payload` as compressed JSON in Base64, which can neither close its element nor be parsed as markup."""
    return b64encode(zlib.compress(json.dumps(payload, separators=(",", ":"), allow_nan=False).encode())).decode()
