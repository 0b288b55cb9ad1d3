"""The commands. Each module has a `run` that takes the command's arguments."""
