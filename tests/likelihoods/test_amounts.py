"""Targets that are never negative, against SciPy: a mass at zero, and censoring."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.evaluation import Conformal, regression_metrics
from bayesnn.likelihoods import Prediction
from bayesnn.likelihoods.special import approximate_incomplete_gamma
from tests.helpers import Z, assert_mean

LIKELIHOOD = bnn.ZeroInflatedLikelihood()


def reference(outputs):
    """The chance of an amount above zero, and those amounts' distribution."""
    log_mean, raw, logits = np.split(outputs.detach().numpy(), 3, -1)
    shape = (5 * np.tanh(np.logaddexp(0, raw) / 5) + 1e-3) ** -2
    above = stats.gamma(shape, scale=np.exp(log_mean) / shape)
    return special.expit(15 * np.tanh(logits / 15)), above


def reference_density(outputs, y):
    chance, above = reference(outputs)
    return np.where(y == 0, 1 - chance, chance * above.pdf(y))


def test_the_log_likelihood_and_its_gradient():
    outputs = torch.randn(6, 6, dtype=torch.float64, requires_grad=True)
    y = torch.randn(6, 2).double().exp() * (torch.arange(12).view(6, 2) % 3 > 0)

    def expected(each):
        chance, above = reference(each)
        return np.where(y == 0, np.log1p(-chance), np.log(chance) + above.logpdf(y)).sum(1)

    log_prob = LIKELIHOOD.log_prob(outputs, y)
    assert log_prob.detach().numpy() == pytest.approx(expected(outputs))
    (gradient,) = torch.autograd.grad(log_prob.sum(), outputs)
    for column, step in enumerate(1e-6 * torch.eye(6).double()):
        slope = (expected(outputs + step) - expected(outputs - step)) / 2e-6
        assert gradient[:, column].numpy() == pytest.approx(slope, abs=1e-5)


def with_tail(outputs, share):
    return LIKELIHOOD.combine([outputs]).with_tail(*torch.tensor([share, 3, 1.5]).double())


@pytest.mark.parametrize("share", [0, 0.25])
def test_the_mixtures_moments_density_and_cdf(share):
    outputs = torch.randn(4, 5, 3, dtype=torch.float64)
    prediction, (chance, above) = with_tail(outputs, share), reference(outputs)
    prediction = prediction if share else LIKELIHOOD.combine([outputs])
    body, ratio = above.mean() / (1 + 2 * share), above.std() / above.mean()
    spread = np.log1p((1.5 * ratio) ** 2) ** 0.5
    gamma = stats.gamma(ratio**-2, scale=body * ratio**2)
    tail = stats.lognorm(spread, scale=3 * body / np.exp(spread**2 / 2))
    assert tail.std() / tail.mean() == pytest.approx(1.5 * ratio)

    def mixed(read):
        return (chance * ((1 - share) * read(gamma) + share * read(tail))).mean(0)

    mean, second = mixed(lambda d: d.mean()), mixed(lambda d: d.var() + d.mean() ** 2)
    assert prediction.mean.numpy() == pytest.approx(mean)
    assert prediction.std.numpy() == pytest.approx((second - mean**2) ** 0.5)
    assert prediction.zero_probability.numpy() == pytest.approx(1 - chance.mean(0))
    y = np.array([[-1], [0], [0.1], [1], [30.0]])
    density = np.where(y == 0, 1 - chance.mean(0), mixed(lambda d: d.pdf(y)))
    assert prediction.log_prob(y).exp().numpy() == pytest.approx(density)
    assert prediction.cdf(y).numpy() == pytest.approx((y >= 0) * (1 - mixed(lambda d: d.sf(y))))


def test_the_tails_gradient_matches_finite_differences():
    prediction, y = LIKELIHOOD.combine([torch.randn(2, 3, 3).double()]), [[0], [0.1], [9.0]]
    tail = torch.tensor([0.25, 3, 1.5], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: prediction.with_tail(*t).log_prob(np.array(y)), tail)


def test_the_cdf_at_zero_has_the_gradient_of_the_chance_of_zero():
    outputs = torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True)
    results = with_tail(outputs, 0.25).cdf(np.zeros((3, 1))), with_tail(outputs, 0).zero_probability
    assert_close(*(torch.autograd.grad(each.sum(), outputs) for each in results))


def test_widening_stops_at_the_whole_amounts_relative_std():
    narrow, wide = (with_tail(torch.tensor([[[0.0, raw, 99]]]).double(), 0.25) for raw in (-3, 0.5))
    assert wide.noise < 1.25 < wide.std / wide.mean
    assert_close(wide.widened(torch.tensor([9.0])).std, wide.std)
    assert narrow.std < narrow.widened(torch.tensor([99.0])).std <= 1.25 * narrow.mean


def test_the_tails_samples_follow_its_cdf():
    prediction = with_tail(torch.tensor([0.0, 0, 1]).double().expand(1, 20_000, 3), 0.25)
    y = prediction._component_sample(*prediction)[0]
    assert_mean(y - prediction.mean, 0)
    for point in 0, 0.3, 1, 5:
        assert_mean((y <= point).double() - prediction.cdf(torch.full_like(y, point)), 0)


