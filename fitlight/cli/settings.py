"""The methods' settings as `--model.*` and `--why_settings.*` options, derived from their signatures."""

import re
from collections.abc import Collection, Sequence
from dataclasses import field, make_dataclass
from pathlib import Path
from typing import Any

import yaml

from fitlight.attribution.base import RUN_SETTINGS, AttributionMethod
from fitlight.attribution.docstrings import parse_documented_arguments
from fitlight.explainers.methods import METHODS
from fitlight.explainers.why import Why
from fitlight.runs.trainer import ensure_list
from fitlight.runs.variants import check_setting_names, collect_setting_names, get_method_class, get_setting_fields


def _build_settings_class(class_name: str, summary: str, methods: Collection[type[AttributionMethod]]) -> Any:
    """Return a dataclass with a field for each setting of any of `methods`, and a docstring that serves as `--help`.

    A setting whose default differs between the methods becomes optional, with the default None.
    """
    class_fields = []
    docstring_lines = [summary, "", "Args:"]
    for name in collect_setting_names(methods):
        fields = {method: get_setting_fields(method)[name] for method in methods if name in get_setting_fields(method)}
        first_method, first_field = next(iter(fields.items()))
        annotation: Any = first_field.type
        has_one_default = all(setting.default == first_field.default for setting in fields.values())
        class_fields.append(
            (name, annotation, field(default=first_field.default))
            if has_one_default
            else (name, annotation | None, field(default=None))
        )
        method_names = ", ".join(
            method.name if has_one_default else f"{method.name} ({setting.default})"
            for method, setting in fields.items()
        )
        docstring_lines.append(
            parse_documented_arguments(first_method)[name]
            + ("" if name in RUN_SETTINGS or len(methods) == 1 else f" For {method_names}.")
        )
    return make_dataclass(
        class_name, class_fields, namespace={"__doc__": "\n".join(docstring_lines), "__module__": __name__}
    )


Settings = _build_settings_class(
    "Settings", "The settings of the methods. A setting that the selected method lacks is an error.", METHODS.values()
)
WhySettings = _build_settings_class("WhySettings", "The settings of the `Why` that runs with the method.", [Why])


def get_explicit_settings(
    settings: object, methods: Sequence[type[AttributionMethod]], args: list[str], config_files: list[str]
) -> dict[str, Any]:
    """Return the fields of `settings` that are on the command line or differ from their defaults.

    A setting that none of `methods` has is an error, with one exception. A config file's settings belong to that file's
    `method`, by default FIT, so they are tolerated where the command line selects other methods.

    Args:
        settings: The parsed `Settings`.
        methods: The methods that will run.
        args: The command-line arguments.
        config_files: The paths of the config files among them.
    """
    command_line_names = {match[1] for arg in args if (match := re.match(r"--model\.(\w+)", arg))}
    configs = [yaml.safe_load(Path(path).read_bytes()) or {} for path in config_files]
    tolerated_names = set()
    for config in (config for config in configs if isinstance(config.get("model"), dict)):
        config_methods = map(get_method_class, ensure_list(config.get("method") or "fit"))
        tolerated_names |= (config["model"].keys() & collect_setting_names(config_methods)) - command_line_names
    explicit_settings = {
        name: value
        for name, value in vars(settings).items()
        if value is not None and (name in command_line_names or value != getattr(Settings, name))
    }
    check_setting_names([name for name in explicit_settings if name not in tolerated_names], methods, "--model.")
    return explicit_settings
