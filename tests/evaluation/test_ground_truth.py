"""Top-1 accuracy. test_suite.py compares the other ground-truth metrics with scikit-learn."""

import torch

from fitlight.evaluation.ground_truth import compute_top_1_accuracy
from tests.support.helpers import assert_close


def test_top_1_accuracy_is_divided_among_tied_features():
    scores = torch.tensor([[1.0, 1, 1], [2, 2, 0], [0, 3, 1], [3, 0, 1]])
    assert_close(compute_top_1_accuracy(scores, torch.tensor([True, False, False])), torch.tensor([1 / 3, 0.5, 0, 1]))
