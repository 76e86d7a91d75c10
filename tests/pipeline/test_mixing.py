"""The designs of the recipe for tables, their prior, and how held-out rows mix them."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.fitting import fit_run
from bayesnn.posteriors.gaussian import _kl_to_learned
from bayesnn.posteriors.priors import RelevancePrior
from bayesnn.sklearn import BayesianClassifier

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


@pytest.mark.slow
def test_many_weak_words_help_as_much_as_in_a_tuned_logistic_regression():
    rng = np.random.default_rng(0)
    words = np.array([a + b + c for a in "bdgkmnprst" for b in "aeiou" for c in "lmnrst"])
    chosen, number = rng.integers(len(words), size=(6000, 8)), rng.normal(size=6000)
    effects = rng.normal(0, 0.3, len(words))[chosen].sum(1)
    y = (0.3 * number + effects + rng.logistic(size=6000) > 0).astype(int)
    x = pd.DataFrame({"number": number, "note": list(map(" ".join, words[chosen]))})
    hashed = np.c_[number, HashingVectorizer(n_features=512).transform(x.note).toarray()]

    def losses(model, inputs):
        probs = model.fit(inputs[:2000], y[:2000]).predict_proba(inputs[2000:])
        return -np.log(probs[np.arange(4000), y[2000:]])

    model = BayesianClassifier(hidden=16, epochs=60, progress=False)
    tuned = GridSearchCV(LogisticRegression(), {"C": [0.1, 0.3, 1, 3]}, scoring="neg_log_loss")
    gaps = losses(model, x) - losses(tuned, hashed)
    assert "linear:1" in model.model_.config.designs
    assert gaps.mean() < 0.002 + 3 * gaps.std() / len(gaps) ** 0.5
