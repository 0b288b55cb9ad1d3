"""The public scoring methods. Each joins `Explainer` to a method, whose docstring it inherits."""

from fitlight.attribution.methods import (
    controls,
    deeplift,
    delayed,
    deltashap,
    dynamask,
    fit,
    forecast,
    gradients,
    lime,
    occlusion,
    retain,
    shapley,
    winit,
)
from fitlight.explainers.base import Explainer


class FIT(Explainer, fit.FITMethod): ...


class FITForecast(Explainer, forecast.FITForecastMethod): ...


class FITDelayed(Explainer, delayed.FITDelayedMethod): ...


class FITShapley(Explainer, shapley.FITShapleyMethod): ...


class AFO(Explainer, occlusion.AFOMethod): ...


class FO(Explainer, occlusion.FOMethod): ...


class DeepLift(Explainer, deeplift.DeepLiftMethod): ...


class DeepLiftOutsideRNN(Explainer, deeplift.DeepLiftOutsideRNNMethod): ...


class IntegratedGradients(Explainer, gradients.IntegratedGradientsMethod): ...


class RetainAttention(Explainer, retain.RetainAttentionMethod): ...


class LIME(Explainer, lime.LIMEMethod): ...


class GradientSHAP(Explainer, gradients.GradientSHAPMethod): ...


class Occlusion(Explainer, occlusion.OcclusionMethod): ...


class WinIT(Explainer, winit.WinITMethod): ...


class Dynamask(Explainer, dynamask.DynamaskMethod): ...


class DeltaSHAP(Explainer, deltashap.DeltaSHAPMethod): ...


class Random(Explainer, controls.RandomMethod): ...


class Change(Explainer, controls.ChangeMethod): ...


class Shift(Explainer, controls.ShiftMethod): ...


class Blind(Explainer, controls.BlindMethod): ...


METHODS: dict[str, type[Explainer]] = {method.name: method for method in Explainer.__subclasses__()}
"""The methods above, by their values of `--method`."""
