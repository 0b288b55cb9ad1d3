"""The public `Background`, which accepts tensors or a data set."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fitlight.core.background import BackgroundSample
from fitlight.core.schema import Columns
from fitlight.core.series import Array, Measured, require_measured
from fitlight.workflows.datasets import is_dataset, reject_tensor_arguments

if TYPE_CHECKING:
    from fitlight.data.module import SeriesDataModule


class Background(BackgroundSample):
    """A sample of training series, from which a method takes the features' means, standard deviations and values.

    A thousand series are sufficient. All arguments after `x` apply to tensors only.

    Args:
        x: A data set from `read_table`, whose training split is used; or the model's imputed input, shaped
            [series, time, feature].
        measured: Required for tensors: the observation mask, as booleans shaped like x, or `"all"`.
        lengths: The number of steps of each series, if they differ.
        feature_names: The names of the columns of x.
        context: The static, mask or time-since columns of x, by index or name.
        categorical: The columns that hold codes, such as an embedding's. Counterfactuals only use codes found in x.
        fill_limit: The number of steps for which a measurement is forward-filled, or 0 if gaps hold a constant. By
            default it is inferred from x for each feature.
        typical: The values of `Why`'s typical patient, shaped [feature], on the scale of x. By default they are
            estimated from x.
        usual_rate: The fraction of steps at which each feature is usually measured, shaped [feature]. By default the
            fraction in x.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(50, 6, 2)
        >>> background = fitlight.Background(
        ...     x, measured="all", feature_names=["hr", "age"], context=["age"]
        ... )
        >>> background.statistics.dynamic
        [0]
    """

    def __init__(
        self,
        x: "Array | SeriesDataModule",
        *,
        measured: Measured | None = None,
        lengths: Array | Sequence[int] | None = None,
        feature_names: Sequence[str] | None = None,
        context: Columns = (),
        categorical: Columns = (),
        fill_limit: int | None = None,
        typical: Array | Sequence[float] | None = None,
        usual_rate: Array | Sequence[float] | None = None,
    ) -> None:
        tensor_arguments: dict[str, Any] = {
            "lengths": lengths,
            "feature_names": feature_names,
            "fill_limit": fill_limit,
            "typical": typical,
            "usual_rate": usual_rate,
        }
        if is_dataset(x):
            reject_tensor_arguments(
                measured=measured,
                **tensor_arguments,
                context=len(context) or None,
                categorical=len(categorical) or None,
            )
            self.trained_on = x.describe_training_data().mark_untrained()
            vars(self).update(vars(x.get_background(self.trained_on)))
        else:
            super().__init__(
                x, measured=require_measured(measured), context=context, categorical=categorical, **tensor_arguments
            )
