"""Fallbacks to the CPU for what Apple's GPU (MPS) lacks: float64, collectives, some operators."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayesnn._torch import tree_map_only

_LIMITED = frozenset({"mps"})


def has_float64(device: torch.device) -> bool:
    return device.type not in _LIMITED


def has_collectives(device: torch.device) -> bool:
    return device.type not in _LIMITED


def float64_device(device: torch.device) -> torch.device:
    """Where precise work on this device's tensors is done: there, or else on the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def narrowed_for(device: torch.device, tensor: Tensor) -> Tensor:
    """`tensor`, not yet moved, but cast from float64 to float32 if `device` has no float64."""
    return tensor.float() if tensor.dtype == torch.float64 and not has_float64(device) else tensor


@contextlib.contextmanager
def cpu_by_default() -> Iterator[None]:
    """Set aside a user's default device, for code that keeps its own tensors on the CPU."""
    # The context slows every operator, so it is entered only where it changes something.
    with contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
        yield


def cpu_fallback(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A context in which an operator that `device` lacks runs on the CPU.

    It is for `torch.distributions`, as MPS lacks some of its samplers and special functions.
    """
    return _CpuFallback(device) if device.type in _LIMITED else contextlib.nullcontext()


class _CpuFallback(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return function(*args, **(kwargs or {}))
        except NotImplementedError:
            cpu_args, cpu_kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs or {}))
        result = function(*cpu_args, **cpu_kwargs)
        if args and result is cpu_args[0]:  # An in-place operator.
            return args[0].copy_(result)
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), result)
