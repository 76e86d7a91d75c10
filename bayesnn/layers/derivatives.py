"""Differentiating a model that was written to be trained, and not for that."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.functional import jvp, vjp
from torch.nn.attention import SDPBackend, sdpa_kernel

from bayesnn import _torch

# Torch has one level of forward derivatives, and one choice of kernels, for all threads.
_LOCK = threading.RLock()
# A wrong derivative can look right along one random direction.
_NUM_PROBES = 8

Function = Callable[..., list[Tensor]]


@contextmanager
def differentiable(model: nn.Module, *, keeps_kernels: bool = False) -> Iterator[None]:
    """Run the model without the shortcuts that lack a derivative, or that hide a layer's calls.

    Those are activation checkpointing and, unless `keeps_kernels`, the fused kernels of
    transformers and recurrent layers. cuDNN's has no backward in eval mode.
    """
    with _LOCK, _torch.without_checkpointing(), ExitStack() as undo:
        if not keeps_kernels:
            attention = torch.backends.mha
            undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
            if any(isinstance(module, nn.RNNBase) for module in model.modules()):
                for backend in torch.backends.cudnn, torch.backends.mkldnn:
                    undo.callback(setattr, backend, "enabled", backend.enabled)
                    backend.enabled = False  # type: ignore[attr-defined]
        yield


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Inference mode drops derivatives without a word. Gradients stay off if they are."""
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
        yield


def first_order(
    function: Function, points: Sequence[Tensor], steps: Sequence[Tensor], *, check: bool = False
) -> list[Tensor]:
    """Each of the function's values at `points`, plus its derivative along `steps`.

    With `check`, a derivative that has to be taken by backward passes is tested.
    """
    with (
        _LOCK,
        outside_inference_mode(),
        sdpa_kernel(SDPBackend.MATH),
        warnings.catch_warnings(),
    ):
        # Torch scripts some of its own forward derivatives.
        warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
        if _torch.in_function_transform():
            values, changes, *_ = torch.func.jvp(function, tuple(points), tuple(steps))
            return list(map(torch.add, values, changes))
        try:
            # `jvp` would refuse BatchNorm's update of its statistics in training.
            with forward_ad.dual_level():
                duals = map(forward_ad.make_dual, (p.clone() for p in points), steps)
                return list(map(plus_derivative, function(*duals)))
        except NotImplementedError as error:
            if not re.search("forward (mode )?AD", str(error)):
                raise
        return _by_two_backward_passes(function, points, steps, check)


def plus_derivative(dual: Tensor) -> Tensor:
    """Inside `first_order`, a tensor's value plus its derivative, which is carried no further."""
    if not _torch.in_forward_mode():
        raise NotImplementedError("an operator of the model has no forward derivative")
    value, change = forward_ad.unpack_dual(dual)
    return value if change is None else value + change


def _by_two_backward_passes(
    function: Function, points: Sequence[Tensor], steps: Sequence[Tensor], check: bool
) -> list[Tensor]:
    """For what has no forward derivative: CUDA's recurrent cells, or a user's own `Function`."""

    def values_at(*weights: Tensor) -> tuple[Tensor, ...]:
        return tuple(function(*weights))

    values, changes = jvp(values_at, tuple(points), tuple(steps), torch.is_grad_enabled())
    if check:
        _require_agreement(values_at, points, steps, changes)
    return list(map(torch.add, values, changes))


def _require_agreement(
    function: Callable[..., Any],
    points: Sequence[Tensor],
    steps: Sequence[Tensor],
    changes: Sequence[Tensor],
) -> None:
    """Torch takes a backward that it cannot differentiate for zero. Then u·(Jv) is not (Jᵀu)·v."""
    tolerance = max(torch.finfo(tensor.dtype).eps for tensor in (*changes, *steps)) ** (1 / 3)
    for _ in range(_NUM_PROBES):
        probes = tuple(map(torch.randn_like, changes))
        _, grads = vjp(function, tuple(points), probes)
        pairs = zip((*probes, *map(torch.neg, grads)), (*changes, *steps), strict=True)
        terms = [a.float() * b.float() for a, b in pairs]
        gap, size = (sum(total(term).item() for term in terms) for total in (torch.sum, torch.norm))
        if abs(gap) > tolerance * size:
            raise NotImplementedError("an operation has no jvp, and no differentiable backward")
