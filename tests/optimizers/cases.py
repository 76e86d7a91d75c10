"""Models that reach each of the optimisers' paths, and a loop that gives two the same noise."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import bayesnn as bnn

NUM_DATA, BETA = 50, 0.7
PRIORS = {
    "standard": lambda: None,
    "shifted": lambda: bnn.GaussianPrior(0.2, 0.3),
    "centered": lambda: bnn.CenteredPrior(0.2),
    "learned": bnn.LearnedPrior,
    "mixture": lambda: bnn.ScaleMixturePrior(0.5, 1, 0.1),
    "laplace": lambda: torch.distributions.Laplace(0.0, 0.5),
}


class Network(nn.Module):
    """Large and small tensors, a convolution, plain parameters and a layer that is never used."""

    def __init__(self, **options):
        super().__init__()
        options = {"init_std": 0.05, **options}
        self.conv = bnn.BayesianConv2d(2, 5, 2, **options)
        self.wide = bnn.BayesianLinear(45, 47, **options)
        self.norm = nn.LayerNorm(47)
        self.first, self.second = (bnn.BayesianLinear(47, 47, **options) for _ in range(2))
        self.head = bnn.BayesianLinear(47, 3, bias=False, **options)
        self.unused = bnn.BayesianLinear(2, 2, **options)

    def forward(self, x):
        x = self.norm(self.wide(self.conv(x).tanh().flatten(1)))
        return self.head(self.second(self.first(x).tanh()).tanh())


def tie_posteriors(model):
    model.second.weight_posterior = model.first.weight_posterior


def tie_means(model):
    model.second.weight_posterior.mean = model.first.weight_posterior.mean


def freeze_parts(model):
    model.first.requires_grad_(False)
    model.wide.weight_posterior.mean.requires_grad_(False)
    model.second.weight_posterior.log_std.requires_grad_(False)
    model.conv.weight_posterior.requires_grad_(False)


def per_weight_prior(model):
    for _, posterior in bnn.named_posteriors(model):
        mean = posterior.mean.detach()
        posterior.prior = bnn.GaussianPrior(mean.flip(0), 0.2 + mean.abs())


def fix_a_row(model):
    model.wide.weight_posterior.fixed_row = 1


def learn_the_priors_mean(model):
    model.wide.weight_posterior.prior.mean = nn.Parameter(torch.tensor(0.1))


CHANGES = [
    tie_posteriors,
    tie_means,
    freeze_parts,
    per_weight_prior,
    fix_a_row,
    learn_the_priors_mean,
    lambda model: model.to(memory_format=torch.channels_last),
    nn.Module.double,
]


def batch(model, seed=0):
    like, generator = model.norm.weight, torch.Generator().manual_seed(seed)
    x = torch.randn(8, 2, 4, 4, generator=generator).to(like)
    return x, torch.randint(3, (8,), generator=generator).to(like.device)


def nll(model, seed):
    """It also seeds torch, so that two models which are alike draw the same noise."""
    torch.manual_seed(seed)
    x, y = batch(model, seed)
    return cross_entropy(model(x), y)


def negative_elbo(model, seed, beta=BETA):
    return nll(model, seed) + beta * bnn.kl_divergence(model) / NUM_DATA


def train(model, optimizer, loss=nll, steps=range(4)):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()


def twins(change=None, device="cpu", **options):
    model = Network(**options).to(device)
    if change is not None:
        change(model)
    return model, copy.deepcopy(model)
