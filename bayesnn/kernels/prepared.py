"""Noise that is held for one training pass, in forms that make its draw cheaper."""

import torch
from torch import Tensor

from bayesnn import _torch
from bayesnn._torch import each
from bayesnn.kernels import native


class PreparedNoise:
    """Standard normal noise in the shape of one log std."""

    def values(self) -> Tensor:
        raise NotImplementedError


class KeyedNoise(PreparedNoise):
    """The C kernel's key alone: a draw makes the noise in its own pass, and it is never stored."""

    def __init__(self, shape: torch.Size) -> None:
        self._key, self._shape = native.new_key(), shape
        self._values: Tensor | None = None
        self._is_used = False

    def values(self) -> Tensor:
        if self._values is not None:
            return self._values
        values = torch.ops.bayesnn.normal(self._key, self._shape)
        if not torch.compiler.is_compiling():  # A compiled checkpoint allows no side effect.
            self._values = values
        return values

    def key_for_first_use(self) -> Tensor | None:
        """A layer that is used again and again is better off reading `values`."""
        was_used, self._is_used = self._is_used, True
        return None if was_used else self._key


class DrawnAhead(PreparedNoise):
    """Noise with its draw, which was computed beside the other tensors' in a few launches."""

    def __init__(self, noise: Tensor, offset: Tensor, *tensors: Tensor) -> None:
        self._noise, self._offset, self._tensors = noise, offset, tensors
        self._write_counts = list(map(_torch.write_count, tensors))

    @classmethod
    def of_all(cls, means: list[Tensor], log_stds: list[Tensor]) -> list["DrawnAhead"]:
        """For dense tensors of one dtype, on one device."""
        sizes, first = [log_std.numel() for log_std in log_stds], log_stds[0]
        parts = torch.randn(sum(sizes), dtype=first.dtype, device=first.device).split(sizes)
        # A foreach operation needs equal strides, or it takes one launch for each tensor.
        noises = [p.as_strided(s.shape, s.stride()) for p, s in zip(parts, log_stds, strict=True)]
        with torch.no_grad():
            offsets = each.exp(log_stds)
            each.mul_(offsets, noises)
            weights = each.add(means, offsets)
        return [cls(*own) for own in zip(noises, offsets, means, log_stds, weights, strict=True)]

    def values(self) -> Tensor:
        return self._noise

    def drawn_for(self, mean: Tensor | None, log_std: Tensor) -> tuple[Tensor, Tensor] | None:
        """std * noise and the draw, unless they were made from other parameters than these."""
        own_mean, own_log_std, weight = self._tensors
        if mean is not own_mean or log_std is not own_log_std:
            return None
        is_current = self._write_counts == list(map(_torch.write_count, self._tensors))
        return (self._offset, weight.detach()) if is_current else None
