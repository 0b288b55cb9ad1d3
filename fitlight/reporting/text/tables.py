"""Formatting of numbers, and of Markdown tables that are also aligned in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

METRIC_TITLES = {
    "causes/fired": "the model fires",
    "causes/named": "names a cause",
    "causes/credit": "credit to the causes",
    "changes/auroc": "AUROC",
    "changes/auprc": "AUPRC",
    "changes/which": "which",
    "faithfulness/top": "undone, top",
    "faithfulness/bottom": "undone, bottom",
    "later": "t ≥ 1",
    "active": "every step",
    "authors": "authors'",
    "cell": "top cell",
    "auroc": "AUROC",
    "auprc": "AUPRC",
}
"""The column titles of "test/metric" keys, and of their two components."""
DROP_METRIC_TITLES = {"auroc": "AUROC drop", "accuracy": "accuracy drop", "change": "mean change"}


def format_metric_title(key: str) -> str:
    """Return the column title for a "test/metric" `key`."""
    test, metric = key.rsplit("/", 1)
    if test in ("later", "active", "authors"):
        return f"{METRIC_TITLES.get(metric, metric)}, {METRIC_TITLES[test]}"
    return METRIC_TITLES.get(key) or f"{DROP_METRIC_TITLES[metric]}, {METRIC_TITLES.get(test, test.replace('_', ' '))}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table with escaped cells and aligned columns."""
    cells = [[escape_unprintable(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in cells]
    return "\n".join([lines[0], "|" + "|".join("-" * (width + 2) for width in widths) + "|", *lines[1:]])


def format_fixed(value: float, decimals: int, sign: str = "") -> str:
    """Format `value` with `decimals` decimal places, never as negative zero. `sign` is a format specifier's sign."""
    return f"{round(value, decimals):{sign}z.{decimals}f}"


def format_metric(value: float | None) -> str:
    """Format a metric with three decimal places, or as a dash if it is undefined."""
    return "–" if value is None or np.isnan(value) else format_fixed(value, 3)


def format_measurement(value: float) -> str:
    """Format a measurement with three significant digits, or as an integer if its magnitude is in [100, 1e7)."""
    return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def escape_unprintable(text: str) -> str:
    """Escape the characters that a terminal would interpret. Unprintable whitespace becomes a space."""
    return "".join(char if char.isprintable() else " " if char.isspace() else repr(char)[1:-1] for char in text)


def compute_percentile_interval(resamples: np.ndarray) -> list[float] | None:
    """Return the 95% percentile interval of the finite `resamples`, or None unless more than half are finite."""
    finite = resamples[np.isfinite(resamples)]
    return np.percentile(finite, [2.5, 97.5]).tolist() if 2 * len(finite) > len(resamples) else None


def format_bounds(bounds: Sequence[float] | None, sign: str = "", decimals: int = 3) -> str:
    """Format the `bounds` of an interval as "low to high", or None as an empty string."""
    return "" if bounds is None else " to ".join(format_fixed(bound, decimals, sign) for bound in bounds)


def format_method_table(methods: Mapping[str, Any], columns: Sequence[str]) -> str:
    """Return a table of the metrics `columns` of `Evaluation.methods`, with a row of intervals under each method.

    The intervals of the first method are of its values, and those of the others are of their differences from it.
    """
    rows = []
    first_name = next(iter(methods))
    for name, record in methods.items():
        metrics = [record["figures"].get(key, {}) for key in columns]
        rows.append([name, *(format_metric(metric.get("value")) for metric in metrics)])
        intervals = [
            format_bounds(metric.get("interval"))
            if name == first_name
            else format_bounds(metric.get("minus_first"), "+")
            for metric in metrics
        ]
        if any(intervals):
            rows.append(["(95%)" if name == first_name else f"(minus {first_name})", *intervals])
    return format_table(["method", *map(format_metric_title, columns)], rows)
