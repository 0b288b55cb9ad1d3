"""Stories and tables, as plain text."""
