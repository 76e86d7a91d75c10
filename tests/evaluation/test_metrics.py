import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import calibration, metrics

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.evaluation.regression import RegressionScores, crps
from tests.helpers import Z

seeds = st.integers(0, 999)


@given(seeds)
def test_class_metrics_agree_with_scikit_learn_ties_included(seed):
    generator = np.random.default_rng(seed)
    probs = (generator.multinomial(12, [0.6, 0.3, 0.1], 80) + 1) / 15  # All on the bins' edges.
    labels = np.r_[0, 1, 2, generator.integers(3, size=77)]
    actual, bins = (
        evaluation.classification_metrics(probs, labels),
        evaluation.reliability(probs, labels),
    )
    accuracy, confidence = calibration.calibration_curve(
        probs.argmax(1) == labels, probs.max(1), n_bins=15
    )
    counts = np.array(bins["count"])
    assert np.array(bins["accuracy"])[counts > 0] == pytest.approx(accuracy)
    assert actual == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, probs.argmax(1)),
            "nll": metrics.log_loss(labels, probs),
            "brier": 3 * metrics.mean_squared_error(np.eye(3)[labels], probs),
            "ece": counts[counts > 0] @ abs(accuracy - confidence) / 80,
        }
    )


@given(seeds)
def test_ood_metrics_agree_with_counting_pairs(seed):
    generator = np.random.default_rng(seed)
    familiar, unfamiliar = generator.integers(6, size=30), generator.integers(2, 9, size=20)
    actual = evaluation.ood_metrics(familiar, unfamiliar)
    assert actual["auroc"] == pytest.approx(
        (np.sign(unfamiliar[:, None] - familiar).mean() + 1) / 2
    )
    assert actual["fpr95"] == pytest.approx((familiar >= np.sort(unfamiliar)[1]).mean())
    precisions = [
        (unfamiliar >= t).sum() / (np.r_[familiar, unfamiliar] >= t).sum() for t in unfamiliar
    ]
    assert actual["aupr"] == pytest.approx(np.mean(precisions))


def test_abstention_answers_ties_together():
    confidence, correct = [0.9, 0.8, 0.8, 0.7, 0.6], [1, 1, 0, 1, 0]
    curve = evaluation.risk_coverage(confidence, correct)
    assert curve.coverage.tolist() == [0.2, 0.6, 0.8, 1]
    assert curve.area == pytest.approx(0.4 / 3 + 0.2 / 4 + 0.2 * 0.4)


def test_shift_curves_take_plain_probabilities():
    probs, labels = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    rows = evaluation.shift_curve(lambda x: x, probs, labels, lambda x, n: x.roll(n, 1), [0, 1])
    assert [row["nll"] for row in rows] == pytest.approx(-np.log([0.8, 0.2]))


def test_the_true_distribution_is_calibrated():
    size = 4000
    prediction, y = (
        bnn.RegressionPrediction(torch.zeros(1, size), torch.full((1, size), 2.0)),
        2 * torch.randn(size),
    )
    actual, curve = (
        evaluation.regression_metrics(prediction, y),
        RegressionScores.of(prediction, y).calibration_curve(),
    )
    assert actual["rmse"] == pytest.approx(metrics.mean_squared_error(y, 0 * y) ** 0.5)
    assert actual["width"]["95"] == pytest.approx(4 * stats.norm.ppf(0.975))
    assert actual["coverage"]["90"] == curve["observed"][18]
    assert curve["observed"] == pytest.approx(curve["level"], abs=Z * 0.5 / size**0.5)


@pytest.mark.parametrize(
    ("probs", "label", "message"), [([2.0, -1.0], 0, "softmax"), ([0.5, 0.5], 2, "out of range")]
)
def test_bad_predictions_are_named(probs, label, message):
    with pytest.raises(bnn.InputError, match=message):
        evaluation.classification_metrics([probs], [label])


def test_regression_scores_match_the_gaussian_formulas():
    y = 1 + 3 * torch.randn(2000).double()
    prediction = bnn.RegressionPrediction(torch.ones(1, 2000), torch.full((1, 2000), 2.0))
    z = (y.numpy() - 1) / 2
    nll = -stats.norm.logpdf(y, 1, 2)
    expected_crps = 2 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)

    actual = evaluation.regression_metrics(prediction, y)
    assert (actual["nll"], actual["crps"]) == pytest.approx((nll.mean(), expected_crps.mean()))


def test_a_prediction_too_large_to_score_at_once_has_the_scores_of_its_rows():
    means, y = torch.randn(40, 1200, 2, 3).double(), torch.randn(1200, 2, 3).double()
    prediction = bnn.RegressionPrediction(means, torch.tensor([0.1, 1.0, 3.0]).double())
    rows = torch.tensor([0, 600, 1199])
    expected = crps(prediction.take(rows), y[rows])
    torch.testing.assert_close(crps(prediction, y)[rows], expected, atol=1e-6, rtol=0)
    actual, (low, high) = evaluation.regression_metrics(prediction, y), prediction.interval(0.9)
    assert [actual["nll"], actual["coverage"]["90"], actual["width"]["90"]] == pytest.approx(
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
