"""Applying a rule to random values, now or later.

An activation waits until its result is needed. Max pooling can then go first, which leaves it less
to do. And if no layer follows, it is applied to the sampled outputs instead, which is exact.
"""

import enum
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from bayesnn.errors import InputError
from bayesnn.predicting.moments.moments import Moments


class NoRuleError(InputError):
    """Moments cannot follow something that the model does."""

    def __init__(self, what: str, fix: str = 'use method="draws"') -> None:
        super().__init__(f"moments have no rule for {what}; {fix}")
        self.what, self.fix = what, fix

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.what, self.fix)


class Kind(enum.Enum):
    """What happens to an operation that comes after the last layer."""

    LAYER = enum.auto()  # Its result is sampled.
    LINEAR = enum.auto()  # It is applied to the samples if its operands are made that way.
    NONLINEAR = enum.auto()  # It is applied to the samples.
    ACTIVATION = enum.auto()  # The same, for an elementwise function that can wait.
    LAST = enum.auto()  # The same, and it may come nowhere else, as it has no moments.


@dataclass(frozen=True)
class Rule:
    """How one kind of operation changes moments.

    Attributes:
        moments: takes the operation and its arguments, with `Moments` for the random ones.
        is_view: whether torch's result may share the operand's memory.
        overtakes: says, of a waiting activation, whether this may be done before it.
    """

    moments: Callable[..., Moments]
    kind: Kind = Kind.LAYER
    is_view: bool = False
    overtakes: Callable[[Any], bool] | None = None


class Call(NamedTuple):
    """An operation, and arguments among which are `Value`s."""

    rule: Rule
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def operands(self) -> Iterator["Value"]:
        for argument in (*self.args, *self.kwargs.values()):
            items = argument if type(argument) in (tuple, list) else (argument,)
            yield from (item for item in items if isinstance(item, Value))

    def on(self, tensor_of: Callable[["Value"], Tensor]) -> Tensor:
        """The operation itself, with a tensor for each value."""
        args, kwargs = replaced(Value, tensor_of, self.args, self.kwargs)
        return self.op(*args, **kwargs)

    def moments(self) -> Moments:
        args, kwargs = replaced(Value, lambda value: value.moments(), self.args, self.kwargs)
        return call_rule(self.rule.moments, self.op, args, kwargs)


class Value:
    """A random tensor, whose moments may be yet to compute.

    Attributes:
        like: a tensor of its shape, type and device.
        call: how it is made from samples of earlier values, while no layer has used it.
        refusal: why it has no moments.
    """

    is_used = False

    def __init__(
        self,
        like: Tensor,
        moments: Moments | None = None,
        call: Call | None = None,
        refusal: str | None = None,
    ) -> None:
        self.like, self._moments, self.call, self.refusal = like, moments, call, refusal

    @property
    def is_waiting(self) -> bool:
        return self._moments is None and self.call is not None and self.refusal is None

    @property
    def is_weight(self) -> bool:
        return self._moments is not None and self._moments.is_weight

    def name(self) -> str:
        return "a part of a Bayesian weight"

    def moments(self) -> Moments:
        if self._moments is None:
            if self.refusal is not None or self.call is None:
                raise NoRuleError(str(self.refusal))
            self._moments = self.call.moments()
        return self._moments


def apply(call: Call) -> Value:
    """The result of a call."""
    rule, first = call.rule, call.args[0] if call.args else None
    if rule.overtakes and isinstance(first, Value) and first.is_waiting:
        activation: Any = first.call
        has_tensors = any(
            isinstance(a, Tensor) for a in (*activation.args, *activation.kwargs.values())
        )
        if rule.overtakes(activation.op) and not has_tensors:
            earlier = apply(call._replace(args=(activation.args[0], *call.args[1:])))
            return apply(activation._replace(args=(earlier, *activation.args[1:])))
    operands = list(call.operands())
    for operand in operands:
        use(operand)
        if operand.refusal and operand.call is None:  # It has no samples either.
            raise NoRuleError(operand.refusal)
    refusal = next((each.refusal for each in operands if each.refusal), None)
    if rule.kind is Kind.LAST:
        refusal = refusal or f"{name_of(call.op)} before another layer"
    if rule.kind is Kind.ACTIVATION and operands == [first]:
        return Value(operands[0].like, call=call, refusal=refusal)
    if refusal and rule.kind is not Kind.LAYER:
        return Value(call.on(lambda value: value.like), call=call, refusal=refusal)
    moments = call.moments()
    if rule.kind is Kind.LAYER:
        for operand in operands:
            operand.call = None  # This frees what it was made from.
    is_sampled = rule.kind is not Kind.NONLINEAR and not any(each.call for each in operands)
    return Value(moments.mean, moments, None if is_sampled else call)


def use(value: Value) -> None:
    """Refuse a weight's second use, whose noise the rules would take for independent."""
    if value.is_weight:
        if value.is_used:
            raise NoRuleError(f"a second use of {value.name()} in one pass")
        value.is_used = True


def call_rule(function: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return function(op, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(op, *args, **kwargs)
        except TypeError as error:
            raise NoRuleError(f"{name_of(op)} with these arguments ({error})") from None
        raise


def replaced(
    kind: type, function: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, with `function` applied to each of this kind. Torch's own walk is slow."""

    def replace(argument: Any) -> Any:
        if isinstance(argument, kind):
            return function(argument)
        if type(argument) in (tuple, list):
            return type(argument)([function(a) if isinstance(a, kind) else a for a in argument])
        return argument

    return tuple(map(replace, args)), kwargs and {k: replace(v) for k, v in kwargs.items()}


def name_of(op: Any) -> str:
    name = getattr(op, "__name__", str(op))
    return op.__self__.__name__ if name in ("__get__", "__set__") else name
