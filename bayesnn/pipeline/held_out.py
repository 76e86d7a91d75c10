"""The rows that calibrate and score a candidate: the validation rows, or each fold in turn."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from bayesnn.data.holdout import strata
from bayesnn.data.splits import Splits
from bayesnn.groups.ids import balanced_rows, numbered
from bayesnn.likelihoods import Prediction
from bayesnn.pipeline.spec import RunSpec
from bayesnn.predicting.predictor import Predictor
from bayesnn.predicting.runner import PredictionMethod

T = TypeVar("T")
_USUAL_FOLDS = 5
# More rows hardly change a novelty score.
_MAX_SEEN, _SEEN_PER_CLASS, _MAX_UNSEEN = 4096, 10, 3000


def pools_validation(spec: RunSpec, splits: Splits) -> bool:
    """Whether the validation rows train too, and folds take their place.

    That is so in the recipe for tables, unless they are later rows, which test more than folds can.
    """
    # Format 1 saved no groups to fold by, so its groups that validate stay apart too.
    is_apart = splits.grouping.is_by_time or (splits.is_from_run and spec.data.split_by)
    return spec.is_table_recipe and not is_apart


def has_validation(spec: RunSpec, splits: Splits) -> bool:
    """Whether there are validation rows that no component trains on."""
    return len(splits.val[1]) > 0 and not pools_validation(spec, splits)


def as_evidence(importance: Tensor) -> Tensor:
    """The weights for the ELBO, which add up to Kish's effective number of rows.

    A row that counts for much is still one observation, and one that counts for nearly nothing
    must be nearly absent.
    """
    return importance * (importance.sum() / importance.square().sum())


class Rows(NamedTuple):
    """Rows in a random order of groups.

    Attributes:
        calibrates: whether each row is like those that will be predicted.
        importance: how much each row counts. Its mean is about 1, and without weights it is 1.
        num_folds: component i holds out fold i modulo this. With 1, all hold out every row.
    """

    num_folds: int
    x: Tensor
    y: Tensor
    folds: Tensor
    groups: Tensor
    calibrates: Tensor
    importance: Tensor

    @classmethod
    def of(cls, splits: Splits, *parts: str, num_folds: int = 1) -> "Rows":
        holdout, pairs = splits.holdout, [getattr(splits, part) for part in parts]
        x, y = map(torch.cat, zip(*pairs, strict=True)) if len(pairs) > 1 else pairs[0]
        positions = np.concatenate([getattr(holdout, part) for part in parts])
        groups = numbered(holdout.groups[positions])
        # Groups are dealt out class by class, so that every component learns a rare one, and
        # from the largest down, so that the folds are of one size.
        labels = y.numpy() if splits.schema.classes else np.zeros(len(y), int)
        turns = np.lexsort([-np.bincount(groups), strata(labels, groups)]).argsort()
        folds, calibrates = turns[groups] % num_folds, holdout.calibrates[positions]
        importance = torch.cat([splits.importance(part) for part in parts])
        fields = *map(torch.from_numpy, (folds, groups, calibrates)), importance
        return cls(num_folds, x, y, *fields)

    @classmethod
    def in_folds(cls, spec: RunSpec, splits: Splits) -> "Rows":
        """The rows that the recipe for tables trains on. As many components hold out each fold."""
        count = spec.method.num_members
        num_folds = count if count % _USUAL_FOLDS else _USUAL_FOLDS
        is_pooled = pools_validation(spec, splits) and len(splits.val[1])
        return cls.of(splits, "train", *(["val"] if is_pooled else []), num_folds=num_folds)

    def that_calibrate(self) -> "Rows":
        return self.where(self.calibrates) if self.calibrates.any() else self

    def balanced(self) -> "Rows":
        """With no group so large that it outweighs the others."""
        return self.where(torch.from_numpy(balanced_rows(self.groups.numpy())))

    def in_fold(self, fold: int) -> tuple["Rows", "Rows"]:
        """The rows outside a fold, and those in it."""
        return self.where(self.folds != fold), self.where(self.folds == fold)

    def last(self, count: int) -> "Rows":
        """A random sample. In format 1 the first rows are not random: they hold each class."""
        return self.where(slice(max(len(self.y) - count, 0), None))

    def weights(self, components: int) -> Tensor:
        """For each row and component, how much the component trains on it; 0 in its own fold."""
        trains = self.folds[:, None] != torch.arange(components) % self.num_folds
        is_even = bool((self.importance == 1).all())
        return trains if is_even else trains * as_evidence(self.importance)[:, None]

    def predictions(
        self, predictor: Predictor, num_samples: int, method: PredictionMethod
    ) -> Prediction:
        """Each row's prediction, from the components that held it out."""
        parts, order = self._by_fold(
            predictor, lambda part, x: part.predict(x, num_samples, method=method)
        )
        return Prediction.cat(parts).to("cpu").take(order)

    def outputs(self, predictor: Predictor, num_samples: int) -> Tensor:
        """The same for the outputs by the predictor's method, of shape (draws, rows, outputs)."""
        parts, order = self._by_fold(predictor, lambda part, x: part.outputs(x, num_samples))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)[:, order]

    def fold_stds(self, predictor: Predictor, num_samples: int) -> Tensor:
        """For each row, the std between the means of each fold's components."""
        means = []
        for fold in range(self.num_folds):
            components = predictor.for_new_groups(slice(fold, None, self.num_folds))
            prediction: Any = components.predict(self.x, num_samples, method=predictor.method)
            means.append(prediction.mean.cpu())
        return torch.stack(means).std(0)

    def _by_fold(
        self, predictor: Predictor, compute: Callable[[Predictor, Tensor], T]
    ) -> tuple[list[T], Tensor]:
        """The result for each fold, and the order that puts their rows back in place."""
        parts = []
        for fold in self.folds.unique().tolist():
            components = predictor.for_new_groups(slice(fold, None, self.num_folds))
            parts.append(compute(components, self.where(self.folds == fold).x))
        return parts, self.folds.argsort(stable=True).argsort()

    def where(self, chosen: Tensor | slice) -> "Rows":
        if isinstance(chosen, Tensor) and chosen.all():
            return self
        return Rows(self.num_folds, *(field[chosen] for field in self[1:]))


def held_out_rows(spec: RunSpec, splits: Splits) -> Rows:
    return Rows.of(splits, "val") if has_validation(spec, splits) else Rows.in_folds(spec, splits)


def seen_and_unseen(spec: RunSpec, splits: Splits) -> tuple[Rows, Rows]:
    """Rows to learn what is familiar from, and rows of other groups to try that on."""
    count = max(_MAX_SEEN, _SEEN_PER_CLASS * len(splits.schema.classes))
    if has_validation(spec, splits):
        seen, unseen = Rows.of(splits, "train").last(count), Rows.of(splits, "val")
    elif spec.is_table_recipe:
        seen, unseen = Rows.in_folds(spec, splits).last(2 * count).in_fold(0)
    else:
        seen, unseen = Rows.of(splits, "train", num_folds=_USUAL_FOLDS).last(2 * count).in_fold(0)
    return seen.last(count), unseen.that_calibrate().balanced().last(_MAX_UNSEEN)
