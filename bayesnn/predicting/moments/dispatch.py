"""The tensor that a model's `forward` is handed, and the table of rules that it looks up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn import _torch
from bayesnn.errors import InputError


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


class NoRuleError(InputError):
    """Moments cannot follow something that the model does."""

    def __init__(self, what: str) -> None:
        super().__init__(f'moments have no rule for {what}; use method="draws"')


RULES: dict[Any, Callable[..., Any]] = {}
_DESCRIPTIONS = {"shape", "size", "dim", "ndim", "dtype", "device", "grad_fn", "requires_grad"}


def rule(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        for name in names:
            for space in (torch, Tensor, F):
                if (op := getattr(space, name, None)) is not None:
                    RULES[op] = function
        return function

    return register


class RandomTensor(Tensor):
    """It holds no values of its own, so nothing can read the mean by mistake."""

    moments: Moments

    def __new__(cls, moments: Moments) -> "RandomTensor":
        tensor = _torch.hollow_tensor(cls)
        tensor.moments = moments
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _DESCRIPTIONS:
            return func(args[0].moments.mean, *args[1:], **kwargs)
        if name == "to" and args[1:] == (args[0].device,):
            return args[0]
        if func not in RULES or kwargs.get("inplace"):
            raise NoRuleError(name)
        args = [each.moments if isinstance(each, cls) else each for each in args]
        return cls(RULES[func](func, *args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NoRuleError(str(func))


def mean_of(value: Tensor) -> Tensor:
    """What a hook sees during the pass, as a plain tensor of means."""
    if isinstance(value, RandomTensor):
        return value.moments.mean
    return value.detach() if value.requires_grad else value
