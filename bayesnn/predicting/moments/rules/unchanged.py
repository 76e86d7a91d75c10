"""Operations that only describe a tensor, or that leave its numbers as they are."""

from typing import Any

import torch
from torch import Tensor

from bayesnn.predicting.moments.dispatch import HALF_PRECISION, RandomTensor, rewrite
from bayesnn.predicting.moments.values import NoRuleError, name_of


@rewrite(
    "shape size dim ndim ndimension numel nelement __len__ dtype device layout get_device "
    "is_cpu is_cuda is_mps is_meta is_nested is_sparse is_quantized is_floating_point is_complex "
    "is_contiguous is_leaf requires_grad grad_fn element_size new_empty new_zeros new_ones "
    "new_full new_tensor empty_like zeros_like ones_like full_like"
)
def _describe(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(_like(x), *args, **kwargs)


@rewrite("contiguous detach data")
def _alias(op: Any, x: RandomTensor, memory_format: Any = None) -> Tensor:
    return RandomTensor(x.read(), view_of=x)


@rewrite("clone")
def _clone(op: Any, x: RandomTensor, memory_format: Any = None) -> Tensor:
    return RandomTensor(x.read())


@rewrite("to type_as float double half bfloat16 cpu cuda")
def _convert(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    args = tuple(map(_like, args))
    if not isinstance(x, RandomTensor):
        return op(x, *args, **kwargs)
    like = x.value.like
    if args == (like.device,) and not kwargs:  # This is how a layer reads its weights.
        return x
    converted = op(
        like.new_empty(0), *args, **{k: v for k, v in kwargs.items() if k != "memory_format"}
    )
    if converted.device != like.device:
        raise NoRuleError(f"moving a random value to {converted.device}")
    if converted.dtype not in (like.dtype, torch.float32, *HALF_PRECISION):
        raise NoRuleError(f"converting a random value to {converted.dtype}")
    return RandomTensor(x.read(), view_of=x)


@rewrite("F.dropout F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout")
def _dropout(op: Any, x: Tensor, p: float, training: bool) -> Tensor:
    if training and p > 0:
        raise NoRuleError(f"{name_of(op)} in training mode")
    return x


def _like(x: Any) -> Any:
    return x.value.like if isinstance(x, RandomTensor) else x
