"""Student's t and counts, against SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.evaluation.regression import RegressionScores, crps
from bayesnn.likelihoods.special import incomplete_beta

LEVELS = 1e-6, 0.05, 0.5, 0.9, 0.999


def scipy_of(likelihood, outputs):
    outputs = outputs.double().numpy()
    if isinstance(likelihood, bnn.StudentTLikelihood):
        return stats.t(likelihood.df.item(), outputs, likelihood.scale.item())
    if isinstance(likelihood, bnn.PoissonLikelihood):
        return stats.poisson(np.exp(outputs))
    size = 1 / likelihood.dispersion.item()
    return stats.nbinom(size, size / (size + np.exp(outputs)))


def log_density(reference, y):
    return getattr(reference, "logpmf" if hasattr(reference.dist, "pmf") else "logpdf")(y)


@pytest.fixture(
    params=[
        lambda: bnn.StudentTLikelihood(3.0, 0.7),
        lambda: bnn.StudentTLikelihood(300.0, 0.01, learn_df=True),
        bnn.PoissonLikelihood,
        lambda: bnn.NegativeBinomialLikelihood(2.0),
        lambda: bnn.NegativeBinomialLikelihood(1e-4),
    ],
    ids=["t", "narrow t", "poisson", "wide counts", "nearly poisson"],
)
def likelihood(request):
    return request.param().double().requires_grad_(False)


def test_the_incomplete_beta_function():
    a, b, odds = (10 ** (size * torch.rand(3000).double() - 2) for size in (7, 7, 4))
    odds[:1000] = (a / b * (1 + 0.01 * torch.randn(3000)))[:1000]  # Where it converges slowest.
    odds[-2:] = torch.tensor([0, math.inf])
    expected = special.betainc(a.numpy(), b.numpy(), (1 / (1 + 1 / odds)).numpy())
    assert_close(incomplete_beta(a, b, odds).numpy(), expected, rtol=1e-6, atol=1e-300)


def test_a_prediction_is_the_mixture_of_scipys_distributions(likelihood):
    outputs = torch.tensor([-3, 0, 2, 5, 11.0]).double() + 0.3 * torch.randn(6, 5)
    prediction, each = likelihood.combine(outputs.split(4)), scipy_of(likelihood, outputs)
    y = each.rvs(random_state=0)[0]
    assert_close(prediction.mean.numpy(), each.mean().mean(0))
    assert_close(prediction.std.numpy() ** 2, each.var().mean(0) + each.mean().var(0))
    expected = special.logsumexp(log_density(each, y), 0) - math.log(6)
    assert_close(prediction.log_prob(y).numpy(), expected, rtol=1e-6, atol=1e-6)
    assert_close(prediction.cdf(y).numpy(), each.cdf(y).mean(0))
    for level in LEVELS:
        actual = prediction.quantile(level).numpy()
        if isinstance(prediction, bnn.CountPrediction):
            assert (actual == actual.round()).all()
            assert (each.cdf(actual - 1).mean(0) < level).all()
            assert (each.cdf(actual).mean(0) >= level).all()
        else:
            assert_close(each.cdf(actual).mean(0), np.full(5, level), rtol=1e-6, atol=0)
    assert_close(prediction.interval(0.8)[1], prediction.quantile(0.9))


def test_training_scores_and_their_gradients(likelihood):
    output = torch.tensor([-2, 1, 9.0], requires_grad=True)  # In float32, with large counts too.
    y = scipy_of(likelihood, output.detach()).rvs(random_state=0)
    scores = likelihood.float().log_prob(output, torch.tensor(y).float())

    def expected(step):
        return log_density(scipy_of(likelihood, output.detach().double() + step), y)

    assert_close(scores.detach().double().numpy(), expected(0), rtol=1e-3, atol=1e-3)
    (gradient,) = torch.autograd.grad(scores.sum(), output)
    slope = (expected(1e-5) - expected(-1e-5)) / 2e-5
    assert_close(gradient.double().numpy(), slope, rtol=2e-3, atol=2e-3)


def test_a_cauchy_has_quantiles_and_no_std():
    prediction = bnn.StudentTLikelihood(1.0, learn_scale=False).combine([torch.zeros(1, 1)])
    assert prediction.std.isinf().all()
    assert prediction.quantile(0.75).item() == pytest.approx(1)


def test_counts_refuse_other_targets_and_survive_wild_outputs():
    for wrong in 0.5, -1.0:
        with pytest.raises(bnn.InputError, match="is no count"):
            bnn.PoissonLikelihood().log_prob(torch.zeros(1), torch.tensor([wrong]))
    for kind in bnn.PoissonLikelihood, bnn.NegativeBinomialLikelihood:
        prediction = kind().combine([torch.tensor([[-1e6, 1e6]])])
        assert torch.stack([prediction.std, *prediction.interval()]).isfinite().all()
        assert (prediction.log_prob(torch.tensor([0.5, -1])) == -math.inf).all()


@pytest.mark.parametrize(
    "kind", [bnn.StudentTLikelihood, bnn.PoissonLikelihood, bnn.NegativeBinomialLikelihood]
)
def test_metrics_and_conformal_bounds_on_targets_from_the_model(kind):
    likelihood, count = kind().requires_grad_(False), 2000
    outputs = torch.ones(1, count, 2)
    prediction, y = likelihood.combine([outputs]), likelihood(outputs[0]).sample()
    reference, first = scipy_of(likelihood, torch.ones(())), y[0, 0].item()
    if kind is bnn.StudentTLikelihood:
        exact = integrate.quad(lambda v: reference.cdf(v) ** 2, -np.inf, first)[0]
        exact += integrate.quad(lambda v: reference.sf(v) ** 2, first, np.inf)[0]
    else:
        exact = ((reference.cdf(np.arange(200)) - (np.arange(200) >= first)) ** 2).sum()
    scores = crps(likelihood.combine([outputs[:, :200]]), torch.full((200, 2), first))
    assert abs(scores.mean() - exact) < 5 * scores.std() / 20

    part = likelihood.combine([outputs[:, :500]])
    curve = RegressionScores.of(part, y[:500]).calibration_curve()
    assert np.allclose(curve["observed"], curve["level"], atol=5 * 0.5 / 1000**0.5)

    wrong = likelihood.combine([outputs - 1])
    conformal = evaluation.Conformal(wrong, y)
    lower, upper = conformal.interval(wrong, 0.9)
    inside = ((lower <= y) & (y <= upper)).float().mean(0)
    assert (inside >= 0.9).all()
    assert (inside < (0.902 if kind is bnn.StudentTLikelihood else 0.97)).all()
    assert prediction.mean.shape == lower.shape


def test_a_dispersion_is_learnt_and_remembered():
    x = torch.randn(2000, 1)
    y = bnn.NegativeBinomialLikelihood(0.25)(1 + x).sample()
    model, likelihood = bnn.BayesianLinear(1, 1), bnn.NegativeBinomialLikelihood()
    bnn.Trainer(model, likelihood, epochs=60, batch_size=500, lr=0.1).fit((x, y))
    assert likelihood.dispersion.item() == pytest.approx(0.25, abs=0.1)  # Its error is about 0.02.
    mean = bnn.Predictor(model, likelihood)(torch.zeros(1, 1)).mean
    assert mean.item() == pytest.approx(math.e, rel=0.1)
    with pytest.raises(bnn.InputError, match="trained with a NegativeBinomialLikelihood"):
        bnn.predict(model, x)


def test_a_t_keeps_its_digits_as_it_nears_a_gaussian():
    likelihood, y = bnn.StudentTLikelihood(1e7), torch.randn(5, 1)
    expected = torch.tensor(stats.t(1e7).logpdf(y), dtype=torch.float32)
    assert_close(likelihood.log_prob(torch.zeros(5, 1), y), expected[:, 0])
    assert_close(likelihood.combine([torch.zeros(1, 5, 1)]).log_prob(y), expected)


def test_a_ts_state_holds_its_degrees_of_freedom():
    fixed = bnn.StudentTLikelihood(9.0)
    fixed.load_state_dict(bnn.StudentTLikelihood(3.0, learn_df=True).state_dict())
    assert fixed.df.item() == pytest.approx(3)
