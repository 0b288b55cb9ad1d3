"""The `fitlight` command. It imports torch only for the subcommands that need it."""

import argparse
import atexit
import codecs
import ctypes
import gc
import io
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from fitlight.core.errors import FitlightError, use_command_line_options
from fitlight.core.openmp import configure_wait_policy

COMMANDS = {
    "fit": "train a black box or a generator, as in: fitlight fit --config generator.yaml",
    "predict": "explain a black box, as in: fitlight predict --config fit_state.yaml",
    "evaluate": "compare methods on it, as in: fitlight evaluate --config fit_state.yaml",
    "show": "summarise a scores file, as in: fitlight show scores.h5 --series ID",
    "why": "say why one prediction changed, as in: fitlight why scores.h5 --series ID --from 28 --to 40",
    "reproduce": "run the paper's experiments, and print their tables",
}


def main(argv: list[str] | None = None) -> None:
    """Run the command in `argv`, by default that of this process. A `FitlightError` exits with a one-line message."""
    parser = argparse.ArgumentParser("fitlight", description="What changed this prediction, and when?")
    parser.add_argument("--version", action="version", version=f"fitlight {version('fitlight')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    import_command = import_module if argv is not None else _import_and_freeze
    argv = sys.argv[1:] if argv is None else argv
    name = parser.parse_args(argv[:1]).command
    _register_ascii_fallback()
    _configure_allocator()
    if name not in ("show", "why") and "torch" not in sys.modules:
        configure_wait_policy()
    try:
        with use_command_line_options(), _ignore_broken_pipes():
            import_command(f"fitlight.cli.{name}").run(argv[1:])
    except KeyboardInterrupt:
        print("fitlight: stopped by Ctrl-C", file=sys.stderr)
        sys.exit(130)
    except (FitlightError, OSError) as error:
        sys.exit(f"fitlight: error: {' '.join(str(error).split())}")


class _PipeTolerantStream:
    """A proxy of a text stream that discards the output once the reader, such as `head`, has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self._discard_on_broken_pipe():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_on_broken_pipe():
            self.stream.flush()

    @contextmanager
    def _discard_on_broken_pipe(self) -> Iterator[None]:
        """Redirect the file descriptor to the null device on `BrokenPipeError`, so that no later flush fails."""
        try:
            yield
        except BrokenPipeError:
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self.stream.fileno())


@contextmanager
def _ignore_broken_pipes() -> Iterator[None]:
    """Keep a command running inside the block if its stdout or stderr is closed, so that it writes its files."""
    with redirect_stdout(_PipeTolerantStream(sys.stdout)) as stdout, redirect_stderr(_PipeTolerantStream(sys.stderr)):
        try:
            yield
        finally:
            stdout.flush()


def _import_and_freeze(name: str) -> ModuleType:
    """Import a module, and exclude the objects that this creates from garbage collection, which saves seconds.

    If Triton was imported, they are unfrozen at exit, because its bindings would report frozen objects as leaked.
    """
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
        if "triton" in sys.modules:
            atexit.register(gc.unfreeze)


def _register_ascii_fallback() -> None:
    """Make stdout and stderr write ASCII for characters that their encoding lacks, as when redirected on Windows."""
    symbols = str.maketrans({"→": "->", "≥": ">=", "≤": "<=", "−": "-", "–": "-", "×": "x", "±": "+/-", "…": "..."})

    def replace_unencodable(error: Any) -> tuple[str, int]:
        text = error.object[error.start : error.end].translate(symbols)
        return text.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("fitlight", replace_unencodable)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="fitlight")


def _configure_allocator() -> None:
    """Make glibc keep freed memory. Otherwise it returns each large tensor, and training page-faults it back in."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(-1, 512 << 20)  # M_TRIM_THRESHOLD


if __name__ == "__main__":
    main()
