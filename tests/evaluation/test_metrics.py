"""The bootstrap of the ranking metrics, against scikit-learn."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from fitlight.core.ranking_metrics import compute_ranking_metrics
from fitlight.evaluation.metrics import draw_bootstrap_weights


@given(st.integers(0, 1000))
def test_each_resample_has_as_many_patients_as_the_data(seed):
    assert (draw_bootstrap_weights(9, 3, seed).sum(1) == 9).all()


@given(st.integers(0, 1000), st.sampled_from([1, 3, 1000]))
def test_resampled_ranking_metrics_match_scikit_learn(seed, level_count):
    torch.manual_seed(seed)
    scores = torch.randint(level_count, [80]) - 1.0
    labels = torch.rand(80) < 0.4
    patients = torch.randint(9, [80])
    weights = draw_bootstrap_weights(9, 3, seed)
    aurocs, auprcs = compute_ranking_metrics(scores.numpy(), labels.numpy(), patients.numpy(), weights.numpy())
    for auroc, auprc, weight in zip(aurocs, auprcs, weights, strict=True):
        assert auroc == pytest.approx(roc_auc_score(labels, scores, sample_weight=weight[patients]))
        assert auprc == pytest.approx(average_precision_score(labels, scores, sample_weight=weight[patients]))
