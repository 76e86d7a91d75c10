"""Calling a model on inputs of any form, and handling the tensors inside them."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

from bayesnn._torch import tree_leaves, tree_map_only
from bayesnn.devices import narrowed_for
from bayesnn.errors import InputError

# Whatever a model takes: a tensor, an object such as a graph, or tuples, lists and dicts of those.
Inputs: TypeAlias = Any
_Tree = TypeVar("_Tree")


class Arguments(NamedTuple):
    """Inputs that mix positions and keywords."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_argument_list(inputs: object) -> bool:
    """Whether `inputs` is several arguments. A PackedSequence is a tuple, but one argument."""
    return isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)


def is_batch_object(value: object) -> bool:
    """Whether `value` keeps tensors in its own way and moves them with `to`, as a graph does."""
    return hasattr(type(value), "to") and not isinstance(value, Tensor | nn.Module | Dataset)


def arguments_of(inputs: Inputs) -> Arguments:
    """A dict is keywords, a sequence is arguments, and anything else is one argument."""
    if isinstance(inputs, Arguments):
        return inputs
    if isinstance(inputs, Mapping):
        return Arguments((), dict(inputs))
    return Arguments(tuple(inputs) if is_argument_list(inputs) else (inputs,), {})


def call_model(model: nn.Module, inputs: Inputs) -> Tensor:
    """Call `model` with `arguments_of(inputs)`, and unwrap `.logits`."""
    args, kwargs = arguments_of(inputs)
    try:
        return logits_of(model(*args, **kwargs))
    except (RuntimeError, ValueError) as error:
        _explain_precision(model, inputs, error)
        raise
    except TypeError:
        _explain_arguments(model, args)
        raise


def is_encoder_decoder(model: nn.Module) -> bool:
    """Whether it is a transformers model that makes its decoder's inputs from `labels`."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _explain_arguments(model: nn.Module, args: tuple[object, ...]) -> None:
    if len(args) > 1 and all(isinstance(arg, Mapping) for arg in args):
        raise InputError("a list is read as the model's arguments; give examples in a DataLoader")
    try:
        inspect.signature(model.forward).bind_partial(*args)
    except TypeError:
        raise InputError(
            f"the model does not take {len(args)} inputs; in data, all but the last item are "
            "inputs, and weights go with the target, as (x, Weighted(y, weights))"
        ) from None


def _explain_precision(model: nn.Module, inputs: Inputs, error: Exception) -> None:
    given = {tensor.dtype for tensor in tensors_in(inputs) if tensor.is_floating_point()}
    # Integers met a dense layer or a convolution.
    if not given and ("have the same dtype" in str(error) or "Input type (" in str(error)):
        given = {tensor.dtype for tensor in tensors_in(inputs)}
    mismatched = given - {parameter.dtype for parameter in model.parameters()}
    if mismatched and "type" in str(error) and not isinstance(error, InputError):
        raise InputError(
            f"the inputs are {mismatched.pop()}, but the model's weights are {dtype_of(model)}; "
            f"convert them with .to({dtype_of(model)})"
        ) from error


def logits_of(output: object) -> Tensor:
    """A model's output if it is a tensor, or else its `.logits`."""
    if isinstance(output, Tensor):
        return output
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        fix = "make it return a tensor, or an object with .logits"
        if hasattr(output, "epistemic"):
            fix = "this takes a network and not a Predictor, so give predictor.model"
        raise InputError(f"the model returned a {type(output).__name__}; {fix}")
    return logits


def device_of(model: nn.Module) -> torch.device:
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


def dtype_of(model: nn.Module) -> torch.dtype:
    dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
    return next(dtypes, torch.get_default_dtype())


def from_arrays(tree: Inputs, dtype: torch.dtype) -> Inputs:
    """If `tree` holds no tensor, make tensors of its arrays, with floats in `dtype`."""

    def convert(leaf: Any) -> Any:
        if not hasattr(type(leaf), "__array__"):
            return leaf
        array = leaf.__array__()
        columns = getattr(leaf, "dtypes", ()) if array.ndim == 2 else ()
        if len(columns) and all(getattr(each, "kind", "O") in "buif" for each in columns):
            # A data frame that mixes booleans with numbers gives objects.
            array = leaf.astype(float).__array__() if array.dtype.kind == "O" else array
        if array.dtype.kind not in "buif":
            raise InputError(f"an array holds {array.dtype}, not numbers; encode it first")
        if hasattr(type(leaf), "filled") and leaf.mask.any():  # What a mask hides is missing.
            array = leaf.astype(float).filled(math.nan)
        tensor = torch.from_numpy(array.copy())
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree if tensors_in(tree) else tree_map_only(object, convert, tree)


def as_inputs(model: nn.Module, inputs: Inputs) -> Inputs:
    """What a user gave as the model's inputs, with arrays as tensors."""
    if not tensors_in(inputs):
        inputs = from_arrays(inputs, dtype_of(model))
        if not has_tensors(inputs):
            raise InputError(
                "inputs must be tensors, arrays, a Dataset or a DataLoader; convert other values "
                "with torch.as_tensor"
            )
    return inputs


def has_tensors(tree: object) -> bool:
    return any(isinstance(leaf, Tensor) or is_batch_object(leaf) for leaf in tree_leaves(tree))


def to_device(tree: _Tree, device: torch.device) -> _Tree:
    """Move the tensors, and objects such as graphs that know how to move their own."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.copy(leaf).to(device) if is_batch_object(leaf) else leaf
        if device.type == "cuda" and leaf.is_cpu and is_dense(leaf):
            return leaf.contiguous().pin_memory().to(device, non_blocking=True)
        return narrowed_for(device, leaf).to(device)

    return _map_leaves(move, tree, lambda node: isinstance(node, PackedSequence))


def cloned(tree: _Tree) -> _Tree:
    """A copy that a model may write into, as one that starts with `ReLU(inplace=True)` does."""

    def clone(leaf: Any) -> Any:
        return leaf.clone() if hasattr(type(leaf), "clone") else leaf

    return _map_leaves(clone, tree)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def num_bytes(tree: object) -> int:
    """The size of the dense tensors in `tree`."""
    return sum(tensor.nbytes for tensor in tensors_in(tree) if is_dense(tensor))


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def common_length(tree: object) -> int | None:
    """The first dimension that all the tensors share, if they are dense and do share one."""
    lengths = {t.shape[0] if t.ndim and is_dense(t) else None for t in tensors_in(tree)}
    return lengths.pop() if len(lengths) == 1 else None


def take(tree: _Tree, rows: Tensor | slice) -> _Tree:
    return _map_leaves(lambda leaf: leaf[rows] if isinstance(leaf, Tensor) else leaf, tree)


def _map_leaves(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[object], bool] | None = None
) -> Any:
    # Most batches are a tensor or a tuple, and torch's walk would slow a small model's step.
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is tuple:
        return tuple(_map_leaves(function, item, is_leaf) for item in tree)
    if type(tree) is Arguments and not tree.kwargs:
        return Arguments(_map_leaves(function, tree.args, is_leaf), {})
    return tree_map_only(object, function, tree, is_leaf)
