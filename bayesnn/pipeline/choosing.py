"""Choosing among trained candidates by held-out rows: the best one, or the best to mix."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bayesnn.convert.model import copy_of
from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.likelihoods import ClassPrediction
from bayesnn.pipeline.calibrating import calibrate_run, calibration_rows
from bayesnn.pipeline.held_out import Rows
from bayesnn.pipeline.run import Run
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.predictor import Predictor, join_members
from bayesnn.sampling.calls import device_of

log = logging.getLogger(__name__)

_NUM_SAMPLES = 8
# Each pick makes every prediction slower, so it must lower the loss by this share.
_MAX_PICKS, _MIN_GAIN = 5, 1e-3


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
    rows = calibration_rows(first, splits)
    outputs = {name: _held_out(run, rows) for name, run in runs.items()}
    measure, score = _scorer(first, rows)
    picks: list[str] = []
    best, least = picks, math.inf
    for _ in range(_MAX_PICKS):
        losses = {name: score(torch.stack([outputs[n] for n in (*picks, name)])) for name in runs}
        for name, loss in losses.items() if not picks else ():
            log.info("Held-out %s of %s: %.4f.", measure, name, loss)
        picks = [*picks, min(runs, key=losses.__getitem__)]
        if not best or losses[picks[-1]] < (1 - _MIN_GAIN) * least:
            best, least = picks, losses[picks[-1]]
    log.info("Mixing %s, for a held-out %s of %.4f.", ", ".join(best), measure, least)
    return [runs[name] for name in best]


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


def _held_out(run: Run, rows: Rows) -> Tensor:
    """Each row's log probabilities, or its means."""
    with seeded(run.spec.seed, device_of(run.model)):
        prediction: Any = rows.predictions(run.predictor, _NUM_SAMPLES, "draws")
    return prediction.log_probs if run.schema.classes else prediction.mean


def _scorer(run: Run, rows: Rows) -> tuple[str, Callable[[Tensor], float]]:
    """The loss's name, and its function of some designs' stacked outputs."""
    y, shares = run.in_user_units(rows.y), rows.importance.double() / rows.importance.sum()

    def nll(logits: Tensor) -> float:
        # An overconfident design is as good as any, once it has a temperature.
        logits = logits / Calibration.fit_temperature(logits, y, shares).temperature
        return float(-shares @ ClassPrediction.from_logits([logits]).log_prob(y).double())

    if run.schema.classes:
        return "NLL", nll
    # The mean is what users predict with. Student's t is for outliers, which squares would follow.
    name, power = ("MAE", 1) if run.spec.output.likelihood == "student-t" else ("RMSE", 2)

    def error(means: Tensor) -> float:
        errors = (means.mean(0) - y) / run.schema.target_scale()[1]
        return float(shares @ errors.abs().pow(power).mean(1)) ** (1 / power)

    return f"relative {name}", error
