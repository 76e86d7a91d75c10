"""Whether a call may take a fast path, or must use the plain formula."""

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.kernels import native

# Below this many values, a fast path's fixed cost outweighs what it saves.
MIN_FAST_SIZE = 2048
_PLAIN_TYPES = frozenset({Tensor, nn.Parameter, type(None)})


def takes_fast_path(*tensors: Tensor | None) -> bool:
    """False for a tensor subclass, and while a tracer or a transform must see each operation."""
    return not (is_traced() or _torch.in_function_transform()) and are_plain(*tensors)


def takes_native_path(*tensors: Tensor | None) -> bool:
    """Whether the C kernel may read these tensors' memory. Ask `takes_fast_path` first."""
    return native.available and are_float_arrays(*tensors)


def are_float_arrays(*tensors: Tensor | None) -> bool:
    """Whether they are contiguous float32 values on the CPU, which no dispatch mode follows."""
    if _torch.has_dispatch_mode():
        return False
    for t in tensors:  # A plain loop, as this runs many times in a step.
        if t is None:
            continue
        if not t.is_cpu or t.dtype is not torch.float32 or t.is_sparse or not t.is_contiguous():
            return False
        if not t.data_ptr() or t.is_neg():  # Torch keeps some zeros and negations only as a flag.
            return False
    return True


def takes_fast_backward(grad: Tensor) -> bool:
    """False if the backward pass will be differentiated, or runs on a batch of gradients."""
    if torch.is_grad_enabled():
        return False
    return takes_fast_path(grad) and not _torch.is_batch_of_gradients(grad)


def suits_native(like: Tensor) -> bool:
    """Whether the C kernel can make a tensor of this dtype and device."""
    return native.available and like.is_cpu and like.dtype == torch.float32


def has_launch_cost(like: Tensor) -> bool:
    """Whether each operation is a launch on a device, so that fewer and larger ones are faster."""
    return not like.is_cpu


def are_plain(*tensors: Tensor | None) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, tensors))


def is_traced() -> bool:
    """Whether torch.compile, an exporter or forward-mode differentiation follows the work."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or _torch.in_forward_mode()


def is_transformed() -> bool:
    """Whether the work is being vectorised, or exported for use outside this process."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or _torch.in_function_transform()
