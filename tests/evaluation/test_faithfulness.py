"""Step faithfulness against a reference loop."""

import numpy as np
import pytest

from tests.support.evaluation import make_scored_case, predict_risk, run_suite


def test_faithfulness_matches_reference_loop():
    batch, model, explainer, scores = make_scored_case()

    def predict_reverted(row, step, features):
        prefix = batch.values[row, : step + 1].clone()
        prefix[step, features] = prefix[max(step - 1, 0), features]
        return predict_risk(model, prefix)

    sums = np.zeros(3)
    for row, step in batch.measured.any(-1).nonzero().tolist():
        features = batch.measured[row, step].nonzero()[:, 0].tolist()
        descending = sorted(features, key=lambda feature: -scores[row, step, feature])
        all_reverted = predict_reverted(row, step, descending)
        effect = abs(predict_reverted(row, step, []) - all_reverted)
        remaining = [
            np.mean([abs(predict_reverted(row, step, order[: rank + 1]) - all_reverted) for rank in range(len(order))])
            for order in (descending, descending[::-1])
        ]
        sums += [effect - remaining[0], effect - remaining[1], effect]
    actual = run_suite(explainer, batch, drops=[])
    assert [actual["faithfulness/top"], actual["faithfulness/bottom"]] == pytest.approx(sums[:2] / sums[2], abs=1e-5)
