"""Reading a data frame's columns by name, in the order that a network learnt them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from bayesnn.errors import InputError
from bayesnn.sampling.calls import Arguments, Inputs, arguments_of

# The names of each data frame's columns, by the frame's place among a model's arguments.
Columns = Mapping[str, Sequence[str]]


def columns_in(inputs: Inputs, model: nn.Module) -> Columns:
    columns: dict[str, list[str]] = {}
    _map_arguments(lambda place, frame: columns.update({place: column_names(frame)}), inputs, model)
    return columns


def frames_in_order(inputs: Inputs, columns: Columns, model: nn.Module) -> Inputs:
    """Arrays stay as they are, and so does a frame in a place where training had none."""
    return _map_arguments(lambda place, frame: in_order(frame, columns.get(place)), inputs, model)


def in_order(frame: Any, wanted: Sequence[str] | None) -> Any:
    """A data frame with just these columns."""
    if not wanted or (names := column_names(frame)) in ([], list(wanted)):
        return frame
    if missing := [name for name in wanted if name not in names]:
        raise InputError(
            f"the data frame lacks the column {missing[0]!r}, which the model was fitted with; "
            "add or rename it, or give frame.to_numpy() to read the columns by position"
        )
    if repeated := [name for name in wanted if names.count(name) + wanted.count(name) > 2]:
        raise InputError(f"several columns are named {repeated[0]!r}; give each its own name")
    labels = dict(zip(names, _labels_of(frame), strict=True))
    chosen = [labels[name] for name in wanted]
    return frame.select(chosen) if hasattr(type(frame), "select") else frame[chosen]


def column_names(value: Any) -> list[str]:
    """Anything but a data frame has none."""
    return list(map(str, _labels_of(value)))


def _labels_of(value: Any) -> Sequence[Any]:
    kind = type(value)
    if not hasattr(kind, "__array__") or not hasattr(kind, "columns"):
        return []
    # An Arrow table's `columns` are its values.
    return value.column_names if hasattr(kind, "column_names") else value.columns


def _map_arguments(function: Callable[[str, Any], Any], inputs: Inputs, model: nn.Module) -> Inputs:
    """An argument's place is its name, so that it may come by position or by keyword."""

    def visit(place: str, value: Any) -> Any:
        if type(value) is dict:
            return {key: visit(f"{place}.{key}", item) for key, item in value.items()}
        if type(value) in (tuple, list):
            return type(value)(visit(f"{place}.{i}", item) for i, item in enumerate(value))
        return function(place, value) if column_names(value) else value

    parameters = inspect.signature(model.forward).parameters.values()
    names = dict(enumerate(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD))
    args, kwargs = arguments_of(inputs)
    new_args = tuple(visit(names.get(i, str(i)), value) for i, value in enumerate(args))
    new_kwargs = {name: visit(name, value) for name, value in kwargs.items()}
    if isinstance(inputs, Arguments):
        return Arguments(new_args, new_kwargs)
    if isinstance(inputs, Mapping):
        return new_kwargs
    return new_args[0] if len(args) == 1 and args[0] is inputs else new_args
