"""The cheaper ways to a training pass's draws give the numbers of the plain one."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.sampling.holds import holding
from bayesnn.sampling.pass_noise import holds_for_pass
from tests.helpers import blobs, gradients, mlp


@pytest.mark.parametrize("uses", [1, 3])
def test_held_noise_gives_the_formulas_values_and_gradients_at_every_use(uses):
    prior = bnn.ScaleMixturePrior(0.5, 1, 0.1)
    layer, x = bnn.BayesianLinear(67, 67, init_std=0.1, prior=prior), torch.randn(3, 67)
    posteriors, results = [layer.weight_posterior, layer.bias_posterior], []

    def by_formula(x):
        return nn.functional.linear(x, *(q.mean + q.std * q.hold.noise for q in posteriors))

    for function in layer, by_formula:
        torch.manual_seed(1)
        with holding(holds_for_pass(posteriors)) if function is layer else bnn.fixed_sample(layer):
            output = x
            for _ in range(uses):
                output = function(output).tanh()
            (output.sum() + bnn.kl_divergence(layer) / 100).backward()
        results.append((output, gradients(layer)))
    assert_close(*results)


def test_a_frozen_weight_gets_no_gradient_computed_beside_a_trained_bias():
    layer = bnn.BayesianLinear(50, 50)
    layer.weight_posterior.requires_grad_(False)
    weight, bias = layer._weight_and_bias()
    assert (weight.requires_grad, bias.requires_grad) == (False, True)


def test_a_model_that_the_user_compiled_trains_as_it_would_have():
    torch._dynamo.reset()
    results, data = [], blobs(32)
    for compiles in False, True:
        torch.manual_seed(1)
        model = mlp(4, 600, 3)
        wrapped = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
        bnn.Trainer(wrapped, epochs=2, batch_size=16, seed=0, progress=False).fit(data)
        results.append(model.state_dict())
    assert_close(*results)
