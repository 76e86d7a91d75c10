"""The warnings of a posterior that is a point, or its prior."""

import pytest
import torch
from torch import nn

import bayesnn as bnn
from tests.helpers import blobs

pytestmark = pytest.mark.filterwarnings("error::bayesnn.PosteriorWarning")
QUIET = {"progress": False, "device": "cpu", "seed": 0}


def network(inputs=1, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 50), nn.Tanh(), nn.Linear(50, outputs))


def sine():
    x = torch.linspace(-3, 3, 20)[:, None]
    return x, (2 * x).sin() + 0.05 * torch.randn_like(x)


@pytest.mark.parametrize("prior", [None, bnn.LearnedPrior()], ids=["gaussian", "learned"])
def test_a_flat_fit_to_a_sine_is_warned_of(prior):
    model = bnn.bayesianize(network(), prior=prior, init_std=0.01, estimator="local")
    trainer = bnn.Trainer(model, bnn.GaussianLikelihood(), epochs=1000, lr=0.02, **QUIET)
    with pytest.warns(
        bnn.PosteriorWarning, match="fallen back to its prior.*fit_posterior"
    ) as seen:
        trainer.fit(sine())
    assert seen[0].filename == __file__


def test_the_remedy_fits_the_sine():
    plain, likelihood, data = network(), bnn.GaussianLikelihood(), sine()
    bnn.Trainer(plain, likelihood, objective=bnn.NLLLoss, epochs=1000, lr=0.02, **QUIET).fit(data)
    model = bnn.fit_posterior(plain, data, likelihood, include="*")
    x = torch.linspace(-3, 3, 200)[:, None]
    assert (bnn.predict(model, x, likelihood).mean - (2 * x).sin()).square().mean().sqrt() < 0.2


def test_a_trained_model_that_is_only_converted_is_warned_of():
    plain, (x, y) = network(4, 3), blobs(300)
    bnn.Trainer(plain, objective=bnn.NLLLoss, lr=0.02, **QUIET).fit((x, y))
    for use in lambda m: bnn.predict(m, x), bnn.Predictor:
        model = bnn.bayesianize(plain)
        with pytest.warns(bnn.PosteriorWarning, match="no wider than a point") as seen:
            use(model)
        assert seen[0].filename == __file__
        use(model)  # Once is enough.
    with pytest.warns(bnn.PosteriorWarning, match="no wider than a point.*init_std"):
        bnn.Trainer(model, epochs=2, **QUIET).fit((x, y))
    model = bnn.bayesianize(plain)
    with bnn.posterior_mean(model):
        bnn.predict(model, x)


def test_a_posterior_that_much_data_has_rightly_narrowed_passes():
    x, plain, likelihood = torch.randn(20_000, 3), nn.Linear(3, 1), bnn.GaussianLikelihood()
    y = plain(x).detach() + 0.01 * torch.randn(20_000, 1)
    model = bnn.fit_posterior(plain, (x, y), likelihood)
    assert bnn.predict(model, x[:100], likelihood).epistemic.mean() < 1e-6


def test_an_ordinary_fit_passes_and_the_check_leaves_no_trace():
    model, data = bnn.bayesianize(network(4, 3), init_std=0.01), blobs(300)
    generator = torch.get_rng_state()
    bnn.Trainer(model, epochs=200, lr=0.05, **QUIET).fit(data)
    assert torch.equal(generator, torch.get_rng_state())
