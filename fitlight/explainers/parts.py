"""The result of `Why.explain`."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from fitlight.core.schema import Schema
from fitlight.reporting.text.attribution import describe_attribution, format_terms_table
from fitlight.results.data import ResultData
from fitlight.results.interval_attribution import IntervalAttribution

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Parts(ResultData):
    """The additive attribution of a change in a prediction, from `before` to `after`.

    It satisfies completeness: `value`, `measuring` and `rest` sum to `after - before`.

    Example:
        >>> import torch, fitlight
        >>> def model(x):
        ...     return x[:, -1, 0] - 1
        >>> background = fitlight.Background(
        ...     torch.randn(50, 2, 2), measured="all", feature_names=["lactate", "hr"]
        ... )
        >>> why = fitlight.Why(model, background, task="binary", output="logits")
        >>> x = torch.tensor([[[0.0, 0.0], [3.0, 1.0]]])  # [series, time, feature]
        >>> parts = why.explain(x, measured="all", start=0, end=1)
        >>> print(parts.story(0))  # doctest: +NORMALIZE_WHITESPACE
        steps 0 to 1: risk 0.27 → 0.88. lactate 0 → 3 added 0.61.
        Had it stayed, the risk would be 0.27.
    """

    value: Tensor
    """[series, time, feature, output]: each new value's contribution to `after`. It is 0 outside the interval."""
    measuring: Tensor
    """[series, time, feature, output]: the contribution of measuring more or less often than the usual `rate`."""
    rest: Tensor
    """[series, output]: the contribution of earlier values and of elapsed time."""
    before: Tensor
    """[series, output]: the baseline prediction, which is the one at `start` or that of a typical patient."""
    after: Tensor
    """[series, output]: the prediction at `end`."""
    named: Tensor
    """[series, feature, output]: the main causes. 1 flags a feature's `value`, 2 its `measuring`, and 3 both."""
    held: Tensor
    """[series, output]: the model's counterfactual prediction at `end`, without the main causes."""
    start: Tensor
    """[series]: the step of `before`, or -1 if the baseline is a typical patient."""
    end: Tensor
    """[series]: the step of `after`."""
    values: Tensor
    """[series, time, feature]: the inputs, in the units that stories print. Unmeasured values are NaN."""
    rate: Tensor
    """[feature]: the usual fraction of steps that have a measurement."""

    name = "this result of Why"

    def __init__(self, arrays: dict[str, Any], schema: Schema) -> None:
        super().__init__(arrays, {"method": "why"})
        self.schema = schema
        """The feature names, units and step length that stories use."""

    def __getattr__(self, name: str) -> Tensor:
        if name in Parts.__annotations__ and "arrays" in vars(self):
            return self.arrays[name]
        raise AttributeError(f"Parts has no attribute {name!r}")

    @property
    def start_times(self) -> list[str] | None:
        """The time of step 0 of each series, or None if the data has no times."""
        return self.arrays.get("start_time")

    def get_attribution(self, series: int | str = 0, output: int | None = None) -> IntervalAttribution:
        """Return the attribution of one series and one output. The arguments are those of `story`."""
        row = self.find_rows([series])[0] if isinstance(series, str) else series
        output = int(abs(self["after"][row] - self["before"][row]).argmax()) if output is None else output
        value = self["value"][row, ..., output]
        measuring = self["measuring"][row, ..., output]
        start = int(self["start"][row])
        return IntervalAttribution(
            self.schema,
            self.get_time_axis(self.ids[row]),
            output,
            None if start < 0 else start,
            int(self["end"][row]),
            **{name: self[name][row, output].item() for name in ("before", "after", "rest", "held")},
            value=value.sum(0),
            measuring=measuring.sum(0),
            named=self["named"][row, :, output],
            value_by_step=value,
            measuring_by_step=measuring,
            values=self["values"][row],
            rate=self["rate"],
        )

    def story(self, series: int | str = 0, output: int | None = None) -> str:
        """Describe the change, its main causes, and what the model predicts without them.

        Args:
            series: The index of a series, or its id as a string.
            output: The index of an output. By default the one whose prediction changed most.
        """
        return describe_attribution(self.get_attribution(series, output))

    def table(self, series: int | str = 0, output: int | None = None, top: int = 10) -> str:
        """Return a Markdown table of the largest contributions and the sum of the others.

        Args:
            series: The index of a series, or its id as a string.
            output: The index of an output. By default the one whose prediction changed most.
            top: The maximum number of contributions that are listed individually.
        """
        return format_terms_table(self.get_attribution(series, output), top)

    def plot(self, series: int | str = 0, output: int | None = None, top: int = 10) -> "Figure":
        """Plot the contributions as a waterfall chart. The arguments are those of `table`."""
        from fitlight.reporting.plots.waterfall import plot_waterfall  # matplotlib is slow to import

        return plot_waterfall(self.get_attribution(series, output), top)
