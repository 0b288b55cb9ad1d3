"""The public methods of the explainers, which accept tensors or a data set."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.inference.inference_context import inference_context
from fitlight.attribution.prediction_check import (
    compare_predictions,
    find_comparable_entries,
    flatten_saved_predictions,
)
from fitlight.attribution.scoring import ScoringMethod
from fitlight.attribution.why.method import WhyMethod
from fitlight.core.errors import FitlightError
from fitlight.core.progress import create_progress_bar
from fitlight.core.series import Array, Measured, Series, as_tensor, require_measured
from fitlight.explainers.explanation import Explanation
from fitlight.workflows.datasets import is_dataset, prepare_dataset, reject_tensor_arguments
from fitlight.workflows.explain import explain_batches, resolve_why, sample_background
from fitlight.workflows.metadata import TensorMetadata
from fitlight.workflows.provenance import append_warnings, get_training_data

if TYPE_CHECKING:
    from fitlight.data.module import SeriesDataModule

BATCH_CELLS = 1 << 20
"""The approximate number of cells in each batch of a data set."""
MAX_RESULT_CELLS = 500_000_000
"""The limit on cells × outputs of a result that is held in memory."""
Lengths = Array | Sequence[int] | None


class ExplainerBase(AttributionMethod):
    """What `Why` and the scoring explainers share."""

    def check_predictions(self, x: Array, predictions: Array, *, measured: Measured, lengths: Lengths = None) -> float:
        """Return the largest difference between saved predictions and the model's. One over 0.001 is refused.

        Args:
            x: The model's imputed input, shaped [series, time, feature].
            predictions: The saved outputs or probabilities: [series[, output]] for the last steps, or
                [series, time[, output]]. NaN is skipped.
            measured: The observation mask, as booleans shaped like x, or `"all"`.
            lengths: The number of steps of each series, if they differ.
        """
        batch = Series.from_arrays(x, measured, lengths)
        outputs_by_row: dict[int, Tensor] = {}
        with inference_context(self.model):
            for rows, forward in self.iterate_forward_passes(batch):
                outputs_by_row.update(zip(rows.tolist(), forward.cached_pass.outputs.cpu(), strict=True))
        outputs = pad_sequence([outputs_by_row[row] for row in sorted(outputs_by_row)], batch_first=True)
        source = "`predictions`"
        step_counts = batch.lengths.cpu().numpy()
        saved = as_tensor(predictions).double().cpu().numpy()
        series, steps, saved = flatten_saved_predictions(saved, step_counts, outputs[:, 0], self.likelihood, source)
        entries = find_comparable_entries(series, steps, saved, step_counts, source)
        return compare_predictions(
            outputs[series[entries], steps[entries]],
            saved[entries],
            self.likelihood,
            source,
            lambda index: f"series {series[entries[index]]} at step {steps[entries[index]]}",
        )


class Explainer(ExplainerBase, ScoringMethod):
    """The public interface of a method that scores each measurement."""

    def attribute(
        self,
        x: "Array | SeriesDataModule",
        *,
        measured: Measured | None = None,
        lengths: Lengths = None,
        **settings: Any,
    ) -> Tensor:
        """Return the scores, shaped like x, or with `subsets` shaped [series, time, subset]. See `explain`."""
        arrays: Mapping[str, Tensor]
        if is_dataset(x):
            arrays = self.explain(x, measured=measured, lengths=lengths, why=False, **settings).arrays
        else:
            batch = Series.from_arrays(x, require_measured(measured), lengths)
            with create_progress_bar(self.name, len(batch.lengths), "series") as bar:
                arrays = self.with_settings(**settings).score_batch(batch, every_class=False, on_progress=bar.update)
        return arrays.get("subset_scores", arrays["scores"])

    def explain(
        self,
        x: "Array | SeriesDataModule",
        *,
        measured: Measured | None = None,
        lengths: Lengths = None,
        split: str | None = None,
        why: WhyMethod | bool | None = None,
        ids: Sequence[str | int] | None = None,
        raw: Array | None = None,
        units: Mapping[str, str] | Sequence[str] | None = None,
        times: Any = None,
        time_unit: str | None = None,
        labels: Array | None = None,
        output_names: Sequence[str] | None = None,
        **settings: Any,
    ) -> Explanation:
        """Return the scores and predictions, as a result that can be selected from, plotted and saved.

        Args:
            x: A data set from `read_table`, or the model's imputed input, shaped [series, time, feature].
            measured: Required for tensors: the observation mask, as booleans shaped like x, or `"all"`.
            lengths: For tensors: the number of steps of each series, if they differ.
            split: For a data set: `train`, `val`, `test` or `all`. By default its own `split`, or else `all`.
            why: Whether to attribute the rises and falls of each prediction too, or the `Why` that does so. By default
                true for a data set, and false for tensors.
            ids: For tensors, like the arguments up to `output_names`: the id of each series.
            raw: x in its original units.
            units: The units of `raw`, or else of x: a list, or a dict by feature name.
            times: Evenly spaced numbers or datetime64 values, shaped [time] or [series, time].
            time_unit: The unit of those numbers, such as `hour`.
            labels: [series] or [series, time], with a last axis if there are several labels. Classes are integers.
            output_names: The names of the model's outputs.
            **settings: For this call only: any setting of the method, `feature_names`, `context`, `memory_mb` or
                `compile`.
        """
        method = self.with_settings(**settings)
        metadata = TensorMetadata(ids, raw, units, times, time_unit, labels, output_names)
        if is_dataset(x):
            reject_tensor_arguments(measured=measured, lengths=lengths, **vars(metadata))
            return _explain_dataset(method, x, split, True if why is None else why)
        if split is not None:
            raise FitlightError(f"split={split!r} is for a data set, but x is a tensor")
        batch, schema = metadata.apply_to(Series.from_arrays(x, require_measured(measured), lengths), method)
        why_method = resolve_why(method, why or False, lambda: sample_background(method, batch))
        result = explain_batches(method, [batch], len(batch.lengths), schema, why_method)
        return Explanation(result.arrays, result.attrs)


def _explain_dataset(
    method: ScoringMethod, data: "SeriesDataModule", split: str | None, why: WhyMethod | bool
) -> Explanation:
    data, split, schema = prepare_dataset(data, method, split)
    rows = data.get_rows(split)
    cells_per_series = int(data.cohort.lengths[rows].max()) * len(schema.features)
    if len(rows) * cells_per_series * max(len(schema.outputs), 1) > MAX_RESULT_CELLS:
        raise FitlightError(
            f"{len(rows):,} such series are too many to hold in memory: `fitlight predict` streams them to a file"
        )
    data = data.copy_with(batch_size=max(BATCH_CELLS // cells_per_series, 1))
    method = method.with_settings(feature_names=schema.names).for_job(next(data.batches(split)), len(rows))
    training_data = next(iter(get_training_data(method)), None)
    why_method = resolve_why(method, why, lambda: data.get_background(training_data, for_why=True))
    result = explain_batches(method, data.batches(split), len(rows), schema, why_method)
    attributes = append_warnings(result.attrs, data.get_split_warnings(split))
    explanation = Explanation(result.arrays, attributes | {"split": split} | data.get_shift_attributes())
    explanation.source_files = data.source_files
    return explanation
