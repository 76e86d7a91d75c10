"""The noise that is held over one forward and backward pass, made in the cheapest way."""

from collections.abc import Sequence
from typing import Any

import torch

from bayesnn import _torch
from bayesnn.kernels.dispatch import MIN_FAST_SIZE, are_plain, suits_native, takes_fast_path
from bayesnn.kernels.prepared import DrawnAhead, KeyedNoise
from bayesnn.posteriors import GaussianPosterior, Posterior
from bayesnn.sampling.holds import Hold, Holds, held_noise

# These many weights keep their noise, offset and draw for the whole pass, even if checkpointed.
_MAX_DRAWN_AHEAD = 2**25


def holds_for_pass(posteriors: Sequence[Posterior], call: object = None) -> Holds:
    """A fresh draw for each posterior, to be let go before the parameters are updated."""
    if not takes_fast_path():
        return [(posterior, held_noise(posterior, call)) for posterior in posteriors]
    noises: dict[Posterior, Any] = {}
    together: dict[tuple[torch.device, torch.dtype], list[Any]] = {}
    room = _MAX_DRAWN_AHEAD
    for q in posteriors:
        if type(q) is not GaussianPosterior or q.fixed_row is not None:
            noises[q] = q.noise()
        elif suits_native(log_std := q.log_std) and log_std.numel() >= MIN_FAST_SIZE:
            noises[q] = KeyedNoise(log_std.shape)
        elif log_std.numel() <= room and _gains_from_drawing_ahead(q):
            room -= log_std.numel()
            together.setdefault((log_std.device, log_std.dtype), []).append(q)
        else:
            noises[q] = q.noise()
    for group in together.values():
        drawn = DrawnAhead.of_all([q.mean for q in group], [q.log_std for q in group])
        noises.update(zip(group, drawn, strict=True))
    return [(posterior, Hold("noise", noise, call)) for posterior, noise in noises.items()]


def _gains_from_drawing_ahead(posterior: GaussianPosterior) -> bool:
    """It saves launches. A pass without gradients could free each draw at once, so it does not."""
    mean, log_std = posterior.mean, posterior.log_std
    if _launches_are_cheap(mean) or not torch.is_grad_enabled() or not are_plain(mean, log_std):
        return False
    is_dense = mean.is_contiguous() or mean.is_contiguous(memory_format=torch.channels_last)
    return is_dense and (mean.dtype, mean.stride()) == (log_std.dtype, log_std.stride())


def _launches_are_cheap(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


class StaticNoise:
    """Fresh noise in the same tensors each time. A CUDA graph reads it from fixed addresses."""

    def __init__(self) -> None:
        self._tensors: dict[Posterior, torch.Tensor] = {}

    def holds(self, posteriors: Sequence[Posterior]) -> Holds:
        fresh = [posterior.noise() for posterior in posteriors]
        static = [self._tensors.setdefault(q, n) for q, n in zip(posteriors, fresh, strict=True)]
        _torch.copy_each(static, fresh)
        return [(q, Hold("noise", noise)) for q, noise in zip(posteriors, static, strict=True)]
