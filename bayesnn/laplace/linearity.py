"""Whether a model must be linearised in the chosen layers' weights, and whether it can be."""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.weak import WeakIdKeyDictionary

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.laplace.layers import Layers
from bayesnn.layers.correlated import Layout
from bayesnn.layers.derivatives import differentiable, first_order
from bayesnn.layers.recording import frozen, gradients_by_layer, patches_of, recorded_call
from bayesnn.sampling.calls import (
    Inputs,
    arguments_of,
    call_model,
    cloned,
    is_dense,
    logits_of,
    tensors_in,
)
from bayesnn.sampling.evaluating import evaluating, same_random_state, uncompiled

_CONSTANT, _LINEAR, _NONLINEAR = range(3)
# Torch's operators by name, without underscores at the ends. Any other counts as nonlinear. That is
# safe, since the linearisation of a linear model is the same model, only slower.
_READS_SHAPE = re.compile(r"\w+_like|new_\w+")
_SUMS = re.compile(
    r"add|r?sub|neg|sum|mean|cumsum|cat|stack|clone|copy|to_copy|fill|zero|repeat|flip|roll|tri[lu]"
    r"|unsafe_(view|split|index)|(un)?squeeze|t|transpose|where|gather|scatter(_add)?|embedding"
    r"|index(_select|_put|_put_impl|_add|_copy|_fill)?|masked_(fill|select|scatter)|native_dropout"
    r"|\w+_pad(_nd|\dd)|(adaptive_)?avg_pool\dd|upsample_\w+|pixel_(un)?shuffle|im2col|col2im"
)
_PRODUCTS = re.compile(r"mul|dot|(add)?m[mv]|(badd)?bmm|sparse_addmm|linear|convolution")
_BATCH_NORMS, _IS_TRAINING = re.compile(r"(native|cudnn|miopen)_batch_norm"), 5
# Different derivatives can agree along one direction, and a GPU's TF32 rounds by a thousandth.
_NUM_PROBES, _MIN_TOLERANCE = 4, 0.02


def needs_linearizing(model: nn.Module, trials: Sequence[Inputs], layers: Layers) -> bool:
    """Whether the output is nonlinear in the layers' weights. If so, it must be differentiable."""
    if all(_is_linear_in(model, inputs, layers.values()) for inputs in trials):
        return False
    for inputs in trials:
        _require_linearizable(model, inputs, layers)
    return True


def _is_linear_in(model: nn.Module, inputs: Inputs, layers: Iterable[nn.Module]) -> bool:
    """Decided from the operators that run. A numerical test would be misled by rounding."""
    degrees = _Degrees()

    def mark(layer: nn.Module, args: object, output: Tensor) -> None:
        degrees.raise_to(output, degrees.of(output) + _LINEAR)

    with ExitStack() as stack, differentiable(model), uncompiled():
        stack.enter_context(_torch.OperatorWatch(degrees.update))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(mark, prepend=True))
        return degrees.of(call_model(model, cloned(inputs))) <= _LINEAR


class _Degrees:
    """Each tensor's degree as a polynomial in the weights. Views share that of their memory."""

    def __init__(self) -> None:
        self._degrees = WeakIdKeyDictionary()

    def of(self, value: object) -> int:
        degrees = (self._degrees.get(_memory_of(t), _CONSTANT) for t in tensors_in(value))
        return max(degrees, default=_CONSTANT)

    def raise_to(self, tensor: Tensor, degree: int) -> None:
        degree = degree if tensor.is_floating_point() else _NONLINEAR
        self._degrees[_memory_of(tensor)] = max(degree, self.of(tensor))

    def update(self, operator: Any, args: tuple, kwargs: dict[str, Any], output: object) -> None:
        if degree := self._after(operator, args, kwargs):
            for tensor in tensors_in(output):
                self.raise_to(tensor, degree)

    def _after(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> int:
        degrees = [self.of(argument) for argument in (*args, *kwargs.values())]
        name = operator.__name__.partition(".")[0].strip("_")
        if not any(degrees) or _READS_SHAPE.fullmatch(name):
            return _CONSTANT
        if kwargs.get("reduce") or kwargs.get("rounding_mode"):
            return _NONLINEAR
        if getattr(operator, "is_view", False) or _SUMS.fullmatch(name):
            return max(degrees)
        if _PRODUCTS.fullmatch(name):
            return sum(degrees)
        divides = name == "div" or (_BATCH_NORMS.fullmatch(name) and not args[_IS_TRAINING])
        return degrees[0] if divides and not any(degrees[1:]) else _NONLINEAR


def _memory_of(tensor: Tensor) -> object:
    return tensor.untyped_storage() if is_dense(tensor) else tensor


def _require_linearizable(model: nn.Module, inputs: Inputs, layers: Layers) -> None:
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
    model: nn.Module, inputs: Inputs, layers: Layers, steps: dict[nn.Module, Tensor]
) -> list[Tensor]:
    """The linearised output after `steps` in the weights, and the output before, from one pass."""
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
    model: nn.Module, inputs: Inputs, steps: dict[nn.Module, Tensor], change: Tensor
) -> bool:
    """Whether u·(Jv) is (Jᵀu)·v. Predictions use the first, and the curvature the second."""
    with frozen(model):
        output, calls = recorded_call(model, inputs, steps)
    rounding = 16 * torch.finfo(output.dtype).eps * output.float().norm()
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (output, *steps.values()))
    for _ in range(_NUM_PROBES):
        probe = torch.randn_like(output)
        terms = [-probe * change]
        for layer, grad in gradients_by_layer(calls, output, probe):
            by_weight = torch.einsum("pgo,pgi->goi", grad.float(), patches_of(calls[layer]).float())
            terms.append(by_weight.flatten(0, 1) * steps[layer])
        gap, size = sum(map(torch.sum, terms)), sum(map(torch.norm, terms))
        if abs(gap) > max(eps ** (1 / 3), _MIN_TOLERANCE) * size + rounding:
            return False
    return True
