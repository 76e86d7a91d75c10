"""How much memory a pass takes, and how much a device has free."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from bayesnn.sampling.calls import common_length, is_dense, tensors_in


def estimate_activations(weights: Iterable[Tensor], batch: object) -> int | None:
    """Roughly how many values the layers with these weights put out for `batch`.

    It is None if the batch has no dense tensor to go by, as a graph object has not.
    """
    largest = max(filter(is_dense, tensors_in(batch)), key=torch.numel, default=None)
    if largest is None:
        return None
    # An image has its channels in dimension 1. A sequence may have them in dimension 1 or 2.
    channels = 1 if largest.ndim < 3 else min(largest.shape[1 : 3 if largest.ndim == 3 else 2])
    positions = largest.numel() // max(channels, 1)
    is_sequence = not largest.is_floating_point() or largest.ndim == 3
    rows = positions if is_sequence else common_length(batch) or 1
    return sum(len(w) * (positions if w.ndim > 2 else rows) for w in weights if w.ndim > 1)


def free_bytes(device: torch.device) -> int | None:
    """What a GPU could still allocate, or None where that is unknown.

    It is rounded down to a power of two, so that chunk sizes, and with them a seed's draws, seldom
    vary from run to run.
    """
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    elif device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    else:
        return None
    return 1 << (max(free, 1).bit_length() - 1)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. On a CPU, torch reports that as a plain RuntimeError."""
    signs = "out of memory|allocate memory|not enough memory|bad_alloc|size calculation overflowed"
    is_named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_named or re.search(signs, str(error)) is not None
