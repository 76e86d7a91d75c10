"""Which rows each component of a table's mixture holds out, and what it predicts for them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import FittedModel
from bayesnn.pipeline.splits import Splits

_USUAL_FOLDS = 5


def num_folds(config: RunConfig) -> int:
    """Every fold is held out by as many components."""
    return config.components if config.components % _USUAL_FOLDS else _USUAL_FOLDS


def pools_validation(config: RunConfig) -> bool:
    """Whether the validation rows train too. Later rows, or other groups, test more than folds."""
    return config.model == "table" and not config.split_by


class Rows(NamedTuple):
    """Rows in a random order, with the fold of each."""

    x: Tensor
    y: Tensor
    folds: Tensor

    @classmethod
    def that_train(cls, config: RunConfig, splits: Splits) -> "Rows":
        x, y = splits.train
        if pools_validation(config) and len(splits.val[1]):
            x, y = map(torch.cat, zip(splits.train, splits.val, strict=True))
        # Dealt out class by class, so that every component learns a rare one.
        turns = y.argsort(stable=True).argsort() if splits.schema.classes else torch.arange(len(y))
        return cls(x, y, turns % num_folds(config))

    def last(self, count: int) -> "Rows":
        """A random sample. The first rows are none: they hold one of each class."""
        return Rows(*(field[max(len(field) - count, 0) :] for field in self))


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
        yield dataclasses.replace(fitted, config=config, members=members), rows.folds == fold
