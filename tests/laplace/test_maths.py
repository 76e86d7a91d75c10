"""`fit_posterior` against closed forms, and against Jacobians and Hessians from autograd."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.linear_model import BayesianRidge
from torch import distributions as td
from torch import nn
from torch.func import functional_call, jacrev
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.laplace import curvature
from bayesnn.posteriors.correlated import FullPosterior, KroneckerPosterior
from bayesnn.posteriors.slot import Hold
from bayesnn.sampling.modes import holding
from tests.helpers import Z, assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def kronecker(monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", 0)


@pytest.fixture(params=[FullPosterior, KroneckerPosterior])
def family(request):
    if request.param is KroneckerPosterior:
        request.getfixturevalue("kronecker")
    return request.param


def posteriors(model):
    return [q for _, q in bnn.named_posteriors(model)]


def output_covariance(model, x):
    """It is exact, as the outputs are linear in the noise."""

    def outputs(*noises):
        with holding([(q, Hold("noise", n)) for q, n in zip(qs, noises, strict=True)]):
            return model(x).flatten()

    qs = posteriors(model)
    roots = torch.autograd.functional.jacobian(outputs, tuple(q.noise() for q in qs))
    return sum(root.flatten(1) @ root.flatten(1).T for root in roots)


def jacobian(model, x, names=None):
    """Of shape (examples, outputs, weights)."""
    weights = {k: v for k, v in model.named_parameters() if names is None or k.startswith(names)}
    parts = jacrev(lambda w: functional_call(model, w, x).reshape(len(x), -1))(weights)
    return torch.cat([part.flatten(2) for part in parts.values()], 2).detach()


def expected_covariance(plain, x, fisher, prior_std, x_new, names=None):
    train, new = jacobian(plain, x, names), jacobian(plain, x_new, names).flatten(0, 1)
    precision = torch.einsum("nap,nab,nbq->pq", train, fisher, train)
    return new @ torch.linalg.solve(precision + torch.eye(len(precision)) / prior_std**2, new.T)


def softmax_fisher(logits):
    probs = logits.detach().softmax(-1)
    return probs.diag_embed() - probs[:, :, None] * probs[:, None]


class Ridge:
    """Correlated inputs that are not centred, with the weights that the evidence would choose."""

    def __init__(self, count=40, width=4):
        self.x = torch.randn(count, width) @ (torch.eye(width) + 0.9) + 1.5
        self.y = self.x @ torch.randn(width, 1) + 0.7 + 0.3 * torch.randn(count, 1)
        self.design = torch.cat([self.x, torch.ones(count, 1)], 1)
        flat = dict.fromkeys(("alpha_1", "alpha_2", "lambda_1", "lambda_2"), 0)
        self.exact = BayesianRidge(fit_intercept=False, tol=1e-12, max_iter=10_000, **flat)
        self.exact.fit(self.design.numpy(), self.y[:, 0].numpy())
        self.plain, weights = nn.Linear(width, 1), torch.from_numpy(self.exact.coef_)
        self.plain.load_state_dict({"weight": weights[None, :-1], "bias": weights[-1:]})


def test_linear_regression_gets_its_exact_posterior_prior_noise_and_evidence(family):
    task, likelihood = Ridge(), bnn.GaussianLikelihood()
    model = bnn.fit_posterior(task.plain, (task.x, task.y), likelihood)
    (q,) = posteriors(model)
    assert type(q) is family
    assert q.prior.std.item() == pytest.approx(task.exact.lambda_**-0.5, rel=1e-4)
    assert likelihood.noise_std.item() == pytest.approx(task.exact.alpha_**-0.5, rel=1e-4)
    exact = td.MultivariateNormal(*map(torch.from_numpy, (task.exact.coef_, task.exact.sigma_)))
    weights = exact.sample()
    assert_close(q.log_prob(weights.view(q.mean.shape)), exact.log_prob(weights), rtol=0, atol=1e-3)

    design, noise = task.design, likelihood.noise_std.detach()
    marginal = q.prior.std**2 * design @ design.T + noise**2 * torch.eye(len(design))
    log_evidence = td.MultivariateNormal(0 * task.y[:, 0], marginal).log_prob(task.y[:, 0]).item()
    evidence = bnn.estimate_evidence(model, likelihood, (task.x, task.y), num_samples=200)
    assert evidence.importance_weighted == pytest.approx(log_evidence, abs=1e-4)
    assert evidence.elbo == pytest.approx(log_evidence, abs=Z * evidence.elbo_se)


def test_predictions_have_the_exact_variance(family):
    task, likelihood = Ridge(), bnn.GaussianLikelihood()
    model = bnn.fit_posterior(task.plain, (task.x, task.y), likelihood)
    x = 3 * torch.randn(5, 4)
    rows = torch.cat([x, torch.ones(5, 1)], 1)
    variance = (rows @ torch.from_numpy(task.exact.sigma_) * rows).sum(1, keepdim=True)
    for prediction in (
        bnn.predict(model, x, likelihood, num_samples=2000),
        bnn.Predictor(model, likelihood, num_samples=2000)(x),
    ):
        assert_mean(prediction.means, task.plain(x).detach())
        assert_mean((prediction.means - task.plain(x)) ** 2, variance)


def test_a_fixed_noise_stays_and_the_prior_maximises_the_evidence():
    task, likelihood = Ridge(), bnn.GaussianLikelihood(0.5, learn_noise=False)
    model = bnn.fit_posterior(task.plain, (task.x, task.y), likelihood)
    assert likelihood.noise_std.item() == pytest.approx(0.5)
    weights, design = task.exact.coef_, task.design.numpy()

    def negative_evidence(log_std):
        variance = math.exp(2 * log_std[0])
        scaled = np.eye(5) + variance * design.T @ design / 0.25
        return weights @ weights / variance + np.linalg.slogdet(scaled)[1]

    best = math.exp(minimize(negative_evidence, [0.0], tol=1e-10).x[0])
    assert model.posterior.prior.std.item() == pytest.approx(best, rel=1e-4)


def test_each_output_gets_its_own_noise():
    x, plain, stds = torch.randn(2000, 3), nn.Linear(3, 2), torch.tensor([0.01, 2.0])
    y, likelihood = plain(x).detach() + stds * torch.randn(2000, 2), bnn.GaussianLikelihood(stds**0)
    bnn.fit_posterior(plain, (x, y), likelihood)
    assert_close(likelihood.noise_std.detach(), stds, rtol=Z / math.sqrt(2 * 2000), atol=0)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.cell(input=self.cell(x).tanh()).tanh().mean(1))


def ending(*layers, width):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(width, 3))


NETWORKS = {
    "in place": lambda: (nn.Sequential(nn.Linear(4, 5), nn.ReLU(True), nn.Linear(5, 3)), (4,)),
    "no bias": lambda: (ending(nn.Linear(4, 5, bias=False), width=5), (4,)),
    "called twice on sequences": lambda: (Twice(), (3, 4)),
    "conv1d": lambda: (ending(nn.Conv1d(2, 2, 3, stride=2, dilation=2), width=4), (2, 7)),
    "grouped conv2d": lambda: (
        ending(nn.Conv2d(4, 2, (2, 3), padding=1, padding_mode="reflect", groups=2), width=12),
        (4, 2, 2),
    ),
    "conv3d": lambda: (ending(nn.Conv3d(1, 2, 2), width=4), (1, 2, 2, 3)),
    "transposed": lambda: (
        ending(nn.ConvTranspose1d(4, 6, 2, stride=2, groups=2), width=24),
        (4, 2),
    ),
    "batch norm": lambda: (ending(nn.Linear(4, 5), nn.BatchNorm1d(5, affine=False), width=5), (4,)),
}


@pytest.mark.parametrize("count", [4, 60], ids=["low rank", "full rank"])
@pytest.mark.parametrize("network", NETWORKS)
def test_every_layer_gives_the_linearised_networks_covariance(network, count):
    plain, shape = NETWORKS[network]()
    x, y, x_new = torch.randn(count, *shape), torch.arange(count) % 3, torch.randn(2, *shape)
    model = bnn.fit_posterior(plain.eval(), (x, y), include="*")
    (q,) = posteriors(model)
    expected = expected_covariance(plain, x, softmax_fisher(plain(x)), q.prior.std, x_new)
    assert_close(output_covariance(model, x_new), expected)
    with bnn.posterior_mean(model):
        assert_close(model(x), plain(x))
    assert_close(bnn.to_deterministic(model).state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("kronecker")
@pytest.mark.parametrize("network", ["in place", "no bias", "batch norm"])
def test_kronecker_factors_are_exact_for_each_dense_layer_on_one_example(network):
    plain, shape = NETWORKS[network]()
    x, x_new = torch.randn(1, *shape).expand(6, *shape), torch.randn(2, *shape)
    model = bnn.fit_posterior(plain.eval(), (x, torch.arange(6) % 3), include="*")
    fisher, std = softmax_fisher(plain(x)), posteriors(model)[0].prior.std
    blocks = [f"{name}." for name, layer in plain.named_children() if type(layer) is nn.Linear]
    expected = sum(expected_covariance(plain, x, fisher, std, x_new, block) for block in blocks)
    assert_close(output_covariance(model, x_new), expected)


@pytest.mark.usefixtures("kronecker")
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_kronecker_factors_are_exact_for_a_convolution_in_regression(kind):
    plain, x, x_new = kind(2, 3, 2), torch.randn(7, 2, 3, 3), torch.randn(1, 2, 3, 3)
    likelihood, y = bnn.GaussianLikelihood(0.5, learn_noise=False), torch.randn_like(plain(x))
    model = bnn.fit_posterior(plain, (x, y), likelihood)
    fisher = torch.eye(y[0].numel()).expand(7, -1, -1) / 0.25
    expected = expected_covariance(plain, x, fisher, model.posterior.prior.std, x_new)
    assert_close(output_covariance(model, x_new), expected)


class Counts(bnn.Likelihood):
    def distribution(self, output):
        return td.Poisson(output.exp())


@pytest.mark.parametrize(
    ("likelihood", "outputs", "tolerance"),
    [
        (bnn.BernoulliLikelihood(), 2, 1e-7),
        (bnn.HeteroscedasticGaussianLikelihood(), 4, 1e-7),
        # Its Fisher information is a mean of 16 sampled squares for each of 400 examples.
        (Counts(), 2, Z * math.sqrt(6 / 6400)),
    ],
    ids=["bernoulli", "heteroscedastic", "sampled"],
)
def test_each_likelihoods_curvature_is_the_hessian_of_its_kl(likelihood, outputs, tolerance):
    plain, x, x_new = nn.Linear(3, outputs), torch.randn(400, 3), torch.randn(1, 3)
    model = bnn.fit_posterior(plain, (x, likelihood(plain(x)).sample()), likelihood)

    def fisher(row):
        return torch.autograd.functional.hessian(
            lambda other: td.kl_divergence(likelihood(row), likelihood(other)).sum(), row
        )

    fishers = torch.stack([fisher(row) for row in plain(x).detach()])
    expected = expected_covariance(plain, x, fishers, model.posterior.prior.std, x_new)
    assert_close(output_covariance(model, x_new).diag(), expected.diag(), rtol=tolerance, atol=0)


def test_many_classes_are_mixed_by_random_signs_without_bias():
    plain, x, x_new = nn.Linear(2, 70), torch.randn(70, 2), torch.randn(1, 2)
    model = bnn.fit_posterior(plain, (x, torch.arange(70)))
    std = model.posterior.prior.std
    expected = expected_covariance(plain, x, softmax_fisher(plain(x)), std, x_new).diag()
    # Each entry of the curvature is a mean over 70 examples and 64 directions.
    assert_close(
        output_covariance(model, x_new).diag(), expected, rtol=Z / (70 * 64) ** 0.5, atol=0
    )


def test_padding_changes_no_kronecker_factor(kronecker):
    plain, x, y = nn.Linear(3, 2), torch.randn(100, 2, 3), torch.randint(2, (100, 2))
    padded = nn.functional.pad(x, (0, 0, 0, 18)), nn.functional.pad(y, (0, 18), value=-100)
    short, long = (bnn.fit_posterior(plain, data) for data in ((x, y), padded))
    assert_close(output_covariance(long, x[:2]), output_covariance(short, x[:2]))


def test_ignored_labels_add_no_curvature():
    plain, x, y = nn.Linear(3, 3), torch.randn(40, 3), torch.arange(40) % 3
    y[20:] = -100
    model = bnn.fit_posterior(plain, (x, y))
    kept, std = x[:20], model.posterior.prior.std
    expected = expected_covariance(plain, kept, softmax_fisher(plain(kept)), std, x[:2])
    assert_close(output_covariance(model, x[:2]), expected)


def test_a_side_that_is_too_long_keeps_its_diagonal(monkeypatch, kronecker):
    for module in "bayesnn.posteriors.correlated", "bayesnn.laplace.curvature":
        monkeypatch.setattr(f"{module}.MAX_AXES", 2)
    task, likelihood = Ridge(), bnn.GaussianLikelihood(0.5, learn_noise=False)
    q = bnn.fit_posterior(task.plain, (task.x, task.y), likelihood).posterior
    assert q.input_axes is None
    precision = task.design.square().sum(0) / 0.25 + q.prior.std**-2
    assert_close(q.std[0], precision.rsqrt())
