"""The result of an evaluation, with its JSON and text formats."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.io.files import check_output_path, write_atomically
from fitlight.reporting.text.tables import (
    DROP_METRIC_TITLES,
    compute_percentile_interval,
    format_bounds,
    format_method_table,
    format_metric,
    format_table,
)

if TYPE_CHECKING:
    import pandas as pd

LEGEND = "Under each method, the 95% interval of its difference from the first, by a paired bootstrap over patients."
DEFAULT_COLUMNS = (
    "causes/fired",
    "causes/named",
    "causes/credit",
    "changes/auroc",
    "changes/auprc",
    "changes/which",
    "faithfulness/top",
)


@dataclass(repr=False)
class Evaluation:
    """The metrics of the evaluated methods. It prints as a table, and holds what `fitlight evaluate` writes as JSON.

    Example:
        >>> import fitlight
        >>> metric = {"value": 0.9, "interval": [0.8, 1.0], "minus_first": None}
        >>> evaluation = fitlight.Evaluation("", "x", "all", 8, {"fit": {"figures": {"faithfulness/top": metric}}})
        >>> evaluation.to_frame().columns.tolist()
        ['method', 'metric', 'value', 'low', 'high', 'minus_first_low', 'minus_first_high']
    """

    fitlight_version: str
    data: str
    split: str
    series: int
    methods: dict[str, Any] = field(default_factory=dict)
    blackbox: dict[str, float] = field(default_factory=dict)
    """A built-in black box's validation metrics."""

    @classmethod
    def read_json(cls, path: Path) -> Self:
        """Read the JSON file that `save` or `fitlight evaluate` wrote."""
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise FitlightError(f"{path} is not the output of fitlight evaluate") from error

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the evaluation to `path` as JSON. An existing file is replaced only with `overwrite`."""
        check_output_path(path := Path(path).expanduser(), overwrite)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(self), allow_nan=False))

    def to_frame(self) -> "pd.DataFrame":
        """Return a row per method and metric, with 95% intervals of its value and of its difference from the first."""
        import pandas as pd

        rows = [
            [name, key, metric["value"], *(metric["interval"] or [None] * 2), *(metric["minus_first"] or [None] * 2)]
            for name, record in self.methods.items()
            for key, metric in record["figures"].items()
        ]
        dtypes = dict.fromkeys(["value", "low", "high", "minus_first_low", "minus_first_high"], float)
        return pd.DataFrame(rows, columns=["method", "metric", *dtypes]).astype(dtypes)

    def __repr__(self) -> str:
        return format_evaluation(self, None)

    @property
    def randomisation_correlations(self) -> dict[str, dict[str, float]]:
        """The rank correlations of the model randomisation test, by method and then by layer."""
        return {name: record["randomised"] for name, record in self.methods.items() if "randomised" in record}


def build_metric_record(values: np.ndarray) -> dict[str, Any]:
    """Return a metric's JSON record from `values`: its estimate, then its resamples. Non-finite values become None."""
    estimate, *resamples = (value if np.isfinite(value) else None for value in values.tolist())
    rounded = [resample and round(resample, 6) for resample in resamples]
    return {
        "value": estimate,
        "interval": compute_percentile_interval(values[1:]),
        "minus_first": None,
        "resamples": rounded,
    }


def subtract_resamples(metric: dict[str, Any], reference: dict[str, Any]) -> np.ndarray:
    """Return the resamples of `metric` minus those of `reference`, or an empty array if their counts differ."""
    first, second = (np.array(record.get("resamples", []), float) for record in (metric, reference))
    return first - second if len(first) == len(second) else np.zeros(0)


def add_difference_intervals(methods: dict[str, Any]) -> dict[str, Any]:
    """Set each metric's "minus_first" to the interval of its difference from the first method, and return `methods`."""
    reference_metrics = next(iter(methods.values()))["figures"]
    for record in methods.values():
        for key, metric in record["figures"].items():
            metric["minus_first"] = compute_percentile_interval(
                subtract_resamples(metric, reference_metrics.get(key, {}))
            )
    return methods


def _select_default_columns(keys: Sequence[str]) -> list[str]:
    """Return a subset of the metric `keys` that fits the width of a terminal."""
    tests = list(
        dict.fromkeys(key.split("/")[0] for key in keys if key.endswith("/change") and not key.startswith("subset "))
    )
    metric = "auroc" if any(f"{test}/auroc" in keys for test in tests) else "change"
    drop_columns = [f"{test}/{metric}" for test in tests if not test.endswith("_movers") or test == tests[-1]]
    columns = [*DEFAULT_COLUMNS, *drop_columns, *(["cell/accuracy"] if len(tests) == 1 else [])]
    return [key for key in columns if key in keys]


def format_evaluation(evaluation: Evaluation, columns: Sequence[str] | None) -> str:
    """Format `evaluation` as text. `columns` are the metric keys of its main table, or None for the default ones."""
    keys = list(dict.fromkeys(key for record in evaluation.methods.values() for key in record["figures"]))
    if unknown := set(columns or ()) - set(keys):
        raise FitlightError(f"the results are saved, but --columns {min(unknown)} is not among {', '.join(keys)}")
    split = "all series" if evaluation.split == "all" else f"the {evaluation.split} split"
    method_table = format_method_table(evaluation.methods, columns or _select_default_columns(keys))
    paragraphs = [
        f"{evaluation.data}, {split}: {evaluation.series:,} series",
        method_table,
        LEGEND if "(minus " in method_table else "",
        _format_subset_table(evaluation),
    ]
    if correlation_lines := [
        f"{name}: " + ", ".join(f"{layer} {format_metric(correlation)}" for layer, correlation in correlations.items())
        for name, correlations in evaluation.randomisation_correlations.items()
    ]:
        paragraphs += [
            "Rank correlation with the true scores, as each further layer is randomised:",
            "\n".join(correlation_lines),
        ]
    return "\n\n".join(filter(None, paragraphs))


def _format_subset_table(evaluation: Evaluation) -> str:
    """Return a table of the effect of dropping each subset at its top-scoring step and at a random one, if any."""
    rows = []
    metric = "change"
    for name, record in evaluation.methods.items():
        metrics = record["figures"]
        for subset in (key.removesuffix("/random/change") for key in metrics if key.endswith("/random/change")):
            metric = "auroc" if f"{subset}/auroc" in metrics else "change"
            top = metrics[f"{subset}/{metric}"]
            random = metrics[f"{subset}/random/{metric}"]
            bounds = format_bounds(compute_percentile_interval(subtract_resamples(top, random)), "+")
            rows.append(
                [
                    name,
                    subset.removeprefix("subset "),
                    format_metric(top["value"]),
                    format_metric(random["value"]),
                    bounds,
                ]
            )
    header = [
        "method",
        "subset",
        f"{DROP_METRIC_TITLES[metric]} at its top step",
        "at a random step",
        "difference, 95%",
    ]
    return format_table(header, rows) if rows else ""
