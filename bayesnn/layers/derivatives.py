"""Forward-mode derivatives of a user's model, around the parts of torch that lack them."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from bayesnn import _torch

# Torch has one level of forward derivatives, and one choice of kernels, for all threads.
_LOCK = threading.RLock()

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
    """Inference mode silently drops derivatives. Leaving it keeps the grad mode as it is."""
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
        yield


def first_order(
    function: Function, points: Sequence[Tensor], steps: Sequence[Tensor]
) -> list[Tensor]:
    """Each of the function's values at `points`, plus its derivative along `steps`."""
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
        return _by_two_backward_passes(function, points, steps)


def plus_derivative(dual: Tensor) -> Tensor:
    """Inside `first_order`, a tensor's value plus its derivative, which is carried no further."""
    if not _torch.in_forward_mode():
        raise NotImplementedError("an operator of the model has no forward derivative")
    value, change = forward_ad.unpack_dual(dual)
    return value if change is None else value + change


def _by_two_backward_passes(
    function: Function, points: Sequence[Tensor], steps: Sequence[Tensor]
) -> list[Tensor]:
    """For what has no forward derivative: CUDA's recurrent cells, or a user's own `Function`."""
    values, changes = torch.autograd.functional.jvp(
        lambda *weights: tuple(function(*weights)),
        tuple(points),
        tuple(steps),
        create_graph=torch.is_grad_enabled(),
    )
    return list(map(torch.add, values, changes))
