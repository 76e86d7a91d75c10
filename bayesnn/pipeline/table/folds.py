"""Which rows each component of a table's mixture holds out, and what it predicts for them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnn.data.holdout import strata
from bayesnn.data.splits import Splits
from bayesnn.groups.ids import balanced_rows, numbered
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import FittedModel

_USUAL_FOLDS = 5


def num_folds(config: RunConfig) -> int:
    """Every fold is held out by as many components."""
    return config.components if config.components % _USUAL_FOLDS else _USUAL_FOLDS


def pools_validation(config: RunConfig, splits: Splits) -> bool:
    """Whether the validation rows train too. Later rows test more than folds can."""
    # Format 1 saved no groups to fold by, so it kept the groups that validate apart too.
    is_apart = splits.grouping.is_by_time or (splits.is_from_run and config.split_by)
    return config.model == "table" and not is_apart


class Rows(NamedTuple):
    """Rows in a random order of groups, with the fold of each, and whether it may calibrate."""

    x: Tensor
    y: Tensor
    folds: Tensor
    groups: Tensor
    calibrates: Tensor

    @classmethod
    def of(cls, config: RunConfig, splits: Splits, *parts: str) -> "Rows":
        holdout, pairs = splits.holdout, [getattr(splits, part) for part in parts]
        x, y = map(torch.cat, zip(*pairs, strict=True)) if len(pairs) > 1 else pairs[0]
        positions = np.concatenate([getattr(holdout, part) for part in parts])
        groups = numbered(holdout.groups[positions])
        # Groups are dealt out class by class, so that every component learns a rare one, and
        # from the largest down, so that the folds are of one size.
        labels = y.numpy() if splits.schema.classes else np.zeros(len(y), int)
        turns = np.lexsort([-np.bincount(groups), strata(labels, groups)]).argsort()
        fields = turns[groups] % num_folds(config), groups, holdout.calibrates[positions]
        return cls(x, y, *map(torch.from_numpy, fields))

    @classmethod
    def that_train(cls, config: RunConfig, splits: Splits) -> "Rows":
        if pools_validation(config, splits) and len(splits.val[1]):
            return cls.of(config, splits, "train", "val")
        return cls.of(config, splits, "train")

    def that_calibrate(self) -> "Rows":
        return self.where(self.calibrates)

    def balanced(self) -> "Rows":
        return self.where(torch.from_numpy(balanced_rows(self.groups.numpy())))

    def last(self, count: int) -> "Rows":
        """A random sample. In a run of format 1, the first rows are one of each class."""
        return self.where(slice(max(len(self.y) - count, 0), None))

    def where(self, chosen: Tensor | slice) -> "Rows":
        is_all = isinstance(chosen, Tensor) and bool(chosen.all())
        return self if is_all else Rows(*(field[chosen] for field in self))


def out_of_fold(
    fitted: FittedModel, rows: Rows, compute: Callable[[FittedModel, Tensor], Any], dim: int = 1
) -> list[Tensor]:
    """The tensors that `compute(model, x)` gives, each row's from the components that held it out.

    `dim` is their dimension of rows.
    """
    parts = [compute(own, rows.x[chosen]) for own, chosen in _by_fold(fitted, rows)]
    order = rows.folds.argsort(stable=True).argsort()
    return [torch.cat(field, dim).index_select(dim, order) for field in zip(*parts, strict=True)]


def predict_out_of_fold(fitted: FittedModel, rows: Rows, num_samples: int) -> Any:
    dim = 0 if fitted.schema.classes else 1
    fields = out_of_fold(fitted, rows, lambda own, x: own.predict(x, num_samples), dim)
    return fitted.prediction_type(*fields)


def _by_fold(fitted: FittedModel, rows: Rows) -> Iterator[tuple[FittedModel, Tensor]]:
    for fold in rows.folds.unique().tolist():
        members = fitted.members[fold :: num_folds(fitted.config)]
        config = fitted.config.model_copy(update={"components": len(members)})
        yield (
            dataclasses.replace(fitted.alone(), config=config, members=members),
            rows.folds == fold,
        )
