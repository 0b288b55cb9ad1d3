"""User-supplied data: tables, data frames and arrays."""

from fitlight.data.sources.table.module import Table, read_table

__all__ = ["Table", "read_table"]
