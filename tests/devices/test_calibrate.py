"""`calibrate`, the predictor that it gives, and seeded draws, on a device."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.devices.helpers import (
    CPU,
    FORMS,
    LABELS,
    LIKELIHOODS,
    REALS,
    X,
    assert_as_on_cpu,
    narrow,
    plain,
)


class Sorting(nn.Module):
    """Moments have no rule for it."""

    def forward(self, x):
        return x.sort(-1).values


def results(predictor, x=2 * X):
    return {name: values.cpu().float() for name, values in predictor(x).summary().items()}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_each_likelihood_is_calibrated_as_on_the_cpu(name, device):
    make, outputs, y = LIKELIHOODS[name]

    def job(place):
        likelihood = make()
        likelihood = likelihood.to(place) if isinstance(likelihood, nn.Module) else likelihood
        model = narrow(outputs).to(place)
        return results(bnn.calibrate(model, (X, y), likelihood, train_data=(X.flip(1), y)))

    assert_as_on_cpu(job, device, 1e-2)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data(form, device):
    def job(place):
        val, train = (FORMS[form](x, LABELS, place) for x in (X, X.flip(1)))
        return results(bnn.calibrate(plain().to(place), val, train_data=train))

    assert_as_on_cpu(job, device, 1e-2)


@pytest.mark.parametrize("task", ["tokens", "masked numbers"])
def test_outputs_with_positions(task, device):
    def job(place):
        tokens = torch.randint(9, (12, 6), generator=torch.Generator().manual_seed(0))
        model = bnn.bayesianize(nn.Sequential(nn.Embedding(9, 300)), init_std=1e-7).to(place)
        if task == "tokens":
            y, likelihood = tokens, bnn.CategoricalLikelihood(next_token=True)
        else:
            y = bnn.Weighted(torch.ones(12, 6, 300), tokens > 2)
            likelihood = bnn.GaussianLikelihood(1.0).to(place)
        return results(bnn.calibrate(model, (tokens, y), likelihood), tokens)

    assert_as_on_cpu(job, device, 1e-2)


@pytest.mark.parametrize("kind", ["moments", "draws", "laplace", "numbers"])
def test_a_predictor_gives_the_same_when_it_is_moved_saved_and_loaded(kind, either_gpu, tmp_path):
    torch.manual_seed(0)
    network = plain(1 if kind == "numbers" else 3)
    if kind == "draws":
        network.insert(2, Sorting())
    data, network = (X, REALS if kind == "numbers" else LABELS), network.to(either_gpu)
    if kind == "laplace":
        model = bnn.fit_posterior(network, data)
    else:
        model = bnn.bayesianize(network, init_std=0.03)
    predictor = bnn.calibrate(model, (X.flip(1), data[1]), train_data=data)
    assert predictor.method == ("draws" if kind == "draws" else "moments")
    assert predictor(X).novelty.device == either_gpu
    bnn.save(predictor, tmp_path)
    on_cpu = copy.deepcopy(predictor).to(CPU)
    loaded = bnn.load(tmp_path, model=network)
    for other in on_cpu, copy.deepcopy(on_cpu).to(either_gpu), loaded:
        assert_close(results(other), results(predictor), rtol=1e-3, atol=1e-4)


def test_moments_are_as_on_the_cpu(device):
    def job(place):
        model = bnn.bayesianize(plain(), init_std=0.1).to(place)
        return bnn.predict(model, X, method="moments", batch_size=20).summary()

    assert_as_on_cpu(job, device)


def test_a_seed_fixes_the_draws_and_leaves_the_generator_alone(device):
    model, generators = bnn.bayesianize(plain(), init_std=0.3).to(device), torch.mps
    state = generators.get_rng_state(device)
    whole = bnn.predict(model, X, seed=7).probs.cpu()
    assert torch.equal(generators.get_rng_state(device), state)
    assert_close(bnn.predict(model, X, seed=7, batch_size=5).probs.cpu(), whole)
    assert not torch.allclose(bnn.predict(model, X, seed=8).probs.cpu(), whole, atol=1e-3)
