"""The fast paths of a training pass's draws give the numbers of the plain formula."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import bayesnn as bnn
from bayesnn.sampling.one_draw import OneDrawPerStep
from tests.helpers import blobs, gradients, mlp
from tests.kernels.paths import each_path  # noqa: F401


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("uses", [1, 3])
def test_held_noise_gives_the_formulas_values_and_gradients_at_every_use(uses):
    prior = bnn.ScaleMixturePrior(0.5, 1, 0.1)
    layer, x = bnn.BayesianLinear(67, 67, init_std=0.1, prior=prior), torch.randn(3, 67)
    posteriors, results = [layer.weight_posterior, layer.bias_posterior], []

    def by_formula(x):
        return nn.functional.linear(x, *(q.mean + q.std * q.hold.noise for q in posteriors))

    with OneDrawPerStep(layer)():
        for function in layer, by_formula:
            output = x
            for _ in range(uses):
                output = function(output).tanh()
            (output.sum() + bnn.kl_divergence(layer) / 100).backward()
            results.append((output, gradients(layer)))
    assert_close(*results)


def test_a_frozen_weight_gets_no_gradient_computed_beside_a_trained_bias():
    layer = bnn.BayesianLinear(50, 50)
    layer.weight_posterior.requires_grad_(False)
    weight, bias = layer.weight, layer.bias
    assert (weight.requires_grad, bias.requires_grad) == (False, True)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


@pytest.mark.slow
def test_a_model_that_the_user_compiled_trains_as_it_would_have():
    torch._dynamo.reset()
    results, data = [], blobs(32)
    for compiles in False, True:
        torch.manual_seed(1)
        model = Checkpointed(mlp(4, 600, 3))
        wrapped = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
        bnn.Trainer(wrapped, epochs=2, batch_size=16, seed=0, progress=False).fit(data)
        results.append(model.state_dict())
    assert_close(*results)


def test_a_gradient_that_torch_keeps_as_a_flag_is_not_read_as_memory():
    q = bnn.GaussianPosterior(torch.randn(64, 64))
    q.rsample().sgn().sum().backward()
    assert not q.log_std.grad.any()


def test_a_mean_of_a_tensor_subclass_is_drawn_around():
    layer, fives = bnn.BayesianLinear(64, 64, init_std=1e-9, bias=False), torch.full((64, 64), 5.0)
    mean = {"weight_posterior.mean": TwoTensor(fives, fives)}
    output = torch.func.functional_call(layer, mean, torch.ones(1, 64))
    assert_close(output.a, torch.full((1, 64), 320.0))


def test_a_layer_gets_its_weights_from_rsample(monkeypatch):
    monkeypatch.setattr(bnn.GaussianPosterior, "rsample", lambda self: torch.ones_like(self.mean))
    assert bnn.BayesianLinear(64, 64)(torch.ones(1, 64)).eq(65).all()


def test_selective_checkpointing_may_keep_every_result():
    layer, results = bnn.BayesianLinear(64, 64), []
    keep_all = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: True)
    kept = functools.partial(checkpoint, layer, use_reentrant=False, context_fn=keep_all)
    for function in layer, kept:
        torch.manual_seed(1)
        function(torch.ones(2, 64)).square().sum().backward()
        results.append(gradients(layer))
    assert_close(*results)
