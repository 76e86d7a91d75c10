import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import blobs

OPTIONS = {"progress": False, "device": "cpu", "seed": 0}


def converted(prior):
    torch.manual_seed(0)
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    return bnn.bayesianize(nn.Sequential(*layers), prior=prior)


def data():
    x, y = blobs(200)
    return x.repeat(1, 16) / 4, y


@pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
def test_the_floor_prevents_the_early_collapse():
    def accuracy(prior):
        trainer = bnn.Trainer(converted(prior), epochs=30, lr=0.005, check_every=30, **OPTIONS)
        return trainer.fit(data(), data())[-1]["val_accuracy"]

    assert accuracy(bnn.LearnedPrior(min_std=0)) < 0.5
    assert accuracy(bnn.LearnedPrior()) > 0.9


@pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
@pytest.mark.parametrize("options", [{}, {"optimizer": "natural"}, {"max_grad_norm": 1e9}])
def test_below_the_floor_each_optimiser_takes_the_steps_of_that_gaussian(options):
    results = []
    for prior in bnn.LearnedPrior(), bnn.GaussianPrior(0.0, 0.5):
        model = converted(prior)
        (record,) = bnn.Trainer(model, epochs=1, **OPTIONS, **options).fit(data())
        results.append((record["kl"], list(model.parameters())))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("min_std", [0, 0.7])
def test_the_floor_is_saved_beside_the_state_dict(min_std):
    plain = nn.Linear(3, 2)
    model = bnn.bayesianize(plain, prior=bnn.LearnedPrior(min_std))
    assert not model.weight_posterior.prior.state_dict()
    bnn.save(model, "saved")
    assert bnn.kl_divergence(bnn.load("saved", model=plain)) == bnn.kl_divergence(model)


def test_a_pickle_from_before_the_floor_has_none():
    prior = bnn.LearnedPrior()
    del prior.min_std
    assert pickle.loads(pickle.dumps(prior)).min_std == 0


def test_a_negative_floor_is_refused():
    with pytest.raises(bnn.InputError, match="min_std must be zero or positive"):
        bnn.LearnedPrior(-1)
