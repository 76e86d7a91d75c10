"""Fitting a model's confidence to its errors on validation data.

The search needs the NLL at many scales. Few outputs are held, and scored at each scale that it
tries. Many are scored as they come, on a grid of scales, and it searches a spline through those.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize_scalar
from torch import Tensor

from bayesnn.data.splits import Pair
from bayesnn.errors import InputError
from bayesnn.likelihoods import ClassPrediction
from bayesnn.pipeline.fitted import VALUES_AT_ONCE, FittedModel, rescaled
from bayesnn.predicting.cutting import DEFAULT_BATCH_SIZE
from bayesnn.sampling.calls import device_of
from bayesnn.sampling.draws import sample_outputs
from bayesnn.sampling.evaluating import evaluating

NUM_SAMPLES = 32
# Floors to try under input-dependent noise, as shares of the RMSE. A network that has fitted some
# training rows exactly would otherwise be far too sure near them.
_FLOORS = (0, 0.1, 0.2, 0.3, 0.5, 0.7)
# Each scale is sought between its limit and the inverse of that.
_NOISE_LIMIT, _TEMPERATURE_LIMIT = 30, 5
_GRID_STEP = 0.2  # In the scale's logarithm.

# The mean NLL as a function of a scale.
Curve = Callable[[float], float]


def calibrate(fitted: FittedModel, val: Pair) -> None:
    """Minimise the predictive NLL over the logits' temperature, or the noise's scale and floor."""
    (_fit_noise if fitted.schema.task == "regression" else _fit_temperature)(fitted, *val)


def _fit_noise(fitted: FittedModel, x: Tensor, y: Tensor) -> None:
    y = fitted.in_user_units(y)
    if len(y) * fitted.values_per_row(NUM_SAMPLES) <= VALUES_AT_ONCE:
        set_noise(fitted, held_noise_curves(fitted, fitted.predict(x, NUM_SAMPLES), y))
    else:
        set_noise(fitted, _streamed_noise_curves(fitted, x, y))


def set_noise(fitted: FittedModel, curves: dict[float, Curve]) -> None:
    """Keep the floor whose curve goes lowest, with the scale at which it does."""

    def fit(floor: float) -> tuple[float, float, float]:
        scale = _best_scale(curves[floor], _NOISE_LIMIT)
        return -curves[floor](scale), scale, floor

    if fitted.config.likelihood != "poisson":  # Its mean sets its variance.
        _, fitted.info.noise_scale, fitted.info.noise_floor = max(map(fit, curves))


def held_noise_curves(fitted: FittedModel, prediction: Any, y: Tensor) -> dict[float, Curve]:
    """A curve for each floor, from a prediction and its targets in the user's units."""
    floors = _floors(fitted, [(prediction, y)])
    return {f: functools.partial(_noise_nll, fitted, prediction, y, f) for f in floors}


def _streamed_noise_curves(fitted: FittedModel, x: Tensor, y: Tensor) -> dict[float, Curve]:
    def predictions() -> Iterator[tuple[Any, Tensor]]:
        for inputs, targets in fitted.in_chunks(NUM_SAMPLES, x, y):
            yield fitted.predict(inputs, NUM_SAMPLES), targets

    scales = _grid(_NOISE_LIMIT)
    nlls = {floor: np.zeros(len(scales)) for floor in _floors(fitted, predictions())}
    for prediction, targets in predictions():
        for floor, total in nlls.items():
            own = [_noise_nll(fitted, prediction, targets, floor, scale) for scale in scales]
            total += len(targets) / len(y) * np.array(own)
    return {floor: _spline(scales, total) for floor, total in nlls.items()}


def _floors(fitted: FittedModel, predictions: Iterable[tuple[Any, Tensor]]) -> list[float]:
    """In standardised units."""
    if fitted.info.noise != "input":
        return [0.0]
    errors = torch.cat([prediction.mean - y for prediction, y in predictions])
    rmse = (errors / fitted.schema.target_scale()[1]).square().mean().sqrt().item()
    return [share * rmse for share in _FLOORS]


