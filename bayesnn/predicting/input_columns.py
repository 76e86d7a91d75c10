"""Reading a data frame's columns by name, in the order that a network learnt them."""

from collections.abc import Sequence
from typing import Any

from bayesnn._torch import tree_leaves, tree_map_only
from bayesnn.errors import InputError
from bayesnn.sampling.calls import Inputs

# The names of the columns, for each data frame among a model's arguments.
Columns = Sequence[Sequence[str]]


def columns_in(inputs: Inputs) -> Columns:
    return [_names(leaf) for leaf in tree_leaves(inputs) if _is_frame(leaf)]


def in_order(inputs: Inputs, columns: Columns) -> Inputs:
    """Each data frame with just the training columns, in their order. Arrays stay as they are."""

    def ordered(leaf: Any) -> Any:
        if not _is_frame(leaf) or (names := _names(leaf)) in columns:
            return leaf
        wanted = min(columns, key=lambda each: (len(set(each) - set(names)), -len(each)))
        if missing := [name for name in wanted if name not in names]:
            raise InputError(
                f"the data frame lacks the column {missing[0]!r}, which the model was fitted with; "
                "add or rename it, or give frame.to_numpy() to read the columns by position"
            )
        if repeated := [name for name in wanted if names.count(name) + wanted.count(name) > 2]:
            raise InputError(f"several columns are named {repeated[0]!r}; give each its own name")
        labels = dict(zip(names, leaf.columns, strict=True))
        return leaf[[labels[name] for name in wanted]]

    return tree_map_only(object, ordered, inputs) if columns else inputs


def _is_frame(value: object) -> bool:
    return hasattr(type(value), "__array__") and hasattr(type(value), "columns")


def _names(frame: Any) -> list[str]:
    return list(map(str, frame.columns))
