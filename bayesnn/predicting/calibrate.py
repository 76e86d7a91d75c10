"""`calibrate`: from a trained model and held-out rows to a `Predictor` that is ready to use."""

import logging
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.convert.model import copy_of, require_convertible
from bayesnn.errors import ConvergenceWarning, InputError
from bayesnn.likelihoods import (
    AmountPrediction,
    BernoulliLikelihood,
    CategoricalLikelihood,
    CountPrediction,
    HeteroscedasticGaussianLikelihood,
    Likelihood,
    LikelihoodLike,
    NumericPrediction,
    PoissonLikelihood,
    StudentTLikelihood,
)
from bayesnn.likelihoods.implied import implied_likelihood
from bayesnn.likelihoods.pairing import resolve_likelihood
from bayesnn.outliers import without_outliers
from bayesnn.posteriors import named_posteriors
from bayesnn.predicting.agreement import choose_method
from bayesnn.predicting.amount_tail import with_amount_tail
from bayesnn.predicting.batches import Batch, Data
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.input_form import InputForm
from bayesnn.predicting.novelty import Novelty, widened
from bayesnn.predicting.predictor import Predictor, refuse_second_likelihood
from bayesnn.predicting.sample import Preview, Sample
from bayesnn.predicting.scored_rows import class_rows, number_rows
from bayesnn.predicting.width import warn_if_never_fitted
from bayesnn.sampling.calls import Inputs, device_of
from bayesnn.sampling.evaluating import seeded_generators

log = logging.getLogger(__name__)

# More rows than these hardly change a temperature, a noise or a covariance.
_MAX_VAL_ROWS = 5000
_TRAIN_ROWS, _ROWS_PER_OUTPUT, _MAX_TRAIN_ROWS = 4096, 10, 10_000
_MAX_ERROR_IN_STDS = 2
_MAX_HELD_BYTES = 2**28  # Larger draws are made again in each call, from a fixed seed.


@torch.inference_mode(False)
def calibrate(
    model: nn.Module,
    val_data: Data,
    likelihood: LikelihoodLike | None = None,
    *,
    train_data: Data | None = None,
) -> Predictor:
    """Fit a trained model's confidence to its errors on held-out data.

    It fits a temperature for classes, or the noise's scale for numbers. The result predicts by
    moments if they agree with draws on `val_data`, and else by fixed draws. Print it to see which.

    Args:
        model: a plain, mean-field or Laplace model, a `Mixture` or a `Predictor`. It is copied.
        val_data: examples that it was not trained on: an (x, y) pair, a `Dataset` or a loader.
        likelihood: by default the one that trained it, or else the one that the targets imply.
        train_data: examples that it was trained on, in the same form. With them, predictions have
            `novelty` and `unusual`, and get wider away from the data.

    Returns:
        A `Predictor`, on the model's device.
    """
    require_convertible(model, "calibrate")
    if val_data is train_data:
        raise InputError("val_data is the training data; give rows that the model has not seen")
    form = model.input_form if isinstance(model, Predictor) else None
    network = model.model if isinstance(model, Predictor) else model
    if form := form or InputForm.of(train_data, network) or InputForm.of(val_data, network):
        val_data, train_data = (
            form.prepared_data(each, network) for each in (val_data, train_data)
        )
    if isinstance(model, Predictor):
        refuse_second_likelihood(likelihood)
        if model.known is not None:
            raise InputError(
                "this predictor has one calibration for known groups and one for new ones; give "
                "predictor.known or predictor.for_new_groups(), whichever val_data is of"
            )
        predictor = copy_of(model)
        predictor.conformal = None  # Its scores were of the earlier calibration.
    else:
        warn_if_never_fitted(model, stacklevel=3)
        if likelihood is None:
            preview = Preview.of(model, val_data)
            likelihood = implied_likelihood(model, preview.batches[0][0], preview.targets)
        both: Any = nn.ModuleList([model, resolve_likelihood(model, likelihood)])
        # Frozen, a noise that was never trained counts as set. The residuals will give its size.
        predictor = Predictor.of(*copy_of(both).requires_grad_(False))
    if form is not None:
        predictor.input_form = form
    calibrate_(predictor, val_data, train_data)
    return predictor


