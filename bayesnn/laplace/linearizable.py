"""Whether a model has a forward derivative, and it is the one that the curvature takes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bayesnn.errors import InputError
from bayesnn.laplace.taps import frozen, gradients_by_layer, patches_of, tapped_call
from bayesnn.layers.correlated import Layout
from bayesnn.layers.derivatives import differentiable, first_order
from bayesnn.sampling.calls import arguments_of, cloned, logits_of
from bayesnn.sampling.evaluating import evaluating, same_random_state

# Two derivatives can agree along one random direction. A GPU's TF32 rounds each by a thousandth.
_NUM_PROBES, _LEAST_TOLERANCE = 4, 0.02


def require_linearizable(model: nn.Module, inputs: Any, layers: Mapping[str, nn.Module]) -> None:
    if "forward" in vars(model):
        raise InputError(
            "the model's forward has been replaced, as torch.compile does, so it cannot be "
            "linearised; give the model from before that"
        )
    steps = {layer: _random_step(layer) for layer in layers.values()}
    try:
        moved, unmoved = _linearized_outputs(model, inputs, layers, steps)
    except (NotImplementedError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
    else:
        if _agrees_with_backward(model, inputs, steps, (moved - unmoved).float()):
            return
        cause = "its backward pass gives another derivative, as where a part runs under no_grad"
    raise InputError(
        f"the model cannot be linearised in these layers ({cause}); include only layers that come "
        "after that operation, or use detach() in place of no_grad"
    )


def _random_step(layer: Any) -> Tensor:
    return layer.weight.new_empty(Layout.of(layer).shape).normal_() * layer.weight.abs().mean()


def _linearized_outputs(
    model: nn.Module, inputs: Any, layers: Mapping[str, nn.Module], steps: dict[nn.Module, Tensor]
) -> list[Tensor]:
    """With the steps and without them, from one pass."""
    points, changes = {}, []
    for prefix, layer in layers.items():
        weight, bias = Layout.of(layer).split(steps[layer])
        for name, parameter in layer.named_parameters(prefix):
            points[name] = parameter.detach()
            changes.append(bias if parameter is layer.bias and bias is not None else weight)

    def output_at(*values: Tensor) -> list[Tensor]:
        args, kwargs = arguments_of(cloned(inputs))
        weights = dict(zip(points, values, strict=True))
        with same_random_state(model):
            output = logits_of(functional_call(model, weights, args, kwargs, tie_weights=False))
        return [output, output.detach()]

    with evaluating(model), differentiable(model):
        return first_order(output_at, list(points.values()), changes)


def _agrees_with_backward(
    model: nn.Module, inputs: Any, steps: dict[nn.Module, Tensor], change: Tensor
) -> bool:
    """Whether u·(Jv) is (Jᵀu)·v. Predictions use the first, and the curvature the second."""
    with frozen(model):
        output, calls = tapped_call(model, inputs, steps)
    rounding = 16 * torch.finfo(output.dtype).eps * output.float().norm()
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (output, *steps.values()))
    for _ in range(_NUM_PROBES):
        probe = torch.randn_like(output)
        terms = [-probe * change]
        for layer, grad in gradients_by_layer(calls, output, probe):
            by_weight = torch.einsum("pgo,pgi->goi", grad.float(), patches_of(calls[layer]).float())
            terms.append(by_weight.flatten(0, 1) * steps[layer])
        gap, size = sum(map(torch.sum, terms)), sum(map(torch.norm, terms))
        if abs(gap) > max(eps ** (1 / 3), _LEAST_TOLERANCE) * size + rounding:
            return False
    return True
