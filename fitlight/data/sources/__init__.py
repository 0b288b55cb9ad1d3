"""The data sources, one module or package each. Every source produces a `Cohort`."""
