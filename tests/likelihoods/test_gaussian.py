"""Gaussian and log-normal predictions, against SciPy and torch.distributions."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions as td
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.evaluation.regression import crps
from bayesnn.likelihoods import PositivePrediction


def test_the_moments_are_the_mixtures_when_each_draw_has_its_own_noise():
    means, stds = torch.randn(5, 4), 0.1 + 3 * torch.rand(5, 4)
    actual = bnn.RegressionPrediction(means, stds)
    shares = td.Categorical(torch.ones(4, 5))
    mixture = td.MixtureSameFamily(shares, td.Normal(means.T, stds.T))
    assert_close((actual.mean, actual.std), (mixture.mean, mixture.stddev))
    noise_alone = td.MixtureSameFamily(shares, td.Normal(0.0, stds.T))
    assert_close(actual.aleatoric, noise_alone.variance)


def test_input_dependent_noise_stays_above_its_minimum():
    output, target = torch.tensor([[1.0, -200.0], [1.0, 0.0]]), torch.tensor([1.5, 0.0])
    actual = bnn.HeteroscedasticGaussianLikelihood(min_std=0.25).log_prob(output, target)
    assert actual.numpy() == pytest.approx(stats.norm.logpdf(target, 1, [0.25, 0.25 + np.log(2)]))


def lognormal_mixture(count):
    """SciPy's log-normals, and their prediction."""
    generator = np.random.default_rng(0)
    parts = stats.lognorm(generator.uniform(0.2, 1, count), scale=generator.uniform(1, 9, count))
    return parts, PositivePrediction(torch.tensor(parts.mean()), torch.tensor(parts.std()))


@pytest.mark.parametrize("point", [-1.0, 0.0, 0.3, 4.0, 60.0])
def test_lognormal_density_and_cdf_match_scipy(point):
    (parts, prediction), target = lognormal_mixture(5), torch.tensor(point).double()
    assert prediction.log_prob(target).exp().item() == pytest.approx(parts.pdf(point).mean())
    assert prediction.cdf(target).item() == pytest.approx(parts.cdf(point).mean())


def test_lognormal_moments_and_bounds_match_scipy():
    parts, prediction = lognormal_mixture(5)
    variance = parts.moment(2).mean() - parts.mean().mean() ** 2
    assert prediction.std.item() == pytest.approx(variance**0.5)
    shares = [parts.cdf(bound.item()).mean() for bound in prediction.interval(0.999)]
    assert shares == pytest.approx([0.0005, 0.9995], rel=1e-5)


@pytest.mark.parametrize(("count", "tolerance"), [(1, 1e-6), (40, 1e-6), (300, 2e-3)])
@pytest.mark.parametrize("target", [-2.0, 3.0])
def test_lognormal_crps_matches_quadrature(count, tolerance, target):
    parts, prediction = lognormal_mixture(count)
    below = integrate.quad(lambda x: parts.cdf(x).mean() ** 2, 0, max(target, 0))[0]
    above = integrate.quad(lambda x: parts.sf(x).mean() ** 2, target, 0)[0] if target < 0 else 0
    above += integrate.quad(lambda x: parts.sf(x).mean() ** 2, max(target, 0), np.inf)[0]
    actual = crps(prediction, torch.tensor(target).double())
    assert actual.item() == pytest.approx(below + above, rel=tolerance)
