"""`load` on what `Trainer` wrote."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.files import read_tensors, write_tensors
from tests.helpers import blobs, mlp


def plain():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)
    layers[2].weight = layers[0].weight
    return nn.Sequential(*layers)


def seeded_prediction(model, x, likelihood=None):
    torch.manual_seed(1)
    return tuple(bnn.predict(model, x, likelihood, num_samples=4))


MODELS = {
    "centred": lambda: bnn.bayesianize(plain(), prior=bnn.CenteredPrior(), init_std=0.1),
    "a part": lambda: bnn.bayesianize(
        plain(), prior=bnn.LearnedPrior(), include=["1", "4"], estimator="local"
    ),
    "scale mixture": lambda: bnn.bayesianize(plain(), prior=bnn.ScaleMixturePrior(0.3, 2, 0.1)),
    "mixture": lambda: bnn.Mixture([bnn.bayesianize(plain(), init_std=0.1) for _ in range(2)]),
    "last layer": lambda: bnn.fit_posterior(plain(), blobs()),
    "linearised": lambda: bnn.fit_posterior(plain(), blobs(), include="*"),
}


@pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
@pytest.mark.parametrize("name", MODELS)
def test_the_whole_posterior_comes_back_from_the_plain_model(name):
    (x, y), model, given = blobs(), MODELS[name](), plain()
    bnn.Trainer(model, epochs=3, lr=0.3, patience=1, out="run").fit((x, y), (x, (y + 1) % 3))
    loaded = bnn.load("run", model=given)
    assert not any(bnn.named_posteriors(given))
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(seeded_prediction(loaded, x), seeded_prediction(model, x))
    assert [row[:4] for row in bnn.summary(loaded).rows] == [
        row[:4] for row in bnn.summary(model).rows
    ]


@pytest.mark.parametrize(
    "likelihood",
    [
        bnn.GaussianLikelihood(torch.tensor([1.0, 2, 3])),
        bnn.GaussianLikelihood(0.2, learn_noise=False),
        bnn.StudentTLikelihood(learn_df=True),
        bnn.NegativeBinomialLikelihood(),
        bnn.BernoulliLikelihood(ignore_index=7, class_weights=[1, 2]),
    ],
)
def test_the_likelihood_comes_back_and_predict_uses_it(likelihood):
    x, model = torch.randn(20, 4), mlp(4, 3)
    bnn.Trainer(model, likelihood, epochs=2, lr=0.1, out="run").fit((x, torch.ones(20, 3)))
    loaded = bnn.load("run", model=nn.Sequential(nn.Linear(4, 3)))
    assert_close(seeded_prediction(loaded, x), seeded_prediction(model, x, likelihood))
    assert_close(dict(loaded.likelihood.named_parameters()), dict(likelihood.named_parameters()))
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert bnn.Trainer(loaded).likelihood is loaded.likelihood
    assert not hasattr(bnn.to_deterministic(loaded), "likelihood")


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, output):
        return torch.distributions.Laplace(output, self.log_scale.exp())


def test_the_users_own_parts_must_be_given():
    x, noise, prior = torch.randn(20, 4), OwnNoise(), torch.distributions.Laplace(0.0, 1.0)
    bnn.Trainer(mlp(4, 3, prior=prior), noise, epochs=2, out="run").fit((x, x[:, :3]))
    faults = {
        "pass the plain model": None,
        "give the Bayesian model": nn.Sequential(nn.Linear(4, 3)),
        "has no 0.weight": nn.Linear(4, 3),
        "a different model": mlp(4, 5, prior=prior),
    }
    for message, model in faults.items():
        with pytest.raises(bnn.InputError, match=message):
            bnn.load("run", model=model)
    with pytest.raises(bnn.InputError, match="trained with a custom likelihood"):
        bnn.predict(bnn.load("run", model=mlp(4, 3, prior=prior)), x)
    loaded = bnn.load("run", model=mlp(4, 3, prior=prior), likelihood=OwnNoise())
    assert loaded.likelihood.function.log_scale == noise.log_scale != 0


def test_a_checkpoint_without_a_blueprint_opens_into_the_bayesian_model(tmp_path):
    model, path = mlp(4, 3), tmp_path / "run/checkpoint.safetensors"
    bnn.Trainer(model, epochs=1, out="run").fit(blobs())
    tensors, notes = read_tensors(path, "")
    write_tensors(path, tensors, {key: notes[key] for key in ("seed", "history")})
    assert_close(bnn.load("run", model=mlp(4, 3)).state_dict(), model.state_dict())
    with pytest.raises(bnn.InputError, match="give the Bayesian model"):
        bnn.load("run", model=bnn.to_deterministic(model))
