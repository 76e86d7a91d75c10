"""The averages and intervals that a report quotes."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.evaluation.regression import regression_intervals
from tests.helpers import Z

SIZE = 2000


def assert_normal_interval(found, values):
    """`found` is the 95% interval for the mean of `values`."""
    error = stats.sem(values)
    # A 2.5th percentile of 1,000 resamples is itself off by 0.085 standard errors.
    assert found == pytest.approx(
        stats.norm.interval(0.95, values.mean(), error), abs=Z * 0.085 * error
    )


def test_regression_scores_and_their_intervals_match_the_gaussian_formulas():
    y = 1 + 3 * torch.randn(SIZE).double()
    prediction = bnn.RegressionPrediction(torch.ones(1, SIZE), torch.full((1, SIZE), 2.0))
    z = (y.numpy() - 1) / 2
    nll = -stats.norm.logpdf(y, 1, 2)
    crps = 2 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)

    found = evaluation.regression_metrics(prediction, y)
    assert (found["nll"], found["crps"]) == pytest.approx((nll.mean(), crps.mean()))
    intervals = regression_intervals(prediction, y)
    assert_normal_interval(np.square(intervals["rmse"]), (2 * z) ** 2)
    assert_normal_interval(intervals["nll"], nll)
    assert_normal_interval(intervals["crps"], crps)


def test_with_one_bin_the_eces_interval_is_that_of_a_share():
    is_wrong = np.arange(SIZE) < 0.4 * SIZE
    found = evaluation.bootstrap_intervals(np.tile([0.9, 0.1], (SIZE, 1)), is_wrong)
    assert_normal_interval(found["ece"], 0.9 - ~is_wrong)


def test_a_shift_curve_averages_each_uncertainty_over_the_examples():
    logits, labels = 2 * torch.randn(6, 10, 3), torch.randint(3, (10,))
    (row,) = evaluation.shift_curve(
        lambda x: bnn.ClassPrediction.from_logits([x]), logits, labels, torch.mul, [0.5]
    )
    probs = special.softmax(0.5 * logits.double().numpy(), -1)
    entropy = stats.entropy(probs.mean(0), axis=-1).mean()
    aleatoric = stats.entropy(probs, axis=-1).mean()
    assert [row["entropy"], row["aleatoric"], row["epistemic"]] == pytest.approx(
        [entropy, aleatoric, entropy - aleatoric], abs=1e-5
    )
