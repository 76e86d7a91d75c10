"""The optional C kernel, as the operators `torch.ops.bayesnn.*` on contiguous float32 CPU tensors.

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

_INTERFACE = 2
_FLOAT32 = torch.float32
_ARRAY, _FLOAT, _DOUBLE, _SIZE = ctypes.c_void_p, ctypes.c_float, ctypes.c_double, ctypes.c_int64
# Each function's result, and its arguments before the last size and the thread count.
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "adam": (_DOUBLE, [ctypes.c_char_p]),
    "draw": (None, [_ARRAY] * 5 + [ctypes.c_uint64]),
    "gaussian_kl": (_DOUBLE, [_ARRAY] * 2 + [_FLOAT] * 2),
    "gaussian_kl_grad": (None, [_ARRAY] * 4 + [_FLOAT] * 3),
    "mixture_energy": (_DOUBLE, [_ARRAY] * 2 + [_FLOAT] * 3),
    "multiply": (None, [_ARRAY] * 2),
    "natural": (_DOUBLE, [ctypes.c_char_p]),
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


def describe() -> str:
    return f"C kernel ({library.bayesnn_description().decode()})" if available else "pure torch"


def new_key() -> Tensor:
    """Key the generator from torch's, so that seeding, forking and restoring torch's covers it."""
    return torch.randint(2**63 - 1, (), device="cpu")


def address(array: Tensor | None, shape: Sequence[int]) -> int:
    if array is None:
        return 0
    fits = array.dtype is _FLOAT32 and array.is_cpu and array.shape == shape
    if fits and array.is_contiguous() and ((pointer := array.data_ptr()) or not array.numel()):
        return pointer
    raise TypeError("the C kernel takes contiguous float32 CPU tensors of matching shapes")


def _run(name: str, arrays: Sequence[Any], *numbers: float) -> Any:
    """Call an elementwise function. Any array but the first may be None."""
    function, shape = getattr(library, f"bayesnn_{name}"), arrays[0].shape
    addresses = [address(array, shape) for array in arrays]
    return function(*addresses, *numbers, shape.numel(), torch.get_num_threads())


def _empty_noise(key: Tensor, shape: Sequence[int]) -> Tensor:
    return key.new_empty(shape, dtype=torch.float32)


def _normal(key: Tensor, shape: Sequence[int]) -> Tensor:
    out = _empty_noise(key, shape)
    _run("draw", [out, None, None, None, None], key.item())
    return out


class Draws:
    """Draws that are made together. Python is many times slower just after a pass over memory."""

    def __init__(self) -> None:
        self._calls: list[tuple[Any, ...]] = []
        self._noises: list[Tensor | None] = []  # They must outlive their addresses.

    def add(
        self, mean: Tensor | None, log_std: Tensor, *, noise: Tensor | None = None, key: Any = 0
    ) -> tuple[Tensor, Tensor]:
        """Room for std * noise, and for the mean plus that. Give the noise or a key."""
        shape, offset = log_std.shape, torch.empty_like(log_std)
        weight = offset if mean is None else torch.empty_like(log_std)
        results = offset.data_ptr(), 0 if mean is None else weight.data_ptr()
        inputs = address(mean, shape), address(log_std, shape), address(noise, shape)
        self._calls.append((*results, *inputs, int(key), shape.numel()))
        self._noises.append(noise)
        return offset, weight

    def run(self) -> None:
        threads = torch.get_num_threads()
        for call in reversed(self._calls):  # A layer's large tensor comes first, and so runs last.
            library.bayesnn_draw(*call, threads)


def multiply_each(values: Sequence[Tensor], factors: Sequence[Tensor]) -> None:
    """values *= factors, for each pair. Autograd does not learn of the write."""
    threads = torch.get_num_threads()
    calls = [
        (address(own, factor.shape), address(factor, own.shape), own.numel(), threads)
        for own, factor in zip(values, factors, strict=True)
    ]
    for call in calls:
        library.bayesnn_multiply(*call)


def _gaussian_kl(rows: Sequence[Tensor]) -> Tensor:
    """`rows` holds a mean, a log std, a prior mean and a prior std for each tensor, in turn."""
    sums = [
        _run("gaussian_kl", rows[i : i + 2], *map(float, rows[i + 2 : i + 4]))
        for i in range(0, len(rows), 4)
    ]
    return rows[0].new_tensor(sum(sums))


def _gaussian_kl_grad(rows: Sequence[Tensor], grad: float) -> list[Tensor]:
    """The gradient of each mean and log std, in turn."""
    grads: list[Tensor] = []
    for i in range(0, len(rows), 4):
        mean, log_std, *prior = rows[i : i + 4]
        grads += torch.empty_like(mean), torch.empty_like(log_std)
        _run("gaussian_kl_grad", [*grads[-2:], mean, log_std], *map(float, prior), grad)
    return grads


def _mixture_energy(weight: Tensor, pi: float, std1: float, std2: float) -> tuple[Tensor, Tensor]:
    """The summed energy, and its slope in each weight."""
    slope = torch.empty_like(weight)
    energy = _run("mixture_energy", [slope, weight], pi, std1, std2)
    return weight.new_tensor(energy), slope


def _stacked_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.mT, for shapes (draws, rows, inputs) and (draws, outputs, inputs)."""
    (draws, rows, inputs), outputs = x.shape, weight.shape[1]
    out = x.new_empty(draws, rows, outputs)
    arrays = out.data_ptr(), address(x, x.shape), address(weight, (draws, outputs, inputs))
    library.bayesnn_stacked_linear(*arrays, draws, rows, inputs, outputs, torch.get_num_threads())
    return out


if available:
    _operators = torch.library.Library("bayesnn", "DEF")
    for _function in (
        _normal,
        _gaussian_kl,
        _gaussian_kl_grad,
        _mixture_energy,
        _stacked_linear,
    ):
        _name = _function.__name__.removeprefix("_")
        _operators.define(torch.library.infer_schema(_function, mutates_args=(), op_name=_name))
        _operators.impl(_name, _function, "CPU")
    # A compiler fuses the other formulas itself, but its own generator is slow.
    torch.library.register_fake("bayesnn::normal", _empty_noise, lib=_operators)