@given(st.integers(0, 1000), st.floats(0.001, 0.999), st.floats(0, 1))
def test_a_quantile_is_zero_or_inverts_the_cdf(seed, level, share):
    outputs = 2 * torch.randn(3, 8, 3, generator=torch.Generator().manual_seed(seed)).double()
    prediction = with_tail(outputs, share)
    quantile = prediction.quantile(level)
    assert ((quantile == 0) == (prediction.zero_probability >= level)).all()
    assert prediction.cdf(quantile)[quantile > 0].numpy() == pytest.approx(level)


def test_a_narrow_gamma_keeps_its_digits_in_float32():
    outputs, y = torch.tensor([[0.0, -7, 15]]), torch.tensor([[1.002]])
    expected = np.log(reference_density(outputs.double(), y.double().numpy())).item()
    assert LIKELIHOOD.log_prob(outputs, y).item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("shape", [0.01, 0.1, 1, 5, 100, 1e4])
def test_the_exported_cdf_is_near_scipys(shape):
    x = np.r_[0, 1e9, stats.gamma(shape).ppf(np.linspace(0.5 if shape < 0.1 else 0.01, 0.999, 99))]
    approximate = approximate_incomplete_gamma(torch.tensor(float(shape)), torch.tensor(x).float())
    assert approximate.numpy() == pytest.approx(special.gammainc(shape, x), abs=5e-4)


def test_its_own_samples_have_its_mean_and_are_covered():
    outputs = 0.5 * torch.randn(8000, 3).double()
    y, prediction = LIKELIHOOD(outputs).sample(), LIKELIHOOD.combine([outputs[None]])
    assert_mean(y - prediction.mean, 0)
    tolerance = Z * (2 * 0.09 / 4000) ** 0.5
    coverage = regression_metrics(prediction, y)["split_coverage"]["90"]
    assert coverage == pytest.approx(0.9, abs=tolerance)
    held, new = slice(4000), slice(4000, None)
    lower, upper = Conformal(prediction.take(held), y[held]).interval(prediction.take(new), 0.9)
    assert ((lower <= y[new]) & (y[new] <= upper)).double().mean() > 0.9 - tolerance


@pytest.mark.parametrize("share", [0, 0.25])
def test_widening_keeps_the_mean_and_the_noise(share):
    prediction = with_tail(torch.randn(4, 5, 3).double() - 2, share)
    wider = prediction.widened(torch.full((5,), 2.0))
    assert_close((wider.mean, wider.aleatoric), (prediction.mean, prediction.aleatoric))
    assert (wider.epistemic > prediction.epistemic).all()


def test_a_wild_output_gives_a_finite_loss_and_a_wrong_target_is_named():
    outputs = torch.tensor([[1e4, 1e4, 1e4], [-1e4, -1e4, -1e4]]).repeat(2, 1)
    assert LIKELIHOOD.log_prob(outputs, torch.tensor([[0.0], [0], [1], [1]])).isfinite().all()
    with pytest.raises(bnn.InputError, match="-2 is negative"):
        bnn.ZeroInflatedLikelihood().log_prob(torch.zeros(1, 3), torch.tensor([[-2.0]]))
    with pytest.raises(bnn.InputError, match="three for each target"):
        LIKELIHOOD(torch.zeros(1, 2))


@pytest.mark.parametrize("is_gaussian", [True, False], ids=["gaussian", "student"])
def test_censoring_moves_only_the_chosen_targets_negative_values_to_zero(is_gaussian):
    means = torch.tensor([-1.0, 0.5, 9]).double().view(1, 3, 1).expand(1, 3, 2)
    ones, truth = torch.ones_like(means), stats.norm if is_gaussian else stats.t(5)
    plain = bnn.RegressionPrediction(means, ones)
    plain = plain if is_gaussian else bnn.StudentTPrediction(means, ones, 5 * ones)
    censored = plain.censored(torch.tensor([True, False]))
    censored = Prediction.cat([censored.take(slice(1)), censored.take(slice(1, 3))])
    centres = np.array([[0, -1], [0.5, 0.5], [9, 9]])
    assert censored.mean.numpy() == pytest.approx(centres)
    for level in 0.05, 0.95:
        expected = np.maximum(centres + truth.ppf(level), [0, -np.inf])
        assert censored.quantile(level).numpy() == pytest.approx(expected)
    below = truth.cdf(-0.1 - centres) * [0, 1]
    assert censored.cdf(torch.full((3, 2), -0.1).double()).numpy() == pytest.approx(below)
    lower, _ = Conformal(censored, censored.mean + 2).interval(censored, 0.5)
    assert lower.numpy() == pytest.approx(np.maximum(centres - 2, [0, -np.inf]), abs=1e-3)
    with pytest.warns(UserWarning, match="unbounded"):  # No bound could hold these.
        Conformal(censored, -ones[0]).interval(censored, 0.5)
    assert censored.affine(-100, 1).quantile(0.5).max() < 0
