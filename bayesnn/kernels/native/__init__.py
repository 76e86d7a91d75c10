"""The optional C kernel, for contiguous float32 CPU tensors. Autograd does not see these calls.

The library links against neither torch nor Python, so one build serves every version of both.
"""

import ctypes
import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_INTERFACE = 4
_FLOAT32 = torch.float32
_ARRAY, _FLOAT, _DOUBLE, _SIZE = ctypes.c_void_p, ctypes.c_float, ctypes.c_double, ctypes.c_int64
# Each function's result, and its arguments before the last size and the thread count.
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "adam": (_DOUBLE, [ctypes.c_char_p]),
    "draw": (None, [_ARRAY] * 5 + [ctypes.c_uint64]),
    "gaussian_kl": (_DOUBLE, [_ARRAY] * 2 + [_FLOAT] * 2),
    "gaussian_kl_grad": (None, [_ARRAY] * 4 + [_FLOAT] * 3),
    "mixture_energy": (_DOUBLE, [_ARRAY] * 2 + [_FLOAT] * 3),
    "natural": (_DOUBLE, [ctypes.c_char_p]),
    "rectify": (None, [_ARRAY] * 5),
    "stacked_linear": (None, [_ARRAY] * 3 + [_SIZE] * 3),
}


def _load() -> Any:
    spec = importlib.util.find_spec(f"{__name__}._kernel")
    if spec is None or os.environ.get("BAYESNN_KERNEL") == "0":
        return None
    try:
        loaded = ctypes.CDLL(spec.origin)
    except OSError:  # Built elsewhere, against a runtime that this machine lacks.
        return None
    if not hasattr(loaded, "bayesnn_interface") or loaded.bayesnn_interface() != _INTERFACE:
        warnings.warn(
            "bayesnn's C kernel was built from other sources, so the slower pure-torch path is "
            "used; install bayesnn again to rebuild it",
            stacklevel=2,
        )
        return None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"bayesnn_{name}")
        function.restype, function.argtypes = result, [*arguments, _SIZE, ctypes.c_int]
    loaded.bayesnn_description.restype = ctypes.c_char_p
    return loaded


library = _load()
available = library is not None
is_amd_with_avx512 = available and bool(library.bayesnn_is_amd_with_avx512())


def describe() -> str:
    return f"C kernel ({library.bayesnn_description().decode()})" if available else "pure torch"


def new_key() -> Tensor:
    """A key from torch's generator, so that seeding or restoring torch's also covers the noise."""
    return torch.randint(2**63 - 1, (), device="cpu")


def addresses(shape: Sequence[int], *arrays: Tensor | None) -> list[int]:
    """Pointers to arrays of this shape, after checking that the kernel would read them rightly."""
    pointers = []
    for array in arrays:
        if array is None:
            pointers.append(0)
            continue
        fits = array.dtype is _FLOAT32 and array.is_cpu and array.shape == shape
        if not (fits and array.is_contiguous() and ((pointer := array.data_ptr()) or 0 in shape)):
            raise TypeError("the C kernel takes contiguous float32 CPU tensors of matching shapes")
        pointers.append(pointer)
    return pointers


def _run(name: str, arrays: Sequence[Tensor | None], shape: torch.Size, *numbers: float) -> float:
    """Call an elementwise function on arrays of one shape."""
    function = getattr(library, f"bayesnn_{name}")
    return function(*addresses(shape, *arrays), *numbers, shape.numel(), torch.get_num_threads())


def draw(
    mean: Tensor | None, log_std: Tensor, *, noise: Tensor | None = None, key: int = 0
) -> tuple[Tensor, Tensor]:
    """std * noise, and the mean plus that. Give the noise, or a key to make it from."""
    offset = torch.empty_like(log_std)
    weight = None if mean is None else torch.empty_like(log_std)
    _run("draw", [offset, weight, mean, log_std, noise], log_std.shape, key)
    return offset, offset if weight is None else weight


def gaussian_kl(mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_std: Tensor) -> float:
    """The sum of `reference.gaussian_kl`, for a prior of two scalars."""
    return _run("gaussian_kl", [mean, log_std], mean.shape, prior_mean.item(), prior_std.item())


def gaussian_kl_grad(
    mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_std: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """`reference.gaussian_kl_grad`, for a prior of two scalars."""
    grads = torch.empty_like(mean), torch.empty_like(log_std)
    numbers = prior_mean.item(), prior_std.item(), grad.item()
    _run("gaussian_kl_grad", [*grads, mean, log_std], mean.shape, *numbers)
    return grads


def mixture_energy(weight: Tensor, pi: float, std1: float, std2: float) -> tuple[float, Tensor]:
    """The sum of `reference.mixture_energy`, and its slope in each weight."""
    slope = torch.empty_like(weight)
    return _run("mixture_energy", [slope, weight], weight.shape, pi, std1, std2), slope


def rectify(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the expected slope of a Gaussian's positive part."""
    results = torch.empty_like(mean), torch.empty_like(mean), torch.empty_like(mean)
    _run("rectify", [*results, mean, variance], mean.shape)
    return results


def stacked_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.mT, for shapes (draws, rows, inputs) and (draws, outputs, inputs)."""
    (draws, rows, inputs), outputs = x.shape, weight.shape[1]
    out = x.new_empty(draws, rows, outputs)
    arrays = out.data_ptr(), *addresses(x.shape, x), *addresses((draws, outputs, inputs), weight)
    library.bayesnn_stacked_linear(*arrays, draws, rows, inputs, outputs, torch.get_num_threads())
    return out


def _empty_noise(key: Tensor, shape: Sequence[int]) -> Tensor:
    return key.new_empty(shape, dtype=torch.float32)


def _normal(key: Tensor, shape: Sequence[int]) -> Tensor:
    out = _empty_noise(key, shape)
    _run("draw", [out, None, None, None, None], out.shape, key.item())
    return out


if available:
    # torch.compile fuses the other formulas itself, but its own generator is slow. So the noise is
    # an operator, `torch.ops.bayesnn.normal(key, shape)`, which a compiled graph can call.
    _operators = torch.library.Library("bayesnn", "DEF")
    _operators.define(torch.library.infer_schema(_normal, mutates_args=(), op_name="normal"))
    _operators.impl("normal", _normal, "CPU")
    torch.library.register_fake("bayesnn::normal", _empty_noise, lib=_operators)
