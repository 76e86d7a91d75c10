"""The same prediction, on the CPU and on the device, gets the same scores."""

import functools

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.evaluation.regression import crps
from bayesnn.likelihoods import PositivePrediction
from tests.devices.helpers import LABELS, LIKELIHOODS, REALS, X, as_array, assert_as_on_cpu, plain

NUMERIC = ["gaussian", "student", "poisson", "negative_binomial", "positive"]
TARGETS = {
    "tensor": lambda y, _: y,
    "device_tensor": lambda y, device: y.to(device),
    "float64_tensor": lambda y, _: torch.from_numpy(as_array(y)),
    "array": lambda y, _: as_array(y),
}


@functools.cache
def on_cpu(kind):
    """A prediction, and its targets."""
    torch.manual_seed(0)
    if kind == "positive":
        means, stds = on_cpu("gaussian")[0]
        return PositivePrediction(means.exp(), stds), REALS.exp()
    make, outputs, y = LIKELIHOODS[kind]
    return bnn.predict(bnn.bayesianize(plain(outputs), init_std=0.1), X, make(), num_samples=4), y


def moved(kind, device, form="tensor"):
    prediction, y = on_cpu(kind)
    return prediction.to(device), TARGETS[form](y, device)


@pytest.mark.parametrize("form", TARGETS)
@pytest.mark.parametrize("kind", [*LIKELIHOODS, "positive"])
def test_a_prediction_scores_each_form_of_target(kind, form, device):
    def job(place):
        prediction, y = moved(kind, place, form)
        methods = [name for name in ("log_prob", "cdf") if hasattr(prediction, name)]
        return [getattr(prediction, name)(y).float() for name in methods]

    assert all(actual.device == device for actual in assert_as_on_cpu(job, device))


@pytest.mark.parametrize("kind", [*NUMERIC, "function"])
def test_a_predictions_spread(kind, either_gpu):
    def job(place):
        prediction, _ = moved(kind, place)
        return *prediction.interval(0.9), prediction.std, prediction.epistemic

    assert all(actual.device == either_gpu for actual in assert_as_on_cpu(job, either_gpu))


@pytest.mark.parametrize("form", ["device_tensor", "array"])
@pytest.mark.parametrize("kind", NUMERIC)
def test_regression_metrics(kind, form, device):
    def job(place):
        given = moved(kind, place, form)
        return evaluation.regression_metrics(*given), crps(*given).float()

    assert assert_as_on_cpu(job, device)[1].device == device


@pytest.mark.parametrize("form", ["device_tensor", "array"])
@pytest.mark.parametrize("kind", [*NUMERIC, "categorical"])
def test_conformal(kind, form, either_gpu):
    def job(place):
        prediction, y = moved(kind, place, form)
        conformal = evaluation.Conformal(prediction, y, torch.arange(len(y), device=place) // 2)
        return (conformal.sets if kind == "categorical" else conformal.interval)(prediction)

    assert assert_as_on_cpu(job, either_gpu)[0].device == either_gpu


CLASS_SCORES = {
    "classification_metrics": lambda p, y: evaluation.classification_metrics(p.probs, y),
    "bootstrap_intervals": lambda p, y: evaluation.bootstrap_intervals(p.probs, y, groups=y),
    "reliability": lambda p, y: evaluation.reliability(p.probs, y, num_bins=1),
    "ood_metrics": lambda p, _: evaluation.ood_metrics(p.entropy, p.aleatoric),
    "risk_coverage": lambda p, y: evaluation.risk_coverage(-p.entropy, y == 0),
    "abstention_threshold": lambda p, y: evaluation.abstention_threshold(-p.entropy, y >= 0, 0.2),
    "shift_curve": lambda p, y: evaluation.shift_curve(lambda _: p, X, y, torch.add, [0.0]),
}


@pytest.mark.parametrize("form", TARGETS)
@pytest.mark.parametrize("name", CLASS_SCORES)
def test_each_score_of_classes(name, form, device):
    assert_as_on_cpu(lambda place: CLASS_SCORES[name](*moved("categorical", place, form)), device)


# Student's t takes seconds where float64 stays on the device.
@pytest.mark.parametrize("kind", ["gaussian", "negative_binomial", "positive", "categorical"])
def test_the_device_may_be_torchs_default(kind, either_gpu):
    def job(place):
        prediction, y = moved(kind, place, "array")
        with place:
            conformal = evaluation.Conformal(prediction, y)
            if kind == "categorical":
                return conformal.sets(prediction), CLASS_SCORES["shift_curve"](prediction, LABELS)
            return conformal.interval(prediction), evaluation.regression_metrics(prediction, y)

    assert_as_on_cpu(job, either_gpu)


@pytest.mark.parametrize("dispersion", [0, 1e-5, 0.01, 3])
def test_large_counts_keep_their_digits_without_float64(dispersion, device):
    counts = torch.tensor([0, 1, 3, 4, 50, 3e3, 1e5]).repeat(3)
    log_means = (counts + counts.sqrt() + 0.5).log() + torch.tensor([0, -20, 4]).repeat_interleave(
        7
    )
    likelihood = (
        bnn.NegativeBinomialLikelihood(dispersion) if dispersion else bnn.PoissonLikelihood()
    )

    def job(place):
        output = log_means.to(place, copy=True).requires_grad_()
        log_prob = likelihood.to(place).log_prob(output, counts.to(place))
        return log_prob, torch.autograd.grad(log_prob.sum(), [output, *likelihood.parameters()])

    assert_as_on_cpu(job, device)


@pytest.mark.parametrize("df", [0.1, 1, 4, 7.5, 8, 30, 1e3, 1e7])
def test_students_density_keeps_its_digits_at_any_df(df, device):
    actual = bnn.StudentTLikelihood(df).log_prob(0 * REALS.to(device), REALS.to(device))
    assert_close(actual.cpu(), torch.tensor(stats.t.logpdf(REALS[:, 0], df)).float())
