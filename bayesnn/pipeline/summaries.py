"""What a fitted model must remember of its rows, so that it predicts without them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.evaluation.conformal import Conformal
from bayesnn.groups.ids import first_rows
from bayesnn.pipeline.fitted import VALUES_AT_ONCE, FittedModel
from bayesnn.pipeline.table.folds import Rows, pools_validation, predict_out_of_fold
from bayesnn.pipeline.unusual import UnusualPhotos
from bayesnn.sampling.calls import device_of

# Conformal scores hold for the draws that they were made with.
CONFORMAL_SAMPLES, CONFORMAL_SEED = 32, 0
_MOST_ROWS, _FEWEST_ROWS, _FEWEST_GROUPS = 5000, 1000, 100


def summarise(fitted: FittedModel, splits: Splits) -> None:
    """Score the test rows, which played no part in fitting, and learn what a usual photo is."""
    for model, part in fitted.with_splits(splits):
        x, y = (tensor[: _num_rows(model, CONFORMAL_SAMPLES)] for tensor in part.test)
        with seeded(CONFORMAL_SEED, device_of(model.members[0])):
            prediction = model.alone().predict(x, CONFORMAL_SAMPLES)
        model.conformal = Conformal(
            prediction, model.in_user_units(y), part.groups("test")[: len(y)]
        )
        # A bound from the few groups of a test set would be right only on average over test sets.
        num_groups = len(np.unique(part.groups("test")))
        if num_groups < min(_FEWEST_GROUPS, len(part.test[1])) and pools_validation(
            model.config, part
        ):
            model.conformal.add(*_out_of_fold(model, part, CONFORMAL_SAMPLES))
    if fitted.schema.backbone:
        fitted.unusual = unusual_photos(fitted, splits)


def score_out_of_fold(fitted: FittedModel, splits: Splits, num_samples: int) -> None:
    """Conformal scores for the recipe for tables, where no row is held out to test."""
    for model, part in fitted.with_splits(splits):
        model.conformal = Conformal(*_out_of_fold(model, part, num_samples))


def unusual_photos(fitted: FittedModel, splits: Splits) -> UnusualPhotos:
    x, y = splits.train
    train, val = (first_rows(splits.groups(part)) for part in ("train", "val"))
    labels = y if fitted.schema.classes else torch.zeros(len(y), dtype=torch.long)
    val = val if fitted.method.is_bayesian else np.zeros(0, int)
    return UnusualPhotos.of(x[train], labels[train], splits.val[0][val], fitted.epistemic)


def _out_of_fold(
    fitted: FittedModel, splits: Splits, num_samples: int
) -> tuple[Any, Tensor, Tensor]:
    """The prediction, the targets and the groups."""
    rows = Rows.that_train(fitted.config, splits).that_calibrate()
    rows = rows.last(_num_rows(fitted, num_samples))
    with seeded(fitted.config.seed, device_of(fitted.members[0])):
        prediction = predict_out_of_fold(fitted, rows, num_samples)
    return prediction, fitted.in_user_units(rows.y), rows.groups


def _num_rows(fitted: FittedModel, num_samples: int) -> int:
    return min(_MOST_ROWS, max(VALUES_AT_ONCE // fitted.values_per_row(num_samples), _FEWEST_ROWS))
