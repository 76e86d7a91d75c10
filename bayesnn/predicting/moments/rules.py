"""How each operation changes a mean and a variance."""

import math
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812

from bayesnn.predicting.moments.dispatch import Moments, NoRuleError, rule


def _parts(value: Any) -> tuple[Any, Any]:
    return value if isinstance(value, Moments) else (value, None)


@rule("linear", "conv1d", "conv2d", "conv3d")
def _affine(op: Any, x: Any, weight: Any, bias: Any = None, *geometry: Any) -> Moments:
    (m, v), (w, s), (b, of_bias) = _parts(x), _parts(weight), _parts(bias)
    s = torch.zeros_like(w) if s is None else s
    variance = op(m * m, s, of_bias, *geometry)
    if v is not None:
        variance = variance + op(v, w * w + s, None, *geometry)
    return Moments(op(m, w, b, *geometry), variance)


@rule("relu")
def _relu(op: Any, x: Moments, inplace: bool = False) -> Moments:
    std = x.variance.clamp_min(1e-30).sqrt()
    a = (x.mean / std).clamp(-8, 8)
    gate = 0.5 + 0.5 * torch.erf(a * math.sqrt(0.5))
    mean = x.mean * gate + std * torch.exp(-0.5 * a * a) / math.sqrt(2 * math.pi)
    return Moments(mean, x.variance * gate**1.5)


@rule("flatten", "reshape", "squeeze", "unsqueeze")
def _moved(op: Any, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    return Moments(*(op(part, *args, **kwargs) for part in x))


@rule("max_pool2d")
def _max_pool(op: Any, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    mean, where = F.max_pool2d_with_indices(x.mean, *args, **kwargs)
    return Moments(mean, x.variance.flatten(2).gather(2, where.flatten(2)).view_as(mean))


@rule("adaptive_avg_pool2d", "avg_pool2d")
def _average(op: Any, x: Moments, *args: Any) -> Moments:
    return Moments(op(x.mean, *args), op(x.variance.sqrt(), *args).square())


@rule("add")
def _add(op: Any, a: Any, b: Any) -> Moments:
    if a is b:
        raise NoRuleError("adding a value to itself")
    (m, v), (n, u) = _parts(a), _parts(b)
    variance = u if v is None else v if u is None else u + v
    return Moments(m + n, variance.expand_as(m + n))


@rule("batch_norm")
def _batch_norm(op: Any, x: Moments, mean: Any, variance: Any, **options: Any) -> Moments:
    if options["training"]:
        raise NoRuleError("batch_norm in training mode")
    scale = (1 if options["weight"] is None else options["weight"] ** 2) / (
        variance + options["eps"]
    )
    scale = scale.view(-1, *[1] * (x.mean.ndim - 2))
    return Moments(op(x.mean, mean, variance, **options), x.variance * scale)
