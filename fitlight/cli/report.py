"""The summary that `fitlight predict` prints when it has finished."""

import shlex
from pathlib import Path

import torch

from fitlight.lightning.metrics import RankingMetrics
from fitlight.reporting.result import open_scores
from fitlight.results.data import ResultData
from fitlight.results.statistics.chance import iterate_labelled_steps


def format_run_summary(
    path: Path, elapsed_seconds: float, plotted_ids: list[str] | None, log_directory: str | None
) -> str:
    """Return the summary of a run.

    Args:
        path: The scores file that it wrote.
        elapsed_seconds: Its duration.
        plotted_ids: The series whose figures it logged, or None if it logged no figures.
        log_directory: The TensorBoard directory of those figures.
    """
    with open_scores(path) as result:
        split = "all series" if result.attrs["split"] == "all" else f"the {result.attrs['split']} split"
        shape = "{:,} series × {:,} steps × {:,} features".format(*result["scores"].shape)
        lines = [f"explained  {split}, {shape}, in {elapsed_seconds:.1f} s"]
        if "label" in result and result.schema.task != "regression":
            scope = (
                f"at the last {result.schema.time_unit}" if result.schema.label_per == "series" else "over all steps"
            )
            lines.append(
                f"{'':<10} the black box {scope}: {RankingMetrics.format_metrics(compute_blackbox_metrics(result))}"
            )
        lines += [f"warning    {warning}" for warning in result.warnings]
    lines.append(f"scores     {path} ({path.stat().st_size / 1e6:.1f} MB)")
    if plotted_ids is not None:
        lines += [
            f"figures    the cohort and {len(plotted_ids)} series: "
            f"tensorboard --logdir {shlex.quote(str(log_directory))}",
            f"{'':<10} then open http://localhost:6006/#images, and click a figure to enlarge it",
        ]
    return "\n".join(lines)


def compute_blackbox_metrics(result: ResultData) -> dict[str, torch.Tensor]:
    """Compute the black box's AUROC and AUPRC on the explained series."""
    metrics = RankingMetrics(len(result.schema.outputs), sync_on_compute=False)
    for predictions, labels, _ in iterate_labelled_steps(result):
        metrics.update(torch.from_numpy(predictions), torch.from_numpy(labels))
    return metrics.compute()
