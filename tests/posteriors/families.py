"""A second family of posterior, written with nothing but the public API."""

import math

import torch
from torch import nn
from torch.distributions import LowRankMultivariateNormal, MultivariateNormal, kl_divergence

import bayesnn as bnn


class RankOnePosterior(bnn.Posterior):
    """N(mean, scale² I + direction directionᵀ). Its noise has one number more than its mean."""

    def __init__(self, mean, *, prior=None):
        super().__init__(mean, prior=prior)
        self.log_scale = nn.Parameter(mean.new_tensor(math.log(0.1)))
        self.direction = nn.Parameter(0.1 * torch.randn_like(mean))

    @property
    def std(self):
        return torch.hypot(self.log_scale.exp(), self.direction)

    def noise(self, *batch_shape):
        like = {"dtype": self.mean.dtype, "device": self.mean.device}
        return torch.randn(*batch_shape, self.mean.numel() + 1, **like)

    def draw(self, noise=None):
        noise = self.noise() if noise is None else noise
        independent = noise[1:].view(self.mean.shape)
        return self.mean + self.log_scale.exp() * independent + self.direction * noise[0]

    def log_prob(self, weight):
        return self.as_torch().log_prob(weight.flatten())

    def entropy(self):
        return self.as_torch().entropy()

    def as_torch(self):
        variance = (2 * self.log_scale).exp().expand(self.mean.numel())
        return LowRankMultivariateNormal(self.mean.flatten(), self.direction.view(-1, 1), variance)


@bnn.register_kl(RankOnePosterior, bnn.GaussianPrior)
def _kl(posterior, prior):
    mean, std = (t.expand_as(posterior.mean).flatten() for t in (prior.mean, prior.std))
    return kl_divergence(posterior.as_torch(), MultivariateNormal(mean, scale_tril=std.diag()))


def with_family(model, family):
    """Give each of the model's Bayesian layers posteriors of `family`, at the same means."""
    for layer in list(model.modules()):
        for name, posterior in getattr(layer, "own_posteriors", dict)().items():
            setattr(layer, f"{name}_posterior", family(posterior.mean, prior=posterior.prior))
    return model
