"""The base classes of the methods that use a generator or a background, with their checks and result layouts."""

import copy
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.scheduler import MethodCost
from fitlight.attribution.inference.caller import compute_max_difference
from fitlight.attribution.inference.inference_context import gradient_context, inference_context
from fitlight.attribution.scoring import ScoringMethod
from fitlight.attribution.settings import SampleCount, Seed
from fitlight.core.background import BackgroundSample
from fitlight.core.errors import FitlightError, NotApplicableError
from fitlight.core.statistics import FeatureStatistics
from fitlight.nn.forecasters import Forecaster

MAX_EXPLAINED_CLASSES = 20
"""Above this class count, a signed method explains only the predicted class."""
MAX_PROBE_SERIES = 8
MAX_PROBE_STEPS = 12
"""The size of the background sample on which a model's gradients are checked."""
GRADIENT_ERROR_HINT = "Hold it as `context`, or use a method that needs no gradients"


@dataclass(eq=False)
class GeneratorMethod(ScoringMethod):
    """A method that samples its counterfactuals from a generator.

    Args:
        generator: The result of `fit_generator` or `load_generator`, or a custom `Forecaster`.
        seed: The random seed. The draws depend only on it and on the step.
    """

    statistics_source = "the generator was trained on"
    parallel = True

    generator: Any
    _: KW_ONLY
    seed: Seed = 0

    def __post_init__(self) -> None:
        self.forecaster = getattr(self.generator, "forecaster", self.generator)
        if not isinstance(self.forecaster, Forecaster):
            raise FitlightError(
                "generator must come from fit_generator or load_generator, or be a Forecaster, "
                f"got {type(self.generator).__name__}"
            )
        if self.forecaster is self.generator:
            _check_forecaster(self.load_forecaster(torch.device("cpu")))
        super().__post_init__()

    @property
    def statistics(self) -> FeatureStatistics:
        return self.forecaster.statistics

    @property
    def distribution(self) -> Any:
        return self.generator

    def load_forecaster(self, device: torch.device) -> Forecaster:
        return copy.deepcopy(self.forecaster).double().eval().to(device)


@torch.no_grad()
def _check_forecaster(forecaster: Forecaster) -> None:
    """Raise `FitlightError` if a custom `forecaster` reads the step it forecasts, or returns an undeclared shape."""
    dynamic = forecaster.statistics.dynamic
    probe = forecaster.statistics.generate_probe(3, 4)
    x = probe.values.double()
    perturbed = x.clone()
    perturbed[:, 2:, dynamic] = x[:, :2, dynamic] + 1
    hidden = forecaster.encode(x, probe.measured)[:, 2]
    if compute_max_difference(forecaster.encode(perturbed, probe.measured)[:, 2], hidden):
        raise FitlightError("the generator looks ahead: `encode` at step t may read only earlier steps, and context")
    expected_shape = (3, forecaster.components, forecaster.rank, len(dynamic))
    if (shape := tuple(forecaster(hidden).factor.shape)) != expected_shape:
        raise FitlightError(
            f"the generator's factor must be shaped [row, component, rank, feature] = {expected_shape}, got {shape}"
        )


