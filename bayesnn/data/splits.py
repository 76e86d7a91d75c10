"""The user's rows as tensors that train, validate and test, with the schema that encodes them."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from bayesnn.data.holdout import Holdout
from bayesnn.data.schema import Schema
from bayesnn.data.source import Source
from bayesnn.data.tables.columns import fit_scale
from bayesnn.data.targets import Targets
from bayesnn.records import VersionedRecord

if TYPE_CHECKING:
    from bayesnn.groups.finding import Groups

log = logging.getLogger(__name__)

Pair = tuple[Tensor, Tensor]


class Grouping(VersionedRecord):
    """How the rows were held out.

    Attributes:
        note: the groups that were found, in words.
        key: the columns that tell a known group, if those have networks of their own.
        id_column: one of them that only names the group, and so is no input for a new one.
        is_by_time: whether the latest rows were held out.
    """

    note: str = ""
    key: list[str] = Field(default_factory=list)
    id_column: str | None = None
    is_by_time: bool = False


class Layout(NamedTuple):
    """All that makes the same splits again from the same rows. `known` is for known groups."""

    grouping: Grouping
    holdout: Holdout
    known: Holdout | None = None


@dataclass
class Splits:
    """The encoded inputs and targets of the training, validation and test rows.

    Attributes:
        test_names: each test row's line, or its file.
        picture: gives a test image by its position, if the inputs are only its features.
        layout: where the rows came from. Without one, they are all independent.
        known: the splits for rows of known groups, where these are for new groups.
        is_from_run: whether they were saved in a run, as format 1 did.
    """

    name: str
    schema: Schema
    train: Pair
    val: Pair
    test: Pair
    test_names: Sequence[str] = ()
    picture: Callable[[int], Tensor | None] | None = None
    layout: Layout | None = None
    known: "Splits | None" = None
    source: Source | None = None
    is_from_run: bool = False

    @property
    def holdout(self) -> Holdout:
        if self.layout is not None:
            return self.layout.holdout
        return Holdout.in_order(*(len(y) for _, y in (self.train, self.val, self.test)))

    @property
    def grouping(self) -> Grouping:
        return self.layout.grouping if self.layout else Grouping()

    def groups(self, part: str) -> np.ndarray:
        """The group of each row of "train", "val" or "test"."""
        holdout = self.holdout
        return holdout.groups[getattr(holdout, part)]


def assembled(name: str, schema: Schema, x: Tensor, targets: Targets, layout: Layout) -> Splits:
    """`x` has a row for each target."""
    y = torch.tensor(targets.values.to_numpy())
    if schema.classes:
        y = y[:, 0].long()
    else:
        mean, std = schema.target_scale()
        y = ((y - mean) / std).float()

    def of(layout: Layout) -> Splits:
        train, val, test = ((x[rows], y[rows]) for rows in layout.holdout[:3])
        names = list(map(str, targets.values.index[layout.holdout.test]))
        return Splits(name, schema, train, val, test, names, layout=layout)

    splits = of(layout)
    if layout.known is None:
        return splits
    hidden = input_positions(schema, [layout.grouping.id_column or ""])
    for inputs, _ in splits.train, splits.val, splits.test:
        inputs[:, hidden] = 0  # As a new group's ID sets none of its columns.
    return dataclasses.replace(splits, known=of(Layout(layout.grouping, layout.known)))


def fit_targets(schema: Schema, targets: Targets, rows: np.ndarray) -> None:
    """Give the schema the classes, or the targets' scales in these rows."""
    numbers = pd.DataFrame() if targets.classes else targets.values.iloc[rows]
    schema.classes = targets.classes
    schema.targets = [fit_scale(str(name), values) for name, values in numbers.items()]


def labels_of(targets: Targets) -> np.ndarray:
    """Each row's class. Numbers are all of one."""
    values = targets.values.to_numpy()
    return values[:, 0].astype(int) if targets.classes else np.zeros(len(values), int)


def input_positions(schema: Schema, names: Sequence[str]) -> list[int]:
    """Which of the model's inputs encode these columns of a table."""
    owners = [column.name for column in schema.features for _ in range(column.width)]
    return [position for position, name in enumerate(owners) if name in names]


@contextlib.contextmanager
def without_notes() -> Iterator[None]:
    package = logging.getLogger("bayesnn")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)


def logged_grouping(groups: "Groups") -> Grouping:
    if note := groups.describe():
        log.info("%s Each is held out whole.", note)
    return Grouping(note=note)
