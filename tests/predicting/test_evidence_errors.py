"""The evidence's estimates and standard errors, recomputed from the weights that were drawn."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import bayesnn as bnn
from tests.helpers import LinearRegression, set_posterior

DRAWS = 12


@pytest.mark.parametrize("prior", ["shifted", "learned"])
def test_each_figure_follows_from_the_draws(prior):
    task, seen = LinearRegression(), []
    mean, std = (tensor.numpy() for tensor in task.mean_field())
    std = 1.3 * std
    own, density = {
        "shifted": (bnn.GaussianPrior(0.5, 2.0), stats.norm(0.5, 2.0)),
        "learned": (bnn.LearnedPrior(), stats.norm(0, np.mean(mean**2 + std**2) ** 0.5)),
    }[prior]
    layer = bnn.BayesianLinear(3, 1, bias=False, prior=own).double()
    set_posterior(layer.weight_posterior, mean, std)
    layer.register_forward_hook(lambda module, *_: seen.append(module.weight.clone()))

    found = bnn.estimate_evidence(layer, task.likelihood, (task.x, task.y), num_samples=DRAWS)

    weights = torch.cat(seen)
    assert weights.shape == (DRAWS, 3)
    log_likelihoods = stats.norm.logpdf(task.y, weights @ task.x.T, task.noise_std).sum(1)
    assert found.expected_log_likelihood == pytest.approx(log_likelihoods.mean())
    assert found.expected_log_likelihood_se == pytest.approx(stats.sem(log_likelihoods))
    assert found.elbo_se == pytest.approx(stats.sem(log_likelihoods))  # The KL is exact.

    log_ratios = (density.logpdf(weights) - stats.norm.logpdf(weights, mean, std)).sum(1)
    log_weights = log_likelihoods + log_ratios
    assert found.importance_weighted == pytest.approx(special.logsumexp(log_weights, b=1 / DRAWS))
    left_out = [special.logsumexp(np.delete(log_weights, index)) for index in range(DRAWS)]
    jackknife = ((DRAWS - 1) * np.var(left_out)) ** 0.5
    assert found.importance_weighted_se == pytest.approx(jackknife, rel=1e-5)
    kish = np.exp(log_weights).sum() ** 2 / np.exp(2 * log_weights).sum()
    assert found.effective_sample_size == pytest.approx(kish, rel=1e-5)
