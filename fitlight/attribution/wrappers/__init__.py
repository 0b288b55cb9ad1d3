"""The model wrappers that users construct."""
