"""The `Args` sections of the methods' docstrings, which subclasses and the command line's help inherit."""

import inspect
import re


def parse_documented_arguments(cls: type) -> dict[str, str]:
    """Return the lines of each argument in the `Args` section of a class's docstring, by name."""
    section = inspect.cleandoc(cls.__doc__ or "").partition("Args:\n")[2].partition("\n\n")[0]
    return {match[1]: match[0] for match in re.finditer(r"^    (\w+): .*(?:\n        .*)*", section, re.MULTILINE)}


def build_docstring(cls: type) -> str:
    """Return the docstring of `cls`, or else of its last base, with all arguments in the order of its signature."""
    base = cls.__bases__[-1]
    arguments = parse_documented_arguments(base) | parse_documented_arguments(cls)
    body, title, example = inspect.cleandoc(cls.__doc__ or base.__doc__ or "").partition("\n\nExample:")
    signature = list(inspect.signature(cls).parameters)
    names = sorted(arguments, key=lambda name: signature.index(name) if name in signature else len(signature))
    return (
        "\n".join([body.partition("\n\nArgs:")[0], "", "Args:", *(arguments[name] for name in names)]) + title + example
    )
