"""The attributions that RETAIN's attention weights define."""

from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.methods.bases import BackgroundMethod, build_signed_arrays, get_target_indices
from fitlight.core.errors import FitlightError
from fitlight.nn.retain import RetainNetwork


class RetainAttentionMethod(BackgroundMethod):
    """Each measurement's contribution to the logit of its own step's prediction, by RETAIN's two attention weights.

    The model must be a `Retain`. Choi et al., NeurIPS 2016.

    Example:
        >>> import fitlight
        >>> from fitlight.data import State
        >>> data = State(n_series=20, n_steps=6)
        >>> x = next(data.batches("test")).values  # [series, time, feature]
        >>> model, background = fitlight.Retain.for_data(data), fitlight.Background(x, measured="all")
        >>> explainer = fitlight.RetainAttention(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([4, 6, 3])
    """

    name = model_role = "retain"
    signed = compared_by_default = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.model, RetainNetwork):
            raise FitlightError(
                f"{self.name} reads a Retain model's attention, so it explains no other black box, "
                f"got {type(self.original_model).__name__}"
            )

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        table = forward.create_table(forward.x.shape[2], forward.prediction.shape[2])
        steps, series = forward.batch.valid.T.nonzero().cpu().T
        for rows in forward.cached_pass.split_rows(steps):
            step = int(steps[rows.start])
            contributions = self.model.compute_contributions(forward.cached_pass.inputs[series[rows], : step + 1])
            table[series[rows], step] = contributions[:, self.statistics.dynamic].to(table)
        return build_signed_arrays(forward, table.take_along_dim(get_target_indices(forward)[:, :, None], 3))
