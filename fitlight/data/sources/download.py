"""Download of a public data set's files."""

import logging
from pathlib import Path

import pooch

from fitlight.core.errors import FitlightError

log = logging.getLogger("fitlight")


def download_file(base_url: str, filename: str, directory: Path, error_hint: str) -> None:
    """Download `base_url/filename` into `directory` atomically. On failure, the error ends with `error_hint`."""
    url = f"{base_url.rstrip('/')}/{filename}"
    log.info(f"Downloading {url} to {directory}")
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, known_hash=None, fname=filename, path=directory)
    except OSError as error:
        raise FitlightError(f"could not download {url} ({type(error).__name__}): {error_hint}") from error