def _noise_nll(
    fitted: FittedModel, prediction: Any, y: Tensor, floor: float, scale: float
) -> float:
    return -rescaled(prediction, scale, floor, fitted.schema).log_prob(y).mean().item()


def _fit_temperature(fitted: FittedModel, x: Tensor, y: Tensor) -> None:
    draws = len(fitted.members) * fitted.passes(NUM_SAMPLES)
    is_small = draws * len(y) * len(fitted.schema.classes) <= VALUES_AT_ONCE
    curve, errs = (_held_temperature_curve if is_small else _streamed_temperature_curve)(
        fitted, x, y
    )
    if errs:  # With no mistake to learn from, the fit would sharpen without end.
        set_temperature(fitted, curve)


def set_temperature(fitted: FittedModel, curve: Curve) -> float:
    """Scale every member's temperature by what is best on the curve, and return that."""
    temperature = _best_scale(curve, _TEMPERATURE_LIMIT)
    for member in fitted.members:
        member.model.get_buffer("temperature.temperature").mul_(temperature)
    return temperature


def _held_temperature_curve(fitted: FittedModel, x: Tensor, y: Tensor) -> tuple[Curve, bool]:
    return temperature_curve(torch.cat(list(class_logits(fitted, x))), y)


def temperature_curve(logits: Tensor, y: Tensor) -> tuple[Curve, bool]:
    """The curve of every draw's logits, and whether they make any mistake."""

    def nll(scale: float) -> float:
        return -ClassPrediction.from_logits([logits / scale]).log_prob(y).double().mean().item()

    return nll, bool((ClassPrediction.from_logits([logits]).probs.argmax(1) != y).any())


def _streamed_temperature_curve(fitted: FittedModel, x: Tensor, y: Tensor) -> tuple[Curve, bool]:
    scales, errs = _grid(_TEMPERATURE_LIMIT), False
    nlls = np.zeros(len(scales))
    for inputs, labels in zip(
        x.split(DEFAULT_BATCH_SIZE), y.split(DEFAULT_BATCH_SIZE), strict=True
    ):
        # Over the draws: each class's probability, and the label's at each temperature.
        probs, log_sums = torch.zeros(()), torch.full((len(scales), len(labels)), -math.inf)
        for logits in (draw.float() for chunk in class_logits(fitted, inputs) for draw in chunk):
            losses = [F.cross_entropy(logits / scale, labels, reduction="none") for scale in scales]
            probs, log_sums = probs + logits.softmax(1), log_sums.logaddexp(-torch.stack(losses))
        nlls -= log_sums.double().sum(1).numpy() / len(y)
        errs |= bool((probs.argmax(1) != labels).any())
    draws = len(fitted.members) * fitted.passes(NUM_SAMPLES)
    return _spline(scales, nlls + math.log(draws)), errs


def class_logits(fitted: FittedModel, x: Tensor) -> Iterator[Tensor]:
    """Every member's logits on the CPU, a few draws at a time."""
    for member in fitted.members:
        batches = x.to(device_of(member)).split(DEFAULT_BATCH_SIZE)
        with evaluating(member.model) as state:
            for chunk in sample_outputs(member.model, batches, fitted.passes(NUM_SAMPLES), state):
                yield chunk.cpu()


def _grid(limit: float) -> list[float]:
    return np.geomspace(1 / limit, limit, math.ceil(2 * math.log(limit) / _GRID_STEP) + 1).tolist()


def _spline(scales: list[float], nlls: np.ndarray) -> Curve:
    if not np.isfinite(nlls).all():
        raise InputError("the validation NLL is not finite; check the data for wild values")
    spline = CubicSpline(np.log(scales), nlls)
    return lambda scale: float(spline(math.log(scale)))


def _best_scale(nll: Curve, limit: float) -> float:
    bounds = -math.log(limit), math.log(limit)
    found = minimize_scalar(lambda log: nll(math.exp(log)), bounds=bounds, options={"xatol": 1e-3})
    return math.exp(found.x)
