"""Selection of a table's features, and inference of their types."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Feature
from fitlight.data.cohort import check_feature_count
from fitlight.data.labels import encode_one_hot
from fitlight.data.sources.table import identifiers, validation
from fitlight.data.sources.table.options import INHERITED_OPTIONS, match_name
from fitlight.data.sources.table.readings import BOOLEAN_STRINGS, Readings
from fitlight.data.sources.table.source import TableSource
from fitlight.data.sources.table.text_files import normalize_text
from fitlight.data.sources.table.variables import Variable

MAX_LEVELS = 50


@dataclass
class FeatureBlock:
    """The cohort's columns for one variable: a single column, or a one-hot column for each of `level_indices`."""

    variable: Variable
    features: list[Feature]
    type_info: dict[str, Any]
    """The keys "static", "binary", "code", "levels" and, if strings are read as codes, "categories".

    The schema stores them, so that new data is read alike.
    """
    level_indices: list[int]
    out_of_range_count: int

    def bin_partition(self, partition: int, row_steps: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the partition's values, shaped [step, column], from [row] step indices and [series] lengths."""
        readings = self.variable.load_partition(partition)
        levels = self.type_info["levels"]
        if self.type_info["static"]:
            column = np.repeat(readings.get_last_per_series(len(lengths)), lengths)
        elif levels or self.type_info["binary"] or self.type_info["code"]:  # A mean of categories is meaningless.
            column = readings.get_last_per_step(row_steps, int(lengths.sum()))
        else:
            column = readings.compute_mean_per_step(row_steps, int(lengths.sum()))
        return encode_one_hot(column, len(levels))[:, self.level_indices] if levels else column[:, None]


@dataclass(frozen=True)
class FeatureSelection:
    """The variables to read as features."""

    required_levels: dict[str, list[str] | None]
    """By variable name: the levels that a model reads, [] if it reads a number, or None to infer the type."""
    implicit_names: Collection[str] = ()
    """The variables that neither an option nor a model names."""
    statics_columns: Collection[str] = ()
    """The columns of the statics file."""
    static_candidates: Collection[str] = ()
    """A long table's additional columns, which are features only if they have one value per series."""


def select_features(source: TableSource, required_features: list[str] | None) -> FeatureSelection:
    """Select the variables for the `required_features` of a model or a preparation, or else by the options."""
    options = source.options
    stored_settings = source.training_schema.reading if source.training_schema else {}
    stored_types = stored_settings.get("kinds", {})
    one_hot_names = [name for name, type_info in stored_types.items() if type_info["levels"]]
    required_levels: dict[str, Any] = {}
    for feature in required_features or ():
        # `ward=ICU` is a level of `ward`, unless a column has that full name.
        one_hot_name = next((name for name in one_hot_names if feature.startswith(f"{name}=")), None)
        is_variable = feature in stored_types or source.has_name(feature)
        name = feature if is_variable else one_hot_name or feature.partition("=")[0]
        required_levels.setdefault(name, []).extend([] if name == feature else [feature[len(name) + 1 :]])

    # Inherited options may name a column that only the training table had.
    inherited_names = {
        name
        for value in map(stored_settings.get, INHERITED_OPTIONS)
        if isinstance(value, dict | list)
        for name in value
    }
    missing = options.missing if isinstance(options.missing, dict) else ()
    for names in (options.static, options.context, options.categorical, options.exclude, options.ranges, missing):
        for name in names or ():
            if not source.has_name(name) and name not in required_levels and name not in inherited_names:
                raise FitlightError(f"an option names {name!r}, but {source.table.path} has no such column or variable")

    statics = source.list_columns(source.auxiliary_rows["statics"]) if "statics" in source.auxiliary_rows else []
    selection = (
        FeatureSelection(required_levels, statics_columns=statics)
        if required_features
        else _select_by_options(source, statics)
    )
    check_feature_count(len(selection.required_levels))
    return selection


def filter_unassigned_names(
    source: TableSource, names: list[str], label_names: Collection[str], feature_names: Collection[str] = ()
) -> list[str]:
    """Return the `names` that have no role, such as id, time, label or feature, and that are not excluded."""
    options = source.options
    roles = [*options.role_columns, source.time_name, *label_names]
    assigned = {normalize_text(name).casefold() for name in [*roles, *(options.exclude or ())]}
    return [name for name in names if name.casefold() not in assigned and not match_name(name, feature_names)]


def _select_by_options(source: TableSource, statics_columns: list[str]) -> FeatureSelection:
    """Select the `features` option, or else every variable without another role, and those with a declared type."""
    options = source.options
    labels = source.label_names
    declared = [*(options.static or ()), *(options.context or ()), *(options.categorical or ())]
    if leaked := [name for name in [*(options.features or ()), *declared] if match_name(name, labels)]:
        raise FitlightError(f"{leaked[0]!r} is the label, so it cannot also be a feature")
    if source.long_layout and not options.features:
        source.long_layout.check_case_conflicts()
    columns = source.list_columns(source.rows)
    candidates = source.long_variable_names if source.long_layout else columns
    names = list(options.features or filter_unassigned_names(source, candidates, labels))
    for name in declared:
        if not match_name(name, names) and not match_name(name, options.exclude):
            names.append(name)
    static_candidates = []
    if not options.features:
        static_candidates = filter_unassigned_names(source, columns if source.long_layout else [], labels, names)
        names += static_candidates + filter_unassigned_names(source, statics_columns, labels, names)
    if not names:
        raise FitlightError(f"{source.table.path} has no features")
    if len(set(names)) < len(names):
        raise FitlightError(f"the feature {next(name for name in names if names.count(name) > 1)!r} appears twice")
    implicit_names = set() if options.features else {name for name in names if not match_name(name, declared)}
    return FeatureSelection(dict.fromkeys(names), implicit_names, statics_columns, static_candidates)


def build_feature_blocks(
    source: TableSource, selection: FeatureSelection, variables: Mapping[str, Variable]
) -> list[FeatureBlock]:
    """Infer the type of each selected variable, clean it, and return its block."""
    if selection.implicit_names and not source.long_layout:
        validation.check_wide_layout(source.rows, (variables[name] for name in selection.required_levels))
    stored_context = {
        name
        for feature in (source.training_schema.features if source.training_schema else ())
        if feature.context
        for name in (feature.name, feature.name.partition("=")[0])
    }
    blocks = []
    for name, levels in selection.required_levels.items():
        variable = variables[name]
        variable.name = variable.name if levels is None else name  # A model's spelling takes precedence.
        if name not in selection.static_candidates or _is_static(variable.apply_transform(Readings.encode_strings)):
            is_context = bool(match_name(name, source.options.context)) or name in stored_context
            blocks.append(_build_block(source, selection, name, variable, is_context))
    check_feature_count(sum(len(block.features) for block in blocks))
    return blocks


def _build_block(
    source: TableSource, selection: FeatureSelection, selected_name: str, variable: Variable, is_context: bool
) -> FeatureBlock:
    """Return one variable's block. Its `selected_name` may differ from its own name in letter case."""
    name = variable.name
    training_schema = source.training_schema
    stored_type = training_schema.reading.get("kinds", {}).get(selected_name, {}) if training_schema else {}
    required_levels = selection.required_levels[selected_name]
    is_implicit = selected_name in selection.implicit_names
    if is_implicit:
        identifiers.check_not_identifier_name(name)
    is_categorical = bool(match_name(name, source.options.categorical))
    levels: list[str] = []
    categories: list[str] = []
    out_of_range_count = 0
    if required_levels or (required_levels is None and (is_categorical or variable.is_text)):
        if is_implicit:
            identifiers.check_not_text_identifier(variable)
        levels = _find_levels(variable, stored_type.get("levels"), required_levels or [])
        variable = variable.apply_transform(partial(Readings.encode_levels, levels=levels))
    elif _requires_categories(variable, is_categorical, stored_type):
        categories = _find_categories(variable, stored_type.get("categories"))
        variable = variable.apply_transform(partial(Readings.encode_levels, levels=categories))
    else:
        variable = variable.convert_to_numbers(source.options.censored or "error")
        if source.options.ranges and (range_name := match_name(name, source.options.ranges)):
            low, high = source.options.ranges[range_name]
            unfiltered_count = variable.statistics.count
            variable = variable.apply_transform(partial(Readings.drop_out_of_range, low=low, high=high))
            out_of_range_count = unfiltered_count - variable.statistics.count
        elif not is_categorical:
            validation.check_no_sentinels(variable)

    is_declared_static = bool(
        match_name(name, source.options.static)
        or match_name(name, selection.statics_columns)
        or stored_type.get("static")
    )
    if is_declared_static and (series := variable.statistics.first_varying_series) is not None:
        raise FitlightError(f"column {name!r} is static, but varies within series {source.ids[series]}")
    may_infer_static = not stored_type and (is_context or not training_schema)
    is_static = is_declared_static or (may_infer_static and _is_static(variable))
    if not is_static:
        source.check_has_times(variable)
    if is_implicit and not levels:
        identifiers.check_not_numeric_identifier(variable, is_static)

    default_indices = [1] if len(levels) == 2 else list(range(len(levels)))  # Two levels need only one column.
    level_indices = [levels.index(level) for level in required_levels or ()] or default_indices
    is_code = not levels and bool(is_categorical or stored_type.get("code"))
    features = [
        Feature(feature_name, "" if levels else variable.unit, context=is_static or is_context, categorical=is_code)
        for feature_name in [f"{name}={levels[index]}" for index in level_indices] or [name]
    ]
    is_binary = stored_type["binary"] if stored_type else not levels and variable.statistics.is_binary
    type_info = {"static": is_static, "binary": bool(is_binary), "levels": levels, "code": is_code}
    type_info |= {"categories": categories} if categories else {}
    return FeatureBlock(variable, features, type_info, level_indices, out_of_range_count)


def _find_levels(variable: Variable, stored_levels: list[str] | None, required_levels: list[str]) -> list[str]:
    """Return the `stored_levels`, or else the `required_levels` followed by the variable's other values, sorted."""
    values = variable.count_values(MAX_LEVELS)
    if len(values) > MAX_LEVELS:
        raise FitlightError(
            f"column {variable.name!r} has more than {MAX_LEVELS} distinct values, too many for categories: "
            f"see {format_option('exclude')}"
        )
    # Spellings that differ only in letter case are one level.
    spellings = {value.casefold(): value for value in sorted(values, reverse=True)}
    levels = stored_levels or required_levels + [
        value for value in sorted(spellings.values(), key=str.casefold) if not match_name(value, required_levels)
    ]
    if unknown := sorted(spellings.keys() - {level.casefold() for level in levels}):
        raise FitlightError(
            f"column {variable.name!r} contains {spellings[unknown[0]]!r}, but the models know only {', '.join(levels)}"
        )
    return levels


def _requires_categories(variable: Variable, is_categorical: bool, stored_type: dict[str, Any]) -> bool:
    """Return whether a variable that a model reads as one column contains categories, rather than their codes."""
    if "categories" in stored_type:
        return bool(variable.used_codes)
    is_text_categorical = any(
        category.casefold() not in BOOLEAN_STRINGS and np.isnan(variable.rows.table.parse_number(category))
        for category in _get_categories(variable)
    )
    return is_categorical and (variable.is_text or is_text_categorical)


def _get_categories(variable: Variable) -> list[str]:
    """Return the categories of a pandas Categorical column, or else an empty list."""
    table = variable.rows.table
    categories = table.categories.get(table.get_column_index(variable.name), []) if variable.is_column else []
    return list(map(normalize_text, categories))


def _find_categories(variable: Variable, stored_categories: list[str] | None) -> list[str]:
    """Return the strings that a model reads as the codes 0, 1, …: the stored ones, or else those of pandas."""
    categories = stored_categories or _get_categories(variable)
    distinct_categories = {category.casefold() for category in categories}
    if not categories or len(distinct_categories) < len(categories):
        raise FitlightError(
            f"the model reads {variable.name!r} as one column of codes, but it contains text: pass the integer codes "
            "that the model was trained on, or a pandas Categorical whose categories differ in more than letter case"
        )
    values = variable.count_values(len(categories))
    if unknown := sorted(value for value in values if value.casefold() not in distinct_categories):
        raise FitlightError(
            f"column {variable.name!r} contains {unknown[0]!r}, but only {', '.join(categories):.200} have codes"
        )
    return categories


def _is_static(variable: Variable) -> bool:
    """Return whether a variable is constant per series, and either has no times or fills all rows of its series.

    A lab value that was measured once is constant too, but repeating it over the stay would leak it into earlier steps.
    """
    statistics = variable.statistics
    counts = statistics.reading_counts
    if statistics.first_varying_series is not None:
        return False
    if statistics.count and (statistics.last_timed_rows < 0).all():
        return True
    return bool(
        variable.is_column and counts.max() > 1 and ((counts == variable.rows.row_counts) | (counts == 0)).all()
    )
