"""The user's optimiser, scheduler and accumulation."""

import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import blobs, mlp
from tests.training.saved_mixtures import stop_after_two

SCHEDULERS = {
    "none": None,
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=12),
    "milestones": lambda opt: lr_scheduler.MultiStepLR(opt, [2, 8]),
    "numpy": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: np.cos(step / 20)),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=0, threshold=0.9),
    "sequential": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.ExponentialLR(opt, 0.9)], [7]
    ),
}


def momentum(parameters):
    return SGD(parameters, lr=0.05, momentum=0.9)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [*itertools.product([momentum, "adam"], SCHEDULERS), (torch.optim.NAdam, "one cycle")],
)
def test_resuming_gives_the_same_bits(optimizer, scheduler):
    data, start = blobs(40), mlp(4, 5, 3)
    options = {"optimizer": optimizer, "scheduler": SCHEDULERS[scheduler], "accumulate": 2}
    options |= {"epochs": 4, "batch_size": 8, "seed": 1}
    whole, resumed = copy.deepcopy(start), mlp(4, 5, 3)
    expected = bnn.Trainer(whole, **options).fit(data, data)
    with pytest.raises(KeyboardInterrupt):
        bnn.Trainer(start, out="run", callback=stop_after_two, **options).fit(data, data)
    history = bnn.Trainer(resumed, out="run", **options).fit(data, data, resume=True)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert [record["lr"] for record in history] == [record["lr"] for record in expected]


@pytest.mark.parametrize("count", [1, 2])
def test_uneven_batches_add_up_to_one_step_on_the_elbo(count):
    x, y = blobs(23)
    model = mlp(4, 3, init_std=1e-8)
    model = bnn.Mixture([model, copy.deepcopy(model)]) if count > 1 else model
    twin = copy.deepcopy(model[0] if count > 1 else model)
    criterion = bnn.ELBOLoss(twin, bnn.CategoricalLikelihood(), 23)
    (loss := criterion(twin(x), y)).backward()
    options = {"optimizer": lambda params: SGD(params, lr=count), "batch_size": 10, "accumulate": 3}
    (record,) = bnn.Trainer(model, epochs=1, **options).fit((x, y))
    assert record["loss"] == pytest.approx(loss.item())
    for after, before in zip(model.parameters(), twin.parameters(), strict=False):
        assert_close(after, before - before.grad)


@pytest.mark.parametrize("optimizer", ["adam", "natural"])
def test_accumulation_with_an_optimiser_that_holds_the_kl(optimizer):
    data, small = blobs(24), mlp(4, 3, init_std=1e-6)
    large, options = copy.deepcopy(small), {"optimizer": optimizer, "epochs": 1, "seed": 0}
    history = bnn.Trainer(small, batch_size=5, accumulate=5, **options).fit(data)
    expected = bnn.Trainer(large, batch_size=24, **options).fit(data)
    assert history[0]["loss"] == pytest.approx(expected[0]["loss"], 1e-4)
    assert_close(small[0].weight_posterior.mean, large[0].weight_posterior.mean, rtol=0, atol=1e-4)


def test_each_rate_is_the_one_asked_for():
    def rates(**options):
        trainer = bnn.Trainer(mlp(4, 3), optimizer=momentum, epochs=2, batch_size=32, **options)
        return [record["lr"] for record in trainer.fit(blobs())]

    def halving(opt):
        return lr_scheduler.ExponentialLR(opt, 0.5)

    assert rates() == [0.05, 0.05]
    assert rates(schedule="cosine")[0] == pytest.approx(0.05 * (1 + 0.5**0.5) / 2)
    assert rates(scheduler=halving) == [0.05 / 2, 0.05 / 8]
    assert rates(scheduler=halving, scheduler_every="epoch") == [0.05, 0.05 / 2]


def test_mistakes_are_named():
    model, data = mlp(4, 3), blobs()
    faults = {
        "or a function": {"optimizer": SGD(model.parameters())},
        "must return an optimiser": {"optimizer": list},
        "needs a closure": {"optimizer": torch.optim.LBFGS},
        "lacks model.0.weight": {"optimizer": lambda params: SGD(params[1:])},
        "set it there": {"optimizer": SGD, "lr": 0.1},
        "give both the same": {"optimizer": lambda params: bnn.ELBOAdam(model, 5, params=params)},
        "must return a scheduler": {"scheduler": lambda opt: None},
        "pass val_data": {"scheduler": lr_scheduler.ReduceLROnPlateau},
    }
    for message, options in faults.items():
        with pytest.raises(bnn.InputError, match=message):
            bnn.Trainer(model, **options).fit(data)
    with pytest.warns(UserWarning, match="does not maximise the ELBO"):
        bnn.Trainer(model, optimizer=torch.optim.AdamW, epochs=1, out="run").fit(data)
    with pytest.raises(bnn.InputError, match="saved with optimizer 'AdamW'"):
        bnn.Trainer(model, optimizer=SGD, out="run").fit(data, resume=True)


def test_frozen_weights_are_left_out_on_request_until_they_change():
    def build():
        return nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 4), bnn.BayesianLinear(4, 3))

    def size(folder):
        return (Path(folder) / "checkpoint.safetensors").stat().st_size

    model, data, options = build(), blobs(), {"epochs": 2, "patience": 5, "save_frozen": False}
    model[:2].requires_grad_(False)
    start = copy.deepcopy(model)
    bnn.Trainer(model, epochs=1, out="whole").fit(data)
    change = lambda record: model[1].bias.data.add_(1)  # noqa: E731
    bnn.Trainer(model, out="small", callback=change, **options).fit(data, data)
    assert size("small") < size("whole") / 10
    assert_close(bnn.load("small", model=start).state_dict(), model.state_dict())
    bnn.Trainer(start, out="small", **options).fit(data, data, resume=True)
    assert_close(start.state_dict(), model.state_dict())
    with pytest.raises(bnn.InputError, match="leaves out the frozen"):
        bnn.load("small", model=build())


def test_resuming_with_another_rate_says_that_it_is_not_used():
    def fit(lr, epochs):
        options = {
            "optimizer": lambda params: SGD(params, lr),
            "scheduler": SCHEDULERS["milestones"],
        }
        trainer = bnn.Trainer(mlp(4, 3), out="run", epochs=epochs, **options)
        return trainer.fit(blobs(), resume=epochs > 1)

    fit(0.05, 1)
    with pytest.warns(UserWarning, match="began with lr 0.05") as caught:
        fit(0.5, 2)
    assert caught[0].filename == __file__


def test_a_trainers_folder_is_told_from_a_run():
    bnn.Trainer(mlp(4, 3), out="run", epochs=1).fit(blobs())
    with pytest.raises(bnn.InputError, match=r"load\(folder, model=plain\)"):
        bnn.open_run("run")
