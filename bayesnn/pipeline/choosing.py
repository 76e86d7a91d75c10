"""Choosing among trained candidates by held-out rows: the best one, or the best to mix."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from bayesnn.convert.model import copy_of
from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.likelihoods import ClassPrediction, Prediction
from bayesnn.pipeline.calibrating import calibrate_run, calibration_rows, fit_to_numbers
from bayesnn.pipeline.held_out import Rows
from bayesnn.pipeline.run import Run
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.predictor import Predictor, join_members
from bayesnn.sampling.calls import device_of

log = logging.getLogger(__name__)

_NUM_SAMPLES, _MAX_ROWS = 4, 8000
# More would slow every prediction and gain little. The fits for new and for known groups fill one
# prediction, so they need equally many.
_NUM_PICKS = 4
_RMSE_WEIGHT = 5


def best_alone(runs: Iterable[tuple[str, Run]], splits: Splits) -> Run:
    """The one with the least NLL after calibration. Only it and one other are held at a time."""

    def nll(named: tuple[str, Run]) -> float:
        loss = calibrate_run(named[1], splits)
        log.info("Held-out NLL of %s: %.4f.", named[0], loss)
        return loss

    name, best = min(runs, key=nll)
    log.info("Keeping %s.", name)
    return best


def best_together(runs: Mapping[str, Run], splits: Splits) -> list[Run]:
    """Forward selection (Caruana et al. 2004). A design that is picked twice counts twice."""
    first = next(iter(runs.values()))
    rows = calibration_rows(first, splits).last(_MAX_ROWS)
    outputs = {name: _held_out(run, rows) for name, run in runs.items()}
    picks: list[str] = []
    for _ in range(_NUM_PICKS):
        losses = {name: _loss(first, rows, [outputs[n] for n in (*picks, name)]) for name in runs}
        for name, loss in losses.items() if not picks else ():
            log.info("Held-out loss of %s: %.4f.", name, loss)
        picks.append(min(runs, key=losses.__getitem__))
    log.info("Mixing %s, for a held-out loss of %.4f.", ", ".join(picks), losses[picks[-1]])
    return [runs[name] for name in picks]


def mixed(runs: Sequence[Run]) -> Run:
    """One run with all their networks, and with the first one's history."""
    first, *others = runs
    if not others:
        return first
    members = [member for run in runs for member in copy_of(run.predictor).members]
    predictor = Predictor.of(*join_members(members))
    predictor.target = first.predictor.target
    designs = [design for run in runs for design in run.info.designs]
    info = first.info.model_copy(update={"designs": designs})
    return Run(first.spec, info, predictor, first.history)


def _held_out(run: Run, rows: Rows) -> Prediction:
    with seeded(run.spec.seed, device_of(run.model)):
        return rows.predictions(run.predictor, _NUM_SAMPLES, "draws")


def _loss(run: Run, rows: Rows, parts: Sequence[Any]) -> float:
    """The NLL of the calibrated mixture, and for numbers a multiple of the log of its RMSE.

    By the NLL alone, a design that hits most rows exactly would win, however badly it missed the
    rest. By the RMSE alone, two poor designs whose errors cancel would.
    """
    y, shares = run.in_user_units(rows.y), rows.importance.double() / rows.importance.sum()
    if run.schema.classes:
        logits = torch.stack([part.log_probs for part in parts])
        logits = logits / Calibration.fit_temperature(logits, y, shares).temperature
        return float(-shares @ ClassPrediction.from_logits([logits]).log_prob(y).double())
    pooled = Prediction.pool(parts)
    pooled = fit_to_numbers(run, rows, pooled, len(parts)).on_numbers(pooled, len(parts))
    loss = -shares @ pooled.log_prob(y)
    if run.spec.output.likelihood != "student-t":  # It is for outliers, which squares would follow.
        errors = (pooled.mean - y) / run.schema.target_scale()[1]
        loss += _RMSE_WEIGHT * (shares @ errors.square()).log() / 2
    return float(loss.mean().nan_to_num(math.inf))
