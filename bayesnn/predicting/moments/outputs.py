"""Samples of a network's output, from its moments."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bayesnn.predicting.moments.layout import as_rows, same_size
from bayesnn.predicting.moments.moments import TINY, Moments, source_along
from bayesnn.predicting.moments.noise import NUM_SAMPLES, antithetic_samples, constant, square_root
from bayesnn.predicting.moments.rules.shapes import cat
from bayesnn.predicting.moments.sources import covariance
from bayesnn.predicting.moments.values import NoRuleError, Value

# The sweep's cost grows with its outputs, so of more than this it follows only the largest.
_MAX_SWEPT = NUM_SAMPLES // 2

Offsets = Callable[[Tensor], Tensor]


def sampled(output: Value, num_samples: int, variance_scale: float) -> Iterator[Tensor]:
    """In chunks of shape (samples, examples, ...)."""
    values = _last_layers(output)
    parts = [value.moments() for value in values]
    shapes = [part.mean.shape for part in parts]
    if any(part.is_weight for part in parts) or not all(
        shape and same_size(shape[0], shapes[0][0]) for shape in shapes
    ):
        raise NoRuleError("an output with a random part that has no row for each example")
    rows = [Moments(as_rows(x.mean), as_rows(x.variance), source_along(x, None), 1) for x in parts]
    joined = rows[0] if len(rows) == 1 else cat(torch.cat, rows, 1)
    is_map = any(part.has_positions for part in parts)
    offsets = (_independent if is_map else _correlated)(joined, variance_scale)
    sizes = [math.prod(shape[1:]) for shape in shapes]

    for chunk in antithetic_samples(joined.mean, sum(sizes), offsets, num_samples):
        pieces = [chunk] if len(values) == 1 else chunk.split(sizes, 2)
        samples = {
            value: piece if len(shape) == 2 else piece.reshape(chunk.shape[0], *shape)
            for value, piece, shape in zip(values, pieces, shapes, strict=True)
        }
        yield _samples_of(output, samples)


def _samples_of(value: Value, known: dict[Value, Tensor]) -> Tensor:
    if value in known or (call := value.call) is None:
        return known[value]
    operands = {each: _samples_of(each, known) for each in call.operands()}

    def for_one(*samples: Tensor) -> Tensor:
        return call.on(dict(zip(operands, samples, strict=True)).__getitem__)

    def joined(tensors: list[Any], dim: int = 0, axis: int | None = None) -> Tensor:
        count = next(iter(operands.values())).shape[0]
        parts = [
            operands[t] if isinstance(t, Value) else t.expand(count, *t.shape) for t in tensors
        ]
        return torch.cat(parts, (dim if axis is None else axis) % value.like.ndim + 1)

    if call.rule.moments is cat:  # Under `vmap` it would fix an exported program's batch size.
        known[value] = joined(*call.args, **call.kwargs)
    else:
        known[value] = torch.vmap(for_one)(*operands.values())
    return known[value]


def _last_layers(output: Value) -> list[Value]:
    """The values to sample. The operations after them are done to each sample."""
    values = [output]
    for value in values:
        for operand in value.call.operands() if value.call else ():
            if operand not in values:
                values.append(operand)
    return [value for value in values if value.call is None]


def _independent(x: Moments, scale: Tensor | float) -> Offsets:
    std = (x.variance * scale).sqrt()
    return lambda noise: std * noise.unsqueeze(1)


def _correlated(x: Moments, scale: float) -> Offsets:
    num_examples, size = x.mean.shape
    if isinstance(size, int) and size <= _MAX_SWEPT:
        identity = _identity(size, x.mean.dtype, x.mean.device)
        slopes = identity.unsqueeze(1).expand(-1, num_examples, -1)
        return _with_covariance(covariance(x.source, slopes), scale)
    largest = x.mean.topk(_MAX_SWEPT).indices
    slopes = largest.T.unsqueeze(2) == torch.arange(size, device=largest.device)
    matrix = covariance(x.source, slopes.to(x.mean.dtype))
    # The variances of the other outputs are taken to be out by the same factor.
    identity = _identity(_MAX_SWEPT, matrix.dtype, matrix.device)
    gain = (matrix * identity).sum((1, 2)) / (x.variance.gather(1, largest).sum(1) + TINY)
    of_all = _independent(x, scale * gain.unsqueeze(1))
    of_largest = _with_covariance(matrix, scale)

    def offsets(noise: Tensor) -> Tensor:
        places = largest.expand(noise.shape[0], -1, -1)
        return of_all(noise).scatter(2, places, of_largest(noise[:, :_MAX_SWEPT]))

    return offsets


def _with_covariance(matrix: Tensor, scale: float) -> Offsets:
    root = square_root(matrix, matrix)
    return lambda noise: (noise * math.sqrt(scale) @ root).transpose(0, 1)


@constant
def _identity(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.eye(size, dtype=dtype, device=device)
