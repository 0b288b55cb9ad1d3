"""The generator: a forecaster that is trained by maximum likelihood on the measured values."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import torch
from torch import Tensor

from fitlight.attribution.settings import Range
from fitlight.core.errors import FitlightError, format_option
from fitlight.core.series import Series
from fitlight.core.statistics import FeatureStatistics
from fitlight.data.module import SeriesDataModule, TrainingData
from fitlight.lightning.metrics import WeightedMean
from fitlight.lightning.optimizers import Optimizer, Schedule
from fitlight.lightning.trained import PositiveFloat, PositiveInt, TrainedModel
from fitlight.nn.forecasters import CarryForward, Forecaster, Mean, RandomWalk
from fitlight.nn.recurrent_forecasters import ForecasterConfig, Latent, Mixture, RecurrentForecaster

GeneratorKind = Literal["mixture", "latent", "carry_forward", "mean"]
TRAINABLE_FORECASTERS = {"mixture": Mixture, "latent": Latent}
UNTRAINED_FORECASTERS = {"carry_forward": CarryForward, "mean": Mean}


class Generator(TrainedModel):
    """A model that forecasts each step from the preceding ones. FIT samples its counterfactuals from it.

    `fit_generator` trains one on arrays. The `latent` kind follows Tonekaboni et al., NeurIPS 2020, appendix A.3.

    Args:
        trained_on: The metadata of the training data. `for_data` and `load` supply it.
        kind: `mixture`, the paper's `latent` model, or the untrained `carry_forward` or `mean`.
        hidden_size: The width of the GRU.
        decoder_size: The width of the layer that maps the GRU's state to the Gaussians' parameters.
        components: The number of Gaussians per step.
        rank: The rank of the term that is added to each diagonal covariance. At features − 1 or more, the covariance
            is unrestricted.
        floor: The minimum standard deviation of a forecast, as a fraction of the feature's standard deviation.
        batch_norm: Whether the GRU's state is batch-normalized.
        learning_rate: The peak learning rate.
        weight_decay: The optimizer's weight decay.
        optimizer: `adam`, `adamw` or `muon`.
        schedule: `plateau` lowers the learning rate when the validation loss stalls. `linear` decays it to 0 at the
            last epoch.

    Example:
        >>> import torch, fitlight
        >>> from fitlight.data import State
        >>> generator = fitlight.Generator.for_data(State(n_series=20, n_steps=6), components=2)
        >>> x = torch.randn(5, 6, 3)  # [series, time, feature]
        >>> hidden = generator.forecaster.encode(x, torch.ones_like(x, dtype=torch.bool))
        >>> generator.forecaster(hidden[:, -1]).mean.shape  # [series, component, feature]
        torch.Size([5, 2, 3])
    """

    role = "generator"

    def __init__(
        self,
        trained_on: TrainingData,
        kind: GeneratorKind = "mixture",
        hidden_size: int = 64,
        decoder_size: int = 64,
        components: int = 4,
        rank: int = 4,
        floor: float = 0.05,
        batch_norm: bool = False,
        learning_rate: float = 0.005,
        weight_decay: float = 0.01,
        optimizer: Optimizer = "adamw",
        schedule: Schedule = "plateau",
    ) -> None:
        super().__init__(trained_on)
        self.save_hyperparameters(ignore="trained_on", logger=False)
        self._check_hyperparameters(
            kind=GeneratorKind,
            hidden_size=PositiveInt,
            decoder_size=PositiveInt,
            components=PositiveInt,
            rank=Annotated[int, Range(0)],
            floor=PositiveFloat,
            optimizer=Optimizer,
            schedule=Schedule,
        )
        self.nll = WeightedMean()
        sizes = ForecasterConfig(hidden_size, decoder_size, components, rank, floor, batch_norm)
        assert trained_on.statistics
        self.forecaster: Forecaster = (
            UNTRAINED_FORECASTERS[kind](trained_on.statistics)
            if kind in UNTRAINED_FORECASTERS
            else TRAINABLE_FORECASTERS[kind](trained_on.statistics, sizes)
        )

    @classmethod
    def for_data(cls, data: SeriesDataModule, fill_limit: int | None = None, **arguments: Any) -> Self:
        """Create an untrained generator for `data`, passing `arguments` to the constructor.

        `fill_limit` is the same as in `fit_generator`. By default it follows from the data's imputation rule.
        """
        fill_limit = data.scaling.fill_limit if fill_limit is None else fill_limit
        statistics = FeatureStatistics.from_batches(data.batches(data.background_split), data.cohort.schema, fill_limit)
        random_walk_nll = None
        if arguments.get("kind") not in UNTRAINED_FORECASTERS:
            batch_nlls = [_compute_nll(RandomWalk(statistics), batch) for batch in data.batches("val")]
            if not (measurement_count := sum(count for _, count in batch_nlls)):
                raise FitlightError("the validation split has no measured values")
            random_walk_nll = float(sum(nll * count for nll, count in batch_nlls) / measurement_count)
        return cls(
            replace(data.describe_training_data(), statistics=statistics, random_walk=random_walk_nll), **arguments
        )

    def setup(self, stage: str) -> None:
        if self.forecaster.is_point:
            raise FitlightError(
                f"nothing to train: kind {self.hparams['kind']!r} has no weights, "
                f"so pass it directly as {format_option('generator', prefix='')} when explaining"
            )

    def training_step(self, batch: Series) -> Tensor:
        nll, _ = _compute_nll(self.forecaster, batch)
        self.log("train/loss", nll, on_step=False, on_epoch=True, batch_size=len(batch.lengths), sync_dist=True)
        return nll

    def validation_step(self, batch: Series) -> None:
        self.nll.update(*_compute_nll(self.forecaster, batch))

    def on_validation_epoch_end(self) -> None:
        nll = self.nll.compute()
        self._log_epoch_metrics("val", {"loss": nll, "random_walk": nll.new_tensor(self.trained_on.random_walk)})
        self.nll.reset()

    def summary(self) -> str:
        if not self.validation:
            return "not validated"
        return "validation NLL {loss:.3f} per measurement (random walk {random_walk:.3f})".format(**self.validation)

    def warning(self) -> str | None:
        if not self.validation or self.validation["loss"] < self.validation["random_walk"]:
            return None
        return (
            f"The generator does no better than a random walk: {self.summary()}. "
            "Scores made with it would mislead; train it longer or on more series."
        )


def _compute_nll(forecaster: Forecaster, batch: Series) -> tuple[Tensor, Tensor]:
    """Return the mean negative log-likelihood per measurement, and the number of measurements."""
    dynamic = forecaster.statistics.dynamic
    measured = batch.measured[..., dynamic]
    step_mask = measured.any(-1)
    length_arguments = [batch.lengths] if isinstance(forecaster, RecurrentForecaster) else []
    hidden = forecaster.encode(batch.values, batch.measured, *length_arguments).flatten(0, 1)
    gaussians = forecaster(hidden.index_select(0, step_mask.flatten().nonzero()[:, 0]))
    with torch.autocast(step_mask.device.type, enabled=False):
        total_nll = -gaussians.log_prob(batch.values[..., dynamic][step_mask], measured[step_mask]).sum()
    return total_nll / measured.sum().clamp(min=1), measured.sum()
