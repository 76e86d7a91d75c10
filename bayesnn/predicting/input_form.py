"""The inputs that a predictor takes. Raw or reordered ones would give plausible wrong answers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from bayesnn.errors import InputError
from bayesnn.predicting.batches import Data, is_in_memory, split_batch
from bayesnn.predicting.input_columns import (
    Columns,
    column_names,
    columns_in,
    frames_in_order,
    in_order,
)
from bayesnn.predicting.loaders import is_loader, with_collate_fn
from bayesnn.sampling.calls import Arguments, Inputs, device_of, dtype_of, from_arrays, has_tensors


class InputForm(NamedTuple):
    """Reads a data frame by name, and refuses inputs that may not be in the networks' units.

    Attributes:
        kind: that of a run's schema, or "frames" for a user's network that learnt from those.
        encode: gives the inputs for a data frame. `save` does not store it.
        columns, target_columns: those of the frames.
    """

    kind: str
    encode: Callable[[Inputs], Tensor] | None = None
    columns: Columns = {}  # noqa: RUF012
    target_columns: Sequence[str] = ()

    @classmethod
    def of(cls, data: Data, model: nn.Module) -> "InputForm | None":
        """That of labelled data, if it holds data frames."""
        inputs, target = split_batch(data) if is_in_memory(data) else ((), None)
        columns, target_columns = columns_in(inputs, model), column_names(target)
        return cls("frames", None, columns, target_columns) if columns or target_columns else None

    def prepared_data(self, data: Data, model: nn.Module) -> Data:
        """Labelled data, with any data frames in it prepared."""
        if (given := self.of(data, model)) is None:
            return data
        inputs, target = split_batch(data)
        if given.columns:
            inputs = from_arrays(self.prepared(inputs, model), dtype_of(model))
        return inputs, in_order(target, self.target_columns)

    def prepared(self, inputs: Inputs, model: nn.Module) -> Inputs:
        if isinstance(inputs, Iterator):
            return (self.prepared(batch, model) for batch in inputs)
        if self.kind == "frames" and isinstance(inputs, DataLoader):
            if inputs.collate_fn is default_collate:  # It makes no data frames.
                return inputs
            collate = functools.partial(self._collate, inputs.collate_fn, model)
            return with_collate_fn(inputs, collate)
        if self.kind == "frames":
            is_ready = isinstance(inputs, Tensor)
            return inputs if is_ready else frames_in_order(inputs, self.columns, model)
        if isinstance(inputs, Arguments):
            kwargs = {name: self.prepared(value, model) for name, value in inputs.kwargs.items()}
            return Arguments(tuple(self.prepared(value, model) for value in inputs.args), kwargs)
        if self.kind == "images" and hasattr(inputs, "dtype") and _are_levels(inputs):
            raise InputError(
                "this run takes pixels as floats from 0 to 1; divide them by their white, such as "
                "255"
            )
        if self.kind != "table":
            return inputs
        if hasattr(inputs, "columns"):
            if self.encode is not None:
                return self.encode(inputs).to(device_of(model), dtype_of(model))
        elif has_tensors(inputs) or isinstance(inputs, Dataset) or is_loader(inputs):
            return inputs
        frame = "a data frame with the table's column names, or " if self.encode else ""
        raise InputError(
            f"the networks take a table's rows encoded, and these may be raw; give {frame}the "
            "tensor from open_run(run).schema.encode(frame)"
        )

    def _collate(self, collate: Callable[[Data], Data], model: nn.Module, rows: Data) -> Inputs:
        return self.prepared(collate(rows), model)


def _are_levels(images: Inputs) -> bool:
    """Whether the pixels are whole numbers that go beyond 1, as 0 to 255 do."""
    images = images if isinstance(images, Tensor) else torch.tensor(images.copy())
    images = images if images.is_floating_point() else images.float()
    return bool(images.numel() and images.amax() > 1 and images.frac().eq(0).all())
