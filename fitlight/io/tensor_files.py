"""Files of tensors and plain values: checkpoints, weights and monitor states. Loading one never executes code."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fitlight.core.errors import FitlightError
from fitlight.io.files import write_atomically


def save_tensors(contents: Any, path: str | Path, sources: Sequence[Path] = (), is_private: bool = False) -> None:
    """Write `contents` atomically, with permissions no wider than those of `sources`.

    Only the owner can read the file if `is_private` is true, or if one of `sources` no longer exists.
    """
    torch.save(contents, buffer := io.BytesIO())  # In memory, because torch's writer hides why a write failed.
    with write_atomically(Path(path), sources) as temporary_path:
        if is_private or not all(source.exists() for source in sources):
            temporary_path.chmod(0o600)
        temporary_path.write_bytes(buffer.getbuffer())


def load_tensors(path: str | Path, role: str) -> Any:
    """Load what `torch.save` wrote onto the CPU. `role` names the file in an error message."""
    if not Path(path).is_file():
        raise FitlightError(f"the {role} checkpoint {path} does not exist")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise FitlightError(
            f"{path} is damaged, or holds more than tensors and plain values: save a state_dict()"
        ) from error
