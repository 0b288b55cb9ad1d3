"""The long layout, with one row per reading: one column names the variable, and another contains its value."""

from collections.abc import Collection

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.sources.table.options import TableOptions, match_name
from fitlight.data.sources.table.rows import SortedRows
from fitlight.data.sources.table.table_file import NameIndex, Vocabulary
from fitlight.data.sources.table.units import find_unit_columns, read_single_units
from fitlight.data.sources.table.variables import Variable, read_column_partitions


class LongLayout:
    """The variables of a long table.

    Attributes:
        variable_codes: Each row's code in `vocabulary`, per partition.
        names: The variable names, sorted.
    """

    def __init__(self, rows: SortedRows, variable_name: str, value_name: str, options: TableOptions) -> None:
        self.rows = rows
        self.options = options
        self.variable_column = rows.table.get_column_index(variable_name)
        self.value_column = rows.table.get_column_index(value_name)
        self.vocabulary = Vocabulary(rows.table.apply_rename)
        chunks = zip(rows.table.read_codes(self.variable_column, self.vocabulary))
        self.variable_codes = [rows.spool.store_array(codes) for (codes,) in rows.sort_chunks(chunks)]
        self.names = NameIndex(sorted(self.vocabulary.strings, key=str.casefold), f"the long table {rows.table.path}")
        other_columns = sorted(set(range(len(rows.table.names))) - {self.variable_column, self.value_column})
        self.unit_columns = find_unit_columns(rows, options, other_columns, self.variable_codes[0]())

    def check_case_conflicts(self) -> None:
        """Raise if two variable names differ only in letter case."""
        for indices in self.names.casefolded_indices.values():
            if len(indices) > 1:
                raise FitlightError(
                    f"column {self.rows.table.names[self.variable_column]!r} contains both "
                    f"{self.names.names[indices[0]]!r} and {self.names.names[indices[1]]!r}: use one spelling, "
                    f"or if they are different variables, list the features in {format_option('features')}"
                )

    def read_variables(self, names: Collection[str]) -> dict[str, Variable]:
        """Read the variables `names` in one pass. A variable that the table lacks has no readings."""
        values = Vocabulary()
        variables = {
            name: Variable(self.names.find_spelling(name) or name, self.rows, values.strings, is_column=False)
            for name in names
        }
        partitions = read_column_partitions(self.rows, self.value_column, values)
        for load_codes, cells in zip(self.variable_codes, partitions, strict=True):
            codes = load_codes()[cells.rows]
            if (codes < 0).any():
                raise FitlightError(
                    f"column {self.rows.table.names[self.variable_column]!r} is empty in a row that has a value"
                )
            order = np.argsort(codes, kind="stable")
            boundaries = np.searchsorted(codes[order], np.arange(len(self.vocabulary.strings) + 1))
            for name, variable in variables.items():
                code = self.vocabulary.codes.get(variable.name)
                indices = order[:0] if code is None else order[boundaries[code] : boundaries[code + 1]]
                readings = cells.select_indices(indices).drop_missing(self.options.get_missing_codes(name))
                variable.append_partition(readings)
        for column in self._select_unit_columns():
            units = read_single_units(self.rows, column, list(variables.values()))
            for variable, unit in zip(variables.values(), units, strict=True):
                is_concept_id = unit.isdigit()
                variable.unit = variable.unit or ("" if is_concept_id else unit)
        return variables

    def _select_unit_columns(self) -> list[int]:
        """Return the unit columns that are not excluded. Those named after the value column take precedence.

        For the value column amount, amountuom applies, but rateuom does not.
        """
        names = self.rows.table.names
        prefix = names[self.value_column].casefold()
        columns = [column for column in self.unit_columns if names[column].casefold().startswith(prefix)]
        return [
            column for column in columns or self.unit_columns if not match_name(names[column], self.options.exclude)
        ]
