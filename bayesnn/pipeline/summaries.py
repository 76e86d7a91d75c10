"""What a predictor must remember of its rows, so that it predicts without them."""

import numpy as np
from torch import Tensor

from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.evaluation.conformal import Conformal
from bayesnn.likelihoods import Prediction
from bayesnn.pipeline.held_out import Rows, pools_validation
from bayesnn.pipeline.run import VALUES_AT_ONCE, Run
from bayesnn.sampling.calls import device_of

# Conformal scores hold for the method and the draws that they were made with.
CONFORMAL_SAMPLES, CONFORMAL_SEED = 32, 0
_MAX_ROWS, _MIN_ROWS, _MIN_GROUPS = 5000, 1000, 100


def summarise(run: Run, splits: Splits) -> None:
    """Score the test rows, which played no part in fitting, by the run's own method."""
    for fit, part in run.with_splits(splits):
        x, y = (tensor[: _num_rows(fit, CONFORMAL_SAMPLES)] for tensor in part.test)
        prediction = fit.for_new_groups().predict(
            x, CONFORMAL_SAMPLES, method=fit.predictor.method, seed=CONFORMAL_SEED
        )
        groups = part.groups("test")
        fit.predictor.conformal = Conformal(prediction, fit.in_user_units(y), groups[: len(y)])
        # A bound from the few groups of a test set would be right only on average over test sets.
        has_few_groups = len(np.unique(groups)) < min(_MIN_GROUPS, len(groups))
        if has_few_groups and pools_validation(fit.spec, part):
            fit.predictor.conformal.add(*_out_of_fold(fit, part, CONFORMAL_SAMPLES))


def score_out_of_fold(run: Run, splits: Splits, num_samples: int) -> None:
    """Conformal scores for the recipe for tables, where no row is held out to test."""
    for fit, part in run.with_splits(splits):
        fit.predictor.conformal = Conformal(*_out_of_fold(fit, part, num_samples))


def _out_of_fold(run: Run, splits: Splits, num_samples: int) -> tuple[Prediction, Tensor, Tensor]:
    """The prediction, the targets and the groups."""
    rows = Rows.in_folds(run.spec, splits).that_calibrate().last(_num_rows(run, num_samples))
    with seeded(run.spec.seed, device_of(run.model)):
        prediction = rows.predictions(run.predictor, num_samples, run.predictor.method)
    return prediction, run.in_user_units(rows.y), rows.groups


def _num_rows(run: Run, num_samples: int) -> int:
    return min(_MAX_ROWS, max(VALUES_AT_ONCE // run.values_per_row(num_samples), _MIN_ROWS))
