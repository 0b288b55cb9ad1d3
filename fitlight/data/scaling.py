"""The conversion of measurements to a model's input: scaling and causal imputation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.core.imputation import forward_fill
from fitlight.core.statistics import compute_moments, remove_outliers

MAX_UNCOMPRESSED_SKEWNESS = 1.5
MIN_CLIP_LIMIT = 20.0
"""In standard deviations."""
Fill = Literal["forward", "forward_zero", "mean", "zero"]


@dataclass(frozen=True)
class Scaling:
    """Per-feature parameters of the model's input, which is `(value − mean) / scale` with the gaps imputed.

    Where a feature's `knee` is above 0, `asinh(value / knee)` replaces the value: linear below the knee and
    logarithmic above it. That suits most labs, whose long tails a Gaussian forecast fits badly.
    """

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    knee: tuple[float, ...]
    forward: tuple[bool, ...]
    """Whether gaps after a measurement are forward-filled."""
    gap: tuple[float, ...]
    """The scaled value of all other gaps."""
    limit: tuple[float, ...] | None = field(default=None, compare=False)
    """The magnitude at which scaled values are clipped, so that one data-entry error cannot dominate training."""

    @classmethod
    def from_values(cls, values: np.ndarray, compress_tails: bool = True, event_columns: Collection[int] = ()) -> Self:
        """Fit the scaling. Before its first measurement a feature is imputed with its mean, or its mode if binary.

        Args:
            values: [steps, feature]: the training split's values, NaN where not measured.
            compress_tails: Whether non-negative features with a long tail get a knee.
            event_columns: The features that are not forward-filled, and whose gaps are 0 in the original units.
        """
        parameters = []
        for index, column in enumerate(values.T):
            inliers = remove_outliers(column)
            mean, scale = compute_moments(column)
            z_scores = (inliers - mean) / scale
            is_binary = ((inliers == 0) | (inliers == 1)).all()
            is_skewed = (
                not is_binary
                and inliers.min() >= 0
                and (z_scores * z_scores * z_scores).mean() > MAX_UNCOMPRESSED_SKEWNESS
            )
            if knee := float(np.median(inliers)) / 4 if is_skewed and compress_tails else 0.0:
                compressed = np.arcsinh(column.astype(np.float64) / knee)
                mean, scale = compute_moments(compressed)
                z_scores = (remove_outliers(compressed) - mean) / scale
            is_event = index in event_columns
            gap = _scale_value(0 if is_event else round(mean), mean, scale) if is_event or is_binary else 0.0
            limit = max(MIN_CLIP_LIMIT, 1.01 * float(np.abs(z_scores).max(initial=0)))
            parameters.append((mean, scale, knee, not is_event, gap, limit))
        return cls(*zip(*parameters, strict=True))

    @classmethod
    def create_identity(cls, feature_count: int) -> Self:
        """Return a scaling that leaves measurements unchanged."""
        zeros = (0.0,) * feature_count
        return cls(mean=zeros, scale=(1.0,) * feature_count, knee=zeros, forward=(True,) * feature_count, gap=zeros)

    @property
    def is_identity(self) -> bool:
        return not any(self.mean) and not any(self.knee) and set(self.scale) == {1}

    @property
    def fill_limit(self) -> int | None:
        """0 if no feature is forward-filled. Otherwise None: the limit is then inferred from the inputs."""
        return None if any(self.forward) else 0

    def unscale_values(self, scaled: np.ndarray, feature: int) -> np.ndarray:
        """Return the `scaled` values of one feature in its original units."""
        values = scaled * self.scale[feature] + self.mean[feature]
        return np.sinh(values) * self.knee[feature] if self.knee[feature] else values

    def prepare_inputs(self, raw: Tensor) -> Tensor:
        """Scale and impute [series, time, feature] `raw` values, which are NaN where not measured."""
        knee = np.array(self.knee, np.float32)
        compressed = np.arcsinh(raw.numpy() / np.where(knee > 0, knee, 1), out=raw.numpy().copy(), where=knee > 0)
        scaled = (torch.from_numpy(compressed) - torch.tensor(self.mean)) / torch.tensor(self.scale)
        scaled = scaled if self.limit is None else scaled.clamp(-torch.tensor(self.limit), torch.tensor(self.limit))
        filled = forward_fill(scaled, ~raw.isnan()).where(torch.tensor(self.forward), scaled)
        return filled.where(~filled.isnan(), torch.tensor(self.gap))


@dataclass
class Preparation:
    """The preprocessing of your own model's inputs. A state dict does not record it, so nothing here has a default.

    Args:
        features: The model's input columns, in order. A category's one-hot column is `name=level`.
        mean: What is subtracted from each feature, or one number for all.
        scale: What each feature is then divided by, or one number for all.
        fill: The imputation rule. `forward`: the latest measurement, and the mean before the first. `forward_zero`:
            the same, but 0 before the first. `mean`. `zero`. The zeros are in the feature's original units.
    """

    features: list[str]
    mean: list[float] | float
    scale: list[float] | float
    fill: Fill

    @classmethod
    def from_mapping(cls, arguments: Mapping[str, Any]) -> Self:
        """Create a preparation from its arguments. `mean` and `scale` may be arrays, or dicts or Series by feature."""
        if arguments.keys() != {"features", "mean", "scale", "fill"} or arguments["fill"] not in get_args(Fill):
            raise FitlightError(
                f"preparation needs features, mean, scale and fill, which is {' or '.join(get_args(Fill))}; "
                f"got the keys {list(arguments)} and fill={arguments.get('fill')!r}"
            )
        names = [str(name) for name in arguments["features"]]
        return cls(
            features=names,
            mean=_order_by_feature(arguments["mean"], names),
            scale=_order_by_feature(arguments["scale"], names),
            fill=arguments["fill"],
        )

    def to_scaling(self) -> Scaling:
        """Validate the preparation, and return the equivalent `Scaling`."""
        feature_count = len(self.features)
        mean = tuple(map(float, self.mean if isinstance(self.mean, list) else [self.mean] * feature_count))
        scale = tuple(map(float, self.scale if isinstance(self.scale, list) else [self.scale] * feature_count))
        if not (len(set(self.features)) == feature_count == len(mean) == len(scale)):
            raise FitlightError(
                f"the preparation needs distinct features, each with a mean and a scale, but has {feature_count} "
                f"features ({len(set(self.features))} distinct), {len(mean)} means and {len(scale)} scales"
            )
        if not np.isfinite([mean, scale]).all() or 0 in scale:
            raise FitlightError(
                "the preparation's means and scales must be finite, and its scales not 0; "
                f"got mean={self.mean!s:.80} and scale={self.scale!s:.80}"
            )
        gap = tuple(
            _scale_value(0, *moments) if "zero" in self.fill else 0.0 for moments in zip(mean, scale, strict=True)
        )
        return Scaling(mean, scale, (0.0,) * feature_count, ("forward" in self.fill,) * feature_count, gap)


def _order_by_feature(numbers: Any, names: list[str]) -> list[float] | float:
    """Convert a scalar or an array to floats, or a dict or pandas Series to a list in the order of `names`."""
    try:
        return np.asarray([numbers[name] for name in names] if hasattr(numbers, "keys") else numbers, float).tolist()
    except KeyError as error:
        raise FitlightError(f"the preparation has no mean or no scale for {error.args[0]}") from error


def _scale_value(value: float, mean: float, scale: float) -> float:
    """Scale `value` in float32, so that an imputed gap is bitwise equal to a measurement of the same value."""
    return float((np.float32(value) - np.float32(mean)) / np.float32(scale))
