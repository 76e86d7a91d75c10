import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from torch import distributions as td
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import assert_mean, gradients, mlp

means, stds = st.floats(-5, 5, allow_subnormal=False), st.floats(1e-6, 100)


def mixture_pdf(w):
    return 0.3 * stats.norm.pdf(w, scale=1) + 0.7 * stats.norm.pdf(w, scale=0.05)


@given(means, stds, means, stds)
def test_gaussian_kl_and_entropy_match_torch(mean, std, prior_mean, prior_std):
    prior = bnn.GaussianPrior(prior_mean, prior_std)
    q = bnn.GaussianPosterior(torch.full((2,), mean).double(), prior=prior, init_std=std)
    normal = td.Normal(q.mean, q.std)
    expected = td.kl_divergence(normal, td.Normal(q.prior.mean, q.prior.std)).sum()
    assert_close(q.kl(), expected)
    assert q.kl() >= -1e-12
    assert_close(q.entropy(), normal.entropy().sum())


def test_per_weight_priors():
    mean, std = torch.randn(2, 3), torch.rand(3) + 0.5
    q = bnn.GaussianPosterior(torch.randn(2, 3), prior=td.Normal(mean, std))
    assert_close(q.kl(), td.kl_divergence(td.Normal(q.mean, q.std), td.Normal(mean, std)).sum())


@pytest.mark.parametrize(
    ("prior", "pdf"),
    [
        (bnn.ScaleMixturePrior(0.3, 1.0, 0.05), mixture_pdf),
        (td.Laplace(0.0, 0.3), stats.laplace(scale=0.3).pdf),
        (td.StudentT(3.0), stats.t(3).pdf),
        (
            td.MixtureSameFamily(
                td.Categorical(torch.tensor([0.3, 0.7])), td.Normal(0.0, torch.tensor([1, 0.05]))
            ),
            mixture_pdf,
        ),
    ],
)
def test_sampled_kl_and_its_gradient_match_quadrature(prior, pdf, device):
    def exact(mean, log_std):
        q = stats.norm(mean, math.exp(log_std))
        nodes = torch.linspace(-2, 2, 20_001).double().numpy()
        return (
            integrate.simpson(-q.pdf(nodes) * torch.tensor(pdf(nodes)).log().numpy(), x=nodes)
            - q.entropy()
        )

    size, point = 4096, [0.1, math.log(0.2)]
    q = bnn.GaussianPosterior(torch.full((size,), 0.1), prior=prior, init_std=0.2).to(device)
    with bnn.posterior_mean(q):  # The KL is the posterior's, whatever the mode.
        assert_mean(torch.stack([q.kl() / size for _ in range(40)]), exact(*point))
    q.kl().backward()
    for parameter, slope in zip(
        (q.mean, q.log_std), optimize.approx_fprime(point, lambda p: exact(*p), 1e-6), strict=True
    ):
        assert_mean(parameter.grad, slope)


@pytest.mark.parametrize("size", [3, 4096])
def test_mixture_stays_finite_far_in_the_tails(size):
    q = bnn.GaussianPosterior(
        torch.full((size,), 50.0), prior=bnn.ScaleMixturePrior(0.5, 0.1, 1e-4)
    )
    q.kl().backward()
    assert_close(q.mean.grad, torch.full((size,), 50 / 0.1**2), rtol=2e-3, atol=0)


@pytest.mark.parametrize(("size", "min_std"), [(1, 0.3), (0.05, 0.3), (0.05, 0)])
def test_learned_prior_is_the_best_zero_mean_gaussian_above_its_floor(size, min_std):
    mean, prior = size * torch.randn(20).double(), bnn.LearnedPrior(min_std)
    q = bnn.GaussianPosterior(mean, prior=prior, init_std=0.3 * size)

    def kl_to(std):
        return td.kl_divergence(td.Normal(q.mean, q.std), td.Normal(0.0, std)).sum()

    best = optimize.minimize_scalar(
        lambda s: kl_to(s).item(), bounds=(max(min_std, 0.01), 9), options={"xatol": 1e-8}
    )
    assert q.kl().item() == pytest.approx(best.fun)
    q.kl().backward()
    actual = gradients(q)
    kl_to(best.x).backward()
    assert_close(actual, gradients(q), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda s: bnn.GaussianPrior(0, s),
        lambda s: bnn.ScaleMixturePrior(0.5, s, 0.1),
        lambda s: td.Laplace(0.0, s),
    ],
)
def test_priors_travel_in_the_state_dict(make):
    saved, fresh = mlp(2, 2, prior=make(0.3)), mlp(2, 2, prior=make(2.0))
    fresh.load_state_dict(saved.state_dict())
    kls = []
    for model in saved, fresh.to("cpu"):
        torch.manual_seed(1)
        kls.append(bnn.kl_divergence(model))
    assert torch.equal(*kls)


def test_a_shared_posterior_counts_once():
    model = mlp(3, 3, 3, bias=False)
    model[2].weight_posterior = model[0].weight_posterior
    assert len(list(bnn.named_posteriors(model))) == 1
    assert torch.equal(bnn.kl_divergence(model), model[0].weight_posterior.kl())


def test_half_precision_weights_get_a_float32_kl():
    model = mlp(300, 300)
    kl = bnn.kl_divergence(copy.deepcopy(model).half())
    assert_close(kl, bnn.kl_divergence(model), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_models_kl_is_the_sum_over_its_tensors_however_they_are_grouped(dtype):
    model = mlp(3, 200, 100, 2, prior=bnn.GaussianPrior(0.2, 0.5)).to(dtype)
    model[0].weight_posterior.prior = bnn.GaussianPrior(torch.randn(200, 3), torch.rand(3) + 1)
    model[4].weight_posterior.prior = bnn.CenteredPrior()
    together = bnn.kl_divergence(model)
    together.backward()
    actual = gradients(model)
    separate = sum(
        td.kl_divergence(td.Normal(q.mean, q.std), td.Normal(q.prior.mean, q.prior.std)).sum()
        for _, q in bnn.named_posteriors(model)
    )
    separate.backward()
    assert_close((together, actual), (separate, gradients(model)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bnn.GaussianPrior(std=0), "std must be positive"),
        (lambda: bnn.GaussianPrior(std=torch.tensor([1.0, -1.0])), "std must be positive"),
        (lambda: bnn.GaussianPrior(mean=math.nan), "mean must be finite"),
        (lambda: bnn.ScaleMixturePrior(1.5, 1, 1), "pi must lie"),
        (lambda: bnn.ScaleMixturePrior(0.5, 1, -1), "std2 must be positive"),
        (lambda: mlp(2, 2, prior=td.Uniform(-1, 1)), "infinite"),
        (lambda: bnn.kl_divergence(torch.nn.Linear(1, 1)), "no Bayesian layer"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(bnn.InputError, match=message):
        make()
