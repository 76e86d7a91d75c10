"""The derivatives of the operations that usually follow a dense layer.

A rule takes an operation's output and then its arguments. It gives an `Edge` for each argument that
it can differentiate in. Gradients and changes have one more leading dimension than their tensor, so
dimensions are counted from the end. A gradient that is the same for all examples may have one row.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.kernels.reference import at_least_float32

Map = Callable[[Tensor], Tensor]


class Edge(NamedTuple):
    """How an operation's output depends on one argument.

    Attributes:
        argument: that tensor.
        pull: from the output's gradients to the argument's. None if the operation may mix rows.
        push: from changes of the argument to changes of the output, if the rule has that.
        moved: where a dimension goes, or None unless it stays whole and the others are not mixed.
    """

    argument: Any
    pull: Map | None
    push: Map | None = None
    moved: Callable[[int], int | None] = lambda dim: dim


Rule = Callable[..., list[Edge]]
# By the operation's name, without underscores at the ends.
RULES: dict[str, Rule] = {}
# For operations that cut a tensor into several: the cut dimension, from the same arguments.
CUTS: dict[str, Callable[..., int]] = {
    "chunk": lambda x, chunks, dim=0: dim,
    "split": lambda x, split_size=None, dim=0, split_size_or_sections=None: dim,
    "unbind": lambda x, dim=0: dim,
}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _from_end(x: Tensor, dim: int) -> int:
    return dim % x.ndim - x.ndim


def _have_same_rows(a: Tensor, b: Tensor) -> bool:
    return a.ndim > 0 and b.ndim > 0 and bool(a.shape[0] == b.shape[0])


def precise(x: Tensor) -> Tensor:
    return x.to(at_least_float32(x.dtype))


# Operations on each value.


def _pointwise(output: Tensor, x: Any, scale: Map) -> Edge:
    """`scale` multiplies by the derivative. `x` may be a number, or broadcast."""
    if not isinstance(x, Tensor) or x.ndim != output.ndim or not _have_same_rows(x, output):
        return Edge(x, None)
    spread = [dim for dim in range(1 - x.ndim, 0) if x.shape[dim] != output.shape[dim]]
    if spread:
        return Edge(x, lambda grad: scale(grad).sum(spread, keepdim=True))
    return Edge(x, scale, scale)


def _between(x: Tensor, low: Any, high: Any) -> Tensor:
    return ((x > low) & (x < high)).to(x.dtype)


def _gelu_slope(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        density = (-x.square() / 2).exp() / math.sqrt(2 * math.pi)
        return (1 + (x / math.sqrt(2)).erf()) / 2 + x * density
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = (scale * (x + cubic * x**3)).tanh()
    return (1 + tanh + x * (1 - tanh.square()) * scale * (1 + 3 * cubic * x.square())) / 2


def _elu_slope(x: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(x > 0, 1.0, alpha * x.exp())


def _mish_slope(x: Tensor) -> Tensor:
    tanh = F.softplus(x).tanh()
    return tanh + x * x.sigmoid() * (1 - tanh.square())


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return precise(values).reshape(-1, *[1] * (x.ndim - 2))


_SLOPES: dict[str, Callable[..., Tensor]] = {
    "relu": lambda x: (x > 0).to(x.dtype),
    "relu6": lambda x: _between(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01: x.new_ones(()).where(x > 0, negative_slope),
    "prelu": lambda x, weight: torch.where(x > 0, 1.0, _per_channel(weight, x)),
    "elu": _elu_slope,
    "celu": lambda x, alpha=1.0: _elu_slope(x / alpha),
    "selu": lambda x: 1.0507009873554805 * _elu_slope(x, 1.6732632423543772),
    "gelu": _gelu_slope,
    "silu": lambda x: x.sigmoid() * (1 + x * (-x).sigmoid()),
    "mish": _mish_slope,
    "tanh": lambda x: 1 - x.tanh().square(),
    "sigmoid": lambda x: x.sigmoid() * (-x).sigmoid(),
    "log_sigmoid": lambda x: (-x).sigmoid(),
    "softplus": lambda x, beta=1.0, threshold=20.0: (
        (beta * x).sigmoid().where(beta * x <= threshold, 1.0)
    ),
    "softsign": lambda x: (1 + x.abs()) ** -2,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _between(x, min_val, max_val),
    "hardsigmoid": lambda x: _between(x, -3, 3) / 6,
    "hardswish": lambda x: _between(x, -3, 3) * (x / 3 + 0.5) + (x >= 3),
    "exp": torch.exp,
    "log": torch.reciprocal,
    "sqrt": lambda x: x.rsqrt() / 2,
    "rsqrt": lambda x: -(x**-1.5) / 2,
    "square": lambda x: 2 * x,
    "pow": lambda x, exponent: exponent * x ** (exponent - 1),
    "abs": torch.sign,
    "sin": torch.cos,
    "cos": lambda x: -x.sin(),
}


def _by_slope(
    slope: Callable[..., Tensor], output: Tensor, x: Any, *args: Any, **kwargs: Any
) -> Any:
    kwargs.pop("inplace", None)
    return [_pointwise(output, x, lambda grad: grad * slope(precise(x), *args, **kwargs))]


RULES.update({name: functools.partial(_by_slope, slope) for name, slope in _SLOPES.items()})


@_rule("clamp", "clip", "clamp_min")
def _clamp(output: Tensor, x: Tensor, min: Any = None, max: Any = None) -> list[Edge]:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return [_pointwise(output, x, lambda grad: grad * ((x >= low) & (x <= high)))]


@_rule("clone", "contiguous", "to", "float", "double", "half", "bfloat16", "type")
def _same(output: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> list[Edge]:
    return [_pointwise(output, x, lambda grad: grad)] if x.device == output.device else []


@_rule("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
def _dropout(output: Tensor, x: Tensor, p: float, training: bool, inplace: bool = False) -> Any:
    return [] if training and p else _same(output, x)


@_rule("neg")
def _neg(output: Tensor, x: Tensor) -> list[Edge]:
    return [_pointwise(output, x, torch.neg)]


@_rule("add")
def _add(output: Tensor, a: Any, b: Any) -> list[Edge]:
    return [_pointwise(output, x, lambda grad: grad) for x in (a, b)]


@_rule("sub")
def _sub(output: Tensor, a: Any, b: Any) -> list[Edge]:
    return [_pointwise(output, a, lambda grad: grad), _pointwise(output, b, torch.neg)]


RULES["rsub"] = lambda output, a, b: _sub(output, b, a)


@_rule("mul")
def _mul(output: Tensor, a: Any, b: Any) -> list[Edge]:
    return [_pointwise(output, a, lambda g: g * b), _pointwise(output, b, lambda g: g * a)]


@_rule("div")
def _div(output: Tensor, a: Any, b: Any) -> list[Edge]:
    by_divisor = _pointwise(output, b, lambda grad: -grad * a / b / b)
    return [_pointwise(output, a, lambda grad: grad / b), by_divisor]


@_rule("masked_fill")
def _masked_fill(output: Tensor, x: Tensor, mask: Tensor, value: Any) -> list[Edge]:
    return [_pointwise(output, x, lambda grad: grad * ~mask)]


@_rule("batch_norm")
def _batch_norm(
    output: Tensor, x: Tensor, mean: Tensor, variance: Tensor, *, training: bool, **given: Any
) -> list[Edge]:
    def scale(grad: Tensor) -> Tensor:
        weight = 1 if given["weight"] is None else given["weight"]
        return grad * _per_channel(weight * (precise(variance) + given["eps"]).rsqrt(), x)

    return [] if training else [_pointwise(output, x, scale)]


# Operations that mix an example's values.


@_rule("linear")
def _linear(output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Edge]:
    is_by_row = x.ndim > 1 and weight.ndim == 2
    return [Edge(x, lambda grad: grad @ weight.to(grad.dtype))] if is_by_row else []


@_rule("matmul", "mm")
def _matmul(output: Tensor, x: Tensor, matrix: Tensor) -> list[Edge]:
    is_by_row = x.ndim > 1 and matrix.ndim == 2
    return [Edge(x, lambda grad: grad @ matrix.T.to(grad.dtype))] if is_by_row else []


def _through_norm(grad: Tensor, x: Tensor, dims: list[int], eps: float, centres: bool) -> Any:
    x = precise(x)
    if centres:
        x, grad = x - x.mean(dims, keepdim=True), grad - grad.mean(dims, keepdim=True)
    scale = (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    unit = x * scale
    return (grad - unit * (grad * unit).mean(dims, keepdim=True)) * scale


def _norm_of_last(x: Tensor, shape: Any, weight: Any, eps: float, centres: bool) -> list[Edge]:
    def pull(grad: Tensor) -> Tensor:
        grad = grad if weight is None else grad * weight
        return _through_norm(grad, x, list(range(-len(shape), 0)), eps, centres)

    return [Edge(x, pull)] if len(shape) < x.ndim else []


@_rule("layer_norm")
def _layer_norm(
    output: Tensor, x: Tensor, shape: Any, *, weight: Any, bias: Any, eps: float
) -> Any:
    return _norm_of_last(x, shape, weight, eps, centres=True)


@_rule("rms_norm")
def _rms_norm(output: Tensor, x: Tensor, shape: Any, *, weight: Any, eps: float | None) -> Any:
    eps = torch.finfo(at_least_float32(x.dtype)).eps if eps is None else eps
    return _norm_of_last(x, shape, weight, eps, centres=False)


@_rule("group_norm")
def _group_norm(
    output: Tensor, x: Tensor, groups: int, *, weight: Any, bias: Any, eps: float
) -> Any:
    def pull(grad: Tensor) -> Tensor:
        grad = grad if weight is None else grad * _per_channel(weight, x)
        grouped = grad.flatten(2).unflatten(2, (groups, -1))
        pulled = _through_norm(grouped, x.flatten(1).unflatten(1, (groups, -1)), [-1], eps, True)
        return pulled.flatten(2).unflatten(2, x.shape[1:])

    return [Edge(x, pull)]


@_rule("normalize")
def _normalize(output: Tensor, x: Tensor, *, p: float, dim: int, eps: float, out: None) -> Any:
    dim = _from_end(x, dim)

    def pull(grad: Tensor) -> Tensor:
        length = precise(x).square().sum(dim, keepdim=True).sqrt().clamp_min(eps)
        unit = x / length
        return (grad - unit * (grad * unit).sum(dim, keepdim=True)) / length

    return [Edge(x, pull)] if p == 2 and dim != -x.ndim else []


@_rule("log_softmax")
def _log_softmax(output: Tensor, x: Tensor, dim: int, **options: Any) -> list[Edge]:
    dim = _from_end(x, dim)

    def pull(grad: Tensor) -> Tensor:
        return grad - precise(x).softmax(dim) * grad.sum(dim, keepdim=True)

    def push(change: Tensor) -> Tensor:
        return change - (precise(x).softmax(dim) * change).sum(dim, keepdim=True)

    return [Edge(x, None if dim == -x.ndim else pull, push, {dim: dim}.get)]


@_rule("softmax")
def _softmax(output: Tensor, x: Tensor, dim: int, **options: Any) -> list[Edge]:
    dim = _from_end(x, dim)

    def either_way(values: Tensor) -> Tensor:
        probs = precise(x).softmax(dim)
        return probs * (values - (probs * values).sum(dim, keepdim=True))

    return [Edge(x, None if dim == -x.ndim else either_way, either_way, {dim: dim}.get)]


def _reduction(
    is_mean: bool, output: Tensor, x: Tensor, dim: Any, keepdim: bool = False
) -> list[Edge]:
    dims = [_from_end(x, each) for each in ([dim] if isinstance(dim, int) else dim)]

    def pull(grad: Tensor) -> Tensor:
        shape = [1 if each in dims else x.shape[each] for each in range(1 - x.ndim, 0)]
        grad = grad / math.prod(x.shape[each] for each in dims) if is_mean else grad
        return grad.reshape(*grad.shape[:2], *shape).expand(-1, -1, *x.shape[1:])

    return [Edge(x, pull)] if dims and -x.ndim not in dims else []


RULES.update(sum=functools.partial(_reduction, False), mean=functools.partial(_reduction, True))


# Operations that move values.


@_rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(output: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> list[Edge]:
    shape = output.shape

    def pull(grad: Tensor) -> Tensor:
        return grad.reshape(*grad.shape[:2], *x.shape[1:])

    def push(change: Tensor) -> Tensor:
        return change.reshape(change.shape[0], *shape)

    def moved(dim: int) -> int | None:
        return -1 if dim == -1 and shape[-1:] == x.shape[-1:] and x.shape[-1] > 1 else None

    edge = Edge(x, pull if _have_same_rows(x, output) else None, push, moved)
    return [edge] if x.dtype == output.dtype else []


@_rule("permute")
def _permute(output: Tensor, x: Tensor, *dims: Any) -> list[Edge]:
    order = [dim % x.ndim for dim in (dims if isinstance(dims[0], int) else dims[0])]

    def pull(grad: Tensor) -> Tensor:
        return grad.permute(0, *(1 + order.index(dim) for dim in range(x.ndim)))

    def push(change: Tensor) -> Tensor:
        return change.permute(0, *(1 + dim for dim in order))

    def moved(dim: int) -> int:
        return order.index(dim % x.ndim) - x.ndim

    return [Edge(x, None if order[0] else pull, push, moved)]


@_rule("transpose")
def _transpose(output: Tensor, x: Tensor, dim0: int, dim1: int) -> list[Edge]:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(output, x, order)


@_rule("cat", "concat")
def _cat(output: Tensor, parts: Sequence[Tensor], dim: int = 0) -> list[Edge]:
    dim, edges, start = _from_end(output, dim), [], 0
    for part in parts if dim != -output.ndim else ():
        pull = functools.partial(torch.narrow, dim=dim, start=start, length=part.shape[dim])
        edges.append(Edge(part, pull))
        start += part.shape[dim]
    return edges


@_rule("stack")
def _stack(output: Tensor, parts: Sequence[Tensor], dim: int = 0) -> list[Edge]:
    dim = _from_end(output, dim)
    select = functools.partial(functools.partial, torch.select, dim=dim)
    return [Edge(x, select(index=i)) for i, x in enumerate(parts) if dim != -output.ndim]


@_rule("getitem")
def _getitem(output: Tensor, x: Tensor, index: Any) -> list[Edge]:
    """For integers and plain slices."""
    given = list(index) if isinstance(index, tuple) else [index]
    is_basic = [type(i) is int or (isinstance(i, slice) and i.step is None) for i in given]
    if not all(basic or i is ... for basic, i in zip(is_basic, given, strict=True)):
        return []
    gap = given.index(...) if ... in given else len(given)
    parts = [*given[:gap], *[slice(None)] * (x.ndim - sum(is_basic)), *given[gap + 1 :]]
    kept = iter(output.shape)
    lengths = [1 if isinstance(part, int) else next(kept) for part in parts]

    def pull(grad: Tensor) -> Tensor:
        starts = [part if isinstance(part, int) else part.start or 0 for part in parts]
        starts = [max(i + n, 0) if i < 0 else i for i, n in zip(starts, x.shape, strict=True)]
        return _padded(grad, x, starts, lengths)

    def push(change: Tensor) -> Tensor:
        return change[(slice(None), *parts)]

    def moved(dim: int) -> int | None:
        return (
            -sum(isinstance(i, slice) for i in parts[dim:]) if parts[dim] == slice(None) else None
        )

    return [Edge(x, pull if parts[0] == slice(None) else None, push, moved)]


def edges_of_parts(parts: Sequence[Tensor], x: Tensor, dim: int) -> list[list[Edge]]:
    """The edges of each part that one of `CUTS` gives."""
    dim, edges, starts = _from_end(x, dim), [], [0] * x.ndim
    for part in parts:
        lengths = list(x.shape)
        lengths[dim] = part.shape[dim] if part.ndim == x.ndim else 1
        pull = functools.partial(_padded, x=x, starts=list(starts), lengths=lengths)
        edges.append([Edge(x, None if dim == -x.ndim else pull)])
        starts[dim] += lengths[dim]
    return edges


def _padded(grad: Tensor, x: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
    """The gradient of a block of `x`, with zeros for the rest."""
    sides = [(starts[d], x.shape[d] - starts[d] - lengths[d]) for d in range(x.ndim - 1, 0, -1)]
    grad = grad.reshape(*grad.shape[:2], *lengths[1:])
    return F.pad(grad, [side for pair in sides for side in pair])