def calibrate_(predictor: Predictor, val_data: Data, train_data: Data | None = None) -> None:
    """`calibrate` in place. The targets are in the user's units."""
    model, likelihood = predictor.members[0]
    with seeded_generators(0, device_of(model)):
        val = Sample(model, val_data, _MAX_VAL_ROWS, likelihood)
        notes = [choose_method(predictor, val.inputs)]
        if train_data is not None:
            learn_familiar(predictor, Sample(model, train_data, _rows_to_read(model)), val.inputs)
            predictor.widens = True
        predictor.requires_grad_(False)
        num_bytes = sum(q.mean.nbytes for _, q in named_posteriors(model)) * predictor.num_samples
        if 0 < num_bytes <= _MAX_HELD_BYTES:
            predictor.fix()
        predictor.calibration = Calibration()
        notes.append(_fit_calibration(predictor, likelihood, val))
    if predictor.novelty is None:
        cause = (
            "no train_data was given"
            if train_data is None
            else "it has too few rows or no layer to read"
        )
        notes.append(f"It has no novelty score, as {cause}.")
    for note in notes:
        log.info(note)
    predictor.calibration_notes = notes


def learn_familiar(predictor: Predictor, train: Iterable[Batch], val: Iterable[Inputs]) -> None:
    """Give it a novelty score, from the pass of its present method. Both are read repeatedly."""
    predictor.novelty_method = predictor.method
    has_classes = predictor.members[0].likelihood.takes_logits
    with torch.no_grad():
        predictor.novelty = Novelty.fit(
            predictor.model, predictor.runner.run_for_novelty, train, val, has_classes=has_classes
        )


def _rows_to_read(model: nn.Module) -> int:
    """Enough training rows for each class, of which the last layer has an output each."""
    sizes = [len(parameter) for parameter in model.parameters() if parameter.ndim > 1]
    return min(max(_TRAIN_ROWS, _ROWS_PER_OUTPUT * sum(sizes[-1:])), _MAX_TRAIN_ROWS)


def _fit_calibration(predictor: Predictor, likelihood: Likelihood, val: Sample) -> str:
    """Set it, and say what it is."""
    if likelihood.takes_logits and isinstance(
        likelihood, CategoricalLikelihood | BernoulliLikelihood
    ):
        predictor.calibration = Calibration.fit_temperature(*class_rows(predictor, likelihood, val))
        return f"Validation rows chose a temperature of {predictor.calibration.temperature:.2f}."
    first = predictor.predict(next(iter(val.inputs)), batch_size=None)
    if not isinstance(first, NumericPrediction) or isinstance(likelihood, PoissonLikelihood):
        return "Its likelihood has no temperature or noise to calibrate."
    # The widening comes after the calibration, and widens its floor too.
    widens, predictor.widens = predictor.widens, False
    rows, targets, weights = number_rows(predictor, val)
    predictor.widens = widens
    widens_from = 1.0 if predictor.novelty is None else predictor.novelty.widens_from.item()
    *fields, scores = rows.unbind(-1)
    prediction = type(first)(*fields)
    # The search starts from the residuals' size. A noise that was not trained may be far from it.
    start = torch.ones_like(targets[0])
    if not isinstance(prediction, CountPrediction | AmountPrediction):  # Their noise is a ratio.
        residuals = ((targets - prediction.mean) / prediction.noise.mean(0)).square()
        # A heavy tail or a floor explains a few wild rows, which must not set the start then.
        is_robust = isinstance(likelihood, StudentTLikelihood | HeteroscedasticGaussianLikelihood)
        if not is_robust:
            _warn_if_worse_than_constant(prediction.mean, targets)
        start = residuals.median(0).values if is_robust else weights @ residuals / weights.sum()
        start = start.sqrt().nan_to_num(1, 1).clamp_min(1e-6)
    calibration = Calibration.fit_noise(
        prediction.with_noise(prediction.noise * start),
        targets,
        has_floor=isinstance(likelihood, HeteroscedasticGaussianLikelihood),
        weights=weights,
        widen=lambda each: widened(each, scores[0, :, 0], widens_from) if widens else each,
    )
    scales = (start * start.new_tensor(calibration.noise_scale)).tolist()
    calibration = calibration._replace(noise_scale=scales)
    predictor.calibration = with_amount_tail(calibration, prediction, targets, weights)
    shown = ", ".join(f"{scale:.3g}" for scale in predictor.calibration.noise_scale[:8])
    return f"Validation rows scaled the noise by {shown}."


def _warn_if_worse_than_constant(means: Tensor, targets: Tensor) -> None:
    errors, stds = (means - targets).square().mean(0).sqrt(), without_outliers(targets).std(0)
    for error, std in zip(errors.tolist(), stds.tolist(), strict=True):
        if error > _MAX_ERROR_IN_STDS * std > 0:
            warnings.warn(
                f"its error on the validation rows is {error:.3g}, but their targets typically "
                f"vary by only {std:.3g}, so its intervals are very wide; check for outliers, "
                "and that these inputs and targets are in the units that it was trained on",
                ConvergenceWarning,
                stacklevel=5,
            )
            return
