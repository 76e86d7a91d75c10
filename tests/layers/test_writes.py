"""A write to `.weight` reaches the mean or fails, and torch's tools work or name the way round."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import bayesnn as bnn


def add_in_place(layer):
    layer.weight += 1


def assign_data(layer):
    layer.weight.data = torch.ones(3, 4)


def assign_row(layer):
    layer.weight[1] = 7


def assign_to_a_view(layer):
    layer.weight.data.T[:2, 0] = 7


WRITES = [
    lambda layer: nn.init.constant_(layer.weight, 0.5),
    lambda layer: nn.init.kaiming_normal_(layer.weight),
    lambda layer: nn.init.trunc_normal_(layer.weight),
    lambda layer: nn.init.orthogonal_(layer.weight),
    lambda layer: nn.init.eye_(layer.weight),
    lambda layer: layer.weight.data.copy_(torch.ones(3, 4)),
    lambda layer: layer.weight.data.normal_().mul_(0.1),
    lambda layer: layer.weight.detach().clamp_(min=0),
    lambda layer: layer.weight.chunk(3)[1].zero_(),
    lambda layer: layer.bias.fill_(2),
    lambda layer: torch.ones(3, 4, out=layer.weight.data),
    add_in_place,
    assign_data,
    assign_row,
    assign_to_a_view,
]


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_does_to_the_mean_what_it_does_to_a_plain_weight(write):
    plain = nn.Linear(4, 3)
    layer = bnn.bayesianize(plain, init_std=0.3)
    for module in plain, layer:
        torch.manual_seed(1)
        with pytest.MonkeyPatch.context() as patch:  # So that reading a draw uses no random number.
            patch.setattr(bnn.GaussianPosterior, "draw", lambda self: self.mean + 1)
            write(module)
    assert_close(bnn.to_deterministic(layer).state_dict(), plain.state_dict())


def test_a_write_that_would_be_lost_fails():
    layer = bnn.BayesianLinear(4, 3)
    with bnn.fixed_sample(layer), pytest.raises(bnn.InputError, match="write to weight_posterior"):
        layer.weight.data.zero_()
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.detach().numpy()[0] = 0


def test_what_is_computed_from_a_draw_is_its_own():
    layer = bnn.BayesianLinear(4, 3)
    before = layer.weight_posterior.mean.clone()
    for tensor in layer.weight.clone(), 2 * layer.weight, nn.Parameter(layer.weight.detach()):
        assert type(tensor) in (torch.Tensor, nn.Parameter)
        tensor.data.zero_()
    layer.weight.sum().backward()
    assert_close(layer.weight_posterior.mean, before)
    assert_close(layer.weight_posterior.mean.grad, torch.ones(3, 4))


def test_freezing_a_weight_freezes_its_posterior():
    layer = bnn.BayesianLinear(4, 3)
    layer.weight.requires_grad_(False)
    assert [p.requires_grad for p in layer.parameters()] == [False, False, True, True]
    layer.weight.requires_grad, layer.bias.requires_grad = True, False
    assert [p.requires_grad for p in layer.parameters()] == [True, True, False, False]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "tool",
    [
        lambda layer: torch.jit.script(nn.Sequential(layer)),
        lambda layer: torch.fx.symbolic_trace(nn.Sequential(layer)),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_tool_that_needs_a_parameter_names_the_way_round(tool):
    layer = bnn.BayesianLinear(4, 3)
    with pytest.raises(Exception, match="to_deterministic"):
        tool(layer)
    assert layer(torch.ones(4)).shape == (3,)


class TwiceInTurn(nn.Module):
    """Both replicas make a first call, and one finishes before the other makes its second."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x, wait):
        first = self.cell(x)
        wait()
        return first, self.cell(x)


def test_data_parallel_replicas_each_hold_their_own_draw(monkeypatch):
    module = importlib.import_module("torch.nn.parallel.replicate")

    def broadcast(tensors, devices, detach=False):
        return [[tensor * 1 for tensor in tensors] for _ in devices]

    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(module, "_get_device_index", lambda device, *_: device)
    model = bnn.bayesianize(TwiceInTurn(), init_std=0.1)
    (one, other), barrier = module.replicate(model, [0, 1]), threading.Barrier(2, timeout=20)
    with ThreadPoolExecutor(1) as pool:
        quick = pool.submit(one, torch.ones(4), barrier.wait)
        slow = other(torch.ones(4), lambda: (barrier.wait(), quick.result()))
    assert torch.equal(*slow)
    assert torch.equal(*quick.result())
    assert not torch.equal(slow[0], quick.result()[0])
    slow[0].sum().backward()
    assert_close(model.cell.bias_posterior.mean.grad, torch.ones(4))


def test_a_write_that_the_stds_could_not_follow_fails():
    layer = bnn.BayesianLinear(4, 1)
    with pytest.raises(bnn.InputError, match="shape"):
        layer.weight.data = torch.ones(3, 4)
    with torch.no_grad(), pytest.raises(bnn.InputError, match="copy_"):
        layer.weight.set_(torch.ones(1, 4))
    assert layer.weight_posterior.mean.shape == (1, 4)
