"""Split conformal prediction: intervals and sets that cover whether or not the model is right."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnn.devices import float64_device, in_float64
from bayesnn.errors import InputError, require_fraction
from bayesnn.evaluation.inputs import Values, as_array, read_targets
from bayesnn.likelihoods import ClassPrediction, NumericPrediction, Prediction, RegressionPrediction

_SLACK = 1e-6  # For the rounding of a rank.


class Conformal:
    """Widens or narrows a model's intervals and sets by how it did on held-out examples.

    If those examples and a new one are exchangeable, the new target is covered with at least the
    probability `level`, on average over both. Sets do so for each class that has examples enough,
    though only approximately if groups mix classes. Rarer classes are covered together.
    That promises nothing for any one kind of input.

    Args:
        prediction: one of numbers, or a `ClassPrediction` with a row for each example, for
            examples that played no part in fitting.
        targets: their true values or labels.
        groups: a label for each, if some belong together, as a customer's rows do. Each group then
            counts once, and the promise is for an example of a new group (Lee et al. 2023).

    Example:
        lower, upper = Conformal(predict(model, x_held, likelihood), y_held).interval(new, 0.9)
    """

    # The defaults are for a pickle that has none of these.
    _weights: Tensor | None = None
    _labels: Tensor | None = None
    _shares: Tensor  # For each class, the largest share that it has of any group's examples.

    def __init__(
        self, prediction: Prediction, targets: Values, groups: Values | None = None
    ) -> None:
        self._is_regression = isinstance(prediction, NumericPrediction)
        self._shape = _example_shape(prediction)
        self._scores: list[Tensor] = []
        if not self._is_regression:
            self._labels = torch.zeros(0, dtype=torch.long, device="cpu")
            self._shares = torch.zeros(self._shape[-1:], dtype=torch.float64, device="cpu")
        self.add(prediction, targets, groups)

    def add(
        self, prediction: Prediction, targets: Values, groups: Values | None = None
    ) -> "Conformal":
        """Take in more held-out examples, of other groups."""
        from bayesnn.groups.ids import equal_rows, group_sizes, read_groups  # It loads pandas.

        self._require_compatible(prediction)
        scores = _scores(prediction, targets)
        ids = read_groups(groups, len(scores))
        sizes = group_sizes(ids)
        self._weights = torch.cat([self._all_weights(), torch.from_numpy(1 / sizes)])
        self._scores.append(scores)
        if self._labels is not None:
            labels = torch.tensor(as_array("targets", targets), device="cpu").long().flatten()
            shares = group_sizes(equal_rows(np.column_stack([ids, labels]))) / sizes
            self._labels = torch.cat([self._labels, labels])
            self._shares = self._shares.scatter_reduce(0, labels, torch.from_numpy(shares), "amax")
        return self

    def state(self) -> dict[str, Tensor]:
        """Its tensors, sorted so that they do not reveal which example had which score."""
        scores = torch.cat(self._scores)
        order = scores.reshape(len(scores), -1)[:, 0].argsort()
        state = {"scores": scores[order], "weights": self._all_weights()[order]}
        if self._labels is not None:
            state |= {"labels": self._labels[order], "shares": self._shares}
        state["is_regression"] = torch.tensor(self._is_regression, device="cpu")
        return state | {"shape": torch.tensor(self._shape, dtype=torch.long, device="cpu")}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "Conformal":
        """The reverse of `state`."""
        conformal = cls.__new__(cls)
        vars(conformal).update(
            _is_regression=bool(state["is_regression"]),
            _shape=tuple(state["shape"].tolist()),
            _scores=[state["scores"]],
            _weights=state["weights"],
        )
        if "labels" in state:
            conformal._labels, conformal._shares = state["labels"], state["shares"]
        return conformal

    def interval(self, prediction: NumericPrediction, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The model's own central interval, at the level that held `level` of the held-out targets.

        Each of several targets has its own. If no interval held enough, the bounds are infinite.
        """
        self._require_compatible(prediction, wants_regression=True)
        log_tail = -self._threshold(level).to(float64_device(prediction.means.device))
        if log_tail.isinf().any():
            warnings.warn(
                "the model rules out too many held-out targets, so the interval is unbounded; if "
                "they are negative, or are fractions for counts, train with a Gaussian likelihood",
                stacklevel=2,
            )
        bounds = prediction.map(Tensor.detach).map(in_float64)._tail_bounds(log_tail)
        lower, upper = bounds.to(prediction.means)
        return lower, upper

    def sets(
        self, prediction: ClassPrediction, level: float = 0.9, *, by_class: bool = True
    ) -> Tensor:
        """Which classes are probable enough to keep, as booleans of shape (examples, classes).

        Each class has its own threshold, so that a rare one is covered as often as a common one
        (Sadinle et al. 2019). Classes with too few held-out examples for that share a threshold,
        and if they are too few even together, every set holds them. A set may be empty.

        With `by_class=False` all share one. Those sets are the smallest on average, and may nearly
        always miss a rare class.
        """
        self._require_compatible(prediction, wants_regression=False)
        thresholds = self._threshold(level)
        if by_class and self._labels is not None:
            thresholds = self._class_thresholds(self._labels, level)
        scores = -in_float64(prediction.log_probs)
        return (scores <= thresholds.to(scores.device)).to(prediction.log_probs.device)

    def supports(self, level: float) -> bool:
        """Whether there are enough held-out examples, or groups, for a bound at this level."""
        require_fraction("level", level)
        return self._count >= _num_needed(level)

    @property
    def _count(self) -> int:
        return round(self._all_weights().sum().item())

    def _threshold(self, level: float) -> Tensor:
        scores = torch.cat(self._scores)
        if not self.supports(level):
            raise InputError(
                f"a conformal level of {level:g} needs {self._needed(level)}, and there are "
                f"{self._count:,}; lower the level, or hold out more"
            )
        return _quantile(scores, self._all_weights(), level)

    def _class_thresholds(self, labels: Tensor, level: float) -> Tensor:
        scores, weights, shares = torch.cat(self._scores), self._all_weights(), self._shares
        # A new group is taken to hold as large a share of a class as any held-out group does.
        counts = labels.bincount(weights / shares[labels], len(shares))
        is_rare, thresholds = counts < _num_needed(level), torch.full_like(shares, math.inf)
        for label in (~is_rare).nonzero().flatten().tolist():
            rows = labels == label
            thresholds[label] = _quantile(scores[rows], weights[rows] / shares[label], level)
        # Classes with just enough examples lend their scores. The pool is then the same whichever
        # example is the new one, which keeps its guarantee exact.
        is_pooled = counts - 1 < _num_needed(level)
        rows = is_pooled[labels]
        pooled = weights[rows] / shares[is_pooled].sum().clamp_max(1)
        if pooled.sum() >= _num_needed(level):
            thresholds[is_rare] = _quantile(scores[rows], pooled, level)
        elif is_rare.any():
            warnings.warn(
                f"every set holds the {int(is_rare.sum())} rarest class(es), as ruling one out "
                f"at a level of {level:g} needs {self._needed(level)} of it; lower the level, or "
                "hold out more",
                stacklevel=3,
            )
        return thresholds

    def _needed(self, level: float) -> str:
        what = "examples" if self._count == len(self._all_weights()) else "groups"
        return f"{math.ceil(_num_needed(level)):,} held-out {what}"

    def _all_weights(self) -> Tensor:
        if self._weights is None:
            return torch.from_numpy(np.ones(sum(map(len, self._scores))))
        return self._weights

    def _require_compatible(self, prediction: object, wants_regression: bool | None = None) -> None:
        kind = RegressionPrediction if self._is_regression else ClassPrediction
        base = NumericPrediction if self._is_regression else ClassPrediction
        if not isinstance(prediction, base) or wants_regression is (not self._is_regression):
            method = "interval" if self._is_regression else "sets"
            raise InputError(f"this was fitted to a {kind.__name__}; give one to its {method}()")
        if _example_shape(prediction) != self._shape:
            raise InputError(
                f"each held-out example's prediction had shape {self._shape}, and these have "
                f"{_example_shape(prediction)}; predict both with one model"
            )
        if any(field.isnan().any() for field in prediction.tensors()):
            raise InputError(
                "the prediction holds NaN, which no bound can cover; fill in or leave out the "
                "inputs that hold NaN, and check the model's weights"
            )


