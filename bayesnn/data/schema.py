"""How a run turns the user's data into tensors, and its outputs back into the user's terms."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from bayesnn.data.images.backbones import Backbone, Extractor
from bayesnn.data.images.pixels import PixelScale
from bayesnn.data.messages import Problems
from bayesnn.data.options import Decimal, Task
from bayesnn.data.tables.cells import as_cells
from bayesnn.data.tables.columns import CategoryColumn, Column, NumericColumn, TextColumn
from bayesnn.data.tables.reading import TableForm
from bayesnn.errors import InputError
from bayesnn.records import VersionedRecord

# Old pickles name the two column classes in this module.
__all__ = ["CategoryColumn", "NumericColumn", "Schema"]


class Schema(VersionedRecord):
    """Fitted on the training rows, and saved with the run.

    Attributes:
        kind: what the model's inputs are. "features" are those that `backbone` gives for photos.
        features: a table's input columns.
        targets: a regression's target columns, with their scales.
        decimal, form: how the training file was read, to settle what a later one leaves ambiguous.
        num_columns: the width of the training array, if the table came from one.
    """

    kind: Literal["images", "table", "features"]
    task: Task
    input_shape: list[int]
    classes: list[str] = Field(default_factory=list)
    features: list[Column] = Field(default_factory=list)
    targets: list[NumericColumn] = Field(default_factory=list)
    decimal: Decimal = "auto"
    num_columns: int = 0
    pixel_scale: PixelScale | None = None
    form: TableForm | None = None
    backbone: Backbone | None = None

    @property
    def texts(self) -> list[str]:
        """The names of the columns of free text."""
        return [column.name for column in self.features if isinstance(column, TextColumn)]

    def encode(
        self, frame: pd.DataFrame, decimal: Decimal = "point", notes: Counter[str] | None = None
    ) -> Tensor:
        """The model's inputs for a frame with the features' names. `notes` collects warnings."""
        return self.inputs(self.read(frame, decimal, Counter() if notes is None else notes))

    def read(self, frame: pd.DataFrame, decimal: Decimal, notes: Counter[str]) -> pd.DataFrame:
        """The first half of `encode`: parse each cell to one value."""
        values, problems = {}, Problems()
        for column in self.features:
            with problems.collect():
                cells = as_cells(frame[column.name])
                values[column.name] = column.read(cells, decimal, notes).to_numpy()
        problems.raise_any()
        return pd.DataFrame(values, frame.index)

    def inputs(self, values: pd.DataFrame) -> Tensor:
        """The second half of `encode`: standardise, one-hot encode and hash the parsed values."""
        parts = [column.inputs(values[column.name]) for column in self.features]
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def encode_photos(self, paths: Iterable[str | Path]) -> Tensor:
        """The model's inputs for image files, in a run with a backbone. Each call loads it."""
        from bayesnn.data.images.photos import read_photo  # A table needs no Pillow.

        paths = [paths] if isinstance(paths, str | Path) else list(paths)
        if not paths or not all(isinstance(path, str | Path) for path in paths):
            raise InputError("encode_photos takes the paths of one or more image files")
        if self.backbone is None or self.pixel_scale is None:
            raise InputError("this run has no backbone; give predict the pixels or the rows")
        extractor, white = Extractor(self.backbone), self.pixel_scale.white
        photos = (read_photo(Path(path), white, extractor.least_side) for path in paths)
        return extractor.features(photos, len(paths))

    def target_scale(self) -> tuple[Tensor, Tensor]:
        """Each target's mean and std, in float64 so that a large offset keeps its digits."""
        scales = torch.tensor([(t.mean, t.std) for t in self.targets], dtype=torch.float64)
        return scales[:, 0], scales[:, 1]
