"""The style shared by all figures: colours, fonts, label formatting and export settings."""

import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec
from os.path import commonprefix
from pathlib import Path
from typing import Any

from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure

from fitlight.core.schema import Feature

MISSING_COLOUR = "#e2e2e2"
PRIMARY_COLOUR = "#1f3b57"
CAPTION_COLOUR = "#55626e"
INCREASE_COLOUR = "#c0392b"
"""The red of a rising prediction, and of warnings."""
DECREASE_COLOUR = "#2166ac"
RC_PARAMS: Any = {
    "text.parse_math": False,  # A $ in a name or an id must not start a formula.
    "text.usetex": False,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # Automatic title positioning would measure every label again.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
    "figure.dpi": 100,
    "pdf.fonttype": 42,  # TrueType, so that the text can be searched and edited.
    "ps.fonttype": 42,
}


class StyledFigure(Figure):
    """A figure that is always saved with `RC_PARAMS`, and that a notebook displays without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with rc_context(RC_PARAMS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def use_style(texts: Iterable[str] = ()) -> AbstractContextManager[None]:
    """Return a context that applies `RC_PARAMS`, with fonts that cover the characters of the user's `texts`."""
    non_latin = frozenset("".join(texts)) - frozenset(map(chr, range(0x250)))
    return rc_context({**RC_PARAMS, "font.family": _find_font_families(non_latin)})


@cache
def _find_font_families(characters: frozenset[str]) -> list[str]:
    """Register and return matplotlib's default font family, and fallbacks for the `characters` that it lacks."""
    if characters:  # Few fallback fonts have a bold face, and matplotlib would log that at each use.
        logging.getLogger("matplotlib.font_manager").addFilter(_filter_font_weight_logs)
    families: list[str] = []
    missing = {ord(char) for char in characters if char.isprintable()}
    for path in _iterate_font_files():
        try:
            font = font_manager.get_font(path)
        except RuntimeError, OSError:
            continue
        if (covered := missing & font.get_charmap().keys()) or not families:
            font_manager.fontManager.addfont(path)
            families.append(font.family_name)
            missing -= covered
        if not missing:
            return families
    warnings.warn(f"no installed font has the characters {''.join(map(chr, sorted(missing)))[:20]}", stacklevel=2)
    return families


def _filter_font_weight_logs(record: logging.LogRecord) -> bool:
    return "font weight" not in record.getMessage()


def _iterate_font_files() -> Iterator[str]:
    """Yield font paths in order of preference: matplotlib's default, a Japanese font, then the system's fonts."""
    yield font_manager.findfont("DejaVu Sans")
    # Importing matplotlib_fontja would change the font of the user's other figures.
    if package := find_spec("matplotlib_fontja"):
        yield from map(str, Path(package.origin or "").parent.glob("fonts/*.ttf"))
    yield from sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path))


def format_feature_label(feature: Feature) -> str:
    """Return the feature's name, followed by any unit in parentheses."""
    return f"{feature.name} ({feature.unit})" if feature.unit else feature.name


def shorten_text(text: str, max_length: int) -> str:
    """Return `text` cut to `max_length` characters. The middle is removed, as names often differ in their ends."""
    return (
        text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-(max_length - max_length // 2 - 1) :]}"
    )


def shorten_labels(labels: Sequence[str], max_length: int = 36) -> list[str]:
    """Return `labels` cut to `max_length`. Labels that would collide keep the part in which they first differ."""
    shortened = [shorten_text(label, max_length) for label in labels]
    for index, label in enumerate(labels):
        if collisions := [
            other for other in labels if other != label and shorten_text(other, max_length) == shortened[index]
        ]:
            prefix_length = max(len(commonprefix([label, other])) for other in collisions)  # noqa: RUF071
            start = max(prefix_length - max_length // 2, 0)
            shortened[index] = f"{'…' if start else ''}{label[start : start + max_length - 2]}…"
    return shortened
