"""The configs that ship with fitlight. `--config NAME` finds them from any folder."""
