"""After training: how a run predicts, what it finds familiar, and its temperature or noise."""

import logging
from typing import Any

from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.likelihoods import ClassPrediction, NumericPrediction
from bayesnn.pipeline.held_out import Rows, held_out_rows, seen_and_unseen
from bayesnn.pipeline.run import VALUES_AT_ONCE, Run
from bayesnn.predicting.agreement import choose_method
from bayesnn.predicting.amount_tail import with_amount_tail
from bayesnn.predicting.calibrate import learn_familiar
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.novelty.widening import widening_factors
from bayesnn.predicting.sample import Sample
from bayesnn.sampling.calls import device_of

log = logging.getLogger(__name__)

_NUM_SAMPLES, _ROWS_TO_COMPARE_FOLDS = 40, 1000
_FEW_SAMPLES = 8
# The strengths of `TargetTransform.reverted` to try, and the share of squared error to be gained.
_REVERSIONS, _MIN_GAIN = (0.125, 0.25, 0.5, 1.0), 0.03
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
        if (target := fit.predictor.target) and target.chances:
            # Only now, so that wild draws have counted against their design.
            fit.predictor.target = target._replace(bounds_draws=True)
        if fit.spec.calibrate:
            fit.predictor.widens = True
            calibrate_run(fit, part)
            _fit_reversion(fit, part)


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


def _fit_reversion(run: Run, splits: Splits) -> None:
    """Whether a very large house is very dear, or an odd sale, only held-out rows can tell."""
    predictor, target = run.predictor, run.predictor.target
    if target is None or not (target.is_log or target.chances) or predictor.novelty is None:
        return
    rows = held_out_rows(run.spec, splits).last(_MAX_HELD_OUT)
    with seeded(run.spec.seed, device_of(predictor)):
        held_out: Any = rows.predictions(predictor, _FEW_SAMPLES, predictor.method)
        scores = predictor.for_new_groups().predict(rows.x, 1, method=predictor.method).novelty
    factors = widening_factors(scores.cpu(), predictor.novelty.widens_from.cpu())

    def error(reversion: float) -> float:
        means = target._replace(reversion=reversion).reverted(held_out, factors).mean
        errors = (means - run.in_user_units(rows.y)) / run.schema.target_scale()[1]
        return float(rows.importance.double() @ errors.square().mean(1))

    least, best = min((error(reversion), reversion) for reversion in _REVERSIONS)
    if least < (1 - _MIN_GAIN) * error(0):
        log.info("Held-out rows show that it overrates novel rows, so it predicts them lower.")
        predictor.target = target._replace(reversion=best)


def learn_novelty(run: Run, splits: Splits) -> None:
    with seeded(run.spec.seed, device_of(run.model)):
        seen, unseen = (_sample(run, rows) for rows in seen_and_unseen(run.spec, splits))
        learn_familiar(run.predictor, seen, unseen.inputs)


def _sample(run: Run, rows: Rows) -> Sample:
    return Sample(run.model, (rows.x, rows.y), len(rows.y))


def calibration_rows(run: Run, splits: Splits) -> Rows:
    """Held-out rows that are like those to be predicted, and few enough to hold their draws."""
    spec, schema = run.spec, run.schema
    rows = held_out_rows(spec, splits)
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
        calibration = with_amount_tail(calibration, held_out, y, weights)
    if calibration.noise_tail and rows.num_folds > 1:
        few = slice(-_ROWS_TO_COMPARE_FOLDS, None)
        with seeded(run.spec.seed, device_of(predictor)):
            fold_stds = rows.where(few).fold_stds(predictor, _NUM_SAMPLES)
        calibration = calibration.for_whole_mixture(held_out.take(few), y[few], fold_stds)
    predictor.calibration, prediction = calibration, calibration.on_numbers(held_out, components)
    return -(weights * prediction.log_prob(y).mean(1)).mean().item()


def fit_to_numbers(
    run: Run, rows: Rows, held_out: NumericPrediction, components: int
) -> Calibration:
    """The total and the noise, from the prediction of these rows by so many networks."""
    y, weights = run.in_user_units(rows.y), rows.importance / rows.importance.mean()
    likelihood, total = run.spec.output.likelihood, Calibration()
    # A validation set may lack the largest amounts, or be of another season. The centre of
    # Student's t is meant to ignore the outliers.
    if rows.num_folds > 1 and likelihood != "student-t":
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
