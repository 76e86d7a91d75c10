"""Copies of what training changes, so that a step that fails does not ruin the caller's model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.sampling.calls import is_dense
from bayesnn.sampling.state import SavedState, stateful_modules

# Larger buffers, such as masks, are constants as a rule, and too dear to copy in every step.
_MAX_STATISTICS = 2**14


class Snapshot:
    """Saves tensors' values in one call, and puts them back."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [t.detach() for t in tensors if _has_values(t)]
        self._values = [tensor.clone() for tensor in self._tensors]

    @classmethod
    def of_statistics(cls, module: nn.Module) -> "Snapshot":
        """Of the small buffers, which a forward pass may update."""
        buffers = [b for part in stateful_modules(module) for b in part.buffers(recurse=False)]
        return cls([b for b in buffers if _is_statistic(b)])

    def save(self) -> None:
        _torch.copy_each(self._values, self._tensors)

    def restore(self) -> None:
        _torch.copy_each(self._tensors, self._values)


@contextmanager
def undone_if_ruined(module: nn.Module, parameters: Sequence[Tensor]) -> Iterator[None]:
    """If the block fails and leaves values that are not finite, go back to those before it.

    A step cannot see this coming on a GPU, or where only a gradient is NaN, without a cost.
    """
    weights, state = Snapshot(parameters), SavedState(stateful_modules(module))
    try:
        yield
    except Exception:
        module.zero_grad()
        has_nan = any(is_dense(b) and b.isnan().any() for b in module.buffers() if _has_values(b))
        if has_nan or not are_finite(parameters):
            weights.restore()
            state.restore()
        raise


def are_finite(parameters: Sequence[Tensor]) -> bool:
    return bool(torch.stack([p.isfinite().all() for p in parameters if _has_values(p)]).all())


def _has_values(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor)  # type: ignore[attr-defined]


def _is_statistic(buffer: Tensor) -> bool:
    is_small = _has_values(buffer) and is_dense(buffer) and buffer.numel() <= _MAX_STATISTICS
    return is_small and buffer.is_contiguous() and not buffer.is_inference()
