import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as td
from torch.testing import assert_close

import bayesnn as bnn


def test_the_moments_are_the_mixtures_when_each_draw_has_its_own_noise():
    means, stds = torch.randn(5, 4), 0.1 + 3 * torch.rand(5, 4)
    found = bnn.RegressionPrediction(means, stds)
    shares = td.Categorical(torch.ones(4, 5))
    mixture = td.MixtureSameFamily(shares, td.Normal(means.T, stds.T))
    assert_close((found.mean, found.std), (mixture.mean, mixture.stddev))
    noise_alone = td.MixtureSameFamily(shares, td.Normal(0.0, stds.T))
    assert_close(found.aleatoric, noise_alone.variance)


def test_input_dependent_noise_stays_above_its_minimum():
    output, target = torch.tensor([[1.0, -200.0], [1.0, 0.0]]), torch.tensor([1.5, 0.0])
    found = bnn.HeteroscedasticGaussianLikelihood(min_std=0.25).log_prob(output, target)
    assert found.numpy() == pytest.approx(stats.norm.logpdf(target, 1, [0.25, 0.25 + np.log(2)]))
