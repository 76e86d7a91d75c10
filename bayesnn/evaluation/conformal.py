"""Split conformal prediction: intervals and sets that cover whether or not the model is right."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from bayesnn.devices import float64_device, in_float64
from bayesnn.errors import InputError, require_fraction
from bayesnn.evaluation.inputs import as_array, read_targets
from bayesnn.groups.ids import group_sizes, read_groups
from bayesnn.likelihoods import (
    ClassPrediction,
    CountPrediction,
    NumericPrediction,
    RegressionPrediction,
)
from bayesnn.likelihoods.lognormal import PositivePrediction
from bayesnn.likelihoods.numeric import bisect

# One minus a cdf has no digits left below this.
_LEAST_TAIL = 1e-10
_SLACK = 1e-6  # For the rounding of a rank.


class Conformal:
    """Widens or narrows a model's intervals and sets by how it did on held-out examples.

    If those examples and a new one are exchangeable, the new target is covered with at least the
    probability `level`, on average over both. That promises nothing for any one kind of input.

    Args:
        prediction: one of numbers, or a `ClassPrediction` with a row for each example, for
            examples that played no part in fitting.
        targets: their true values or labels.
        groups: a label for each, if some belong together, as a customer's rows do. Each group then
            counts once, and the promise is for an example of a new group (Lee et al. 2023).

    Example:
        lower, upper = Conformal(predict(model, x_held, likelihood), y_held).interval(new, 0.9)
    """

    # A pickle from before there were groups has none.
    _weights: Tensor | None = None

    def __init__(
        self, prediction: NumericPrediction | ClassPrediction, targets: Any, groups: Any = None
    ) -> None:
        self._is_regression = isinstance(prediction, NumericPrediction)
        self._shape = _shape_of_one(prediction)
        self._scores: list[Tensor] = []
        self.add(prediction, targets, groups)

    def add(
        self, prediction: NumericPrediction | ClassPrediction, targets: Any, groups: Any = None
    ) -> "Conformal":
        """Take in more held-out examples, of other groups."""
        self._require_alike(prediction)
        scores = _scores(prediction, targets)
        weights = torch.from_numpy(1 / group_sizes(read_groups(groups, len(scores))))
        self._weights = torch.cat([self._all_weights(), weights])
        self._scores.append(scores)
        return self

    def state(self) -> dict[str, Tensor]:
        """All that it holds, in an order that does not tell which example had which score."""
        scores = torch.cat(self._scores)
        order = scores.reshape(len(scores), -1)[:, 0].argsort()
        state = {"scores": scores[order], "weights": self._all_weights()[order]}
        return state | {"shape": torch.tensor(self._shape, dtype=torch.long, device="cpu")}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], is_regression: bool) -> "Conformal":
        """The reverse of `state`."""
        conformal = cls.__new__(cls)
        vars(conformal).update(
            _is_regression=is_regression,
            _shape=tuple(state["shape"].tolist()),
            _scores=[state["scores"]],
            _weights=state["weights"],
        )
        return conformal

    def interval(self, prediction: NumericPrediction, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The model's own central interval, at the level that held `level` of the held-out targets.

        Each of several targets has its own. If no interval held enough, the bounds are infinite.
        """
        self._require_alike(prediction, wants_regression=True)
        log_tail = -self._threshold(level).to(float64_device(prediction.means.device))
        if log_tail.isinf().any():
            warnings.warn(
                "the model rules out too many held-out targets, so the interval is unbounded",
                stacklevel=2,
            )
        if isinstance(prediction, RegressionPrediction):
            means, stds = _normal(prediction)
            bounds = torch.stack(
                [sign * _lower_bound(sign * means, stds, log_tail) for sign in (1, -1)]
            )
        else:
            bounds = _own_bounds(prediction, log_tail)
        bounds = bounds.exp() if isinstance(prediction, PositivePrediction) else bounds
        lower, upper = bounds.to(prediction.means)
        return lower, upper

    def sets(self, prediction: ClassPrediction, level: float = 0.9) -> Tensor:
        """Which classes are probable enough to keep, as booleans of shape (examples, classes).

        These are the smallest sets on average (Sadinle et al. 2019), and one may be empty.
        """
        self._require_alike(prediction, wants_regression=False)
        is_kept = -in_float64(prediction.log_probs) <= self._threshold(level).item()
        return is_kept.to(prediction.log_probs.device)

    def supports(self, level: float) -> bool:
        """Whether there are enough held-out examples, or groups, for a bound at this level."""
        require_fraction("level", level)
        return (self._count + 1) * level - _SLACK <= self._count

    @property
    def _count(self) -> int:
        return round(self._all_weights().sum().item())

    def _threshold(self, level: float) -> Tensor:
        scores, order = torch.cat(self._scores).sort(0)
        totals = self._all_weights()[order].cumsum(0)
        count = self._count
        if not self.supports(level):
            needed = math.ceil(np.round(level / (1 - level), 6))
            what = "examples" if count == len(scores) else "groups"
            raise InputError(
                f"a conformal level of {level:g} needs {needed:,} held-out {what}, and there are "
                f"{count:,}; lower the level, or hold out more"
            )
        # The new example's group counts too, as if its scores were the worst.
        ranks = (
            (totals < (count + 1) * level - _SLACK).sum(0, keepdim=True).clamp_max(len(scores) - 1)
        )
        return scores.gather(0, ranks)[0]

    def _all_weights(self) -> Tensor:
        if self._weights is None:
            return torch.from_numpy(np.ones(sum(map(len, self._scores))))
        return self._weights

    def _require_alike(self, prediction: Any, wants_regression: bool | None = None) -> None:
        kind = RegressionPrediction if self._is_regression else ClassPrediction
        base = NumericPrediction if self._is_regression else ClassPrediction
        if not isinstance(prediction, base) or wants_regression is (not self._is_regression):
            method = "interval" if self._is_regression else "sets"
            raise InputError(f"this was fitted to a {kind.__name__}; give one to its {method}()")
        if _shape_of_one(prediction) != self._shape:
            raise InputError(
                f"each held-out example's prediction had shape {self._shape}, and these have "
                f"{_shape_of_one(prediction)}; predict both with one model"
            )
        if any(field.isnan().any() for field in cast(Any, prediction)):
            raise InputError(
                "the prediction holds NaN, which no bound can cover; fill in or leave out the "
                "inputs that hold NaN, and check the model's weights"
            )


