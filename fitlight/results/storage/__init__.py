"""The scores file, and the shards that are merged into it."""
