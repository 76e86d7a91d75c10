"""`fit_posterior` sets whatever a likelihood learns."""

import math

import pytest
import torch
from scipy import stats
from torch import distributions as td
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import Z

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")


class CustomNormal(bnn.Likelihood):
    """Its std is a bare parameter, which a step may make negative."""

    def __init__(self, std=1.0):
        super().__init__()
        self.std, self.unused = nn.Parameter(torch.tensor(std)), nn.Parameter(torch.ones(2))

    def distribution(self, output):
        return td.Normal(output, self.std, validate_args=True)


def line(count=2000, outputs=1):
    x, plain = torch.randn(count, 1), nn.Linear(1, outputs)
    return x, plain, plain(x).detach()


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_students_scale_and_df_are_those_of_scipy(scale):
    (x, plain, centre), likelihood = line(), bnn.StudentTLikelihood(10, learn_df=True)
    y = td.StudentT(4, centre, scale).sample()
    bnn.fit_posterior(plain, (x, y), likelihood)
    df, _, expected = stats.t.fit(((y - centre) / scale).double().flatten(), floc=0)
    assert likelihood.scale.item() == pytest.approx(expected * scale, rel=0.01)
    assert likelihood.df.item() == pytest.approx(df, rel=0.03)
    assert [p.requires_grad and p.grad is None for p in likelihood.parameters()] == [True, True]


def test_each_output_gets_its_dispersion_even_if_it_is_zero():
    (x, plain, centre), likelihood = line(outputs=2), bnn.NegativeBinomialLikelihood(torch.ones(2))
    plain.bias.data += 4
    rates = (centre + 4).exp() * torch.stack([td.Gamma(4, 4).sample((2000,)), torch.ones(2000)], 1)
    bnn.fit_posterior(plain, (x, torch.poisson(rates)), likelihood)
    wide, poisson = likelihood.dispersion.tolist()
    assert wide == pytest.approx(0.25, rel=Z * math.sqrt(2 / 2000))
    assert poisson < Z * math.sqrt(2 / 2000) / rates.mean()


def test_what_is_fixed_stays():
    x, plain, y = line(100)
    frozen = CustomNormal(0.3)
    frozen.std.requires_grad_(False)
    for likelihood in frozen, bnn.StudentTLikelihood(learn_scale=False):
        before = {name: value.clone() for name, value in likelihood.state_dict().items()}
        bnn.fit_posterior(plain, (x, y + 0.01 * torch.randn_like(y)), likelihood)
        assert_close(likelihood.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("validates", [False, True])
def test_a_users_own_normal_agrees_with_the_closed_form_where_the_weights_fit_noise(validates):
    x, x_val, weights = torch.randn(60, 30), torch.randn(500, 30), torch.randn(30, 1)
    y, y_val = (rows @ weights + 0.05 * torch.randn(len(rows), 1) for rows in (x, x_val))
    plain, val_data = nn.Linear(30, 1, bias=False), (x_val, y_val) if validates else None
    plain.weight.data = torch.linalg.lstsq(x, y).solution.T
    custom, closed = CustomNormal(), bnn.GaussianLikelihood()
    actual, expected = (
        bnn.fit_posterior(plain, (x, y), k, val_data=val_data) for k in (custom, closed)
    )
    # Maximum likelihood would give 0.7 of it. The draws' variance is a mean of 8 × 30 squares.
    tolerance = Z * math.sqrt(2 / 240) / 4
    assert custom.std.item() == pytest.approx(closed.noise_std.item(), rel=tolerance)
    assert_close(actual.posterior.std, expected.posterior.std, rtol=tolerance, atol=0)


def test_a_scale_for_each_example_keeps_its_proportions():
    x, plain, centre = line(500)
    known = torch.rand(500, 1) + 0.5
    likelihood = bnn.StudentTLikelihood(scale=known)
    bnn.fit_posterior(plain, (x, td.StudentT(4, centre, 0.1 * known).sample()), likelihood)
    factors = likelihood.scale.detach() / known
    assert_close(factors, factors[0].expand_as(factors))
    assert factors[0].item() == pytest.approx(0.1, rel=Z / math.sqrt(500))
