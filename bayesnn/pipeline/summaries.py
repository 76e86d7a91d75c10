"""What a predictor must remember of its rows, so that it predicts without them."""

import numpy as np
import torch
from torch import Tensor

from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.evaluation.conformal import Conformal
from bayesnn.groups.ids import ranks_within
from bayesnn.likelihoods import Prediction
from bayesnn.pipeline.held_out import Rows, pools_validation
from bayesnn.pipeline.run import VALUES_AT_ONCE, Run
from bayesnn.sampling.calls import device_of

# Conformal scores hold for the method and the draws that they were made with.
CONFORMAL_SAMPLES, CONFORMAL_SEED = 32, 0
_MAX_ROWS, _MIN_ROWS, _MIN_GROUPS = 5000, 1000, 100
# A conformal level of 0.99 needs the first many rows of a class, and 0.95 the second.
_ROWS_PER_CLASS, _MIN_GROUPS_PER_CLASS = 99, 19


def summarise(run: Run, splits: Splits) -> None:
    """Score the test rows, which played no part in fitting, by the run's own method."""
    for fit, part in run.with_splits(splits):
        test = Rows.of(part, "test")
        rows = test.where(_sample(fit, test.y, CONFORMAL_SAMPLES))
        prediction = fit.for_new_groups().predict(
            rows.x, CONFORMAL_SAMPLES, method=fit.predictor.method, seed=CONFORMAL_SEED
        )
        fit.predictor.conformal = Conformal(prediction, fit.in_user_units(rows.y), rows.groups)
        if pools_validation(fit.spec, part) and len((more := _lacking(fit, part, test)).y):
            fit.predictor.conformal.add(*_out_of_fold(fit, more, CONFORMAL_SAMPLES))


def score_out_of_fold(run: Run, splits: Splits, num_samples: int) -> None:
    """Conformal scores for the recipe for tables, where no row is held out to test."""
    for fit, part in run.with_splits(splits):
        rows = Rows.in_folds(fit.spec, part).that_calibrate()
        fit.predictor.conformal = Conformal(*_out_of_fold(fit, rows, num_samples))


def _lacking(run: Run, splits: Splits, test: Rows) -> Rows:
    """The training rows that make up for too few test groups, in all or of a class."""
    rows = Rows.in_folds(run.spec, splits).that_calibrate()
    # A bound from the few groups of a test set would be right only on average over test sets.
    if len(test.groups.unique()) < min(_MIN_GROUPS, len(test.groups)):
        return rows
    if not run.schema.classes:
        return rows.last(0)
    labels = torch.stack([test.y, test.groups]).unique(dim=1)[0]
    is_rare = labels.bincount(minlength=len(run.schema.classes)) < _MIN_GROUPS_PER_CLASS
    return rows.where(is_rare[rows.y])


def _out_of_fold(run: Run, rows: Rows, num_samples: int) -> tuple[Prediction, Tensor, Tensor]:
    """The prediction, the targets and the groups."""
    # Take the last rows. In format 1 the first are not random, as they hold one of each class.
    rows = rows.where(_sample(run, rows.y.flip(0), num_samples).flip(0))
    with seeded(run.spec.seed, device_of(run.model)):
        prediction = rows.predictions(run.predictor, num_samples, run.predictor.method)
    return prediction, run.in_user_units(rows.y), rows.groups


def _sample(run: Run, y: Tensor, num_samples: int) -> Tensor:
    """A mask of the first rows, and of more of any class that is rare among those."""
    count = min(_MAX_ROWS, max(VALUES_AT_ONCE // run.values_per_row(num_samples), _MIN_ROWS))
    is_chosen = np.arange(len(y)) < count
    if 0 < len(run.schema.classes) * _ROWS_PER_CLASS <= count:
        is_chosen |= ranks_within(y.numpy()) < _ROWS_PER_CLASS
    return torch.from_numpy(is_chosen)
