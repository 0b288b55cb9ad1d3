"""A fixed-width, top-down figure layout. All sizes are in inches.

Matplotlib's automatic layouts would take most of the rendering time.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unicodedata import east_asian_width

from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from fitlight.core.schema import Schema
from fitlight.reporting.plots.style import INCREASE_COLOUR, StyledFigure, shorten_labels, use_style
from fitlight.reporting.text.tables import escape_unprintable

FIGURE_WIDTH_INCHES = 8.8
"""The figure width, which fits beside TensorBoard's settings in a window of 1,280 pixels."""
LINE_HEIGHT_INCHES = 0.18
CHARACTER_WIDTH_INCHES = 0.078
"""Slightly more than the mean width of a character in a paragraph."""


def estimate_text_width(text: str) -> float:
    """Return the approximate width of `text`, in lower-case Latin characters."""
    return sum(1.8 if east_asian_width(char) in "WF" else 1.22 if char.isupper() else 1 for char in text)


def compute_label_margin(labels: Iterable[str]) -> float:
    """Return the left margin that fits these row labels."""
    return 0.25 + 0.92 * CHARACTER_WIDTH_INCHES * max(6, *map(estimate_text_width, shorten_labels(list(labels))))


class Layout:
    """A figure under construction. Positions are offsets from its top edge until `finish_figure` sets its height."""

    def __init__(self) -> None:
        self._figure = StyledFigure((FIGURE_WIDTH_INCHES, 1), layout="none")  # type: ignore[arg-type]
        self._offset = 0.1
        self._axes: list[tuple[Axes, Bbox]] = []
        self._texts: list[tuple[float, float, str, dict[str, Any]]] = []

    def add_paragraph(self, text: str, left: float = 0.15, above: float = 0, **font: Any) -> None:
        """Append a paragraph, wrapped to the figure width."""
        text = escape_unprintable(text)
        self._offset += above
        weight_factor = 1.13 if font.get("weight") else 1
        line_width = (
            (FIGURE_WIDTH_INCHES - left - 0.1) / CHARACTER_WIDTH_INCHES / weight_factor * 10 / font.get("size", 10)
        )
        lines = textwrap.wrap(text, int(line_width * len(text) / max(estimate_text_width(text), 1)))
        self._texts.append((left, self._offset, "\n".join(lines), font))
        self._offset += LINE_HEIGHT_INCHES * len(lines) + 0.05

    def add_axes_row(
        self, height: float, spans: Sequence[tuple[float, float]], above: float = 0.4, below: float = 0.3
    ) -> list[Axes]:
        """Append a row of axes, one for each (left, right) pair in `spans`, and return them."""
        self._offset += above + height
        row = [self._figure.add_axes((0, 0, 1, 1)) for _ in spans]
        self._axes += [
            (axes, Bbox.from_extents(left, -self._offset, right, height - self._offset))
            for axes, (left, right) in zip(row, spans, strict=True)
        ]
        self._offset += below
        return row

    def finish_figure(self) -> StyledFigure:
        """Set the figure's height, position its axes and paragraphs, and return it."""
        height = self._offset + 0.1
        self._figure.set_figheight(height)
        for axes, box in self._axes:
            axes.set_position(
                (
                    box.x0 / FIGURE_WIDTH_INCHES,
                    1 + box.y0 / height,
                    box.width / FIGURE_WIDTH_INCHES,
                    box.height / height,
                )
            )
        for left, offset, text, font in self._texts:
            self._figure.text(left / FIGURE_WIDTH_INCHES, 1 - offset / height, text, va="top", linespacing=1.25, **font)
        return self._figure


def compute_column_spans(count: int, left: float, gap: float = 0.25) -> list[tuple[float, float]]:
    """Return the (left, right) edges of `count` equally wide panels in one row."""
    stride = (FIGURE_WIDTH_INCHES - 0.2 - left + gap) / count
    return [(left + index * stride, left + (index + 1) * stride - gap) for index in range(count)]


@contextmanager
def create_titled_layout(title: str, schema: Schema, warnings: Sequence[str] = ()) -> Iterator[Layout]:
    """Yield a layout that starts with `title` and `warnings`, with fonts that cover the names and units of `schema`."""
    with use_style(
        [title, *schema.names, *schema.outputs, schema.time_unit, *(feature.unit for feature in schema.features)]
    ):
        layout = Layout()
        layout.add_paragraph(title, weight="bold")
        for warning in warnings:
            layout.add_paragraph(warning, color=INCREASE_COLOUR)
        yield layout
