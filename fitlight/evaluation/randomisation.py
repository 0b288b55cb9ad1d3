"""Cascading randomisation (Adebayo et al., NeurIPS 2018; the paper's B.8): whether scores depend on the weights."""

import copy
from dataclasses import replace

import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

from fitlight.attribution.inference.inference_context import get_module, inference_context
from fitlight.attribution.scoring import ScoringMethod
from fitlight.core.errors import FitlightError
from fitlight.core.series import Series

MAX_RANDOMISED_SERIES = 100


def run_cascading_randomisation(method: ScoringMethod, batch: Series, seed: int = 0) -> dict[str, float]:
    """Randomise the layers cumulatively from the output back, and return a rank correlation for each, by name.

    The correlation is between the original scores and the new ones, over the measurements. A copy of the model is
    randomised: each parameter becomes Gaussian noise with the same root mean square.
    """
    original_scores = _compute_importance(method, batch)
    rng = torch.Generator().manual_seed(seed)
    correlations = {}
    model = copy.deepcopy(method.model)
    for name, parameters in _group_parameters_by_layer(replace(method, model=model), batch).items():
        for parameter in parameters:
            parameter.data.copy_(
                torch.randn(parameter.shape, generator=rng) * float(parameter.data.square().mean().sqrt())
            )
        scores = _compute_importance(replace(method, model=model), batch)
        correlations[name] = (
            float(spearmanr(original_scores, scores).statistic) if original_scores.std() and scores.std() else 0.0
        )
    return correlations


def _compute_importance(method: ScoringMethod, batch: Series) -> Tensor:
    """Return the unsigned scores of the measurements outside the context columns, shaped [measurement]."""
    scores = method.score_batch(batch, every_class=False)["scores"]
    scores[..., method.context_columns] = torch.nan
    values = scores[batch.measured & ~scores.isnan()].cpu()
    return values.abs() if method.signed else values


def _group_parameters_by_layer(method: ScoringMethod, batch: Series) -> dict[str, list[nn.Parameter]]:
    """Return each weight with its bias, in reverse order of execution.

    A recurrent layer has two groups: one for its hidden state, and one for its input.
    """
    model = get_module(method.model)
    if model is None or not list(model.parameters()):
        raise FitlightError(
            "the randomisation check needs a model that is an nn.Module with weights, "
            f"got {type(method.model).__name__}"
        )
    module_names = {module: name for name, module in model.named_modules()}
    executed = []
    hooks = [module.register_forward_hook(lambda module, *_: executed.append(module)) for module in module_names]
    with inference_context(model):
        zero = torch.tensor([0])
        _, forward = next(
            replace(method, compile=False, by_prefix=True).iterate_forward_passes(batch.select_rows(zero))
        )
        executed.clear()
        forward.cached_pass.run_from_step(zero, zero, forward.cached_pass.inputs[:, :1])
    for hook in hooks:
        hook.remove()
    layers: dict[str, list[nn.Parameter]] = {}
    for module in dict.fromkeys([*reversed(executed), *module_names]):
        for name, parameter in reversed(list(module.named_parameters(recurse=False))):
            suffix = name.replace("weight", "").replace("bias", "").strip("_")
            layers.setdefault(".".join(filter(None, [module_names[module], suffix])) or name, []).append(parameter)
    return layers
