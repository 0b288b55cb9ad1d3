"""Explain what changed the prediction of any model of a multivariate time series, and when.

Each public name is imported on first use, so that `fitlight --help` and `open_scores` do not import torch.
`__init__.pyi` lists the names.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
