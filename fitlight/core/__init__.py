"""The batch, the schema, imputation, training-data statistics and errors."""
