import numpy as np
import torch

import bayesnn as bnn
from tests.helpers import mlp, set_posterior


def test_the_weights_with_the_least_mean_per_std_go():
    model, mean, std = mlp(10, 10, bias=False), torch.randn(10, 10), torch.randn(10, 10).exp()
    set_posterior(model[0].weight_posterior, mean, std)
    ratios = np.abs(mean.numpy()) / std.numpy()
    is_zero = bnn.prune(model, 0.3)[0].weight_posterior.mean == 0
    assert is_zero.tolist() == (ratios < np.quantile(ratios, 0.3)).tolist()
