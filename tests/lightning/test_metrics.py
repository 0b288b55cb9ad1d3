"""Tests of the validation metrics."""

import pytest
import torch
from scipy.stats import mannwhitneyu

from fitlight.lightning.metrics import RankingMetrics


def test_auroc_skips_nan_labels_and_single_class_outputs():
    scores = torch.rand(50, 2)
    labels = torch.stack([torch.randint(2, [50]), torch.ones(50)], 1)
    labels[:5, 0] = torch.nan
    positive_scores = scores[labels[:, 0] == 1, 0]
    negative_scores = scores[labels[:, 0] == 0, 0]
    expected = mannwhitneyu(positive_scores, negative_scores).statistic / len(positive_scores) / len(negative_scores)
    metric = RankingMetrics(2)
    metric.update(scores, labels)
    assert metric.compute()["auroc"] == pytest.approx(expected)


def test_summary_reports_undefined_auroc_for_single_class():
    metric = RankingMetrics(1)
    metric.update(torch.rand(50, 1), torch.ones(50, 1))
    assert "one class" in RankingMetrics.format_metrics(metric.compute())
