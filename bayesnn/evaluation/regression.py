"""Accuracy and calibration of a regression's predictive distribution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnn.devices import narrowed_for
from bayesnn.evaluation.inputs import Values, as_array, read_targets
from bayesnn.evaluation.intervals import rate_interval, unbounded_mean_interval
from bayesnn.kernels.reference import at_least_float32
from bayesnn.likelihoods import NumericPrediction

LEVELS = (50, 90, 95)
_VALUES_AT_ONCE = 2**18
_MIN_MASS = 1e-12


def regression_metrics(prediction: NumericPrediction, targets: Values) -> dict[str, Any]:
    """Score a regression's predictive distribution.

    Args:
        prediction: for one mean and std, pass `RegressionPrediction(mean[None], std[None])`.
        targets: the true values, in the shape of `prediction.mean`. Only dimensions of size 1 may
            differ. Every value is scored, and NaN is an error.

    Returns:
        `rmse`, `nll`, `crps`, and `coverage` and `width` at 50, 90 and 95%, averaged over values.
        If targets tie with values that have a probability of their own, as counts do, a right
        interval covers more than its level. `split_coverage` then has that excess taken out.
    """
    return RegressionScores.of(prediction, targets).averages()


def crps(prediction: NumericPrediction, targets: Values) -> Tensor:
    """The continuous ranked probability score of each target, in the shape of `prediction.mean`."""
    targets = read_targets(prediction, targets)
    (scores,) = _in_chunks(lambda part, y: [part._crps(y)], prediction, targets)
    device = prediction.means.device
    return narrowed_for(device, scores.reshape(targets.shape)).to(device)


class RegressionScores(NamedTuple):
    """The scores of each target value, in shape (examples, values); all summaries come from them.

    `covered` and `width` have a last dimension for `LEVELS`. `error` is the mean less the target.
    `cdf` is the probability up to the target, and `mass` that of exactly the target.
    """

    error: np.ndarray
    nll: np.ndarray
    crps: np.ndarray
    cdf: np.ndarray
    mass: np.ndarray
    covered: np.ndarray
    width: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, prediction: NumericPrediction, targets: Values) -> "RegressionScores":
        fields = _in_chunks(_score_values, prediction, read_targets(prediction, targets))
        return cls(*(as_array("scores", field) for field in fields))

    def of_target(self, index: int) -> "RegressionScores":
        return RegressionScores(*(field[:, index : index + 1] for field in self))

    @property
    def has_ties(self) -> bool:
        """Whether some target has a probability of its own, as a count has."""
        return bool(self.mass.any())

    def averages(self) -> dict[str, Any]:
        names = list(map(str, LEVELS))
        return {
            "rmse": float(np.square(self.error).mean() ** 0.5),
            "nll": float(self.nll.mean()),
            "crps": float(self.crps.mean()),
        } | {
            key: dict(zip(names, values.mean((0, 1)).tolist(), strict=True))
            for key, values in (self._coverages() | {"width": self.width}).items()
        }

    def intervals(self, groups: np.ndarray | None = None) -> dict[str, list[float]]:
        """95% intervals for the RMSE, the NLL, the CRPS and each coverage."""
        # An example's values may depend on each other, so they count as one.
        squares = np.square(self.error).mean(1)
        return {
            "rmse": np.sqrt(unbounded_mean_interval(squares, 0, groups)).tolist(),
            "nll": unbounded_mean_interval(self.nll.mean(1), groups=groups),
            "crps": unbounded_mean_interval(self.crps.mean(1), 0, groups),
        } | {
            f"{key}.{level}": rate_interval(shares, groups)
            for key, values in self._coverages().items()
            for level, shares in zip(LEVELS, values.mean(1).T, strict=True)
        }

    def calibration_curve(self) -> dict[str, list[float]]:
        """For each `level`, the share of targets `observed` inside that central interval."""
        levels = [step / 20 for step in range(21)]
        return {"level": levels, "observed": [float(self._inside(each).mean()) for each in levels]}

    def _coverages(self) -> dict[str, np.ndarray]:
        if not self.has_ties:
            return {"coverage": self.covered}
        split = np.stack([self._inside(level / 100) for level in LEVELS], -1)
        return {"coverage": self.covered, "split_coverage": split}

    def _inside(self, level: float) -> np.ndarray:
        """The share of each target's own probability that lies in the central `level`.

        Its mean is `level` for a right prediction, even one with ties. This is the non-randomised
        probability integral transform.
        """
        if level == 1:
            return np.ones_like(self.cdf)
        mass = self.mass.clip(min=_MIN_MASS)
        lower, upper = (((self.cdf - (1 + end) / 2) / mass).clip(0, 1) for end in (-level, level))
        return lower - upper


def _score_values(prediction: NumericPrediction, targets: Tensor) -> list[Tensor]:
    bounds = [prediction.interval(level / 100) for level in LEVELS]
    return [
        prediction.mean - targets,
        -prediction.log_prob(targets),
        prediction._crps(targets),
        prediction.cdf(targets),
        prediction._mass(targets),
        torch.stack([(low <= targets) & (targets <= high) for low, high in bounds], -1),
        torch.stack([high - low for low, high in bounds], -1),
    ]


def _in_chunks(
    score: Callable[[NumericPrediction, Tensor], list[Tensor]],
    prediction: NumericPrediction,
    targets: Tensor,
) -> list[Tensor]:
    """Score a few examples at a time on the targets' device, as (examples, values, ...)."""
    dtype = at_least_float32(torch.promote_types(prediction.means.dtype, prediction.noise.dtype))
    prediction = prediction.broadcast()
    if targets.ndim == 0:
        prediction, targets = prediction.map(lambda field: field[:, None]), targets[None]
    at_once, results = max(1, _VALUES_AT_ONCE // prediction.means[:, 0].numel()), list[Tensor]()
    for start in range(0, len(targets), at_once):
        rows = slice(start, start + at_once)
        part = prediction.take(rows).map(lambda field: field.flatten(1).to(targets.device, dtype))
        scores = score(part, targets[rows].flatten())
        scores = [field.unflatten(0, (len(targets[rows]), -1)) for field in scores]
        # Preallocate: small pieces kept for a final `cat` would fragment the heap.
        results = results or [field.new_empty(len(targets), *field.shape[1:]) for field in scores]
        for result, field in zip(results, scores, strict=True):
            result[rows] = field
    return results
