"""Heatmaps of features against time, with their colour scales."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, FuncNorm, LinearSegmentedColormap
from matplotlib.image import AxesImage

from fitlight.reporting.plots.style import MISSING_COLOUR, shorten_labels
from fitlight.reporting.text.tables import escape_unprintable

# The two colormaps share no hue, so that a negative score is never read as a falling risk.
IMPORTANCE_COLORMAP = LinearSegmentedColormap.from_list(
    "importance", ["#1b7837", "#a6dba0", "white", "#b18cc9", "#40004b"]
)
DIRECTION_COLORMAP = LinearSegmentedColormap.from_list(
    "direction", ["#124984", "#7fb8d9", "white", "#f4977a", "#a50f15"]
)
MAX_COLUMNS = 100
"""The maximum number of heatmap columns. In the narrowest heatmap, each is then nearly two pixels wide."""
MAX_FEATURE_ROWS = 60
"""The maximum number of features in a figure."""


def create_sqrt_norm(cells: np.ndarray) -> FuncNorm:
    """Return a signed square-root normalisation, symmetric about 0, which keeps small values visible."""
    limit = float(np.abs(cells[~np.isnan(cells)]).max(initial=0)) or 1.0
    return FuncNorm((lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)), -limit, limit)


def draw_heatmap(axes: Axes, cells: np.ndarray, step_size: float, colormap: Colormap, origin: float = 0) -> AxesImage:
    """Draw `cells`, shaped [time, feature], with NaN in grey and the first step centred on `origin`."""
    extent = (origin - step_size / 2, origin + (len(cells) - 0.5) * step_size, cells.shape[1] - 0.5, -0.5)
    image = axes.imshow(
        downsample_steps(cells).T,
        colormap.with_extremes(bad=MISSING_COLOUR),
        create_sqrt_norm(cells),
        aspect="auto",
        interpolation="nearest",
        extent=extent,
    )
    axes.hlines(np.arange(1, cells.shape[1]) - 0.5, *extent[:2], color="white", linewidth=0.8)
    axes.locator_params("x", steps=[1, 2, 5, 10])
    axes.spines[:].set_visible(False)  # The spines would cover the first column.
    return image


def downsample_steps(cells: np.ndarray) -> np.ndarray:
    """Pool [time, feature] `cells` to at most `MAX_COLUMNS` steps by largest magnitude, so that no spike is lost."""
    if len(cells) <= MAX_COLUMNS:
        return cells
    windows = np.split(cells, np.linspace(0, len(cells), MAX_COLUMNS + 1)[1:-1].round().astype(int))
    return np.stack(
        [window[np.nan_to_num(np.abs(window), nan=-1).argmax(0), np.arange(window.shape[1])] for window in windows]
    )


def draw_colour_bar(mappable: ScalarMappable, axes: Axes, label: str) -> None:
    """Draw the colour scale of `mappable` horizontally in `axes`."""
    limit = mappable.get_clim()[1]
    bar = axes.figure.colorbar(mappable, axes, ticks=[-limit, 0, limit], orientation="horizontal")
    bar.set_ticklabels([f"{-limit:+.2g}", "0", f"{limit:+.2g}"], fontsize=9)
    bar.set_label(label, fontsize=9, labelpad=1)


def set_row_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Set the y tick labels of rows 0, 1, ... to `labels`, escaped and shortened."""
    axes.set_yticks(range(len(labels)), shorten_labels([*map(escape_unprintable, labels)]))
    axes.tick_params(axis="y", length=0)
