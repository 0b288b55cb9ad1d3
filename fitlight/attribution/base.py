"""What `Why` and all scoring methods share: their model, their settings, and the creation of forward passes."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

from fitlight.attribution.backends.eager.backend import EAGER
from fitlight.attribution.backends.numba.backend import NUMBA
from fitlight.attribution.docstrings import build_docstring
from fitlight.attribution.engine.forward_pass import ForwardPass, Job
from fitlight.attribution.engine.scheduler import MethodCost, Scheduler
from fitlight.attribution.executors.base import Executor, ReadsMask
from fitlight.attribution.executors.selection import create_executor, select_executor_class, unwrap_model
from fitlight.attribution.inference.inference_context import inference_context, move_to_model_device
from fitlight.attribution.input_checks import check_feature_count, check_units
from fitlight.attribution.likelihoods import Output, Variance, create_likelihood
from fitlight.attribution.settings import LeftOpenRange, check_setting
from fitlight.core.errors import FitlightError
from fitlight.core.imputation import find_fill_limits
from fitlight.core.schema import Columns, Schema, Task, find_columns
from fitlight.core.series import Series
from fitlight.core.statistics import FeatureStatistics
from fitlight.nn.forecasters import Forecaster

RUN_SETTINGS = ("memory_mb", "compile")
"""The settings that every method has. They change no score beyond rounding."""


@dataclass
class ExecutorCache:
    """The latest executor of a model. Copies of a method with other settings share it."""

    executor: Executor | None = None
    has_warned_of_duration: bool = False


@dataclass(eq=False)
class AttributionMethod:
    """A model, with the description needed to explain it. A subclass is a dataclass whose fields are its settings.

    Args:
        model: A module or function from a [series, t, feature] prefix to [series, outputs] or [series, t, outputs]; or
            an `Adapter`, `Window`, `Recurrent`, `Stateful` or `BlackBox`.
        task: `binary`, `multiclass`, `multilabel` or `regression`.
        output: What the model returns: `logits` or `probabilities`, or `values` for regression.
        variance: For regression, the variance of the target around the prediction; or `"predicted"`, if the model
            returns its means and then their variances.
        reads_mask: Whether the model also reads the observation mask `measured`, as 0 or 1: after the columns of x if
            true, or as its second `"argument"`. The mask is held as observed.
        by_prefix: Explain a non-causal model, such as a bidirectional one, by its last output on each prefix. The model
            is then not traced.
        feature_names: The names of the columns of x. By default those of the generator or the background.
        context: Columns of x that are held as observed and score 0, besides the generator's or background's context.
        memory_mb: The working memory, excluding the input and the result. By default 512 on a CPU, and a quarter of the
            device's memory on a GPU.
        compile: On a CPU, whether recurrent layers run in compiled loops. By default they do if the job is large.
    """

    name: ClassVar[str]
    """Its value of `--method`."""
    parallel: ClassVar[bool] = False
    """Whether all its work is in `ForwardPass.fill_table`. If so, it gains from compiling and from threads."""
    needs_gradients: ClassVar[bool] = False
    compared_by_default: ClassVar[bool] = False
    """Whether `fitlight evaluate` runs it when no `--method` is given."""
    model_role: ClassVar[str] = "blackbox"
    """The role of the built-in model that it explains."""
    statistics_source: ClassVar[str]
    """The start of an error message that says where `statistics` come from."""

    model: Any
    _: KW_ONLY
    task: Task
    output: Output
    variance: Variance = 1.0
    reads_mask: ReadsMask = False
    by_prefix: bool = False
    feature_names: Sequence[str] | None = None
    context: Columns | None = None
    memory_mb: Annotated[float, LeftOpenRange(0)] | None = None
    compile: bool | None = None

    def __init_subclass__(cls) -> None:
        cls.__doc__ = build_docstring(cls)

    def __post_init__(self) -> None:
        self.original_model: object = self.model
        """The model as it was given, before `unwrap_model`."""
        self.model, self.reads_mask = unwrap_model(self.model, self.reads_mask)
        select_executor_class(self.model, self.reads_mask)
        self.likelihood = create_likelihood(self.task, self.output, self.variance)
        for field in fields(self):
            check_setting(field.name, getattr(self, field.name), field.type)
        trained_names = self.statistics.names
        feature_count = len(trained_names)
        names = trained_names if self.feature_names is None else self.feature_names
        self.names = Schema.from_columns(feature_count, names).names
        if trained_names not in (self.names, Schema.from_columns(feature_count).names):
            raise FitlightError(
                f"{self.statistics_source} other features, or in another order: {', '.join(trained_names)}"
            )
        extra_context = find_columns(() if self.context is None else self.context, self.names, "context")
        self.context_columns = sorted({*self.statistics.context, *extra_context})
        self.cache = ExecutorCache()

    @property
    def statistics(self) -> FeatureStatistics:
        """The feature statistics of the training data."""
        raise NotImplementedError

    @property
    def distribution(self) -> object:
        """What represents the training data: the generator, or the background."""
        raise NotImplementedError

    @property
    def cost(self) -> MethodCost:
        return MethodCost()

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_setting_names()}

    @property
    def path(self) -> str:
        """How the model was run on the latest batch, and why. It determines how the time grows with the length."""
        return self.cache.executor.path if self.cache.executor else "not settled until a batch has been explained"

    @classmethod
    def get_setting_names(cls) -> list[str]:
        """Return the names of the arguments that determine this method's scores."""
        shared_names = AttributionMethod.__dataclass_fields__
        return [field.name for field in fields(cls) if field.kw_only and field.name not in shared_names]

    @classmethod
    def for_same_model(cls, method: "AttributionMethod", distribution: object, **settings: Any) -> Self:
        """Return an instance for the model of `method`, with a generator or a background as `distribution`."""
        arguments = {field.name: getattr(method, field.name) for field in fields(AttributionMethod)} | settings
        instance = cls(arguments.pop("model"), distribution, **arguments)  # type: ignore[call-arg, arg-type]
        instance.original_model = method.original_model
        return instance

    def with_settings(self, **settings: Any) -> Self:
        """Return this method with other settings. The copy shares the executor."""
        allowed_names = [*self.get_setting_names(), *RUN_SETTINGS, "feature_names", "context"]
        if unknown := settings.keys() - allowed_names:
            raise FitlightError(f"{min(unknown)} is not a setting of {self.name}, which has {', '.join(allowed_names)}")
        if not settings:
            return self
        copy = replace(self, **settings)
        copy.original_model = self.original_model
        copy.cache = self.cache
        return copy

    def for_job(self, first_batch: Series, series_count: int) -> Self:
        """Return this method with `compile` decided for a job of `series_count` series like those of `first_batch`."""
        batch = move_to_model_device(first_batch, self.model)
        measurement_count = int(batch.measured.sum()) * series_count // len(batch.lengths)
        scheduler = self.create_scheduler(self.get_executor(batch), batch)
        return self.with_settings(compile=self.should_compile(scheduler, measurement_count))

    def load_forecaster(self, device: torch.device) -> Forecaster | None:
        """Return a copy of the generator's network on `device`, or None if the method has no generator."""
        return None

    def check_applicable(self) -> None:
        """Raise `NotApplicableError` if this method would give wrong scores for this model."""

    def get_executor(self, batch: Series) -> Executor:
        """Return the model's executor. It is validated on each batch until one is conclusive, and on a new device."""
        check_feature_count(batch, self.statistics, self.statistics_source)
        executor = self.cache.executor
        is_current = executor and (executor.probe.device, executor.probe.dtype) == (
            batch.values.device,
            batch.values.dtype,
        )
        if not (executor and is_current and executor.is_conclusive):
            executor = self.cache.executor = self.create_executor(batch)
        return executor

    def create_executor(self, batch: Series, live: bool = False) -> Executor:
        """Return a new executor, validated on `batch`. A `live` one can continue from a state, as a monitor needs."""
        return create_executor(self.model, batch, self.reads_mask, self.by_prefix, self.output == "logits", live)

    def create_scheduler(self, executor: Executor, batch: Series) -> Scheduler:
        """Return a scheduler for the device and precision of `batch`."""
        x = batch.values
        feature_count = len(self.statistics.dynamic)
        return Scheduler(
            x.device, x.dtype, feature_count, executor.size, self.load_forecaster(x.device), self.memory_mb
        )

    def create_job(self, executor: Executor, batch: Series, live: bool = False) -> Job:
        """Return what all forward passes over `batch` share. The batch must be on the model's device."""
        check_units(batch, self.statistics, self.names, self.statistics_source)
        scheduler = self.create_scheduler(executor, batch)
        backend = NUMBA if self.should_compile(scheduler, int(batch.measured.sum())) else EAGER
        columns = torch.tensor(self.statistics.dynamic, device=scheduler.device)
        with inference_context(self.model):
            create_pass = executor.create_pass_factory(columns, scheduler, backend, live)
        # Training data without gaps does not show the fill rule, so the batch may lower the limits.
        fill_limits = list(map(min, self.statistics.fill_limit, find_fill_limits([batch]), strict=True))
        statistics = replace(self.statistics, fill_limit=fill_limits)
        return Job(create_pass, self.likelihood, statistics, self.context_columns, scheduler)

    def should_compile(self, scheduler: Scheduler, measurement_count: int) -> bool:
        """Return whether a job of `measurement_count` measurements uses the compiled backend."""
        if self.compile is not None:
            return self.compile
        return self.parallel and scheduler.is_worth_compiling(measurement_count, self.cost)

    def iterate_forward_passes(self, batch: Series) -> Iterator[tuple[Tensor, ForwardPass]]:
        """Yield the rows and the forward pass of each chunk of `batch`. Use them inside `inference_context`."""
        batch = move_to_model_device(batch, self.model)
        job = self.create_job(self.get_executor(batch), batch)
        for rows in job.scheduler.split_series(batch.lengths, self.cost):
            yield rows, ForwardPass(job, batch.select_rows(rows))

    def count_outputs(self, batch: Series) -> int:
        """Return the number of predictions that the model makes at a step."""
        batch = move_to_model_device(batch, self.model)
        executor = self.get_executor(batch)
        with inference_context(self.model):
            outputs = executor.compute_outputs(batch.select_rows(torch.tensor([0])))[0]
        self.likelihood.check_outputs(outputs)
        return self.likelihood.compute_mean(self.likelihood.to_distribution(outputs)).shape[1]
