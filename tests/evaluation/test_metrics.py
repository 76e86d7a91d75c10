import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import calibration, metrics

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.evaluation.regression import calibration_curve
from bayesnn.reports.diagnostics import posterior_diagnostics
from tests.helpers import Z, mlp, set_posterior

seeds = st.integers(0, 999)


@given(seeds)
def test_class_metrics_agree_with_scikit_learn_ties_included(seed):
    generator = np.random.default_rng(seed)
    probs = (generator.multinomial(12, [0.6, 0.3, 0.1], 80) + 1) / 15  # All on the bins' edges.
    labels = np.r_[0, 1, 2, generator.integers(3, size=77)]
    found, bins = (
        evaluation.classification_metrics(probs, labels),
        evaluation.reliability(probs, labels),
    )
    accuracy, confidence = calibration.calibration_curve(
        probs.argmax(1) == labels, probs.max(1), n_bins=15
    )
    counts = np.array(bins["count"])
    assert np.array(bins["accuracy"])[counts > 0] == pytest.approx(accuracy)
    assert found == pytest.approx(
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
    found = evaluation.ood_metrics(familiar, unfamiliar)
    assert found["auroc"] == pytest.approx((np.sign(unfamiliar[:, None] - familiar).mean() + 1) / 2)
    assert found["fpr95"] == pytest.approx((familiar >= np.sort(unfamiliar)[1]).mean())
    precisions = [
        (unfamiliar >= t).sum() / (np.r_[familiar, unfamiliar] >= t).sum() for t in unfamiliar
    ]
    assert found["aupr"] == pytest.approx(np.mean(precisions))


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
    found, curve = evaluation.regression_metrics(prediction, y), calibration_curve(prediction, y)
    assert found["rmse"] == pytest.approx(metrics.mean_squared_error(y, 0 * y) ** 0.5)
    assert found["width"]["95"] == pytest.approx(4 * stats.norm.ppf(0.975))
    assert found["coverage"]["90"] == curve["observed"][18]
    assert curve["observed"] == pytest.approx(curve["level"], abs=Z * 0.5 / size**0.5)


def test_warnings_for_a_stuck_and_a_collapsed_posterior():
    model = mlp(3, 3, 3, 3)
    set_posterior(model[2].weight_posterior, 0.0, 1.0)
    set_posterior(model[4].weight_posterior, 0.6, 0.2)
    found = posterior_diagnostics(model)
    stuck, collapsed = found["warnings"]
    assert "initial value in 0.weight," in stuck
    assert "prior in 2.weight." in collapsed
    assert found["layers"][4]["signal_to_noise"] == pytest.approx([3] * 5)


@pytest.mark.parametrize(
    ("probs", "label", "message"), [([2.0, -1.0], 0, "softmax"), ([0.5, 0.5], 2, "out of range")]
)
def test_bad_predictions_are_named(probs, label, message):
    with pytest.raises(bnn.InputError, match=message):
        evaluation.classification_metrics([probs], [label])
