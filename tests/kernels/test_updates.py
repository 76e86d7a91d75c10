"""The fused steps against the plain formulas."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from bayesnn.kernels import native, reference, updates
from bayesnn.kernels.updates import AdamState, Fusable, NaturalState
from tests.kernels.paths import use_path

WEIGHT = 0.02
# Around a vector, a block and a thread's share.
SIZES = [0, 1, 15, 16, 17, 1023, 1025, 40_001]


@pytest.fixture(params=["kernel", "torch"])
def either_path(request, monkeypatch):
    use_path(monkeypatch, request.param)
    monkeypatch.setattr(updates, "_VALUES_PER_THREAD", 1024)


def fusable(size, has_centre, has_grads):
    mean, log_std = nn.Parameter(torch.randn(size)), nn.Parameter(torch.randn(size) - 2)
    if has_grads:
        mean.grad, log_std.grad = torch.randn(size), 0.1 * torch.randn(size)
    return Fusable(mean, log_std, torch.randn(size) if has_centre else None, 0.3, 0.7)


def in_float64(q):
    """The values, the data's gradients, the weighted KL's gradients and the KL."""
    values = [p.detach().double().requires_grad_() for p in q[:2]]
    data = [torch.zeros_like(p).double() if p.grad is None else p.grad.double() for p in q[:2]]
    prior_mean = q.prior_mean + (0 if q.centre is None else q.centre.double())
    kl = reference.gaussian_kl(*values, prior_mean, torch.tensor(q.prior_std).double()).sum()
    return values, data, torch.autograd.grad(WEIGHT * kl, values), kl.item()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("has_centre", "has_grads"), [(False, True), (True, True), (False, False)])
def test_adam(either_path, size, has_centre, has_grads):
    q = fusable(size, has_centre, has_grads)
    rates = reference.AdamRates(0.1, 0.9, 0.99, 1e-3), reference.AdamRates(0.3, 0.5, 0.8, 0.1)
    states = [
        AdamState(torch.tensor(step), torch.randn(size), torch.rand(size) + 0.01, WEIGHT, rate)
        for step, rate in zip((0.0, 6.0), rates, strict=True)
    ]
    values, data, kl_grads, kl = in_float64(q)
    expected = [
        reference.adam_step(value, s.first.double(), s.second.double(), a + b, s.step + 1, s.rates)
        for value, s, a, b in zip(values, states, data, kl_grads, strict=True)
    ]
    with torch.no_grad():
        assert updates.fused_adam([(q, *states)]) == pytest.approx(kl, rel=1e-5)
    actual = [(value, s.first, s.second) for value, s in zip(q[:2], states, strict=True)]
    assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-5)
    assert [state.step for state in states] == [1, 7]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("has_centre", "has_grads"), [(False, True), (True, True), (False, False)])
def test_natural(either_path, size, has_centre, has_grads):
    q, rates = (
        fusable(size, has_centre, has_grads),
        reference.NaturalRates(40, 0.3, 0.2, 0.8, 0.5, 0.4, -1.5),
    )
    state = NaturalState(tuple(torch.tensor([2.0, 4.0])), torch.randn(size), WEIGHT, rates)
    values, data, kl_grads, kl = in_float64(q)
    expected = reference.natural_step(*values, state.average.double(), data, kl_grads, rates)
    with torch.no_grad():
        assert updates.fused_natural([(q, state)]) == pytest.approx(kl, rel=1e-5)
    assert_close((*q[:2], state.average), expected, check_dtype=False, rtol=1e-5, atol=1e-5)
    assert state.steps == (3, 5)


@pytest.mark.skipif(not native.available, reason="the C kernel is not in use")
@torch.no_grad()
def test_every_thread_count_gives_the_same_bits_and_keeps_denormals_for_others():
    results = []
    for threads in 2, 3, 1:
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        q, rates = fusable(100_001, True, True), reference.AdamRates(0.1, 0.9, 0.99, 1e-8)
        states = [AdamState(torch.zeros(()), *torch.rand(2, 100_001), 1, rates) for _ in range(2)]
        results.append((updates.fused_adam([(q, *states)]), q[:2]))
        assert (torch.full((100_001,), 1e-30) * 1e-10 > 0).all()
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)
