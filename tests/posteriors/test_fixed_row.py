"""A fixed row, such as an embedding's padding, is no part of the distribution."""

import torch
from torch import distributions as td
from torch.testing import assert_close

import bayesnn as bnn


def test_the_entropy_and_the_learned_prior_count_only_the_random_rows():
    mean = torch.randn(3, 4)
    q = bnn.GaussianPosterior(mean, prior=bnn.LearnedPrior(), init_std=0.3, fixed_row=1)
    rest = td.Normal(mean[[0, 2]], 0.3)
    best_prior = td.Normal(0.0, (rest.mean**2 + rest.variance).mean().sqrt())
    assert_close(q.entropy(), rest.entropy().sum())
    assert_close(q.kl(), td.kl_divergence(rest, best_prior).sum())
