"""A layer's draws in one call, which halves Python's share of a small layer's cost."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bayesnn import kernels
from bayesnn.posteriors import GaussianPosterior


def joint_draw(*posteriors: Any) -> Sequence[Tensor] | None:
    """Each posterior's `rsample()`, or None if they are not alike enough to be drawn together."""
    tensors: list[Tensor] = []
    noises, kinds = [], set()
    for posterior in posteriors:
        if type(posterior) is not GaussianPosterior or posterior.fixed_row is not None:
            return None
        mean, log_std, hold = posterior.mean, posterior.log_std, posterior.current_hold()
        noise = None if hold is None else hold.tensor
        if (hold is not None and hold.kind != "noise") or mean.dtype != log_std.dtype:
            return None
        if isinstance(noise, Tensor):  # The model may have moved since the noise was drawn.
            noise = noise.to(log_std.device, log_std.dtype)
        tensors += mean, log_std
        noises.append(noise)
        kinds.add(mean.requires_grad or log_std.requires_grad)
    # Beside a trained tensor, a frozen one would have its gradient computed for nothing.
    return kernels.draw_each(tensors, noises) if len(kinds) == 1 else None
