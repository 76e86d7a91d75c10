"""The inputs that a predictor takes. Raw or reordered ones would give plausible wrong answers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from bayesnn.errors import InputError
from bayesnn.predicting.batches import Data, is_in_memory, split_batch
from bayesnn.predicting.input_columns import Columns, columns_in, in_order
from bayesnn.predicting.loaders import is_loader
from bayesnn.sampling.calls import Inputs, device_of, dtype_of, from_arrays, has_tensors


class InputForm(NamedTuple):
    """Reads a data frame by name, and refuses inputs that may not be in the networks' units.

    Attributes:
        kind: that of a run's schema, or "frames" for a user's network that learnt from those.
        encode: gives the inputs for a data frame. `save` does not store it.
        columns: those of the frames.
    """

    kind: str
    encode: Callable[[Inputs], Tensor] | None = None
    columns: Columns = ()

    @classmethod
    def of(cls, data: Data) -> "InputForm | None":
        """That of labelled data, if its inputs are data frames."""
        columns = columns_in(split_batch(data)[0]) if is_in_memory(data) else ()
        return cls("frames", columns=columns) if columns else None

    def prepared_data(self, data: Data, model: nn.Module) -> Data:
        """Labelled data, with any data frames among its inputs prepared."""
        if self.of(data) is None:
            return data
        inputs, target = split_batch(data)
        return from_arrays(self.prepared(inputs, model), dtype_of(model)), target

    def prepared(self, inputs: Inputs, model: nn.Module) -> Inputs:
        if self.kind == "frames":
            return inputs if isinstance(inputs, Tensor) else in_order(inputs, self.columns)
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


def _are_levels(images: Inputs) -> bool:
    """Whether the pixels are whole numbers that go beyond 1, as 0 to 255 do."""
    images = images if isinstance(images, Tensor) else torch.tensor(images.copy())
    images = images if images.is_floating_point() else images.float()
    return bool(images.numel() and images.amax() > 1 and images.frac().eq(0).all())
