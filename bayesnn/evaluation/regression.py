"""Accuracy and calibration of a regression's predictive distribution."""

import math
from typing import Any

import torch
from torch import Tensor

from bayesnn.evaluation.statistics import as_array, bootstrap
from bayesnn.likelihoods import RegressionPrediction
from bayesnn.likelihoods.targets import matched_target

LEVELS = (50, 90, 95)


def regression_metrics(prediction: RegressionPrediction, targets: Tensor) -> dict[str, Any]:
    """Score a regression's predictive distribution.

    Args:
        prediction: for one mean and std, pass `RegressionPrediction(mean[None], std[None])`.
        targets: the true values, in the shape of `prediction.mean`.

    Returns:
        `rmse`, `nll`, `crps`, and `coverage` and `width` at 50, 90 and 95%, averaged over values.
    """
    targets = matched_target(targets, prediction.mean.shape).to(prediction.means.device)
    bounds = {str(level): prediction.interval(level / 100) for level in LEVELS}
    return {
        "rmse": (prediction.mean - targets).square().mean().sqrt().item(),
        "nll": -prediction.log_prob(targets).mean().item(),
        "crps": crps(prediction, targets).mean().item(),
        "coverage": {
            level: ((low <= targets) & (targets <= high)).sum().item() / targets.numel()
            for level, (low, high) in bounds.items()
        },
        "width": {level: (high - low).mean().item() for level, (low, high) in bounds.items()},
    }


def regression_intervals(
    prediction: RegressionPrediction, targets: Tensor
) -> dict[str, list[float]]:
    """95% bootstrap intervals for the RMSE, the NLL and the CRPS."""
    parts = (
        (prediction.mean - targets).square(),
        -prediction.log_prob(targets),
        crps(prediction, targets),
    )
    squares, nll, score = (as_array(part).reshape(len(targets), -1).mean(1) for part in parts)
    return bootstrap(
        lambda rows: {
            "rmse": squares[rows].mean() ** 0.5,
            "nll": nll[rows].mean(),
            "crps": score[rows].mean(),
        },
        len(targets),
    )


def crps(prediction: RegressionPrediction, targets: Tensor) -> Tensor:
    """E|X - y| - E|X - X'| / 2, which has a closed form for a Gaussian mixture."""
    means, stds = prediction
    spread = sum(
        _mean_absolute(means - mean, torch.hypot(stds, std)).mean(0)
        for mean, std in zip(means, stds, strict=True)
    )
    return _mean_absolute(means - targets, stds).mean(0) - spread / (2 * len(means))


def calibration_curve(prediction: RegressionPrediction, targets: Tensor) -> dict[str, list[float]]:
    """For each `level`, the share of targets `observed` inside that central interval."""
    needed = (2 * prediction.cdf(targets) - 1).abs()
    levels = [step / 20 for step in range(21)]
    return {
        "level": levels,
        "observed": [(needed <= x).sum().item() / needed.numel() for x in levels],
    }


def _mean_absolute(mean: Tensor, std: Tensor) -> Tensor:
    """E|Z| for Z ~ N(mean, std²)."""
    z = mean / std / math.sqrt(2)
    return std * math.sqrt(2 / math.pi) * (-z.square()).exp() + mean * z.erf()
