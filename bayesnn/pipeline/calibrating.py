"""After training: how a run predicts, what it finds familiar, and its temperature or noise."""

import logging
from typing import Any

from torch import Tensor

from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.evaluation.regression import crps
from bayesnn.likelihoods import ClassPrediction
from bayesnn.pipeline.held_out import Rows, has_validation, seen_and_unseen
from bayesnn.pipeline.run import VALUES_AT_ONCE, Run
from bayesnn.predicting.agreement import choose_method
from bayesnn.predicting.calibrate import learn_familiar
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.sample import Sample
from bayesnn.sampling.calls import device_of

log = logging.getLogger(__name__)

_NUM_SAMPLES = 40
# The rows that calibrate: as many as `VALUES_AT_ONCE` allows, within these.
_MIN_HELD_OUT, _MAX_HELD_OUT = 1000, 10_000


def make_ready(run: Run, splits: Splits) -> None:
    """The steps of `calibrate`, on a run's held-out rows or folds.

    Only a run whose spec says to calibrate has its predictions changed, or widened.
    """
    fits = list(run.with_splits(splits))
    _choose_one_method(fits)
    for fit, part in fits:
        learn_novelty(fit, part)
        if fit.spec.calibrate:
            fit.predictor.widens = True
            calibrate_run(fit, part)


def _choose_one_method(fits: list[tuple[Run, Splits]]) -> None:
    """One prediction holds rows of new and of known groups, so moments must suit both fits."""
    for fit, part in fits:
        with seeded(fit.spec.seed, device_of(fit.model)):
            note = choose_method(
                fit.predictor, _sample(fit, seen_and_unseen(fit.spec, part)[1]).inputs
            )
        if (method := fit.predictor.method) == "draws":
            break
    log.info(note)
    for fit, _ in fits:
        fit.predictor.method, fit.predictor.calibration_notes = method, [note]


def learn_novelty(run: Run, splits: Splits) -> None:
    with seeded(run.spec.seed, device_of(run.model)):
        seen, unseen = (_sample(run, rows) for rows in seen_and_unseen(run.spec, splits))
        learn_familiar(run.predictor, seen, unseen.inputs)


def _sample(run: Run, rows: Rows) -> Sample:
    return Sample(run.model, (rows.x, rows.y), len(rows.y))


def calibrate_run(run: Run, splits: Splits) -> tuple[Tensor, Tensor]:
    """Calibrate if the spec says so. Return each held-out row's weighted loss, and its group."""
    spec, schema, predictor = run.spec, run.schema, run.predictor
    rows = Rows.of(splits, "val") if has_validation(spec, splits) else Rows.in_folds(spec, splits)
    rows, predictor.calibration = rows.that_calibrate().balanced(), Calibration()
    components = len(predictor.members) // rows.num_folds
    draws = max(_NUM_SAMPLES if predictor.is_stochastic else 1, components)
    most = VALUES_AT_ONCE // (draws * len(schema.classes or schema.targets))
    rows = rows.last(min(max(most, _MIN_HELD_OUT), _MAX_HELD_OUT))
    with seeded(spec.seed, device_of(predictor)):
        held_out: Any = (
            rows.outputs(predictor, _NUM_SAMPLES)
            if schema.classes
            else rows.predictions(predictor, _NUM_SAMPLES, predictor.method)
        )
    y, weights = run.in_user_units(rows.y), rows.importance / rows.importance.mean()
    if schema.classes:
        if spec.calibrate:
            predictor.calibration = Calibration.fit_temperature(held_out, y, weights)
        logits = predictor.calibration.on_logits(held_out.split(1))
        return -weights * ClassPrediction.from_logits(logits).log_prob(y), rows.groups

    calibration = Calibration()
    if spec.calibrate and spec.output.likelihood != "poisson":  # Its mean sets its variance.
        has_tail = has_heavy_tails(run)
        has_floor = has_tail or run.info.noise == "input"
        calibration = Calibration.fit_noise(
            held_out, y, components, has_floor=has_floor, has_tail=has_tail, weights=weights
        )
        if has_tail and rows.num_folds > 1:
            calibration = calibration.for_whole_mixture(held_out, y, components)
    predictor.calibration, prediction = calibration, calibration.on_noise(held_out, components)
    if has_heavy_tails(run):  # The NLL would favour whichever design hits a few rows exactly.
        return weights * (crps(prediction, y) / schema.target_scale()[1]).mean(1), rows.groups
    return -weights * prediction.log_prob(y).mean(1), rows.groups


def has_heavy_tails(run: Run) -> bool:
    """The recipe for tables gives Gaussian noise heavy tails. Other likelihoods have their own."""
    spec = run.spec
    return spec.is_table_recipe and not run.schema.classes and spec.output.likelihood == "gaussian"
