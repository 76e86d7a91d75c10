"""Special functions and root finding that torch lacks."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from bayesnn.devices import in_float64
from bayesnn.kernels.reference import LOG_SQRT_2PI

_TOLERANCE, _TINY, _MAX_TERMS = 1e-13, 1e-300, 10_000
# From here on, three terms of Stirling's series are as precise as float32.
_SERIES_FROM = 4.0
_MAX_LOG_MEAN = 25.0
_GAMMA_TERMS = 16


def bisect(is_below: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """Where `is_below` turns false, between `low` and `high`. Each halving gains one bit."""
    for _ in range(round(-math.log2(torch.finfo(low.dtype).eps)) + 1):
        middle = (low + high) / 2
        goes_up = is_below(middle)
        low, high = middle.where(goes_up, low), high.where(goes_up, middle)
    return (low + high) / 2


def soft_clamp(log_means: Tensor) -> Tensor:
    """A large log mean grows only as its own logarithm, so that a wild input leaves it finite."""
    near = log_means.clamp(-_MAX_LOG_MEAN, _MAX_LOG_MEAN)
    return near + log_means.sign() * (log_means - near).abs().log1p() / _MAX_LOG_MEAN


def stirling_error(x: Tensor) -> Tensor:
    """log Γ(x) minus Stirling's formula. It lets large log-gammas cancel algebraically."""
    is_small = x < _SERIES_FROM
    small, large = x.where(is_small, 1), x.where(~is_small, 1)
    exact = small.lgamma() - (small - 0.5) * small.log() + small - LOG_SQRT_2PI
    series = (1 / 12 - (1 / 360 - large.pow(-2) / 1260) * large.pow(-2)) / large
    return exact.where(is_small, series)


@torch.no_grad()
def incomplete_gamma(a: Tensor, x: Tensor) -> Tensor:
    """The regularised P(a, x). ONNX has no such operator, and gets an approximation."""
    if torch.compiler.is_exporting():
        return approximate_incomplete_gamma(a, x)
    return torch.special.gammainc(in_float64(a), in_float64(x)).to(x)


def approximate_incomplete_gamma(a: Tensor, x: Tensor) -> Tensor:
    """To within 0.0005: the series' first terms, and Wilson and Hilferty's formula for the rest."""
    steps = torch.arange(_GAMMA_TERMS, dtype=x.dtype, device=x.device)
    rest = a + _GAMMA_TERMS
    ratio = (x / rest).clamp(1e-37, 1e30)
    # The logarithm of x^rest e^-x / rest!, from which the earlier terms follow one by one.
    last = rest * (ratio.log() + 1 - ratio) - rest.log() / 2 - LOG_SQRT_2PI - 1 / (12 * rest)
    factors = (1 - steps / rest[..., None]).log() - ratio.log()[..., None]
    terms = (last[..., None] + factors.cumsum(-1)).exp().sum(-1)
    z = 3 * rest.sqrt() * (ratio.pow(1 / 3) - 1 + 1 / (9 * rest))
    return (terms + torch.special.ndtr(z)).where(x > 0, 0)


@torch.no_grad()
def incomplete_beta(a: Tensor, b: Tensor, odds: Tensor) -> Tensor:
    """The regularised I_x(a, b) in float64, at x = odds / (1 + odds), to keep 1 - x precise too."""
    a, b, odds = torch.broadcast_tensors(a.double(), b.double(), odds.double())
    # The fraction converges fast below the beta's mode, and the rest follows by symmetry.
    is_upper = odds > (a + 1) / (b + 1)
    a, b, odds = a.where(~is_upper, b), b.where(~is_upper, a), odds.where(~is_upper, 1 / odds)
    log_beta = a.lgamma() + b.lgamma() - (a + b).lgamma()
    front = (-a * odds.reciprocal().log1p() - b * odds.log1p() - log_beta).exp() / a
    tail = front / _continued_fraction(
        a.flatten(), b.flatten(), (odds / (1 + odds)).flatten()
    ).view(a.shape)
    return tail.where(~is_upper, 1 - tail)


def _continued_fraction(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """1 + d₁ / (1 + d₂ / (1 + …)) of DLMF 8.17.22, by Lentz's method. Converged values drop out."""
    result, indices = torch.empty_like(x), torch.arange(len(x), device=x.device)
    value, above, below = torch.ones_like(x), torch.ones_like(x), torch.zeros_like(x)
    for m in itertools.count():
        odd = -(a + m) * (a + b + m) / (a + 2 * m)
        even = (m + 1) * (b - m - 1) / (a + 2 * m + 2)
        share, before = x / (a + 2 * m + 1), value
        for term in odd * share, even * share:
            above, below = 1 + term / above + _TINY, 1 / (1 + term * below + _TINY)
            value = value * above * below
        is_unconverged = (value - before).abs() > _TOLERANCE * value.abs()
        count = int(is_unconverged.sum()) if m < _MAX_TERMS else 0
        if 2 * count <= len(x):
            result[indices] = value
            if not count:
                break
            live = a, b, x, indices, value, above, below
            a, b, x, indices, value, above, below = (each[is_unconverged] for each in live)
    return result
