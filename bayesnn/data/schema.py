"""How a run turns the user's data into tensors, and its outputs back into the user's terms."""

from collections import Counter
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel
from torch import Tensor

from bayesnn.data.cells import MISSING_TEXT, Decimal, looks_numeric, parse_number, to_numbers
from bayesnn.data.scale import PixelScale
from bayesnn.data.tables import name_key
from bayesnn.errors import InputError

_MAX_STDS = 1e12
Task = Literal["classification", "regression"]


class NumericColumn(BaseModel):
    """Standardised. A gap becomes the mean, and sets a flag if the training rows had gaps."""

    name: str
    mean: float
    std: float
    flags_gaps: bool = False

    @property
    def width(self) -> int:
        return 2 if self.flags_gaps else 1

    def encode(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> np.ndarray:
        values = (to_numbers(cells, decimal).to_numpy() - self.mean) / self.std
        if len(huge := cells[np.abs(values) > _MAX_STDS]):
            raise InputError(
                f"line {huge.index[0]}, column {self.name!r}: {huge.iloc[0]} is absurdly far from "
                "the training values; correct or empty the cell"
            )
        gaps = np.isnan(values)
        notes[f"empty cell(s) in {self.name!r}, filled with the training mean"] += int(gaps.sum())
        filled = np.where(gaps, 0, values)
        return np.stack([filled, gaps], axis=1) if self.flags_gaps else filled[:, None]


class CategoryColumn(BaseModel):
    """One-hot. A category that the training rows lacked sets none of the columns."""

    name: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def encode(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> np.ndarray:
        keys = category_keys(cells, decimal)
        codes = pd.Index(self.categories).get_indexer(keys)
        gaps = (keys == "").to_numpy()
        unseen = int(((codes < 0) & ~gaps).sum())
        notes[f"empty cell(s) in {self.name!r}, read as a category of their own"] += int(gaps.sum())
        notes[f"cell(s) in {self.name!r} with a category unseen or rare in training"] += unseen
        return codes[:, None] == np.arange(len(self.categories))


class Schema(BaseModel):
    """Fitted on the training rows, and saved with the run."""

    kind: Literal["images", "table"]
    task: Task
    input_shape: list[int]
    classes: list[str] = []
    features: list[NumericColumn | CategoryColumn] = []
    targets: list[NumericColumn] = []
    # Of the training file, to settle what a later one leaves open.
    decimal: Decimal = "auto"
    num_columns: int = 0
    pixel_scale: PixelScale | None = None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        state["__dict__"].setdefault("pixel_scale", None)  # The first release's pickles lack it.
        super().__setstate__(state)

    def encode(
        self, frame: pd.DataFrame, decimal: Decimal = "point", notes: Counter[str] | None = None
    ) -> Tensor:
        """The model's inputs. `frame` has the features' names; `notes` counts what was mended."""
        notes = Counter() if notes is None else notes
        parts = [column.encode(frame[column.name], decimal, notes) for column in self.features]
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def target_scale(self) -> tuple[Tensor, Tensor]:
        """Each target's mean and std, in float64 so that a large offset keeps its digits."""
        scales = torch.tensor([(t.mean, t.std) for t in self.targets], dtype=torch.float64)
        return scales[:, 0], scales[:, 1]


def category_keys(cells: pd.Series, decimal: Decimal) -> pd.Series:
    """Each cell's category, whatever its case, spacing or way of writing a number; "" for a gap."""

    def key(cell: str | float) -> str:
        if isinstance(cell, str) and not looks_numeric(cell):
            return "" if cell.casefold() in MISSING_TEXT else name_key(cell)
        number = parse_number(cell, decimal) if isinstance(cell, str) else float(cell)
        if np.isnan(number) or abs(number) >= 1e15:
            return cell if isinstance(cell, str) else ""
        return f"{number:.15g}"

    return cells.map({cell: key(cell) for cell in cells.unique()}).astype(object)
