"""The fit from a scorer's raw output to a probability."""

import numpy as np
import pytest
from scipy.special import expit

from crossband.training.evaluation.thresholds import _fit_logistic


def test_many_labels_give_their_own_slope_and_intercept():
    rng = np.random.default_rng(0)
    raw = rng.uniform(-2, 8, 20_000)
    correct = rng.random(len(raw)) < expit(0.4 * raw + 1.5)
    assert _fit_logistic(raw, correct) == pytest.approx((0.4, 1.5), abs=0.06)


@pytest.mark.parametrize("count", [0, 5, 60])
def test_a_few_right_matches_do_not_make_every_score_high(count):
    slope, intercept = _fit_logistic(np.linspace(-2, 0, count), np.ones(count, bool))
    assert expit(slope * -15 + intercept) < 0.05
