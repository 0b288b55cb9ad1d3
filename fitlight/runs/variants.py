"""Method variants: a method and its settings, parsed from a spec such as `fit:reference=expected,generator=mean`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from typing import Any, Self

import yaml

from fitlight.attribution.base import RUN_SETTINGS, AttributionMethod
from fitlight.attribution.settings import check_setting
from fitlight.core.errors import FitlightError
from fitlight.explainers.methods import METHODS
from fitlight.explainers.why import Why


@dataclass(frozen=True)
class Variant:
    """A method class with validated settings."""

    method: type[AttributionMethod]
    settings: dict[str, Any]
    generator: str | None
    """A checkpoint path, the name of an untrained generator, or None for the newest trained one."""

    @classmethod
    def from_spec(cls, spec: str, shared_settings: dict[str, Any], generator: str | None) -> Self:
        """Parse a method spec.

        Args:
            spec: A method's name, optionally followed by a colon and comma-separated `name=value` pairs.
            shared_settings: Defaults for the settings that `spec` omits. Those that the method lacks are ignored.
            generator: The default for the `generator` key of `spec`.
        """
        method = get_method_class(spec)
        setting_fields = get_setting_fields(method)
        overrides = dict(pair.partition("=")[::2] for pair in spec.partition(":")[2].split(",") if pair)
        generator = overrides.pop("generator", generator)
        check_setting_names(sorted(overrides), [method], f"{spec}: ")
        settings = {name: value for name, value in shared_settings.items() if name in setting_fields}
        settings |= {name: _parse_value(text) for name, text in overrides.items()}
        for name, value in settings.items():
            check_setting(name, value, setting_fields[name].type)
        return cls(method, settings, generator)


def get_method_class(spec: str) -> type[AttributionMethod]:
    """Return the class that a method spec names: one of `METHODS`, or `Why`."""
    name = spec.partition(":")[0]
    if name == Why.name:
        return Why
    if name not in METHODS:
        raise FitlightError(f"{name!r} is not a method: choose from {', '.join(METHODS)}")
    return METHODS[name]


def get_setting_fields(method: type[AttributionMethod]) -> dict[str, Field[Any]]:
    """Return the dataclass fields of `method` that the command line can set, by name."""
    return {field.name: field for field in fields(method) if field.name in (*method.get_setting_names(), *RUN_SETTINGS)}


def collect_setting_names(methods: Iterable[type[AttributionMethod]]) -> list[str]:
    """Return the names of the settings of any of `methods`, in order of first occurrence."""
    return list(dict.fromkeys(name for method in methods for name in get_setting_fields(method)))


def check_setting_names(names: Iterable[str], methods: Sequence[type[AttributionMethod]], prefix: str) -> None:
    """Refuse the first of `names` that is a setting of none of `methods`. The message starts with `prefix`."""
    valid_names = collect_setting_names(methods)
    if unknown := [name for name in names if name not in valid_names]:
        method_names = " or ".join(dict.fromkeys(method.name for method in methods))
        raise FitlightError(
            f"{prefix}{unknown[0]} is not a setting of {method_names}: choose from {', '.join(valid_names)}"
        )


def _parse_value(text: str) -> Any:
    """Parse `text` as YAML, except that `1e-2` is a float too. Text that is invalid YAML stays a string."""
    value: Any = text
    with suppress(yaml.YAMLError, ValueError):
        value = yaml.safe_load(text)
        value = float(value) if isinstance(value, str) else value
    return value
