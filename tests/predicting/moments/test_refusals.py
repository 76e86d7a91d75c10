"""What moments cannot follow is named in an error. The mean never stands in for the value."""

import pickle

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

import bayesnn as bnn
from bayesnn.predicting.moments import NoRuleError
from tests.predicting.moments.networks import Around, assert_as_draws, by_moments


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.numpy() ** 3)


def change_a_view(x):
    x[:, :2].relu_()
    return x


def overwrite(x):
    scale = torch.ones(4)
    y = x * scale
    scale.mul_(5)
    return y


def assign(x):
    out = torch.zeros(x.shape)
    out[:] = x
    return out


REFUSED = {
    "sort": lambda x: x.sort(1).values,
    "fft": lambda x: torch.fft.rfft(x).real,
    "item": lambda x: x * x.sum().item(),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "numpy": ThroughNumpy.apply,
    "__float__": lambda x: x * float(x[0, 0]),
    "a branch": lambda x: x if x.sum() else -x,
    "gt": lambda x: x * (x > 0),
    "argmax": lambda x: x.argmax(1, keepdim=True).float(),
    "indices of max": lambda x: x.max(1, keepdim=True).indices * 1.0,
    "the indices of min": lambda x: torch.eye(4)[x.min(1).indices],
    "reads a tensor's numbers": torch.tensor,
    "torch.int64": lambda x: x.to(torch.int64),
    "softmax before another layer": lambda x: x.softmax(1) * 2,
    "div before another layer": lambda x: x / x.square().sum(1, keepdim=True),
    "two activations": lambda x: x @ (x.T @ x),
    "dropout in training mode": lambda x: F.dropout(x, 0.5),
    "batch's own statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "random numbers": lambda x: x + torch.randn(x.shape),
    "in-place change to a view": change_a_view,
    "assigning": assign,
    "in-place change to a plain tensor": overwrite,
    "into a plain tensor": lambda x: torch.zeros(x.shape).add_(x),
    "out=": lambda x: torch.add(x, 1, out=torch.empty(x.shape)),
    "with these arguments": lambda x: x.roll(1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_operation(name):
    x = torch.randn(3, 4)
    model = Around(nn.Linear(4, 4), lambda y: y, x)
    model.function = REFUSED[name]
    with pytest.raises(NoRuleError, match='; use method="draws"') as error:
        by_moments(model, x)
    assert name in str(error.value)
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
    assert all(q.hold is None for _, q in bnn.named_posteriors(model))


class Calls(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = bnn.bayesianize(layer, init_std=0.1), call

    def forward(self, x):
        return self.call(self.layer, x)


@pytest.mark.parametrize(
    ("build", "call", "name"),
    [
        (lambda: nn.LSTM(4, 4), lambda f, x: f(x)[0], "lstm"),
        (lambda: nn.GRUCell(4, 4), lambda f, x: f(x[0]), "gru_cell"),
        (lambda: nn.MultiheadAttention(4, 2), lambda f, x: f(x, x, x)[0], "attention"),
        (
            lambda: nn.TransformerEncoderLayer(4, 2, batch_first=True),
            lambda f, x: f(x),
            "attention",
        ),
        (lambda: nn.Linear(4, 4), lambda f, x: f(f(x)), "second use of layer.weight_posterior"),
        (lambda: nn.Linear(4, 4), lambda f, x: f(x) @ f.weight, "second use"),
        (lambda: nn.Linear(4, 4), lambda f, x: x @ f.weight_posterior.draw(), "random numbers"),
    ],
)
def test_a_use_of_a_layer(build, call, name):
    with pytest.raises(NoRuleError, match=name):
        by_moments(Calls(build(), call), torch.randn(3, 2, 4))


def test_a_posterior_that_is_not_gaussian():
    class Uniform(bnn.GaussianPosterior):
        def noise(self, *batch_shape):
            return torch.rand(*batch_shape, *self.mean.shape) - 0.5

    layer = bnn.BayesianLinear(4, 2)
    layer.weight_posterior = Uniform(layer.weight_posterior.mean)
    with pytest.raises(NoRuleError, match="weight_posterior, a Uniform"):
        by_moments(layer, torch.randn(3, 4))


def test_autocast_is_set_aside_unless_the_model_turns_it_on():
    layer, x = bnn.BayesianLinear(4, 2), torch.randn(3, 4)
    with torch.autocast("cpu"):
        samples = by_moments(layer, x)
    assert torch.equal(samples, by_moments(layer, x))
    with pytest.raises(NoRuleError, match="autocast"):
        by_moments(Calls(nn.Linear(4, 2), torch.autocast("cpu")(lambda f, x: f(x))), x)


def test_what_meets_no_random_value_needs_no_rule():
    encoder = nn.TransformerEncoderLayer(4, 2, batch_first=True)
    model = Calls(nn.Linear(4, 2), lambda f, x: f(encoder.eval()(x).sort(1).values[:, 0]))
    assert_as_draws(model, torch.randn(3, 2, 4))


def test_a_posterior_that_is_sampled_directly_is_followed():
    model = Calls(nn.Linear(4, 2), lambda f, x: x @ f.weight_posterior.rsample().T)
    assert_as_draws(model, torch.randn(3, 4))
