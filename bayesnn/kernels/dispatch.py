"""Which path a tensor can take: the C kernel, a hand-written backward, or the plain formula."""

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.kernels import native

# Below this many values, a fast path's fixed cost outweighs what it saves.
MIN_FAST_SIZE = 2048
_PLAIN_TYPES = frozenset({Tensor, nn.Parameter})


def is_transformed() -> bool:
    """Whether the work is being vectorised or recorded for use outside this process."""
    return _is_exported() or _torch.in_function_transform()


def needs_plain_operations() -> bool:
    """Whether a compiler, an exporter or forward-mode differentiation must follow each step."""
    return torch.compiler.is_compiling() or _is_exported() or _torch.in_forward_mode()


def _is_exported() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def are_plain(*tensors: Tensor) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, tensors))


def takes_fast_path(*tensors: Tensor) -> bool:
    """Tracers, transforms and tensor subclasses each understand the plain formula best."""
    if needs_plain_operations() or _torch.in_function_transform():
        return False
    return are_plain(*tensors)


def is_ordinary(*grads: Tensor) -> bool:
    """Whether incoming gradients are just their values: no batch of them, and with no tangent."""
    return takes_fast_path(*grads) and not any(map(_torch.is_batch_of_gradients, grads))


def scale_saved(saved: Tensor, factor: Tensor) -> Tensor:
    """saved * factor in a backward pass: in place, unless the graph is kept for another."""
    if not is_ordinary(factor) or _torch.backward_keeps_graph():
        return saved * factor
    return saved.mul_(factor)


def suits_native(like: Tensor) -> bool:
    return native.available and like.is_cpu and like.dtype == torch.float32


def takes_native_path(*tensors: Tensor | None) -> bool:
    return native.available and are_float_arrays(*tensors)


def are_float_arrays(*tensors: Tensor | None) -> bool:
    """Whether each that is given has its values in the CPU's memory, as contiguous float32."""
    for t in tensors:  # A plain loop, as this runs many times in a step.
        if t is None:
            continue
        if not t.is_cpu or t.dtype is not torch.float32 or t.is_sparse or not t.is_contiguous():
            return False
        if not t.data_ptr() or t.is_neg():  # Torch keeps some zeros and negations only as a flag.
            return False
    return True
