"""The in-memory result of a scoring explainer."""

from typing import Any

import torch
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.reporting.result import Result


class Explanation(Result):
    """A `Result` in memory, whose main arrays are also available as tensor attributes of the same names.

    Steps past the end of a series are NaN. An optional attribute is None if the method does not compute it.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)
        >>> def model(x):
        ...     return x[:, -1, 0]
        >>> generator = fitlight.fit_generator(x, measured="all", kind="mean")
        >>> explainer = fitlight.FIT(model, generator, task="binary", output="logits")
        >>> explanation = explainer.explain(x, measured="all")
        >>> explanation.direction.shape, explanation.feature
        (torch.Size([8, 6, 3, 1]), ['x0', 'x1', 'x2'])
    """

    scores: Tensor
    """[series, time, feature]: the importance, in nats for FIT. It is 0 for unmeasured values and for context."""
    prediction: Tensor
    """[series, time, output]: the model's probabilities, or its values for regression."""
    shift: Tensor
    """[series, time]: KL(this step's prediction ‖ the previous step's). It is 0 at the first step."""
    values: Tensor
    """[series, time, feature]: the input, in its original units if they are known. Unmeasured values are NaN."""
    length: Tensor
    """[series]: the number of steps."""
    direction: Tensor | None
    """[series, time, feature, output]: for FIT, how far a measurement moves the prediction from the expected one."""
    expected_prediction: Tensor | None
    """[series, time, output]: for FIT, the prediction that is expected before the step is observed."""
    lag_scores: Tensor | None
    """[series, time, feature, lag]: for methods with a horizon, the score for the prediction `lag` steps later."""
    smallest_set: Tensor | None
    """[series, time, feature]: 1 for the smallest set of features that explains `share` of the step, else 0."""
    output_scores: Tensor | None
    """[series, time, feature, output]: with several labels or targets, the contribution of each to `scores`."""
    subset_scores: Tensor | None
    """[series, time, subset]: the joint score of each of the `subsets`."""
    signed_scores: Tensor | None
    """[series, time, feature, output]: for a signed method with several outputs, the scores of each output."""
    error: Tensor | None
    """[series, time]: with adaptive draws, the estimated sampling error of a step's scores, in nats."""
    attrs: dict[str, Any]
    """The method, settings and provenance of the result, as in the scores file's attributes."""

    def __getattr__(self, name: str) -> Any:
        if name in Explanation.__annotations__ and "arrays" in vars(self):
            return self.arrays.get(name)
        return super().__getattr__(name)

    def __getitem__(self, name: str) -> Any:
        if not self._can_display():
            raise FitlightError(
                f"cannot read {name!r} from a result of Monitor.update, which has no time axis: "
                "read its tensor attributes, or call `explain`"
            )
        return super().__getitem__(name)

    @property
    def feature(self) -> list[str]:
        """The names of the features."""
        return self.schema.names

    @property
    def context(self) -> list[int]:
        """The indices of the features that were held as observed."""
        return self.schema.context

    @property
    def subset(self) -> list[str] | None:
        """The names of the subsets, or None if there are none."""
        return self.arrays.get("subset")

    @property
    def others(self) -> dict[str, Any]:
        """The remaining arrays, by their names in the scores file: ids, labels, and the attributions of `Why`."""
        return {name: self.arrays[name] for name in self.arrays.keys() - {*Explanation.__annotations__, "subset"}}

    def to(self, device: torch.device | str) -> "Explanation":
        """Return this result with its tensors on `device`."""
        arrays = {name: array.to(device) if isinstance(array, Tensor) else array for name, array in self.arrays.items()}
        return Explanation(arrays, self.attrs)

    def _can_display(self) -> bool:
        """Return whether the arrays have series and time axes. Those of `Monitor.update` do not."""
        return self.scores.ndim == 3
