"""`Trainer` on a `Mixture`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.training import stacking
from tests.helpers import LinearRegression, blobs, mlp

QUIET = {"progress": False, "device": "cpu", "seed": 0}


@pytest.fixture(params=["stacked", "in turn"])
def way(request, monkeypatch):
    if request.param == "in turn":
        monkeypatch.setattr(stacking, "_MAX_STACKED_WEIGHTS", 0)
    return request.param


@pytest.mark.parametrize("options", [{"lr": 0.05}, {"optimizer": "natural", "lr": 0.3}], ids=str)
@pytest.mark.slow
def test_each_component_reaches_the_closed_form_optimum(way, options):
    task, build = LinearRegression(), bnn.BayesianLinear
    mixture = bnn.Mixture(build(3, 1, bias=False, estimator="local") for _ in range(3)).double()
    assert stacking.can_stack(mixture) == (way == "stacked")
    history = bnn.Trainer(mixture, task.likelihood, epochs=1500, **options, **QUIET).fit(
        (task.x, task.y)
    )
    mean, std = task.mean_field()
    for layer in mixture:
        assert ((layer.weight_posterior.mean[0] - mean).abs() < 0.3 * std).all()
        assert_close(layer.weight_posterior.std[0], std, rtol=0.15, atol=0)
    assert history[-1]["kl"] == pytest.approx(bnn.kl_divergence(mixture).item(), rel=1e-3)


@pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
@pytest.mark.parametrize(
    ("conversion", "training"),
    [
        ({}, {}),
        ({"prior": bnn.LearnedPrior()}, {}),
        ({"include": "2"}, {"weight_decay": 5}),
        ({}, {"max_grad_norm": 0.8}),
    ],
    ids=["fixed prior", "learned prior", "weight decay", "clipping"],
)
def test_components_take_the_steps_that_they_would_alone(way, conversion, training):
    """With next to no noise, nothing else tells the two apart."""

    def component(scale):
        plain = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
        plain[2].weight.data *= scale
        return bnn.bayesianize(plain, init_std=1e-12, **conversion)

    data, mixture = blobs(), bnn.Mixture(map(component, (0.3, 1, 3)))
    options = {"epochs": 3, "batch_size": 16, "kl_warmup": 2, "lr": 0.01, **training, **QUIET}
    data, alone = (data[0].double(), data[1]), copy.deepcopy(mixture)
    history = bnn.Trainer(mixture, **options).fit(data)
    own = [bnn.Trainer(component, **options).fit(data)[-1] for component in alone]
    assert_close(mixture.state_dict(), alone.state_dict(), rtol=0, atol=1e-4)
    for key in "loss", "nll", "kl", "elbo":
        assert history[-1][key] == pytest.approx(sum(r[key] for r in own) / 3, rel=1e-4)
    storages = {parameter.untyped_storage().data_ptr() for parameter in mixture.parameters()}
    assert len(storages) == len(list(mixture.parameters()))


def test_stacked_components_draw_their_own_noise():
    first = bnn.bayesianize(nn.Sequential(nn.Linear(4, 3), nn.Dropout()), init_std=0.1)
    mixture = bnn.Mixture([first, copy.deepcopy(first)])
    assert stacking.can_stack(mixture)
    bnn.Trainer(mixture, epochs=2, **QUIET).fit(blobs())
    assert not torch.equal(*(part[0].weight_posterior.log_std for part in mixture))


@pytest.mark.parametrize("optimizer", ["adam", "natural"])
def test_it_resumes_exactly(way, optimizer, tmp_path):
    data, val = blobs(), blobs()
    start = bnn.Mixture(mlp(4, 5, 3, prior=bnn.LearnedPrior()) for _ in range(3))
    options = {"epochs": 4, "batch_size": 16, "patience": 3, "optimizer": optimizer, **QUIET}
    whole, stopped, resumed = (copy.deepcopy(start) for _ in range(3))
    history = bnn.Trainer(whole, **options).fit(data, val)

    def stop(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bnn.Trainer(stopped, callback=stop, out=tmp_path, **options).fit(data, val)
    again = bnn.Trainer(resumed, out=tmp_path, **options).fit(data, val, resume=True)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert [r["val_nll"] for r in again] == [r["val_nll"] for r in history]
    assert history[-1]["val_nll"] < history[0]["val_nll"]


def test_only_twins_are_stacked():
    frozen, body = mlp(4, 3).requires_grad_(False), nn.Linear(4, 4)
    others = mlp(4, 5, 3), mlp(4, 3, estimator="local"), mlp(4, 3, prior=bnn.GaussianPrior(1.0))
    for other in *others, frozen:
        assert not stacking.can_stack(bnn.Mixture([mlp(4, 3), other]))
    assert not stacking.can_stack(bnn.Mixture(nn.Sequential(body, mlp(4, 3)) for _ in range(2)))


@pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
@pytest.mark.parametrize("layer", [nn.RReLU(), nn.Dropout(inplace=True)], ids=str)
def test_layers_that_vmap_refuses_train_in_turn(layer):
    mixture = bnn.Mixture(nn.Sequential(copy.deepcopy(layer), mlp(4, 3)) for _ in range(2))
    history = bnn.Trainer(mixture, epochs=20, lr=0.05, **QUIET).fit(blobs())
    assert history[-1]["nll"] < history[0]["nll"]


def test_a_later_components_hooks_run():
    mixture, (x, y) = bnn.Mixture(mlp(4, 3) for _ in range(2)), blobs(300)
    mixture[1].register_forward_hook(lambda module, inputs, output: -output)
    bnn.Trainer(mixture, epochs=30, lr=0.05, **QUIET).fit((x, y))
    assert (mixture[1](x).argmax(1) == y).float().mean() > 0.9

    mixture = bnn.Mixture(mlp(4, 3) for _ in range(2))
    mean = mixture[1][0].weight_posterior.mean
    mean.register_hook(torch.zeros_like)
    before = mean.detach().clone()
    bnn.Trainer(mixture, epochs=2, **QUIET).fit((x, y))
    assert torch.equal(mean, before)


def test_a_callback_can_freeze_a_layer(way):
    mixture, frozen = bnn.Mixture(mlp(4, 5, 3) for _ in range(2)), {}

    def freeze(record):
        for component in mixture:
            component[0].requires_grad_(False)
        frozen.setdefault("state", copy.deepcopy(mixture[1][0].state_dict()))

    bnn.Trainer(mixture, epochs=3, callback=freeze, **QUIET).fit(blobs())
    assert_close(mixture[1][0].state_dict(), frozen["state"], rtol=0, atol=0)


def test_components_that_share_a_posterior_train_one_at_a_time():
    body, (x, y) = mlp(4, 5), blobs(300)
    mixture = bnn.Mixture(nn.Sequential(body, mlp(5, 3)) for _ in range(2))
    history = bnn.Trainer(mixture, epochs=40, lr=0.03, **QUIET).fit((x, y))
    assert history[-1]["kl"] == pytest.approx(bnn.kl_divergence(mixture).item(), rel=1e-2)
    assert (bnn.predict(mixture, x).probs.argmax(1) == y).float().mean() > 0.9
