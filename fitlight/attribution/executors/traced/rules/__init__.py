"""The rules, which give each ATen operation's result layout and replay. Importing a module registers its rules."""

from fitlight.attribution.executors.traced.rules import attention, recurrence, shapes, stepwise, temporal

__all__ = ["attention", "recurrence", "shapes", "stepwise", "temporal"]
