"""Creation of DuckDB connections."""

from typing import Any

import duckdb


def connect_duckdb(**config: Any) -> duckdb.DuckDBPyConnection:
    """Return an in-memory connection with the settings in `config` and no progress bar."""
    db = duckdb.connect(config=config)
    # In a notebook without ipywidgets the progress bar is already off, and setting the option would raise.
    if db.execute("SELECT current_setting('enable_progress_bar')").fetchone() == (True,):
        db.execute("SET enable_progress_bar = false")
    return db
