"""A step that fails leaves the caller's model as it found it."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import bayesnn as bnn
from tests.helpers import blobs, mlp

OPTIONS = {"progress": False, "batch_size": 16, "epochs": 3, "seed": 0}


def network():
    return nn.Sequential(nn.BatchNorm1d(4), mlp(4, 3))


def assert_state(model, state):
    assert_close(model.state_dict(), state, rtol=0, atol=0, check_device=False)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_missing_target_is_refused_before_any_step(device, value):
    model, y = network(), torch.randn(64, 3)
    before, y[40, 1] = copy.deepcopy(model.state_dict()), value
    with pytest.raises(bnn.InputError, match=r"missing|infinite"):
        bnn.Trainer(model, bnn.GaussianLikelihood(), device=device, **OPTIONS).fit((blobs()[0], y))
    assert_state(model, before)


@pytest.mark.parametrize("fault", ["input", "label"])
def test_the_steps_before_a_failure_are_kept(fault):
    model, (x, y), states = network(), blobs(), []
    if fault == "input":
        x[40, 0] = math.nan
    else:
        y[40] = 7

    def watch(inputs):
        states.append(copy.deepcopy(model.state_dict()))
        return inputs

    with pytest.raises((bnn.NonFiniteLossError, bnn.InputError)):
        bnn.Trainer(model, augment=watch, device="cpu", **OPTIONS).fit(TensorDataset(x, y))
    assert len(states) > 1
    assert_state(model, states[-1])


def test_a_gradient_that_is_not_finite_undoes_its_epoch(device):
    model, steps, states = network().to(device), itertools.count(1), []
    model[0].weight.register_hook(lambda grad: grad * (math.nan if next(steps) == 6 else 1))

    def watch(record):
        states.append(copy.deepcopy(model.state_dict()))

    with pytest.raises(bnn.NonFiniteLossError, match="epoch 2"):
        bnn.Trainer(model, callback=watch, device=device, **OPTIONS).fit(blobs())
    assert_state(model, states[0])


def test_every_draw_of_a_step_gets_the_same_inputs():
    model, seen = mlp(4, 3), []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].add_(1).clone()))
    bnn.Trainer(model, train_samples=3, **OPTIONS | {"epochs": 1}).fit(blobs(8))
    assert_close(seen[-3], seen[-1])
