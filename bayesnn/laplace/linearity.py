"""Whether an output is linear in some layers' weights, judged by the operators after them."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bayesnn import _torch
from bayesnn.layers.derivatives import differentiable
from bayesnn.sampling.calls import call_model, cloned, is_dense, tensors_in
from bayesnn.sampling.evaluating import uncompiled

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


def is_linear_in(model: nn.Module, inputs: Any, layers: Iterable[nn.Module]) -> bool:
    """If so, the model needs no linearising. The operators decide, so rounding has no say."""
    degrees = _Degrees()

    def mark(layer: nn.Module, args: Any, output: Tensor) -> None:
        degrees.raise_to(output, degrees.of(output) + _LINEAR)

    with ExitStack() as stack, differentiable(model), uncompiled(), degrees:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(mark, prepend=True))
        return degrees.of(call_model(model, cloned(inputs))) <= _LINEAR


class _Degrees(_torch.OperatorMode):
    """Each tensor's degree as a polynomial in the weights. Views share that of their memory."""

    def __init__(self) -> None:
        super().__init__()
        self._degrees = WeakIdKeyDictionary()

    def of(self, value: Any) -> int:
        degrees = (self._degrees.get(_memory_of(t), _CONSTANT) for t in tensors_in(value))
        return max(degrees, default=_CONSTANT)

    def raise_to(self, tensor: Tensor, degree: int) -> None:
        degree = degree if tensor.is_floating_point() else _NONLINEAR
        self._degrees[_memory_of(tensor)] = max(degree, self.of(tensor))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = operator(*args, **(kwargs := kwargs or {}))
        if degree := self._after(operator, args, kwargs):
            for tensor in tensors_in(output):
                self.raise_to(tensor, degree)
        return output

    def _after(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> int:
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
