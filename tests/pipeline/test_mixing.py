"""The designs of the recipe for tables, their prior, and how held-out rows mix them."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.fitting import fit_run
from bayesnn.posteriors.gaussian import _kl_to_learned
from bayesnn.posteriors.priors import RelevancePrior

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.ConvergenceWarning")


@pytest.fixture(autouse=True)
def table():
    """A step in one column of six."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 6)), columns=list("abcdef"))
    frame.assign(y=(frame.a.abs() > 0.7) + rng.normal(0, 0.1, 400)).to_csv("t.csv", index=False)


def resolved(**values):
    small = {"components": 2, "hidden": 16, "epochs": 30, "lr": 0.03, "progress": False}
    return resolve(
        RunConfig.parse({"data": "t.csv", "target": "y", "device": "cpu"} | small | values)
    )


@pytest.mark.parametrize("kl", [lambda q: q.kl(), lambda q: _kl_to_learned(q, q.prior)])
def test_the_relevance_priors_kl_and_gradients_are_those_of_each_inputs_best_gaussian(kl):
    q = bnn.BayesianLinear(4, 5, prior=RelevancePrior(0.1), init_std=0.02).weight_posterior
    q.mean.data *= torch.tensor([1, 4, 1e-2, 9])  # The third input is at the floor.
    std = (q.mean.square() + q.std.square()).mean(0).sqrt().clamp_min(0.1)
    expected = kl_divergence(Normal(q.mean, q.std), Normal(0, std)).sum()
    assert_close(kl(q), expected)
    gradients = (torch.autograd.grad(3 * each, [q.mean, q.log_std]) for each in (kl(q), expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_sparse_design_drops_the_inputs_that_do_not_matter():
    run = fit_run(*resolved(designs="sparse-smooth:0.3", epochs=100))
    for network in run.model:
        sizes = network.network.first.weight_posterior.mean.norm(dim=0)
        assert sizes[1:].max() < 0.1 * sizes[0]


def test_a_design_that_cannot_fit_is_left_out_of_the_mixture():
    run = fit_run(*resolved(designs=["linear:0.1", "binned:0.1", "sparse-binned:0.1"]))
    assert [design.kind for design in run.info.designs] == 4 * ["binned"]
    assert len(run.predictor.members) == 8


@pytest.mark.parametrize(
    ("values", "betas"),
    [
        ({"beta": 1}, 4 * [1]),
        ({"beta_grid": [1, 2]}, 4 * [1, 2]),
        ({"designs": "Smooth:1e-2"}, [0.01]),
    ],
)
def test_every_design_takes_the_users_betas(values, betas):
    assert resolved(**values)[0].config.betas == betas


@pytest.mark.parametrize("name", ["binned", "deep:0.1", "smooth:-1", "smooth:nan"])
def test_a_wrong_design_is_named(name):
    with pytest.raises(bnn.InputError, match="is no design"):
        resolved(designs=name)
