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
@pytest.mark.slow
def test_a_flat_fit_to_a_sine_is_warned_of(prior):
    model = bnn.bayesianize(network(), prior=prior, init_std=0.01, estimator="local")
    trainer = bnn.Trainer(model, bnn.GaussianLikelihood(), epochs=1000, lr=0.02, **QUIET)
    with pytest.warns(
        bnn.PosteriorWarning, match="fallen back to its prior.*fit_posterior"
    ) as seen:
        trainer.fit(sine())
    assert seen[0].filename == __file__


@pytest.mark.slow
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


@pytest.mark.parametrize("seed", range(4))
def test_a_shift_of_all_the_logits_is_no_spread(seed):
    torch.manual_seed(seed)
    plain, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(64, 3)
    y = (x[:, 0] > 0).long()
    bnn.Trainer(plain, objective=bnn.NLLLoss, epochs=30, lr=0.03, **QUIET).fit((x, y))
    model = bnn.fit_posterior(plain, (x, y), include="*")
    assert (bnn.predict(model, x).probs.argmax(1) == y).float().mean() > 0.85


def test_an_ordinary_fit_passes_and_the_check_leaves_no_trace():
    model, data = bnn.bayesianize(network(4, 3), init_std=0.01), blobs(300)
    generator = torch.get_rng_state()
    bnn.Trainer(model, epochs=200, lr=0.05, **QUIET).fit(data)
    assert torch.equal(generator, torch.get_rng_state())


class Stateful(nn.Module):
    """In eval mode it answers with labels, which have no spread to judge."""

    def __init__(self):
        super().__init__()
        self.dense, self.calls_in_eval = bnn.BayesianLinear(4, 3), 0

    def forward(self, x):
        self.calls_in_eval += not self.training
        return self.dense(x) if self.training else self.dense(x).argmax(1).tolist()


def test_a_model_that_cannot_be_judged_keeps_its_fit_and_its_state():
    model, (x, y) = Stateful(), blobs()
    assert len(bnn.Trainer(model, epochs=2, **QUIET).fit([(x, y)], num_data=len(x))) == 2
    assert model.calls_in_eval == 0
