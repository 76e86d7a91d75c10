import copy
import math

import pytest
import torch
from scipy import optimize, stats
from torch import nn
from torch.distributions import Laplace
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.errors import ConvergenceWarning
from bayesnn.training.noise import NoiseSettler, minimize

OPTIONS = {"progress": False, "device": "cpu", "seed": 0}


def solved(outputs=1):
    """A layer that already gives the targets' mean of zero, so the residuals are the noise."""
    layer = bnn.BayesianLinear(2, outputs, init_std=1e-4)
    for posterior in layer.weight_posterior, layer.bias_posterior:
        nn.init.zeros_(posterior.mean)
    return layer


def fit(model, likelihood, y, x=None, **options):
    x = torch.randn(len(y), 2) if x is None else x
    bnn.Trainer(model, likelihood, **OPTIONS | options).fit((x, y))
    return y - model(x).detach()


@pytest.mark.parametrize("size", [0.01, 100])
@pytest.mark.parametrize(("rows", "options"), [(50, {}), (1000, {}), (3000, {"epochs": 1})])
def test_a_gaussians_std_settles_at_the_residuals_size(size, rows, options):
    likelihood = bnn.GaussianLikelihood()
    residuals = fit(solved(), likelihood, size * torch.randn(rows, 1), **options)
    assert_close(likelihood.noise_std, residuals.square().mean().sqrt(), rtol=0.12, atol=0)


def test_each_output_gets_its_own_std():
    likelihood, sizes = bnn.GaussianLikelihood(torch.ones(3)), torch.tensor([0.01, 1, 100])
    fit(solved(3), likelihood, sizes * torch.randn(500, 3), epochs=2)
    assert_close(likelihood.noise_std, sizes, rtol=0.15, atol=0)


def test_a_students_scale_and_degrees_of_freedom_settle_where_scipys_do():
    y = 30 * torch.distributions.StudentT(3.0).sample((2000, 1))
    likelihood = bnn.StudentTLikelihood(df=20, learn_df=True)
    fit(solved(), likelihood, y, epochs=1, batch_size=500)
    df, _, scale = stats.t.fit(y, floc=0)
    assert likelihood.scale.item() == pytest.approx(scale, rel=0.12)
    assert likelihood.df.item() == pytest.approx(df, rel=0.3)


@pytest.mark.parametrize("dispersion", [0.01, 10])
def test_a_dispersion_settles(dispersion):
    layer, likelihood = solved(), bnn.NegativeBinomialLikelihood()
    nn.init.constant_(layer.bias_posterior.mean, math.log(200))
    truth = bnn.NegativeBinomialLikelihood(dispersion)(torch.full((2000, 1), math.log(200)))
    fit(layer, likelihood, truth.sample(), epochs=1, batch_size=500)
    assert likelihood.dispersion.item() == pytest.approx(dispersion, rel=0.2)


def test_a_users_scale_settles_though_it_must_stay_positive():
    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(1.0))

        def forward(self, output):
            return Laplace(output, self.scale)

    noise = Noise()
    residuals = fit(solved(), noise, 0.05 * torch.randn(100, 1), epochs=2)
    assert_close(noise.scale, residuals.abs().mean(), rtol=0.15, atol=0)


@pytest.mark.parametrize("options", [{"optimizer": "natural"}, {"max_grad_norm": 1.0}, {}])
def test_it_settles_for_a_mixture_and_with_each_optimiser(options):
    model = solved() if options else bnn.Mixture(solved() for _ in range(2))
    likelihood = bnn.GaussianLikelihood()
    fit(model, likelihood, 100 * torch.randn(500, 1), epochs=2, **options)
    assert likelihood.noise_std.item() == pytest.approx(100, rel=0.15)


def test_a_scheduler_still_sees_one_group():
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-3], total_steps=8)

    likelihood = bnn.GaussianLikelihood()
    fit(solved(), likelihood, 100 * torch.randn(500, 1), epochs=2, scheduler=scheduler)
    assert likelihood.noise_std.item() == pytest.approx(100, rel=0.15)


def test_a_noise_waits_to_grow_and_so_leaves_the_early_steps_as_they_were(monkeypatch):
    x = torch.randn(40, 2)
    start = nn.ModuleList([nn.Sequential(solved(), nn.BatchNorm1d(1)), bnn.GaussianLikelihood(0.1)])

    def states():
        parts, seen = copy.deepcopy(start), []
        keep = lambda _: seen.append(copy.deepcopy(parts.state_dict()))  # noqa: E731
        fit(*parts, 5 * x[:, :1], x, callback=keep)
        return seen

    settled = states()
    monkeypatch.setattr(NoiseSettler, "settle", lambda *_: False)
    unsettled = states()
    assert_close(settled[:4], unsettled[:4], rtol=0, atol=0)
    assert settled[4]["1.log_noise_std"].exp() > 3 > unsettled[4]["1.log_noise_std"].exp()


def test_the_best_epoch_and_its_checkpoint_get_a_settled_noise():
    x, model, likelihood = torch.randn(200, 2), solved(), bnn.GaussianLikelihood(1.0)
    y = 100 * x[:, :1]
    options = OPTIONS | {"epochs": 1000, "patience": 1, "lr": 0.1, "out": "run"}
    history = bnn.Trainer(model, likelihood, **options).fit((x, y), (x, x[:, :1] / 5))
    assert len(history) < 10
    assert likelihood.noise_std.item() == pytest.approx(100, rel=0.15)
    again = bnn.Trainer(bnn.load("run", model=nn.Linear(2, 1)))
    assert again.likelihood.noise_std == likelihood.noise_std
    assert_close(again.model.state_dict(), model.state_dict())


def test_a_fixed_noise_and_one_for_each_example_are_not_fitted():
    y = 100 * torch.randn(20, 1)
    fixed, each = bnn.GaussianLikelihood(1.0, False), bnn.GaussianLikelihood(torch.ones(20))
    fit(solved(), fixed, y, epochs=2)
    fit(nn.Sequential(solved(), nn.Flatten(0)), each, y.flatten(), epochs=2)
    assert fixed.noise_std == 1
    assert_close(each.noise_std, torch.ones(20), rtol=0.01, atol=0)


def test_a_users_optimiser_takes_all_the_steps_and_is_told_of_a_far_noise():
    likelihood = bnn.GaussianLikelihood()
    with pytest.warns(ConvergenceWarning, match="far from the size of the residuals"):
        fit(solved(), likelihood, 100 * torch.randn(50, 1), optimizer=torch.optim.Adam)
    assert likelihood.noise_std.item() == pytest.approx(math.exp(10 * 1e-3), rel=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_minimize_finds_what_scipy_finds(seed):
    torch.manual_seed(seed)
    centres, point = 5 * torch.randn(2).double(), torch.zeros(2).double().requires_grad_()

    def loss_of(point):
        return (point + (2 * (centres - point)).exp() / 2).sum() + point.diff().square().sum() / 20

    best = optimize.minimize(lambda p: loss_of(torch.tensor(p)), centres, method="Nelder-Mead")
    first = loss_of(point).item()
    fall = minimize(lambda: loss_of(point), [point])
    assert loss_of(point).item() == pytest.approx(best.fun, abs=5e-3)
    assert fall == pytest.approx(first - loss_of(point).item())
