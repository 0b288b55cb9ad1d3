"""Exceptions, warnings, and the spelling of options in their messages."""

import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager


class FitlightError(ValueError):
    """Something that the user can put right. The message is one line that names the cause."""


class GeneratorWarning(UserWarning):
    """The generator forecasts so poorly that scores made with it would mislead."""


class NotApplicableError(FitlightError):
    """One method cannot explain this model, though others can."""


_is_command_line = False


@contextmanager
def use_command_line_options() -> Iterator[None]:
    """Make `format_option` return command-line options inside the block."""
    global _is_command_line
    previous = _is_command_line
    _is_command_line = True
    try:
        yield
    finally:
        _is_command_line = previous


def format_option(name: str, value: object = ..., prefix: str = "data.") -> str:
    """Return an option, with any `value`, as the caller would write it: in Python or on the command line.

    Example:
        >>> format_option("checked", ["length"]), format_option("duration")
        ("checked=['length']", '`duration`')
        >>> with use_command_line_options():
        ...     format_option("checked", ["length"]), format_option("overwrite", prefix="")
        ("--data.checked '[length]'", '--overwrite')
    """
    if not _is_command_line:
        return f"`{name}`" if value is ... else f"{name}={value!r}"
    if value is ...:
        return f"--{prefix}{name}"
    import yaml

    flow_list = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=math.inf)
    text = value if isinstance(value, str) else flow_list.strip()[1:-1]
    return f"--{prefix}{name} {shlex.quote(text)}"
