"""Every fast path against the plain formula, in float64."""

import pytest
import torch
from torch import distributions as td
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from bayesnn import kernels
from bayesnn.kernels import reference
from tests.kernels.paths import each_path  # noqa: F401

pytestmark = pytest.mark.usefixtures("each_path")

# Less than a block, a ragged last block, and large enough for threads.
SIZES = [7, 5000, 40_000]


def assert_same(fast, plain, variables, constants):
    def derivatives(function, dtype):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in map(torch.clone, variables)]
        value = 0.3 * function(*inputs, *(c.to(dtype) for c in constants)).sum()
        graph = torch.autograd.grad(value, inputs, create_graph=True)
        second = torch.autograd.grad(
            sum(g.sum() for g in graph), inputs, retain_graph=True, materialize_grads=True
        )
        kept = torch.autograd.grad(value, inputs, retain_graph=True)
        factors = value.new_tensor([1, -2])
        batched = torch.autograd.grad(
            value, inputs, factors, retain_graph=True, is_grads_batched=True
        )
        return value, (kept, batched, torch.autograd.grad(value, inputs)), second

    actual, expected = derivatives(fast, torch.float32), derivatives(plain, torch.float64)
    assert_close(actual[:2], expected[:2], rtol=2e-5, atol=2e-5, check_dtype=False)
    assert_close(actual[2], expected[2], rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("per_weight", [(), ("mean",), ("std",), ("mean", "std")])
def test_gaussian_kl(size, per_weight, device):
    variables = torch.randn(size, device=device), torch.empty(size, device=device).uniform_(-28, 7)
    prior = [
        torch.rand(size if n in per_weight else (), device=device) + 0.5 for n in ("mean", "std")
    ]
    assert_same(lambda *term: kernels.gaussian_kl(term), reference.gaussian_kl, variables, prior)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("prior", [(0.3, 1.0, 0.1), (0.75, 0.2, 2.0)])
def test_mixture_energy(size, prior, device):
    weights = torch.randn(size, device=device) * torch.rand(size, device=device)
    assert_same(
        kernels.mixture_energy,
        reference.mixture_energy,
        [weights],
        torch.tensor(prior, device=device),
    )


@pytest.mark.parametrize("size", SIZES)
def test_draw(size, device):
    log_std = torch.empty(size, device=device).uniform_(-28, 7)
    torch.manual_seed(1)
    noise = kernels.standard_normal(log_std)
    mean = torch.randn(size, device=device)
    torch.manual_seed(1)
    assert_close(kernels.draw(None, log_std), log_std.exp() * noise, rtol=1e-6, atol=0)
    assert_same(kernels.draw, reference.draw, [mean, log_std], [noise])

    def fresh(mean, log_std, noise):
        torch.manual_seed(1)
        return kernels.draw(mean, log_std)

    assert_same(fresh, reference.draw, [mean, log_std], [noise])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 100.0])
def test_divergence_is_not_hidden(size, bad):
    log_std = torch.zeros(size)
    log_std[3] = bad
    assert not kernels.gaussian_kl((torch.zeros(size), log_std, *torch.ones(2))).isfinite()
    assert not kernels.draw(None, log_std)[3].isfinite()


def test_autocast_leaves_the_kl_alone():
    arguments = torch.randn(20_000), torch.randn(20_000), *torch.ones(2)
    with torch.autocast("cpu", torch.bfloat16):
        inside = kernels.gaussian_kl(arguments)
    assert torch.equal(inside, kernels.gaussian_kl(arguments))


def test_terms_of_every_kind_add_up(device):
    scalar, per_weight = torch.tensor(0.7, device=device), torch.rand(6, 5, device=device) + 0.5
    priors = [(0 * scalar, scalar), (scalar, scalar), (per_weight, scalar), (scalar, per_weight)]

    def terms(tensors, constants):
        grouped = [(*tensors[2 * i : 2 * i + 2], *constants[2 * i : 2 * i + 2]) for i in range(4)]
        return [*grouped, tuple(tensor.t() for tensor in grouped[1])]

    assert_same(
        lambda *t: kernels.gaussian_kl(*terms(t[:8], t[8:])),
        lambda *t: sum(reference.gaussian_kl(*term).sum() for term in terms(t[:8], t[8:])),
        torch.randn(8, 6, 5, device=device),
        [constant for prior in priors for constant in prior],
    )


@pytest.mark.parametrize("shape", [(), (1, 1)])
@pytest.mark.parametrize("std", [0.02, 0.05, 0.1])
def test_a_posterior_equal_to_its_prior_has_no_kl(std, shape):
    mean, prior_std = torch.randn(300, 300), torch.full(shape, std)
    log_std = prior_std.log().expand_as(mean).clone()
    assert kernels.gaussian_kl((mean, log_std, mean, prior_std)) == 0


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_long_sum_keeps_its_digits(shape):
    prior = torch.tensor(0.0), torch.full(shape, 0.003)
    term = 0.03 * torch.rand(4_000_000), torch.full([4_000_000], -6.0), *prior
    expected = reference.gaussian_kl(*(tensor.double() for tensor in term)).sum()
    assert_close(kernels.gaussian_kl(term).double(), expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize("std", [0.0, 1e-200, 1e200])
def test_an_extreme_prior_gives_a_number_and_no_exception(std):
    term = *torch.ones(2, 3).double(), *torch.tensor([0, std], dtype=torch.float64)
    actual, expected = kernels.gaussian_kl(term), reference.gaussian_kl(*term).sum()
    assert_close(actual, expected, equal_nan=True)


def test_a_traced_kl_follows_its_inputs():
    terms = [(*torch.randn(2, 30), *torch.rand(2)) for _ in range(2)]
    traced = make_fx(lambda *term: kernels.gaussian_kl(term))(*terms[0])
    assert_close(traced(*terms[1]), reference.gaussian_kl(*terms[1]).sum())


@pytest.mark.parametrize("shape", [(), (64,), (64, 1)])
def test_given_noise_may_broadcast(shape):
    assert_same(kernels.draw, reference.draw, torch.randn(2, 64, 64), [torch.randn(shape)])


def test_the_kl_is_torchs_in_float64():
    mean, log_std = torch.randn(2, 300_000, dtype=torch.float64)
    prior = torch.tensor([0.2, 0.7], dtype=torch.float64)
    expected = td.kl_divergence(td.Normal(mean, log_std.exp()), td.Normal(*prior)).sum()
    assert_close(kernels.gaussian_kl((mean, log_std, *prior)), expected)


def test_a_draw_is_differentiable_in_its_noise():
    mean, log_std, noise = (torch.randn(5000, requires_grad=True) for _ in range(3))
    kernels.draw(mean, log_std, noise).sum().backward()
    assert_close(noise.grad, log_std.exp())
