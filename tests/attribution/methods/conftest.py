import pytest
import torch

import fitlight
from tests.support.helpers import make_sparse_series


@pytest.fixture
def inputs():
    """Three sparse series of five steps, their observation mask, and a background with another mean and scale."""
    x, measured = make_sparse_series(3, 5)
    return x, measured, fitlight.Background(torch.randn(30, 5, 4) * 2 + 1, measured="all")
