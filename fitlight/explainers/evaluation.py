"""The public `evaluate`, which compares explainers."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from fitlight.attribution.inference.inference_context import move_to_model_device
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.core.background import BackgroundSample
from fitlight.core.errors import FitlightError
from fitlight.core.progress import create_progress_bar
from fitlight.core.series import Array, Measured, Series, as_tensor, require_measured
from fitlight.data.cohort import Cohort
from fitlight.data.module import InMemoryDataModule, SeriesDataModule, Split
from fitlight.evaluation.suite import SuiteSettings
from fitlight.explainers.base import ExplainerBase
from fitlight.explainers.methods import METHODS
from fitlight.explainers.why import Why
from fitlight.reporting.text.evaluation import Evaluation, add_difference_intervals
from fitlight.workflows.datasets import prepare_dataset, reject_tensor_arguments
from fitlight.workflows.evaluate import WHY_NOT_COMPARABLE, MethodEvaluator, evaluate_methods
from fitlight.workflows.metadata import TensorMetadata
from fitlight.workflows.provenance import get_training_data, get_version, resolve_schema


def evaluate(
    explainers: ExplainerBase | Sequence[ExplainerBase] | Mapping[str, ExplainerBase],
    x: Array | SeriesDataModule,
    *,
    against: Sequence[str] = (),
    split: Split | None = None,
    measured: Measured | None = None,
    lengths: Array | Sequence[int] | None = None,
    labels: Array | None = None,
    truth: Array | None = None,
    randomise: bool = False,
    seed: int = 0,
    **tests: Any,
) -> Evaluation:
    """Run the tests of `fitlight evaluate` on explainers, and compare each with the first.

    Args:
        explainers: An explainer, a list of them, or a dict whose keys are the names to show in the table. `Why` is
            accepted only on data with known causes.
        x: A data set from `read_table`, or the model's imputed input, shaped [series, time, feature].
        against: The names of further methods, such as `["ig", "random"]`. They explain the first explainer's model,
            with their default settings.
        split: For a data set: `train`, `val`, `test` or `all`. By default its own `split`, or else `test`.
        measured: Required for tensors: the observation mask, as booleans shaped like x, or `"all"`.
        lengths: For tensors: the number of steps of each series, if they differ.
        labels: For tensors: the labels, shaped as for `explain`. With them, the drop tests also report AUROC.
        truth: For tensors: the ground truth, as booleans shaped like x that mark the important measurements.
        randomise: Whether to run the weight randomisation check too.
        seed: The seed of that check's random weights.
        **tests: The options of `--tests.*`, such as `start`, `k` and `resamples`.

    Returns:
        The metrics of each method. Print the result, or call its `to_frame` or `save`.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(20, 12, 3)
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.Occlusion(
        ...     lambda x: x[:, -1, 0], background, task="binary", output="logits"
        ... )
        >>> evaluation = fitlight.evaluate(explainer, x, measured="all", against=["random"])
        >>> frame = evaluation.to_frame()
        >>> occlusion, random = frame[frame["metric"] == "faithfulness/top"]["value"]
        >>> occlusion > random
        True
    """
    if unknown_options := sorted(tests.keys() - {field.name for field in fields(SuiteSettings)}):
        raise FitlightError(f"evaluate has no option {unknown_options[0]!r}")
    methods = _index_by_name(explainers)
    reference = next(iter(methods.values()))
    if isinstance(x, SeriesDataModule):
        reject_tensor_arguments(measured=measured, lengths=lengths, labels=labels, truth=truth)
        data, split, _ = prepare_dataset(x, reference, split or x.split or "test")
        if any(record.scaling != data.scaling for method in methods.values() for record in get_training_data(method)):
            raise FitlightError("the methods' models were trained with different scalings, on different data")
    else:
        data = _create_dataset(reference, Series.from_arrays(x, require_measured(measured), lengths), labels, truth)
        split = "all"
    for name in against:
        method_classes: dict[str, type[ExplainerBase]] = {**METHODS, Why.name: Why}
        if name in methods or name not in method_classes:
            choices = ", ".join(choice for choice in method_classes if choice not in methods)
            raise FitlightError(f"against must list methods among {choices}, got {name!r}")
        is_reusable = issubclass(method_classes[name], GeneratorMethod) or isinstance(
            reference.distribution, BackgroundSample
        )
        distribution = reference.distribution if is_reusable else data.get_background(for_why=name == Why.name)
        methods[name] = method_classes[name].for_same_model(reference, distribution)
    if not data.cause_window and any(isinstance(method, Why) for method in methods.values()):
        raise FitlightError(WHY_NOT_COMPARABLE)
    series_count = len(data.get_rows(split))
    first_batch = next(data.batches(split))
    for name, method in methods.items():
        method.check_applicable()
        methods[name] = method.for_job(first_batch, series_count)
    evaluation = Evaluation(get_version(), data.name, split, series_count)
    with create_progress_bar("evaluating", series_count * len(methods), "series") as bar:

        def compute_metrics(evaluator: MethodEvaluator) -> dict[str, Tensor]:
            device = move_to_model_device(first_batch, evaluator.method.model).values.device
            evaluator.to(device)
            for batch in data.batches(split):
                evaluator.update(batch.to(device))
                bar.update(len(batch.lengths))
            return evaluator.suite.compute()

        list(  # The iterator fills `evaluation.methods` as it is consumed.
            evaluate_methods(
                methods,
                data,
                SuiteSettings(**tests),
                evaluation.methods,
                compute_metrics,
                randomised=methods if randomise else (),
                seed=seed,
            )
        )
    add_difference_intervals(evaluation.methods)
    return evaluation


def _index_by_name(explainers: Any) -> dict[str, ExplainerBase]:
    """Return one explainer, a sequence or a mapping of them as a dict by name."""
    values = list(explainers.values()) if isinstance(explainers, Mapping) else explainers
    values = values if isinstance(values, Sequence) else [values]
    if not values or not all(isinstance(value, ExplainerBase) for value in values):
        raise FitlightError(f"explainers must be objects such as fitlight.FIT(...), got {explainers!r:.60}")
    methods = dict(explainers) if isinstance(explainers, Mapping) else {value.name: value for value in values}
    if len(methods) < len(values):
        raise FitlightError(
            f"explainers repeats a method, {[value.name for value in values]}: pass a dict with a name for each"
        )
    return methods


def _create_dataset(
    method: ExplainerBase, batch: Series, labels: Array | None, truth: Array | None
) -> SeriesDataModule:
    """Return tensors as a data set whose only split is `all`."""
    batch, schema = TensorMetadata(labels=labels).apply_to(batch, method)
    schema = schema or resolve_schema(method, method.count_outputs(batch), None, has_raw=False)
    batch = batch.to("cpu")
    cohort = Cohort.from_series(batch, schema)
    cohort.values[:, schema.context] = batch.values[batch.valid][:, schema.context].numpy()
    if truth is not None and tuple(truth.shape) != batch.values.shape:
        raise FitlightError(f"truth must be shaped like x, {list(batch.values.shape)}, got {list(truth.shape)}")
    step_tensors = {"labels": batch.labels, "truth": None if truth is None else as_tensor(truth).cpu()}
    arrays: dict[str, Any] = {
        name: array[batch.valid].float().numpy() for name, array in step_tensors.items() if array is not None
    }
    return InMemoryDataModule(replace(cohort, **arrays), split="all", val_share=0, test_share=0)
