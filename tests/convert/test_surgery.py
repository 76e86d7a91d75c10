import numpy as np
import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import mlp, set_posterior


@pytest.mark.parametrize("prior", [None, bnn.LearnedPrior(), bnn.ScaleMixturePrior(0.5, 1, 0.1)])
def test_posterior_as_prior_is_frozen_and_loads_into_a_fresh_model(prior):
    model = mlp(3, 2, bias=False, prior=prior, init_std=0.3)
    q = model[0].weight_posterior
    old = td.Normal(q.mean.detach().clone(), q.std.detach())
    bnn.posterior_as_prior(model)
    assert bnn.kl_divergence(model).item() == pytest.approx(0, abs=1e-6)
    set_posterior(q, 0.5, 0.1)
    fresh = mlp(3, 2, bias=False, prior=prior)
    fresh.load_state_dict(model.state_dict())
    assert_close(bnn.kl_divergence(fresh), td.kl_divergence(td.Normal(0.5, 0.1), old).sum())
    assert len(list(fresh.parameters())) == 2


def test_pruning_ranks_by_signal_to_noise_over_the_whole_model():
    model = mlp(3, 1)
    set_posterior(model[0].weight_posterior, [[9.0, -0.1, 2.0]], [[10.0, 0.01, 1.0]])
    set_posterior(model[0].bias_posterior, [1.0], [0.9])
    pruned = bnn.prune(model, 0.5)
    assert pruned[0].weight_posterior.mean.tolist() == [pytest.approx([0, -0.1, 2])]
    assert pruned[0].bias.abs() < 1e-9
    assert bnn.kl_divergence(pruned).isfinite()
    assert model[0].weight_posterior.mean.all()


def test_the_weights_with_the_least_mean_per_std_go():
    model, mean, std = mlp(10, 10, bias=False), torch.randn(10, 10), torch.randn(10, 10).exp()
    set_posterior(model[0].weight_posterior, mean, std)
    ratios = np.abs(mean.numpy()) / std.numpy()
    is_zero = bnn.prune(model, 0.3)[0].weight_posterior.mean == 0
    assert is_zero.tolist() == (ratios < np.quantile(ratios, 0.3)).tolist()
