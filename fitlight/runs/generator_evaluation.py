"""Evaluation of a generator: per-feature skill and calibration, and forecast plots."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fitlight.core.background import select_spaced_rows
from fitlight.core.errors import FitlightError
from fitlight.core.schema import Columns, Schema
from fitlight.core.series import Array, Measured, Series, require_measured
from fitlight.data.cohort import Cohort
from fitlight.data.module import InMemoryDataModule, SeriesDataModule, Split
from fitlight.evaluation.forecasts import Marginals
from fitlight.lightning.generator import Generator
from fitlight.nn.forecasters import Forecaster, RandomWalk
from fitlight.reporting.text.tables import format_metric, format_table
from fitlight.results.selection import find_features
from fitlight.results.time_axis import TimeAxis
from fitlight.workflows.datasets import reject_tensor_arguments

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_EVALUATED_SERIES = 1000
MAX_DECODED_ROWS = 4096
"""The maximum number of hidden states per forward call of the forecaster."""
DEFAULT_PLOTTED_FEATURES = 4


class GeneratorReport:
    """The result of `judge_generator`. It prints as a table.

    Args:
        generator: A `Generator` or a `Forecaster`.
        data: The data set, prepared as the generator's training data was.
        split: The split to evaluate on.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(40, 6, 2)
        >>> report = fitlight.judge_generator(fitlight.fit_generator(x, measured="all", kind="mean"), x, measured="all")
        >>> report.to_frame().columns.tolist()
        ['measurements', 'skill', 'within_50', 'within_90', 'above_median']
    """

    def __init__(self, generator: Generator | Forecaster, data: SeriesDataModule, split: Split) -> None:
        self.forecaster: Forecaster = copy.deepcopy(_get_forecaster(generator)).double().eval().cpu()
        self.data = data
        rows = data.get_rows(split)
        self.rows = rows[select_spaced_rows(len(rows), MAX_EVALUATED_SERIES)]
        self.title = f"The generator on {len(self.rows):,} series" + (
            "" if split == "all" else f" of the {split} split"
        )
        warning = generator.warning() if isinstance(generator, Generator) else None
        self.warnings = [f"Warning: {warning}"] if warning else []
        self.columns = self._compute_columns()

    @torch.no_grad()
    def _compute_columns(self) -> dict[str, np.ndarray]:
        """Return the table's columns by name, each shaped [dynamic feature]."""
        statistics = self.forecaster.statistics
        dynamic = statistics.dynamic
        sums = torch.zeros(len(dynamic), 6, dtype=torch.float64)
        for start in range(0, len(self.rows), self.data.batch_size):
            batch = self.data.cohort.get_batch(self.rows[start : start + self.data.batch_size], self.data.scaling)
            measured = batch.measured[..., dynamic]
            values = batch.values[..., dynamic][measured].double()
            marginals = _compute_marginals(self.forecaster, batch, measured)
            cdf = marginals.compute_cdf(values)
            terms = [
                torch.ones_like(values),
                marginals.compute_crps(values),
                _compute_marginals(RandomWalk(statistics), batch, measured).compute_crps(values),
                (cdf - 0.5).abs() < 0.25,
                (cdf - 0.5).abs() < 0.45,
                cdf > 0.5,
            ]
            sums.index_add_(0, measured.nonzero()[:, 2], torch.stack(terms, 1))
        measurement_count, crps, random_walk_crps = sums.T[:3]
        has_intervals = torch.tensor([not (statistics.levels[index] or self.forecaster.is_point) for index in dynamic])
        within_50, within_90, above_median = (sums.T[3:] / measurement_count).where(has_intervals, torch.nan).numpy()
        return {
            "feature": np.array(self.data.cohort.schema.names, object)[dynamic],
            "measurements": measurement_count.long().numpy(),
            "skill": (1 - crps / random_walk_crps).numpy(),
            "within_50": within_50,
            "within_90": within_90,
            "above_median": above_median,
        }

    def to_frame(self) -> "pd.DataFrame":
        """Return a table with one row per feature.

        `skill` is 1 minus the ratio of the generator's CRPS to a random walk's. The last three columns are the
        fractions of the measurements within the central 50% and 90% intervals, and above the median.
        """
        import pandas as pd

        return pd.DataFrame(self.columns).set_index("feature")

    def plot(self) -> "Figure":
        """Return a figure of each feature's skill and calibration."""
        from fitlight.reporting.plots.generator import plot_generator_quality

        return plot_generator_quality(self.title, self.data.cohort.schema, self.columns, self.warnings)

    @torch.no_grad()
    def plot_forecast(self, series: str | int | None = None, features: Columns | str | None = None) -> "Figure":
        """Return a figure of one series' measurements and their forecasts.

        Args:
            series: The series' id. By default the first evaluated series.
            features: The features to plot. By default the four with the most measurements in that series.
        """
        from fitlight.reporting.plots.generator import Forecast, plot_forecasts

        cohort = self.data.cohort
        batch = cohort.get_batch(self.rows[:1] if series is None else cohort.find_rows(series), self.data.scaling)
        assert batch.raw is not None
        assert batch.ids
        dynamic = self.forecaster.statistics.dynamic
        most_measured = sorted(dynamic, key=lambda index: -int(batch.measured[0, :, index].sum()))
        forecasts = []
        for index in (
            most_measured[:DEFAULT_PLOTTED_FEATURES] if features is None else find_features(cohort.schema, features)
        ):
            if index not in dynamic:
                raise FitlightError(f"{cohort.schema.names[index]} is context, which is never forecast")
            marginals = _compute_marginals(
                self.forecaster, batch, batch.valid[..., None] & (torch.tensor(dynamic) == index)
            )
            quantiles = torch.stack(
                [marginals.compute_quantile(level) for level in (0.05, 0.25, 0.5, 0.75, 0.95)]
            ).numpy()
            forecasts.append(
                Forecast(
                    cohort.schema.features[index],
                    batch.raw[0, :, index].numpy(),
                    self.data.scaling.unscale_values(quantiles, index),
                )
            )
        time_axis = TimeAxis(cohort.schema, batch.start_times[0] if batch.start_times else None)
        return plot_forecasts(f"Series {batch.ids[0]}, by the generator", time_axis, forecasts, self.warnings)

    def to_tensorboard(self, folder: str | Path) -> None:
        """Write both figures to the TensorBoard log directory `folder`."""
        from fitlight.reporting.plots.tensorboard_export import write_figures

        figures = {"generator/skill and calibration": self.plot(), "generator/forecast": self.plot_forecast()}
        write_figures(Path(folder), figures.items(), self.data.source_files)

    def __repr__(self) -> str:
        rows = [
            [name, f"{count:,}", *map(format_metric, metrics)]
            for name, count, *metrics in zip(*self.columns.values(), strict=True)
        ]
        return "\n\n".join([f"{self.title}:", *self.warnings, format_table(list(self.columns), rows)])


