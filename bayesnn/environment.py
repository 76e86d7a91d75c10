"""Where training runs: the device, the process group and the random generators."""

import atexit
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from bayesnn.devices import has_collectives
from bayesnn.errors import InputError
from bayesnn.sampling.evaluating import seeded_generators

T = TypeVar("T")


def pick_device(name: str) -> torch.device:
    """The device of that name, if it is usable. "auto" tries CUDA, then MPS, then the CPU."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    usable = [kind for kind in available if available[kind]]
    if _is_under_torchrun() or world_size() > 1:
        usable = [kind for kind in usable if has_collectives(torch.device(kind))]
    if name == "auto":
        name = usable[0]
    kind, _, index = name.partition(":")
    if kind not in available or not (index or "0").isdecimal():
        raise InputError(f"unknown device {name!r}; use auto, cpu, cuda, cuda:N or mps")
    if not available[kind]:
        raise InputError(f"device {name!r} is not available here; use --device cpu or auto")
    if kind not in usable:
        raise InputError(
            f"several processes cannot train on {kind}; use --device cpu, or one process"
        )
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if number >= torch.cuda.device_count():
        raise InputError(
            f"there is no cuda:{number}; this machine has {torch.cuda.device_count()} GPUs"
        )
    return torch.device(kind, number)


def _is_under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def from_first_rank(value: T) -> T:
    """Rank 0's `value`, in every process."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def make_current(device: torch.device) -> torch.device:
    """Select this GPU, as pinned memory, CUDA graphs and a bare "cuda" use the current one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def start_on(device: torch.device) -> None:
    """Make `device` current, and join the other processes if torchrun started this one."""
    make_current(device)
    if _is_under_torchrun() and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def derive_seed(*parts: int) -> int:
    """An independent seed for each sequence of numbers, such as (seed, epoch, rank)."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch, NumPy and `random` for the block, and put their states back after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with seeded_generators(seed, device):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
