"""The validation and saving of output files, shared by `show` and `why`."""

from pathlib import Path
from typing import TYPE_CHECKING

from fitlight.core.errors import FitlightError
from fitlight.io.files import check_output_path, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def check_output_files(scores_path: Path, figure_path: Path | None, *other_paths: Path | None, overwrite: bool) -> None:
    """Raise if the figure's format is unsupported, or an output path is `scores_path` or may not be written."""
    if figure_path and figure_path.suffix.lower() not in FIGURE_SUFFIXES:
        raise FitlightError(f"--figure must end in one of {', '.join(FIGURE_SUFFIXES)}, got {figure_path}")
    for path in filter(None, (figure_path, *other_paths)):
        if path.exists() and path.samefile(scores_path):
            raise FitlightError(f"the output path {path} is the scores file itself")
        check_output_path(path, overwrite)


def save_figure(figure: "Figure", path: Path, scores_path: Path) -> None:
    """Write `figure` atomically, with permissions no wider than those of `scores_path`, and print its `path`."""
    with write_atomically(path, [scores_path]) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower())
    print(f"figure     {path}")
