"""The averages that a report quotes."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.evaluation import regression

SIZE = 2000


def test_regression_scores_match_the_gaussian_formulas():
    y = 1 + 3 * torch.randn(SIZE).double()
    prediction = bnn.RegressionPrediction(torch.ones(1, SIZE), torch.full((1, SIZE), 2.0))
    z = (y.numpy() - 1) / 2
    nll = -stats.norm.logpdf(y, 1, 2)
    crps = 2 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)

    found = evaluation.regression_metrics(prediction, y)
    assert (found["nll"], found["crps"]) == pytest.approx((nll.mean(), crps.mean()))


def test_chunks_of_rows_give_the_scores_of_the_whole(monkeypatch):
    means, y = torch.randn(40, 11, 2, 3).double(), torch.randn(11, 2, 3).double()
    prediction = bnn.RegressionPrediction(means, torch.tensor([0.1, 1.0, 3.0]).double())
    whole = regression.crps(prediction, y)
    monkeypatch.setattr(regression, "_VALUES_AT_ONCE", 500)
    torch.testing.assert_close(regression.crps(prediction, y), whole, atol=1e-6, rtol=0)
    found, (low, high) = evaluation.regression_metrics(prediction, y), prediction.interval(0.9)
    assert [found["nll"], found["coverage"]["90"], found["width"]["90"]] == pytest.approx(
        [
            -prediction.log_prob(y).mean().item(),
            ((low < y) & (y < high)).double().mean().item(),
            (high - low).mean().item(),
        ]
    )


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
