"""The batch of time series that all layers share, and the validation of a user's arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fitlight.core.errors import FitlightError

Array = Tensor | np.ndarray
Measured = Array | Literal["all"]


@dataclass
class Series:
    """A batch, padded to its longest series. Past a series' length, `values` is 0 and `measured` is false."""

    values: Tensor
    """[series, time, feature]: the model's input, scaled and imputed."""
    measured: Tensor
    """[series, time, feature], boolean: the observation mask."""
    lengths: Tensor
    """[series]."""
    ids: list[str] | None = None
    rows: Tensor | None = None
    """[series]: each series' row index in its data set."""
    raw: Tensor | None = None
    """[series, time, feature]: the input in its original units."""
    labels: Tensor | None = None
    """[series, time, output]: NaN where unknown, one-hot for classes."""
    truth: Tensor | None = None
    truth_active: Tensor | None = None
    start_times: list[str] | None = None
    patients: Tensor | None = None
    """[series]: the index of each series' patient."""

    @property
    def valid(self) -> Tensor:
        """[series, time]: true before each series' end."""
        return torch.arange(self.values.shape[1], device=self.values.device) < self.lengths[:, None]

    @property
    def last_step_mask(self) -> Tensor:
        """[series, time]: true at each series' last step."""
        return torch.arange(self.values.shape[1], device=self.values.device) == self.lengths[:, None] - 1

    def select_rows(self, rows: Tensor) -> Self:
        """Return the values, mask and lengths of the series in `rows`, truncated to the longest of them."""
        max_length = int(self.lengths[rows].max())
        return type(self)(self.values[rows, :max_length], self.measured[rows, :max_length], self.lengths[rows])

    @classmethod
    def concatenate_batches(cls, batches: Sequence["Series"]) -> Self:
        """Return the values, masks and lengths of `batches` as one batch, padded to the longest series."""
        values = pad_sequence([row for batch in batches for row in batch.values], batch_first=True)
        measured = pad_sequence([row for batch in batches for row in batch.measured], batch_first=True)
        return cls(values, measured, torch.cat([batch.lengths for batch in batches]))

    def to(self, device: torch.device | str) -> Self:
        """Return a copy with all tensors on `device`."""
        tensors: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **tensors)

    @classmethod
    def from_arrays(cls, x: Array, measured: Measured, lengths: Any = None, first_index: int = 0) -> Self:
        """Validate a user's arrays, and return them as a batch. Error messages number series from `first_index`."""
        values = as_tensor(x)
        lengths = validate_lengths(values.shape, lengths).to(values.device)
        if isinstance(measured, str) and measured == "all":
            measured = torch.ones_like(values, dtype=torch.bool)
        if not isinstance(measured, Array):
            raise FitlightError(f'measured must be a boolean array shaped like x, or "all", not {measured!r:.40}')
        mask = as_tensor(measured).to(values.device)
        if mask.shape != values.shape or mask.dtype != torch.bool:
            raise FitlightError(
                f"measured must be boolean and shaped like x, {list(values.shape)}, "
                f"but is {mask.dtype} of shape {list(mask.shape)}"
            )
        valid = cls(values, mask, lengths).valid[..., None]
        series = cls((values if values.is_floating_point() else values.float()).where(valid, 0), mask & valid, lengths)
        if not series.values.isfinite().all():
            row, step, feature = (~series.values.isfinite()).nonzero()[0].tolist()
            raise FitlightError(
                f"the model's input is {values[row, step, feature]} at series {first_index + row}, step {step}, "
                f"feature {feature}: impute the gaps as the model expects, and mark them in `measured`. "
                "An Adapter can put NaN back"
            )
        return series

    @classmethod
    def from_batch(cls, batch: Any) -> Self:
        """Convert a DataLoader's batch: a `Series`, a dict of its fields, or `(x, measured[, lengths])`."""
        if isinstance(batch, cls):
            return batch
        if isinstance(batch, list | tuple) and len(batch) in (2, 3):
            return cls.from_arrays(*batch)
        if isinstance(batch, Mapping) and {"values", "measured"} <= batch.keys():
            series = cls.from_arrays(batch["values"], batch["measured"], batch.get("lengths"))
            metadata = {field.name: batch[field.name] for field in fields(cls)[3:] if field.name in batch}
            if "ids" in metadata:
                metadata["ids"] = [str(item.item() if isinstance(item, Tensor) else item) for item in metadata["ids"]]
            return replace(series, **metadata)
        raise FitlightError(
            'a batch must be (x, measured), (x, measured, lengths) or a dict with "values", "measured"; '
            f"got a {type(batch).__name__}"
        )


def require_measured(measured: Measured | None) -> Measured:
    """Return `measured`, which is required with a tensor: only a data set has its own observation mask."""
    if measured is None:
        raise TypeError('with a tensor, the argument `measured` is required: booleans shaped like x, or "all"')
    return measured


def validate_lengths(shape: Sequence[int], lengths: Any) -> Tensor:
    """Return `lengths` as a [series] integer tensor for an x of this `shape`. By default every series is full."""
    if len(shape) != 3 or 0 in shape:
        raise FitlightError(f"x must be [series, time, feature] and not empty, but has shape {list(shape)}")
    series_count, step_count, _ = shape
    if lengths is None:
        return torch.full((series_count,), step_count)
    tensor = as_tensor(lengths)
    if tensor.shape != (series_count,) or ((tensor < 1) | (tensor > step_count) | (tensor % 1 != 0)).any():
        raise FitlightError(
            f"lengths must hold an integer from 1 to {step_count} for each of the {series_count} series, "
            f"got {tensor.tolist()!s:.80}"
        )
    return tensor.long()


def as_tensor(array: Any) -> Tensor:
    """Return `array` as a detached tensor. An array's float64 is kept, and its other floats become float32."""
    if isinstance(array, Tensor):
        return array.detach()
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def append_mask(x: Tensor, measured: Tensor) -> Tensor:
    """Return the input of a model that takes the mask: `x`, followed on the feature axis by `measured` as 0 or 1."""
    return torch.cat([x, measured.to(x.dtype)], -1)
