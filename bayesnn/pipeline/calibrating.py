"""After training: how a run predicts, what it finds familiar, and its temperature or noise."""

import logging
from typing import Any

from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.likelihoods import ClassPrediction, NumericPrediction
from bayesnn.pipeline.held_out import Rows, has_validation, seen_and_unseen
from bayesnn.pipeline.run import VALUES_AT_ONCE, Run
from bayesnn.predicting.agreement import choose_method
from bayesnn.predicting.calibrate import learn_familiar
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.sample import Sample
from bayesnn.sampling.calls import device_of

log = logging.getLogger(__name__)

_NUM_SAMPLES, _SPREAD_ROWS = 40, 1000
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


def calibration_rows(run: Run, splits: Splits) -> Rows:
    """Held-out rows that are like those to be predicted, and few enough to hold their draws."""
    spec, schema = run.spec, run.schema
    rows = Rows.of(splits, "val") if has_validation(spec, splits) else Rows.in_folds(spec, splits)
    components = len(run.predictor.members) // rows.num_folds
    draws = max(_NUM_SAMPLES if run.predictor.is_stochastic else 1, components)
    most = VALUES_AT_ONCE // (draws * len(schema.classes or schema.targets))
    return rows.that_calibrate().balanced().last(min(max(most, _MIN_HELD_OUT), _MAX_HELD_OUT))


def calibrate_run(run: Run, splits: Splits) -> float:
    """Calibrate if the spec says so, and return the held-out rows' mean NLL."""
    predictor, rows = run.predictor, calibration_rows(run, splits)
    predictor.calibration = Calibration()
    y, weights = run.in_user_units(rows.y), rows.importance / rows.importance.mean()
    with seeded(run.spec.seed, device_of(predictor)):
        held_out: Any = (
            rows.outputs(predictor, _NUM_SAMPLES)
            if run.schema.classes
            else rows.predictions(predictor, _NUM_SAMPLES, predictor.method)
        )
    if run.schema.classes:
        if run.spec.calibrate:
            predictor.calibration = Calibration.fit_temperature(held_out, y, weights)
        logits = predictor.calibration.on_logits(held_out.split(1))
        return -(weights * ClassPrediction.from_logits(logits).log_prob(y)).mean().item()
    components = len(predictor.members) // rows.num_folds
    calibration = Calibration()
    if run.spec.calibrate:
        calibration = fit_to_numbers(run, rows, held_out, components)
    if calibration.noise_tail and rows.num_folds > 1:
        few = slice(-_SPREAD_ROWS, None)
        with seeded(run.spec.seed, device_of(predictor)):
            spreads = rows.where(few).spreads(predictor, _NUM_SAMPLES)
        calibration = calibration.for_whole_mixture(held_out.take(few), y[few], spreads)
    predictor.calibration, prediction = calibration, calibration.on_numbers(held_out, components)
    return -(weights * prediction.log_prob(y).mean(1)).mean().item()


def fit_to_numbers(
    run: Run, rows: Rows, held_out: NumericPrediction, components: int
) -> Calibration:
    """The total and the noise, from the prediction of these rows by so many networks."""
    y, weights = run.in_user_units(rows.y), rows.importance / rows.importance.mean()
    likelihood, total = run.spec.output.likelihood, Calibration()
    if likelihood != "student-t":  # Its centre is meant to ignore the outliers.
        total = Calibration.fit_total(held_out, y, weights, rows.groups)
        held_out = total.on_numbers(held_out)
    if likelihood == "poisson":  # Its mean sets its variance.
        return total
    # The recipe for tables gives Gaussian noise heavy tails. Other likelihoods have their own.
    has_tail = run.spec.is_table_recipe and likelihood == "gaussian"
    has_floor = has_tail or run.info.noise == "input"
    noise = Calibration.fit_noise(
        held_out, y, components, has_floor=has_floor, has_tail=has_tail, weights=weights
    )
    return noise._replace(mean_correction=total.mean_correction)