def _shape_of_one(prediction: Any) -> tuple[int, ...]:
    if not issubclass(type(prediction), NumericPrediction | ClassPrediction):
        raise InputError(
            f"prediction must be a RegressionPrediction or a ClassPrediction, got "
            f"{type(prediction).__name__}; pass what predict returns"
        )
    return tuple(prediction[0].shape[1 if isinstance(prediction, ClassPrediction) else 2 :])


@torch.no_grad()
def _scores(prediction: NumericPrediction | ClassPrediction, targets: Any) -> Tensor:
    """How odd each target is: minus the log of its probability, or of the tail beyond it."""
    if not isinstance(prediction, ClassPrediction):
        points = read_targets(prediction, targets).double()
        if not isinstance(prediction, RegressionPrediction):
            return -_own_tail(prediction, points).log().cpu()
        points = points.clamp_min(0).log() if isinstance(prediction, PositivePrediction) else points
        means, stds = _normal(prediction)
        return -_log_cdf(means, stds, points).minimum(_log_cdf(-means, stds, -points)).cpu()
    labels = torch.tensor(as_array("targets", targets), device="cpu")
    if prediction.log_probs.ndim != 2 or labels.numel() != len(prediction.log_probs):
        raise InputError("conformal sets need one row of classes and one label for each example")
    if (labels < 0).any():
        raise InputError("a held-out example has no label; leave it out")
    return -prediction.log_prob(labels).cpu().double()


def _normal(prediction: RegressionPrediction) -> RegressionPrediction:
    """The mixture of Gaussians behind a prediction, in float64."""
    precise = type(prediction)(*(in_float64(field.detach()) for field in prediction))
    return precise.of_logs if isinstance(precise, PositivePrediction) else precise


def _log_cdf(means: Tensor, stds: Tensor, points: Tensor) -> Tensor:
    """As a logarithm, since an overconfident model's tails are too small for a float."""
    return torch.special.log_ndtr((points - means) / stds).logsumexp(0) - math.log(len(means))


def _lower_bound(means: Tensor, stds: Tensor, log_tail: Tensor) -> Tensor:
    """Where `_log_cdf` is `log_tail`. A normal's tail beyond z is below exp(-z² / 2)."""
    low, high = (means - (-2 * log_tail).sqrt() * stds).amin(0), means.amax(0)
    found = bisect(lambda point: _log_cdf(means, stds, point) < log_tail, low, high)
    return found.where(log_tail.isfinite(), -math.inf)


def _own_tail(prediction: Any, points: Tensor) -> Tensor:
    """The lesser tail of a Student's t or of a count, which includes the count itself."""
    precise = type(prediction)(*map(in_float64, prediction))
    step = 1 if isinstance(prediction, CountPrediction) else 0
    tail = precise.cdf(points).minimum(1 - precise.cdf(points - step))
    return tail.where(tail > _LEAST_TAIL, 0)


def _own_bounds(prediction: Any, log_tail: Tensor) -> Tensor:
    """Each target's own quantiles, a little further out, so that a count at the tail is inside."""
    fields, bounds = [in_float64(f).reshape(*f.shape[:2], -1) for f in prediction], []
    for index, tail in enumerate((log_tail.flatten().exp() * (1 - 1e-5)).tolist()):
        own, tail = type(prediction)(*(field[..., index] for field in fields)), min(tail, 0.5)
        unbounded = torch.stack([own.mean - math.inf, own.mean + math.inf])
        bounds.append(
            torch.stack([own.quantile(tail), own.quantile(1 - tail)]) if tail else unbounded
        )
    return torch.stack(bounds, -1).reshape(2, *prediction.means.shape[1:])
