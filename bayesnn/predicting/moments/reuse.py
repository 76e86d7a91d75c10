"""Keeping what the rules compute from frozen weights alone, from one pass to the next."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from bayesnn import _torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NUM_PROBES = 32


class Reuse:
    """A snapshot's store. It notices when the weights change."""

    def __init__(self) -> None:
        # By each call, its arguments and its result. Holding the arguments keeps their ids unique.
        self._calls: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._earlier_calls = self._calls
        self._result_ids: set[int] = set()

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        """What this pass does not ask for is forgotten."""
        if torch.compiler.is_compiling():
            yield
            return
        self._earlier_calls, self._calls, self._result_ids = self._calls, {}, set()
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            self._earlier_calls = {}

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        stamps = [self._stamp(arg) if isinstance(arg, Tensor) else (arg,) for arg in args]
        if None in stamps:
            return function(*args)
        key = function, *stamps
        if (entry := self._earlier_calls.get(key) or self._calls.get(key)) is None:
            with torch.inference_mode(False):
                entry = args, function(*args)
        self._calls[key] = entry
        self._result_ids.add(id(entry[1]))
        return entry[1]

    def _stamp(self, tensor: Tensor) -> tuple[Any, ...] | None:
        """What changes whenever the tensor does, or None if it is no constant."""
        if id(tensor) in self._result_ids:
            return (id(tensor),)
        if type(tensor) is not nn.Parameter or tensor.requires_grad or tensor.is_inference():
            return None
        # Torch counts no write by a fused optimiser or through `.data`, so some values are read.
        count, last = min(tensor.numel(), _NUM_PROBES), max(tensor.numel() - 1, 0)
        is_expanded = 0 in tensor.stride()  # Its storage is then shorter than it is.
        step = 0 if is_expanded else last // max(count - 1, 1)
        values = tensor.as_strided((count,), (step,)).tolist()
        return id(tensor), _torch.write_count(tensor), tensor.data_ptr(), tensor.dtype, *values


_active: ContextVar[Reuse | None] = ContextVar("reuse", default=None)


def reused(function: _Function) -> _Function:
    """For a function of weights and hashable values. Do not write to its result."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        store = None if torch.compiler.is_compiling() else _active.get()
        return function(*args) if store is None else store.call(function, args)

    return cast(_Function, call)