@dataclass(eq=False)
class BackgroundMethod(ScoringMethod):
    """A method that takes its baselines from training series, and needs no generator.

    Args:
        background: The training series, as a `Background`.
    """

    statistics_source = "the background has"

    background: BackgroundSample
    _has_checked_gradients = False

    def __post_init__(self) -> None:
        if not isinstance(self.background, BackgroundSample):
            raise FitlightError(
                f"{self.name} needs a fitlight.Background(x_train, measured=...) as `background`, "
                f"got {type(self.background).__name__}"
            )
        super().__post_init__()

    @property
    def statistics(self) -> FeatureStatistics:
        return self.background.statistics

    @property
    def distribution(self) -> BackgroundSample:
        return self.background

    def check_applicable(self) -> None:
        if self.needs_gradients and not self._has_checked_gradients:
            probe = self.background.get_probe(MAX_PROBE_SERIES, MAX_PROBE_STEPS)
            with inference_context(self.model):
                for _, forward in replace(self, compile=False).iterate_forward_passes(probe):
                    self.check_gradients(forward)
            self._has_checked_gradients = True

    def check_gradients(self, forward: ForwardPass) -> None:
        """Raise `NotApplicableError` if a scored feature is categorical, or affects the output without a gradient."""
        names = forward.statistics.names
        scored_columns = [column for column in forward.statistics.dynamic if column not in forward.job.context_columns]
        if categorical := [names[column] for column in scored_columns if column in forward.statistics.categorical]:
            raise NotApplicableError(
                f"{self.name} would give the model values between the codes of {categorical[0]}. {GRADIENT_ERROR_HINT}"
            )
        cached = forward.cached_pass
        valid = forward.batch.valid
        with gradient_context(self.name):
            x = cached.inputs.clone().requires_grad_()
            outputs = cached.run_series(x, valid)[valid]
            # Class probabilities sum to 1, so their unweighted sum would have no gradient.
            weights = torch.linspace(1, 2, outputs.shape[1], device=x.device)
            gradient = torch.autograd.grad((outputs * weights).sum(), x)[0].abs().sum((0, 1))

        def affects_outputs(columns: list[int]) -> bool:
            permuted = cached.inputs.clone()
            for column in columns:
                permuted[..., column][valid] = cached.inputs[..., column][valid].flip(0)
            return bool(compute_max_difference(cached.run_series(permuted, valid)[valid], outputs.detach()))

        zero_columns = [column for column in scored_columns if gradient[column] == 0]
        if zero_columns and affects_outputs(zero_columns):
            column = next((column for column in zero_columns if affects_outputs([column])), zero_columns[0])
            raise NotApplicableError(
                f"{names[column]} moves the prediction but has no gradient, so {self.name} would score it 0. "
                f"{GRADIENT_ERROR_HINT}"
            )


@dataclass(eq=False, kw_only=True)
class PerturbationMethod(BackgroundMethod):
    """A method that evaluates the model on random perturbations of each step.

    Args:
        n_samples: The number of draws per measurement.
        seed: The random seed of the draws.
    """

    parallel = compared_by_default = True

    n_samples: SampleCount = 10
    seed: Seed = 0

    @property
    def cost(self) -> MethodCost:
        return MethodCost(self.n_samples)


def get_target_indices(forward: ForwardPass) -> Tensor:
    """Return the indices of the outputs that a signed method explains, shaped [series, time, target].

    They are all outputs, or for a multiclass task possibly only the predicted class.
    """
    output_count = forward.prediction.shape[2]
    if forward.likelihood.task == "multiclass" and not (
        forward.job.every_class and output_count <= MAX_EXPLAINED_CLASSES
    ):
        return forward.prediction.argmax(-1, keepdim=True)
    return torch.arange(output_count, device=forward.x.device).expand_as(forward.prediction)


def build_signed_arrays(forward: ForwardPass, attributions: Tensor) -> dict[str, Tensor]:
    """Return the result arrays for signed `attributions`, shaped [series, time, feature, target].

    With several targets, a score is the predicted class's attribution, or else the sum of the absolute attributions.
    """
    attributions = attributions.where(forward.perturbable[..., None], 0)
    if attributions.shape[3] == 1:
        return {"scores": attributions}
    if forward.likelihood.task == "multiclass":
        predicted_class = forward.prediction.argmax(-1, keepdim=True)
        return {"scores": attributions.take_along_dim(predicted_class[:, :, None], 3), "signed_scores": attributions}
    return {"scores": attributions.abs(), "signed_scores": attributions}


def build_output_agnostic_arrays(forward: ForwardPass, scores: Tensor) -> dict[str, Tensor]:
    """Return the result arrays for [series, time, feature] `scores`, split equally among several labels or targets."""
    term_count = forward.prediction.shape[2] if forward.likelihood.task in ("multilabel", "regression") else 1
    return {"scores": (scores.where(forward.perturbable, 0) / term_count)[..., None].expand(-1, -1, -1, term_count)}
