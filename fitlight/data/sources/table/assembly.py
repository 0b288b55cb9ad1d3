"""Assembly of a cohort from a table."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitlight.core.schema import Schema
from fitlight.data import disk
from fitlight.data.cohort import Cohort, check_cohort_size
from fitlight.data.sources.table.features import (
    FeatureBlock,
    build_feature_blocks,
    filter_unassigned_names,
    select_features,
)
from fitlight.data.sources.table.identifiers import describe_repeated_statics
from fitlight.data.sources.table.labels import LabelOnlyRows, Labels, read_labels
from fitlight.data.sources.table.options import INHERITED_OPTIONS, match_name
from fitlight.data.sources.table.source import TableSource
from fitlight.data.sources.table.timeline import Timeline
from fitlight.data.splits import normalise_split_names
from fitlight.data.summary import format_name_list, summarise_cohort


def build_cohort(
    source: TableSource, required_features: list[str] | None, counts_are_regression_targets: bool
) -> Cohort:
    """Read the table's features and labels, and bin them into a cohort.

    Args:
        source: The table and its options.
        required_features: The features of a model or a preparation. By default the options select them.
        counts_are_regression_targets: Whether a label with more than two distinct integers is a regression target.
    """
    options = source.options
    selection = select_features(source, required_features)
    # The rows of the models' label must not extend a series either, even if no label is requested.
    stored_labels = (
        [name.partition("=")[0] for name in source.training_schema.outputs] if source.training_schema else []
    )
    label_names = source.label_names or [name for name in dict.fromkeys(stored_labels) if source.has_name(name)]
    variables = source.read_variables(
        [*selection.required_levels, *label_names],
        optional_names=selection.required_levels if required_features else (),
    )
    blocks = build_feature_blocks(source, selection, variables)
    label_variables = [variables[name] for name in label_names]
    timeline = Timeline(source, LabelOnlyRows(source, label_variables, blocks).find_rows)

    used_names = [block.variable.name for block in blocks]
    column_names = [name for rows in source.rows_per_file for name in source.list_columns(rows)]
    unused_names = filter_unassigned_names(source, source.long_variable_names + column_names, label_names, used_names)
    schema = Schema(
        tuple(feature for block in blocks for feature in block.features),
        step=source.step,
        time_unit=source.time_unit,
        reading=_collect_reader_settings(source, blocks, used_names + label_names),
    )
    labels = read_labels(source, label_variables, schema, counts_are_regression_targets) if options.label else None
    values, targets, outside_count = _bin_partitions(source, timeline, blocks, labels)

    has_steps = timeline.lengths > 0
    cohort = Cohort(
        labels.schema if labels else schema,
        np.array(source.ids)[has_steps],
        timeline.lengths[has_steps],
        values,
        targets,
    )
    if options.group:
        cohort.groups = source.read_series_strings(options.group, has_steps)
    if options.split_column:
        groups = cohort.ids if cohort.groups is None else cohort.groups
        splits = source.read_series_strings(options.split_column, has_steps)
        cohort.splits = normalise_split_names(splits, groups, f"column {options.split_column!r}")
    if source.times.kind == "timestamps" or timeline.starts[has_steps].any():
        starts = zip(timeline.starts[has_steps].tolist(), timeline.utc_offsets[has_steps].tolist(), strict=True)
        cohort.start_times = np.array(
            [source.times.format_time(start, utc_offset, source.time_unit) for start, utc_offset in starts]
        )

    remarks = [f"Rows outside their series' start and end, left out: {outside_count:,}."] if outside_count else []
    if source.series_per_file:
        remarks.append(f"Each file is one series, with its name as the id, such as {source.ids[0]}.")
    if not has_steps.all():
        remarks.append(
            f"Series without a row inside, left out: {(~has_steps).sum():,}, such as {source.ids[has_steps.argmin()]}."
        )
    remarks += describe_repeated_statics(cohort)
    if unused_names:
        remarks.append(f"Not used: {format_name_list(unused_names)}.")
    dropped_counts = {block.variable.name: block.out_of_range_count for block in blocks if block.out_of_range_count}
    cohort.notes = summarise_cohort(cohort, remarks, dropped_counts)
    return cohort


def _collect_reader_settings(
    source: TableSource, blocks: Sequence[FeatureBlock], used_names: list[str]
) -> dict[str, Any]:
    """Return the JSON settings needed to read new data alike, and to export ids and times in their original types."""
    id_name = source.id_column
    settings = {
        "kinds": {block.variable.name: block.type_info for block in blocks},
        "other_variables": [name for name in source.long_variable_names if not match_name(name, used_names)],
        "times": source.times.kind,
        "zone": source.times.zone,
        "has_offsets": source.times.has_offsets,
        "whole_ids": bool(id_name and "INT" in source.table.sql_types[source.table.get_column_index(id_name)]),
        **{key: getattr(source.options, key) for key in INHERITED_OPTIONS},
    }
    return json.loads(json.dumps(settings))


def _bin_partitions(
    source: TableSource, timeline: Timeline, blocks: Sequence[FeatureBlock], labels: Labels | None
) -> tuple[np.ndarray, np.ndarray | None, int]:
    """Return the [step, feature] values, the [step, output] labels, and the number of timed rows outside all steps."""
    feature_count = sum(len(block.features) for block in blocks)
    output_count = len(labels.schema.outputs) if labels else 0
    check_cohort_size(timeline.lengths, max(feature_count, output_count))
    values = disk.create_temporary_array(timeline.lengths.sum(), feature_count)
    targets = disk.create_temporary_array(len(values), output_count) if labels else None
    outside_count = int(source.rows.timed_row_counts.sum())
    steps = slice(0, 0)
    for partition, series_slice in enumerate(source.rows.partitions):
        lengths = timeline.lengths[series_slice]
        row_steps = {rows: timeline.get_step_indices(rows, partition) for rows in source.rows_per_file}
        outside_count -= int((row_steps[source.rows] >= 0).sum())
        steps = slice(steps.stop, steps.stop + lengths.sum())
        transposed = np.empty((feature_count, lengths.sum()), np.float32)
        columns = slice(0, 0)
        for block in blocks:
            columns = slice(columns.stop, columns.stop + len(block.features))
            transposed[columns] = block.bin_partition(partition, row_steps[block.variable.rows], lengths).T
        for step_block in disk.iterate_row_slices(lengths.sum(), feature_count):
            values[steps][step_block] = transposed[:, step_block].T
            disk.release_pages(values)
        if labels and targets is not None:
            targets[steps] = labels.bin_partition(partition, row_steps, lengths)
            disk.release_pages(targets)
    return values, targets, outside_count
