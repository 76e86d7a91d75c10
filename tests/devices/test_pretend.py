"""The pretend GPU is as strict as the other tests take it to be."""

import pytest
import torch
from torch.testing import assert_close

import bayesnn as bnn
from tests.devices import pretend
from tests.helpers import mlp

REFUSED = {
    "mixed devices": (lambda x: x + torch.ones(3), "same device"),
    "numpy": (lambda x: x.numpy(), "Tensor.cpu"),
    "a CPU generator": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
}
REFUSED_BY_MPS = {
    "float64": (lambda x: x.double(), "float64"),
    "float64 on the way out": (lambda x: x.to("cpu", torch.float64), "float64"),
    "log_ndtr": (torch.special.log_ndtr, "log_ndtr"),
    "poisson": (torch.poisson, "poisson"),
    "gamma": (lambda x: torch.distributions.Gamma(x, x).sample(), "gamma"),
}
WAITING = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: x.equal(x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "mask": lambda x: x[x > 0],
}


@pytest.mark.parametrize("name", REFUSED | REFUSED_BY_MPS)
def test_it_refuses(name, device):
    job, message = (REFUSED | REFUSED_BY_MPS)[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        job(torch.ones(3, device=device))


@pytest.mark.parametrize("name", REFUSED_BY_MPS)
def test_the_limits_of_mps_can_be_lifted(name, device):
    with pretend.without_mps_limits():
        assert REFUSED_BY_MPS[name][0](torch.ones(3, device=device)).isfinite().all()


@pytest.mark.parametrize("name", WAITING)
def test_reading_a_value_counts_as_one_wait(name, device):
    with pretend.counting() as counts:
        WAITING[name](torch.ones(3, device=device))
    assert counts.waits.total() == 1


def test_arithmetic_and_uploads_do_not(device):
    with pretend.counting() as counts:
        x = torch.ones(3).to(device)
        (x * torch.tensor(2.0))[x.long()].exp()
    assert counts.calls["exp"] == counts.calls["upload"] == 1
    assert not counts.waits


def test_it_has_a_random_stream_of_its_own(device):
    torch.manual_seed(1)
    host_state, first = torch.get_rng_state(), torch.randn(3, device=device)
    assert torch.get_rng_state().equal(host_state)
    assert not first.equal(torch.randn(3, device=device))
    torch.manual_seed(1)
    assert_close(torch.randn(3, device=device), first)


def test_auto_picks_it(device):
    assert bnn.Trainer(mlp(4, 3)).device.type == device.type
