"""The training, validation and test tensors, and the record of which rows went where."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from bayesnn.data.holdout import Holdout
from bayesnn.data.schema import Schema
from bayesnn.data.source import Source
from bayesnn.records import VersionedRecord

Pair = tuple[Tensor, Tensor]


class Grouping(VersionedRecord):
    """How the rows were held out.

    Attributes:
        note: the groups that were found, in words.
        key: the columns that identify a group, if known groups get a separate fit.
        id_column: the one among them that is a mere ID. The fit for new groups does not see it.
        is_by_time: whether the latest rows were held out.
    """

    note: str = ""
    key: list[str] = Field(default_factory=list)
    id_column: str | None = None
    is_by_time: bool = False


class Layout(NamedTuple):
    """What is needed to split the same rows again. `known` is the holdout for known groups."""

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
        known: a second split, for new rows of known groups. This one is then for new groups.
        is_from_run: whether the tensors were read from a run of format 1, which stored them.
        weights: how much each row counts, in the holdout's positions; None if all count alike.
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
    weights: np.ndarray | None = None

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

    def importance(self, part: str) -> Tensor:
        """How much each row of a part counts. Over all the parts, the mean is 1."""
        rows = getattr(self.holdout, part)
        weights = np.ones(len(rows), np.float32) if self.weights is None else self.weights[rows]
        return torch.from_numpy(weights)


def input_positions(schema: Schema, names: Sequence[str]) -> list[int]:
    """Which of the model's inputs encode these columns of a table."""
    owners = [column.name for column in schema.features for _ in range(column.width)]
    return [position for position, name in enumerate(owners) if name in names]
