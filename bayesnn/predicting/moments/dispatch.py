"""The tensor that a model's `forward` is handed, and the table of rules that it looks up."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.predicting.moments.values import (
    Call,
    Kind,
    NoRuleError,
    Rule,
    Value,
    apply,
    call_rule,
    name_of,
    replaced,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])

HALF_PRECISION = torch.float16, torch.bfloat16

# For each of torch's functions: its rule or its rewrite.
_RULES: dict[Any, Rule | Callable[..., Any]] = {}
# For each function that works in place, the one that does not.
_OUT_OF_PLACE: dict[Any, Any] = {}

# The plain tensors that this pass's rules were given, with their counts of writes.
_plain_operands: ContextVar[list[tuple[Tensor, int | None]]] = ContextVar("plain_operands")

_EXPLANATIONS = {
    "__bool__": "a branch on a random value",
    "__setitem__": "assigning to a part of a tensor",
    "forward": "a TorchScript module",
    "multi_head_attention_forward": "attention (multi_head_attention_forward)",
}


def operations(names: str) -> Iterator[Any]:
    """Torch's functions, methods and properties of these names. "F.name" is only that one."""
    for name in names.split():
        for space in [F] if name.startswith("F.") else [torch, Tensor, F]:
            op = getattr(space, name.removeprefix("F."), None)
            if inspect.isgetsetdescriptor(op):
                yield op.__get__
            elif op is not None:
                yield op
                if (in_place := getattr(space, f"{name.removeprefix('F.')}_", None)) is not None:
                    _OUT_OF_PLACE[in_place] = op


def rule(names: str, kind: Kind = Kind.LAYER, **options: Any) -> Callable[[_Function], _Function]:
    """Register a function from an operation and its arguments to the moments of its result."""

    def register(function: _Function) -> _Function:
        _RULES.update(dict.fromkeys(operations(names), Rule(function, kind, **options)))
        return function

    return register


def rewrite(names: str, *others: Any) -> Callable[[_Function], _Function]:
    """Register a function that does an operation by means of others, on the tensors themselves."""

    def register(function: _Function) -> _Function:
        _RULES.update(dict.fromkeys([*operations(names), *others], function))
        return function

    return register


class RandomTensor(Tensor):
    """It holds no numbers of its own, so no code can take its mean for its value."""

    value: Value
    # The writes to its memory, in a list that its views share, and how many its value has seen.
    writes: list[int]
    writes_seen: int

    def __new__(cls, value: Value, view_of: "RandomTensor | None" = None) -> "RandomTensor":
        tensor = _torch.hollow_tensor(cls)
        tensor.value, tensor.writes = value, [0] if view_of is None else view_of.writes
        tensor.writes_seen = tensor.writes[0]
        return tensor

    def read(self) -> Value:
        if self.writes_seen != self.writes[0]:
            raise NoRuleError("reading a tensor after an in-place change to a view of it")
        return self.value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RandomTensor(shape={tuple(self.value.like.shape)})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        op = _OUT_OF_PLACE.get(func, func)
        is_in_place = kwargs.pop("inplace", False) or op is not func
        if op not in _RULES or kwargs.pop("out", None) is not None:
            name = name_of(func) + (" with out=" if op in _RULES else "")
            raise NoRuleError(_EXPLANATIONS.get(name, name))
        result = run(_RULES[op], op, *args, **kwargs)
        if not is_in_place or result is (target := args[0]):
            return result
        if not isinstance(target, cls):
            raise NoRuleError(f"{name_of(func)} of a random value into a plain tensor, in place")
        target.writes[0] += 1
        target.value, target.writes_seen = result.value, target.writes[0]
        return target

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NoRuleError(f"code that reads a tensor's numbers directly ({func})")


def run(rule: Rule | Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Apply a rule or a rewrite to tensors."""
    if not isinstance(rule, Rule):
        return call_rule(rule, op, args, kwargs)
    value = apply(Call(rule, op, *replaced(Tensor, _operand, args, kwargs)))
    return RandomTensor(value, args[0] if rule.is_view else None)


def mean_of(value: Tensor) -> Tensor:
    """What a hook sees during the pass, as a plain tensor of means."""
    if isinstance(value, RandomTensor):
        return value.read().moments().mean
    return value.detach() if value.requires_grad else value


@contextmanager
def refusing_overwrites() -> Iterator[None]:
    """Around a pass. The sweep reads some plain operands later, so they must not have changed."""
    operands: list[tuple[Tensor, int | None]] = []
    token = _plain_operands.set(operands)
    try:
        yield
    finally:
        _plain_operands.reset(token)
    if any(_torch.write_count(tensor) != count for tensor, count in operands):
        raise NoRuleError("an in-place change to a plain tensor after it has met a random one")


def _operand(tensor: Tensor) -> Value | Tensor:
    """Moments are in at least float32, as a variance underflows half precision."""
    if isinstance(tensor, RandomTensor):
        return tensor.read()
    if not isinstance(tensor, nn.Parameter):
        _plain_operands.get([]).append((tensor, _torch.write_count(tensor)))
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor
