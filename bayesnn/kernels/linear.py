"""`F.linear`, with faster ways for a few rows under `vmap`, and for `Trainer` on AMD CPUs."""

from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn import _torch
from bayesnn.kernels import native
from bayesnn.kernels.dispatch import (
    MIN_FAST_SIZE,
    are_plain,
    is_traced,
    suits_native,
    takes_fast_backward,
    takes_fast_path,
    takes_native_path,
)
from bayesnn.kernels.kept import is_kept

# With more rows, arithmetic outweighs reading the weights, and BLAS does that better.
_MAX_ROWS = 8
# Torch multiplies matrices with MKL, which on these CPUs takes twice as long as oneDNN.
_PREFERS_ONEDNN = (
    native.is_amd_with_avx512
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
)
# Outside these sizes oneDNN gains little, and it keeps compiled code for each shape that it meets.
_ONEDNN_ROWS, _ONEDNN_MIN_WIDTH = range(32, 1025), 256


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, in_trainer: bool = False) -> Tensor:
    """A draw that `Trainer` keeps shows by itself that its shapes will come again."""
    if _PREFERS_ONEDNN and _suits_onednn(x, weight, bias, in_trainer):
        return _OneDNNLinear.apply(x, weight, bias)
    output = _over_stacked_weights(x, weight) if _torch.in_function_transform() else None
    if output is None:
        return F.linear(x, weight, bias)
    return output if bias is None else output + bias


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, in_trainer: bool) -> bool:
    return (
        takes_fast_path(x, weight, bias)
        and (in_trainer or is_kept(weight))
        and min(weight.shape) >= _ONEDNN_MIN_WIDTH
        and x.layout == torch.strided
        and not x.is_nested
        and x.shape[1:] == weight.shape[1:]
        and len(x) in _ONEDNN_ROWS
        and (bias is None or bias.shape == weight.shape[:1])
        and takes_native_path(x, bias)
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _torch.onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        product: Any = _torch.onednn_linear if takes_fast_backward(grad) else F.linear
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            product(grad, weight.T) if needs_x else None,
            product(grad.T, x.T) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def _over_stacked_weights(x: Tensor, weight: Tensor) -> Tensor | None:
    """x @ weight.T from the C kernel, or None where that does not apply."""
    if is_traced() or not _torch.in_one_transform():
        return None
    rows, rows_dim = _torch.unwrap_vmapped(x)
    stack, stack_dim = _torch.unwrap_vmapped(weight)
    if not (
        stack_dim == 0
        and len(stack) > 0
        and rows_dim in (0, None)
        and are_plain(rows, stack)
        and suits_native(rows)
        and takes_native_path(stack)
        and not (torch.is_grad_enabled() and (rows.requires_grad or stack.requires_grad))
        and not torch.is_autocast_enabled("cpu")
        and rows.layout == torch.strided
        and not rows.is_nested
        and weight.numel() >= MIN_FAST_SIZE
        and x.shape[-1:] == weight.shape[1:]
        and 0 < x.numel() <= _MAX_ROWS * x.shape[-1]
    ):
        return None
    rows = rows.expand(len(stack), *x.shape).reshape(len(stack), -1, x.shape[-1]).contiguous()
    output = native.stacked_linear(rows, stack)
    return _torch.wrap_vmapped(output.view(len(stack), *x.shape[:-1], -1))
