"""The continuous ranked probability score of a mixture, without comparing every pair of draws."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bayesnn.sampling.evaluating import seeded_generators

# A Gaussian's mass beyond this many stds is below float32's resolution.
_REACH = 6
# The trapezoid rule's error falls as exp(-(π std / step)²): about 1e-7 at this step, in stds.
_STEP = 0.75
_MAX_PARTNERS = 128
_MIN_SAMPLES, _VALUES_AT_ONCE = 1024, 2**20


def gaussian_mixture_crps(means: Tensor, stds: Tensor, targets: Tensor) -> Tensor:
    """E|X - y| - E|X - X'| / 2, for draws of shape (draws, values) and targets of (values,)."""
    distance = ((means - targets).abs() + _excess(means - targets, stds)).mean(0)
    means = means - means.mean(0)  # A grid near 0 keeps its digits.
    with torch.no_grad():
        low, high = (means - _REACH * stds).amin(0), (means + _REACH * stds).amax(0)
        steps = (high - low) / (_STEP * stds.amin(0))
    on_grid = steps < len(means)
    spread = torch.zeros_like(means[0])
    if on_grid.any():
        count = math.ceil(steps[on_grid].max().item())
        grid = low[on_grid], high[on_grid], count
        spread[on_grid] = _spread_on_grid(means[:, on_grid], stds[:, on_grid], *grid)
    if not on_grid.all():
        spread[~on_grid] = _spread_by_pairs(means[:, ~on_grid], stds[:, ~on_grid])
    return distance - spread


def lognormal_mixture_crps(centres: Tensor, spreads: Tensor, targets: Tensor) -> Tensor:
    """The same for log-normals, from the means and stds of their logarithms.

    E|X - X'| is averaged over each draw's pairs with up to `_MAX_PARTNERS` evenly spaced others.
    """
    count, logs = len(centres), centres + spreads.square() / 2

    def distance(other_logs: Tensor, spread: Tensor) -> Tensor:
        """E|X - Y| for independent log-normals, from their log means and their ratio's spread."""
        middle, root = (logs - other_logs) / spread, math.sqrt(2)
        first, second = ((middle + sign * spread / 2).div(root).erf() for sign in (1, -1))
        return (logs.exp() * first - other_logs.exp() * second).mean(0)

    to_target = distance(targets.clamp_min(0).log(), spreads) - targets.clamp_max(0)
    shifts = torch.linspace(1, count - 1, min(count - 1, _MAX_PARTNERS)).round().int().tolist()
    between = sum(distance(logs.roll(s, 0), spreads.hypot(spreads.roll(s, 0))) for s in shifts)
    between = between * (count - 1) / max(len(shifts), 1) + distance(logs, math.sqrt(2) * spreads)
    return to_target - between / count / 2


@torch.no_grad()
def sampled_crps(
    sample: Callable[..., Tensor], fields: Sequence[Tensor], targets: Tensor
) -> Tensor:
    """The same for a family with no closed form, from seeded calls of `sample(*fields)`."""
    repeats, scores = math.ceil(_MIN_SAMPLES / len(fields[0])), []
    count = repeats * len(fields[0])
    ranks = (2 * torch.arange(count, device="cpu") - count + 1) / (count * (count - 1))
    size = max(1, _VALUES_AT_ONCE // count)
    with seeded_generators(0, None):
        for start in range(0, len(targets), size):
            part = (field[:, start : start + size].T.cpu().repeat(1, repeats) for field in fields)
            errors = sample(*part) - targets[start : start + size, None].cpu()
            scores.append(errors.abs().mean(1) - (ranks * errors.sort(1).values).sum(1))
    return torch.cat(scores).to(fields[0])


def _spread_on_grid(means: Tensor, stds: Tensor, low: Tensor, high: Tensor, steps: int) -> Tensor:
    """E|X - X'| / 2 as the integral of F (1 - F), which is linear in the number of draws."""
    step, total = (high - low) / steps, torch.zeros_like(low)
    for index in range(1, steps):
        below = torch.special.ndtr((low + index * step - means) / stds).mean(0)
        total = total + below * (1 - below)
    return total * step


def _spread_by_pairs(means: Tensor, stds: Tensor) -> Tensor:
    """E|X - X'| / 2 in closed form, for draws too few or too narrow for a grid to pay."""
    count = len(means)
    means, order = means.sort(0)
    stds = stds.gather(0, order)
    # Sorting sums the distances between the means. Noise adds to those of close neighbours only.
    ranks = torch.arange(count, dtype=means.dtype, device=means.device)[:, None]
    total = ((2 * ranks - count + 1) * means).sum(0) + stds.sum(0) / math.sqrt(math.pi)
    reach = _REACH * math.sqrt(2) * stds.amax(0)
    for offset in range(1, count):
        gaps = means[offset:] - means[:-offset]
        if (gaps > reach).all():
            break
        total = total + _excess(gaps, torch.hypot(stds[offset:], stds[:-offset])).sum(0)
    return total / count**2


def _excess(mean: Tensor, std: Tensor) -> Tensor:
    """E|Z| - |mean| for Z ~ N(mean, std²)."""
    z = (mean.abs() / std).clamp_max(2 * _REACH) / math.sqrt(2)  # Denormal results are slow.
    return std * math.sqrt(2) * ((-z.square()).exp() / math.sqrt(math.pi) - z * z.erfc())
