"""Fitting a model's confidence to its errors on validation data."""

import math
from collections.abc import Callable
from typing import cast

import torch
from scipy.optimize import minimize_scalar

from bayesnn.inference.predict import DEFAULT_BATCH_SIZE
from bayesnn.likelihoods import ClassPrediction, RegressionPrediction
from bayesnn.pipeline.fitted import FittedModel, calibrated_stds
from bayesnn.pipeline.splits import Pair
from bayesnn.sampling.calls import device_of
from bayesnn.sampling.draws import sample_outputs
from bayesnn.sampling.evaluating import evaluating

NUM_SAMPLES = 32


# Floors to try under input-dependent noise, as shares of the RMSE. A network that has fitted some
# training rows exactly would otherwise be far too sure near them.
_FLOORS = (0, 0.1, 0.2, 0.3, 0.5, 0.7)


def calibrate(fitted: FittedModel, val: Pair) -> None:
    """Minimise the predictive NLL over the logits' temperature, or the noise's scale and floor."""
    (_fit_noise if fitted.schema.task == "regression" else _fit_temperature)(fitted, *val)


def _fit_noise(fitted: FittedModel, x: torch.Tensor, y: torch.Tensor) -> None:
    mean, std = fitted.schema.target_scale()
    means, stds = cast(RegressionPrediction, fitted.predict(x, NUM_SAMPLES))
    means, stds = (means - mean) / std, stds / std
    rmse = (means.mean(0) - y).square().mean().sqrt().item()

    def fit(floor: float) -> tuple[float, float, float]:
        def log_prob(scale: float) -> torch.Tensor:
            return RegressionPrediction(means, calibrated_stds(stds, scale, floor)).log_prob(y)

        scale = _best_scale(log_prob, limit=30)
        return log_prob(scale).mean().item(), scale, floor

    shares = _FLOORS if fitted.info.noise == "input" else [0]
    _, fitted.info.noise_scale, fitted.info.noise_floor = max(fit(share * rmse) for share in shares)


def _fit_temperature(fitted: FittedModel, x: torch.Tensor, y: torch.Tensor) -> None:
    logits = []
    for member in fitted.members:
        batches = x.to(device_of(member)).split(DEFAULT_BATCH_SIZE)
        count = NUM_SAMPLES if fitted.is_stochastic else 1
        with evaluating(member.model):
            logits += [o.cpu() for o in sample_outputs(member.model, batches, count)]
    stacked = torch.cat(logits)
    # With no mistake to learn from, the fit would sharpen without end.
    if (ClassPrediction.from_logits([stacked]).probs.argmax(1) != y).any():
        temperature = _best_scale(
            lambda scale: ClassPrediction.from_logits([stacked / scale]).log_prob(y), limit=5
        )
        for member in fitted.members:
            member.model.get_buffer("temperature.temperature").mul_(temperature)


def _best_scale(log_prob: Callable[[float], torch.Tensor], limit: float) -> float:
    def nll(log_scale: float) -> float:
        return -log_prob(math.exp(log_scale)).double().mean().item()

    bounds = -math.log(limit), math.log(limit)
    return math.exp(minimize_scalar(nll, bounds=bounds, options={"xatol": 1e-3}).x)
