"""Checking values that are on a device many steps at a time, as each read makes the host wait."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bayesnn._torch import tree_map_only
from bayesnn.sampling.calls import num_bytes, tensors_in

_MAX_PENDING_BYTES, _MAX_PENDING_CALLS = 2**26, 10_000


class DeferredCheck:
    """Calls `check` at once for tensors on the CPU, and for others at the next `flush`."""

    def __init__(self, check: Callable[..., None], max_pending: int = _MAX_PENDING_CALLS) -> None:
        self._check, self._max_pending = check, max_pending
        self._pending: list[tuple[Any, ...]] = []
        self._bytes = 0

    def __call__(self, *arguments: Any) -> None:
        if all(tensor.is_cpu for tensor in tensors_in(arguments)):
            self._check(*arguments)
            return
        # A copy, because a loader may fill the same tensor again.
        self._pending.append(tree_map_only(Tensor, lambda t: t.detach().clone(), arguments))
        self._bytes += num_bytes(arguments)
        if len(self._pending) >= self._max_pending or self._bytes >= _MAX_PENDING_BYTES:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._bytes = self._pending, [], 0
        for arguments in _on_host(pending):
            self._check(*arguments)


def _on_host(tree: Any) -> Any:
    """By one copy for each dtype."""
    alike = collections.defaultdict(list)
    for tensor in tensors_in(tree):
        alike[tensor.device, tensor.dtype].append(tensor)
    copies: dict[Tensor, Tensor] = {}
    for tensors in alike.values():
        joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
        copies.update(zip(tensors, joined.split([t.numel() for t in tensors]), strict=True))
    return tree_map_only(Tensor, lambda tensor: copies[tensor].view(tensor.shape), tree)
