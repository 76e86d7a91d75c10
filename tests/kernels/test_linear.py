"""The dense layer over stacked weights, against `F.linear`."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import bayesnn as bnn
from bayesnn import kernels
from bayesnn.kernels import native
from tests.helpers import mlp


def assert_like_torch(draws, rows, size, dims):
    def stacked(shape, dim):
        if dim is None:
            return torch.randn(shape)
        return torch.randn(draws, *shape).movedim(0, dim).contiguous()

    arguments = list(map(stacked, [(*rows, size[1]), size, size[:1]], dims))
    expected = torch.vmap(linear, dims)(*(tensor.double() for tensor in arguments))
    actual = torch.vmap(kernels.linear, dims)(*arguments)
    assert_close(actual, expected.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [(1, 2100), (2100, 1), (3, 701), (47, 45), (64, 64), (130, 70)])
@pytest.mark.parametrize("rows", [(), (1,), (2, 4)])
def test_ragged_sizes(rows, size):
    assert_like_torch(3, rows, size, (0, 0, 0))
    assert_like_torch(3, rows, size, (None, 0, None))


@given(
    st.integers(0, 3),
    st.sampled_from([(), (0,), (3,), (9,)]),
    st.tuples(st.sampled_from([None, 0, -1]), st.sampled_from([0, 1]), st.sampled_from([None, 0])),
)
def test_any_layout(draws, rows, dims):
    torch.manual_seed(0)
    assert_like_torch(draws, rows, (47, 45), dims)


def test_a_flop_counter_sees_the_work():
    with FlopCounterMode(display=False) as counter:
        torch.vmap(kernels.linear, (0, 0, None))(torch.ones(3, 1, 64), torch.ones(3, 64, 64), None)
    assert counter.get_total_flops() == 2 * 3 * 64 * 64


@pytest.mark.parametrize("wanted", range(3))
def test_the_kernel_stands_aside_for_derivatives(wanted):
    arguments = torch.randn(3, 1, 64), torch.randn(3, 64, 64), torch.randn(3, 64)

    def derivatives(function):
        def loss(*arguments):
            return torch.vmap(function)(*arguments).tanh().sum()

        leaves = [t.clone().requires_grad_(i == wanted) for i, t in enumerate(arguments)]
        return (
            torch.autograd.grad(loss(*leaves), leaves[wanted]),
            torch.func.grad(loss, wanted)(*arguments),
            torch.func.jvp(loss, arguments, arguments),
        )

    assert_close(derivatives(kernels.linear), derivatives(linear), rtol=1e-3, atol=1e-3)


def test_autocast_and_a_wrong_width_behave_as_in_torch():
    stacked, weights = torch.vmap(kernels.linear, (None, 0, None)), torch.randn(3, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert stacked(torch.randn(1, 64), weights, None).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match=r"size|shapes"):
        stacked(torch.randn(1, 32), weights, None)


@pytest.mark.skipif(not native.available, reason="the C kernel is not in use")
def test_a_predictor_takes_the_kernel_for_one_input():
    predictor, x = bnn.Predictor(mlp(70, 50, 3, init_std=0.1)), torch.randn(20, 70)
    with mock.patch.object(native, "stacked_linear", wraps=native.stacked_linear) as kernel:
        one = predictor(x[:1])
    assert kernel.called
    assert_close(one.probs, predictor(x).probs[:1])


@pytest.mark.skipif(not native.available, reason="the C kernel is not in use")
def test_every_thread_count_gives_the_same_bits():
    x, weights, results = torch.randn(32, 20, 70), torch.randn(32, 50, 70), []
    for threads in 3, 1:
        torch.set_num_threads(threads)
        results.append(native.stacked_linear(x, weights))
    assert torch.equal(*results)
