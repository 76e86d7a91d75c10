"""How much a device has room for."""

import re

import torch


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
    """On a CPU, and in some libraries, torch reports it as a plain RuntimeError."""
    signs = "out of memory|allocate memory|not enough memory|bad_alloc|size calculation overflowed"
    has_own_class = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return has_own_class or re.search(signs, str(error)) is not None
