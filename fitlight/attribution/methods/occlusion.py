"""The occlusion methods, which measure the change of the prediction when one measurement is replaced."""

import torch
from torch import Tensor

from fitlight.attribution.draws import draw_stratified
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost
from fitlight.attribution.methods.bases import BackgroundMethod, PerturbationMethod


def compute_occlusion_scores(forward: ForwardPass, replacements: Tensor) -> Tensor:
    """Return the mean absolute change of the prediction, shaped [series, time, feature, output].

    `replacements` holds the counterfactual values, shaped [series, time, draw, feature].
    """
    draw_count, feature_count = replacements.shape[2:]
    singletons = torch.eye(feature_count, dtype=torch.bool, device=replacements.device)

    def compute_change(entries: Indices) -> Tensor:
        values = forward.replace_values(entries, replacements[entries.rows], singletons[entries.device_items, None])
        return (forward.predict_step(entries, values) - forward.prediction[entries.rows][:, None]).abs().mean(1)

    table = forward.create_table(feature_count, forward.prediction.shape[2])
    return forward.fill_table(table, forward.perturbable, compute_change, EntryCost(draw_count))


class OcclusionMethod(BackgroundMethod):
    """The absolute change of the prediction when a measurement is replaced by the feature's previous value.

    After Zeiler and Fergus, "Visualizing and understanding convolutional networks", ECCV 2014.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.Occlusion(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "occlusion"
    parallel = compared_by_default = True

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        return {"scores": compute_occlusion_scores(forward, forward.previous_values[:, :, None])}


class FOMethod(PerturbationMethod):
    """Feature occlusion: the mean absolute change under uniform noise within three standard deviations of the mean.

    A baseline of Tonekaboni et al., NeurIPS 2020, who take it from Suresh et al., MLHC 2017.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.FO(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "fo"

    def compute_replacements(self, levels: Tensor) -> Tensor:
        """Return the quantiles of the replacement distribution at [..., feature] `levels` in [0, 1)."""
        return self.statistics.quantise_values(self.background.unstandardise_values(6 * levels - 3))

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        series_count, step_count, feature_count = forward.x.shape
        levels = draw_stratified(self.seed, range(step_count), self.n_samples, feature_count)
        replacements = self.compute_replacements(levels).to(forward.x).expand(series_count, -1, -1, -1)
        return {"scores": compute_occlusion_scores(forward, replacements)}


class AFOMethod(FOMethod):
    """Augmented feature occlusion: like `FO`, but with draws from the feature's measurements in the background.

    Tonekaboni et al., NeurIPS 2020.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.AFO(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "afo"

    def compute_replacements(self, levels: Tensor) -> Tensor:
        return self.background.get_quantiles(levels)