def _get_forecaster(generator: Generator | Forecaster) -> Forecaster:
    return generator.forecaster if isinstance(generator, Generator) else generator


def _compute_marginals(forecaster: Forecaster, batch: Series, cell_mask: Tensor) -> Marginals:
    """Return the forecast marginals of the cells that `cell_mask` [series, time, dynamic feature] selects."""
    hidden = forecaster.encode(batch.values.double(), batch.measured).flatten(0, 1)
    chunks = [
        Marginals.from_gaussians(forecaster(states), mask)
        for states, mask in zip(
            hidden.split(MAX_DECODED_ROWS), cell_mask.flatten(0, 1).split(MAX_DECODED_ROWS), strict=True
        )
    ]
    return Marginals(*map(torch.cat, zip(*chunks, strict=True)))


def judge_generator(
    generator: Generator | Forecaster,
    x: Array | SeriesDataModule,
    *,
    measured: Measured | None = None,
    lengths: Array | Sequence[int] | None = None,
    split: Split | None = None,
) -> GeneratorReport:
    """Measure a generator's skill and calibration for each feature, on up to 1,000 series.

    Args:
        generator: A `Generator` from `fit_generator` or `load_generator`, or a custom `Forecaster`.
        x: A data set from `read_table`. Or imputed series that were not used in training, shaped
            [series, time, feature].
        measured: The observation mask: booleans shaped like `x`, or `"all"`. It is required for tensors.
        lengths: For tensors, the number of steps of each series, if they differ.
        split: For a data set, the split to evaluate on. By default `test` for the generator's training data, and all
            series for any other data.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(240, 6, 2)
        >>> generator = fitlight.fit_generator(x[:200], measured="all", max_epochs=3, hidden_size=8)
        >>> report = fitlight.judge_generator(generator, x[200:], measured="all")
        >>> bool((report.to_frame()["skill"] > 0).all())
        True
    """
    names = _get_forecaster(generator).statistics.names
    if isinstance(x, SeriesDataModule):
        reject_tensor_arguments(measured=measured, lengths=lengths)
        trained_on = generator.trained_on if isinstance(generator, Generator) else None
        data = x.prepare_for(trained_on) if trained_on and not trained_on.is_from_tensors else x
    else:
        series = Series.from_arrays(x, require_measured(measured), lengths)
        data = InMemoryDataModule(
            Cohort.from_series(series, Schema.from_columns(series.values.shape[2], names)), val_share=0, test_share=0
        )
    if len(data.cohort.schema.names) != len(names):
        raise FitlightError(
            f"the data has {len(data.cohort.schema.names)} features, but the generator has {len(names)}"
        )
    return GeneratorReport(generator, data, split or data.split or "all")
