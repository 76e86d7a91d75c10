"""A likelihood's parameters are trained, fixed, or refused."""

import pytest
import torch
from torch import nn

import bayesnn as bnn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, output):
        return torch.distributions.Laplace(output, self.log_scale.exp())


def train(model, loss, *optimizers, accumulate=1):
    x = torch.randn(20, 3)
    for _ in range(15):
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=False)
        for _ in range(accumulate):
            loss(model(x), x[:, :1].round().abs()).backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(
    "make",
    [
        bnn.GaussianLikelihood,
        lambda: bnn.GaussianLikelihood(0.3),
        bnn.StudentTLikelihood,
        bnn.NegativeBinomialLikelihood,
        Scaled,
    ],
)
@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, torch.optim.SGD, bnn.ELBOAdam, bnn.NaturalGradient]
)
def test_a_noise_that_no_optimiser_holds_stops_training(make, kind):
    model = bnn.BayesianLinear(3, 1)
    criterion = bnn.ELBOLoss(model, make(), 20)
    if kind.__module__.startswith("torch"):
        loss, optimizer = criterion, kind(model.parameters())
    else:
        loss, optimizer = criterion.likelihood.mean_nll, kind(model, 20)
    with pytest.raises(bnn.InputError, match="no optimiser holds"):
        train(model, loss, optimizer)
    criterion.likelihood.requires_grad_(False)
    train(model, loss, optimizer)


@pytest.mark.parametrize("accumulate", [1, 20])
def test_an_optimiser_of_its_own_is_enough(accumulate):
    model, likelihood = bnn.BayesianLinear(3, 1), bnn.GaussianLikelihood()
    optimizers = bnn.ELBOAdam(model, 20), torch.optim.Adam(likelihood.parameters())
    train(model, likelihood.mean_nll, *optimizers, accumulate=accumulate)
    assert likelihood.noise_std != 1


def test_a_fused_optimiser_is_seen_to_step():
    model, x = bnn.BayesianLinear(3, 1), torch.ones(2, 3)
    criterion = bnn.ELBOLoss(model, bnn.GaussianLikelihood(), 20)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def steps():
        for _ in range(15):
            loss = criterion(model(x), x[:, :1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    with pytest.raises(bnn.InputError, match="no optimiser holds"):
        steps()


def test_its_optimiser_may_step_rarely():
    model, likelihood = bnn.BayesianLinear(3, 1), bnn.GaussianLikelihood()
    rare = torch.optim.Adam(likelihood.parameters())
    train(model, likelihood.mean_nll, bnn.ELBOAdam(model, 20))
    rare.step()
    assert likelihood.noise_std != 1


def test_a_noise_may_wait_at_a_rate_of_zero():
    model, likelihood = bnn.BayesianLinear(3, 1), bnn.GaussianLikelihood()
    optimizer = bnn.ELBOAdam(model, 20, likelihood=likelihood)
    optimizer.param_groups[-1]["lr"] = 0
    for _ in range(15):
        optimizer.zero_grad()
        likelihood.mean_nll(model(torch.ones(2, 3)), torch.ones(2, 1)).backward()
        optimizer.step()
    assert likelihood.noise_std == 1