def _num_needed(level: float) -> float:
    return (level - _SLACK) / (1 - level)


def _quantile(scores: Tensor, weights: Tensor, level: float) -> Tensor:
    """The new example's group counts too, with a weight of 1, as if its scores were the worst."""
    scores, order = scores.sort(0)
    is_below = weights[order].cumsum(0) < (weights.sum() + 1) * level - _SLACK
    return scores.gather(0, is_below.sum(0, keepdim=True).clamp_max(len(scores) - 1))[0]


def _example_shape(prediction: object) -> tuple[int, ...]:
    if not isinstance(prediction, NumericPrediction | ClassPrediction):
        raise InputError(
            f"prediction must be a RegressionPrediction or a ClassPrediction, got "
            f"{type(prediction).__name__}; pass what predict returns"
        )
    return tuple(prediction.tensors()[0].shape[prediction.example_dim + 1 :])


@torch.no_grad()
def _scores(prediction: Any, targets: Values) -> Tensor:
    """Nonconformity: minus the log of each target's probability, or of the tail beyond it."""
    if not isinstance(prediction, ClassPrediction):
        points = read_targets(prediction, targets).double()
        precise = prediction.map(in_float64)
        # No bound of a censored prediction reaches a negative target.
        is_possible = precise._at_least_zero(points) == points
        return -precise._log_tail(points).where(is_possible, -math.inf).cpu()
    labels = torch.tensor(as_array("targets", targets), device="cpu")
    if prediction.log_probs.ndim != 2 or labels.numel() != len(prediction.log_probs):
        raise InputError("conformal sets need one row of classes and one label for each example")
    if (labels < 0).any():
        raise InputError("a held-out example has no label; leave it out")
    return -prediction.log_prob(labels).cpu().double()
