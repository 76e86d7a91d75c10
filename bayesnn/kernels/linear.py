"""`F.linear`, with a faster way for a few rows under `vmap` over stacked weights."""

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
    takes_native_path,
)

# With more rows, arithmetic outweighs reading the weights, and BLAS does that better.
_MAX_ROWS = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = _over_stacked_weights(x, weight) if _torch.in_function_transform() else None
    if output is None:
        return F.linear(x, weight, bias)
    return output if bias is None else output + bias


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
