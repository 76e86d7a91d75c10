"""`fit_posterior` against a Gauss–Newton matrix from finite differences, which use no autograd."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.laplace import curvature
from bayesnn.layers.correlated import CorrelatedLayer
from bayesnn.posteriors.slot import Hold
from bayesnn.sampling.modes import holding
from tests.laplace.zoo import ZOO, Net

pytestmark = [
    pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]
NOISE = 0.1


@torch.no_grad()
def jacobian(plain, names, x, step=1e-5):
    """Of shape (all the outputs, all the weights of the named layers), in float64."""
    plain, columns = copy.deepcopy(plain).double(), []
    for parameter in nn.ModuleList(map(plain.get_submodule, names)).parameters():
        for weight in parameter.view(-1):
            weight += step
            above = plain(x.double().clone())
            weight -= 2 * step
            columns.append((above - plain(x.double().clone())).flatten() / (2 * step))
            weight += step
    return torch.stack(columns, 1)


@torch.no_grad()
def covariances(plain, x, x_new, include):
    """The covariance of the fitted model's outputs for `x_new`, and the brute-force one."""
    likelihood, y = bnn.GaussianLikelihood(NOISE, learn_noise=False), plain(x.clone())
    model = bnn.fit_posterior(plain, (x, y), likelihood, include=include)
    ((_, q),) = bnn.named_posteriors(model)
    # The outputs are linear in the noise, so one of each direction gives their covariance.
    changes = []
    for noise in torch.eye(q.mean.numel(), dtype=x.dtype):
        with holding([(q, Hold("noise", noise.view_as(q.mean)))]):
            changes.append((model(x_new.clone()) - plain(x_new.clone())).flatten())
    names = [name for name, layer in model.named_modules() if isinstance(layer, CorrelatedLayer)]
    train, new = jacobian(plain, names, x), jacobian(plain, names, x_new)
    precision = train.T @ train / NOISE**2 + torch.eye(train.shape[1]) / q.prior.std.double() ** 2
    changes = torch.stack(changes).double()
    return changes.T @ changes, new @ torch.linalg.solve(precision, new.T)


@pytest.mark.parametrize("include", [None, "*"], ids=["last layer", "every layer"])
@pytest.mark.parametrize("name", ZOO)
def test_the_covariance_is_that_of_brute_force(name, include):
    plain, shape = ZOO[name]()
    x, x_new = torch.randn(2, 12, *shape, dtype=torch.float64)
    actual, expected = covariances(plain.double(), x, x_new, include)
    assert_close(actual, expected, rtol=0, atol=1e-4 * expected.max().item())


@pytest.mark.parametrize("name", ZOO)
def test_each_predicts_in_float32_with_kronecker_factors_and_is_left_as_it_was(name, monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", 0)
    plain, shape = ZOO[name]()
    x, state = torch.randn(12, *shape), copy.deepcopy(plain.state_dict())
    model = bnn.fit_posterior(plain, (x, torch.arange(12) % 3), include="*")
    assert bnn.Predictor(model, num_samples=4)(x[:2]).probs.isfinite().all()
    with torch.no_grad():
        assert not torch.equal(model(x.clone()), model(x.clone()))
        with bnn.posterior_mean(model):
            assert_close(model(x.clone()), plain(x.clone()))
    assert_close(plain.state_dict(), state, rtol=0, atol=0)
    assert torch.backends.cudnn.enabled
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("include", [None, "*"], ids=["last layer", "every layer"])
@pytest.mark.parametrize("length", [49, 100])
@pytest.mark.parametrize(
    "function",
    [lambda net, x: net.head(x).mean(1), lambda net, x: net.conv(x.mT).mean(2)],
    ids=["linear", "convolution"],
)
def test_kronecker_factors_are_exact_for_a_pooled_last_layer(
    function, length, include, monkeypatch
):
    monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", 0)
    x, x_new = torch.randn(2, 30, 1, 4).double() + 0.3 * torch.randn(2, 30, length, 4)
    plain = Net(function, conv=lambda: nn.Conv1d(4, 3, 1)).double()
    actual, expected = covariances(plain, x, x_new, include)
    assert_close(actual, expected, rtol=0, atol=1e-4 * expected.max().item())


def task_heads(net, x):
    output = x.new_zeros(len(x), 1)
    for task in x[:, 0].long().unique():
        output[x[:, 0] == task] = net.heads[task](x[x[:, 0] == task, 1:])
    return output


def rare_expert(net, x):
    output, is_rare = net.heads[0](x[:, 1:]), x[:, 0] == 1
    if is_rare.any():
        output[is_rare] = net.heads[1](x[is_rare, 1:]).tanh()
    return output


@pytest.mark.parametrize(
    ("function", "tasks"),
    [(task_heads, torch.arange(600) // 15), (rare_expert, torch.arange(3000) == 1234)],
    ids=["forty heads", "a rare and nonlinear expert"],
)
def test_every_branch_that_the_data_takes_gets_its_covariance(function, tasks):
    plain = Net(function, heads=lambda: nn.ModuleList(nn.Linear(1, 1) for _ in range(40))).double()
    x = torch.stack([tasks, torch.randn(len(tasks))], 1).double()
    x_new = torch.stack([tasks.unique(), torch.ones(len(tasks.unique()))], 1).double()
    actual, expected = covariances(plain, x, x_new, None)
    assert expected.diag().min() > 0
    assert_close(actual, expected, rtol=0, atol=1e-4 * expected.max().item())


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.score(x.flatten(0, 1)).view(-1, 2).diff(),
        lambda net, x: net.score(x[:, 0]) - net.score(x[:, 1]),
        lambda net, x: net.score(x).mean(1),
        lambda net, x: net.conv(x.reshape(-1, 1, 4)).view(-1, 2, 3).sum(2).diff(),
        lambda net, x: net.head(x.flatten(0, 1)).view(-1, 2, 3).diff(dim=1)[:, 0],
    ],
    ids=["folded", "called twice", "pooled", "convolved", "three outputs"],
)
def test_kronecker_factors_are_exact_for_a_linear_model_of_pairs(function, monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", 0)
    x, x_new = torch.randn(2, 30, 1, 4).double() + 0.1 * torch.randn(2, 30, 2, 4)
    plain = Net(function, conv=lambda: nn.Conv1d(1, 1, 2)).double()
    actual, expected = covariances(plain, x, x_new, None)
    assert_close(actual, expected, rtol=0, atol=1e-4 * expected.max().item())
