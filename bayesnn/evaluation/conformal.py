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

    # The default for a pickle that has no weights.
    _weights: Tensor | None = None

    def __init__(
        self, prediction: Prediction, targets: Values, groups: Values | None = None
    ) -> None:
        self._is_regression = isinstance(prediction, NumericPrediction)
        self._shape = _example_shape(prediction)
        self._scores: list[Tensor] = []
        self.add(prediction, targets, groups)

    def add(
        self, prediction: Prediction, targets: Values, groups: Values | None = None
    ) -> "Conformal":
        """Take in more held-out examples, of other groups."""
        from bayesnn.groups.ids import group_sizes, read_groups  # It loads pandas and SciPy.

        self._require_compatible(prediction)
        scores = _scores(prediction, targets)
        weights = torch.from_numpy(1 / group_sizes(read_groups(groups, len(scores))))
        self._weights = torch.cat([self._all_weights(), weights])
        self._scores.append(scores)
        return self

    def state(self) -> dict[str, Tensor]:
        """Its tensors, sorted so that they do not reveal which example had which score."""
        scores = torch.cat(self._scores)
        order = scores.reshape(len(scores), -1)[:, 0].argsort()
        state = {"scores": scores[order], "weights": self._all_weights()[order]}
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
        return conformal

    def interval(self, prediction: NumericPrediction, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The model's own central interval, at the level that held `level` of the held-out targets.

        Each of several targets has its own. If no interval held enough, the bounds are infinite.
        """
        self._require_compatible(prediction, wants_regression=True)
        log_tail = -self._threshold(level).to(float64_device(prediction.means.device))
        if log_tail.isinf().any():
            warnings.warn(
                "the model rules out too many held-out targets, so the interval is unbounded",
                stacklevel=2,
            )
        bounds = prediction.map(Tensor.detach).map(in_float64)._tail_bounds(log_tail)
        lower, upper = bounds.to(prediction.means)
        return lower, upper

    def sets(self, prediction: ClassPrediction, level: float = 0.9) -> Tensor:
        """Which classes are probable enough to keep, as booleans of shape (examples, classes).

        These are the smallest sets on average (Sadinle et al. 2019), and one may be empty.
        """
        self._require_compatible(prediction, wants_regression=False)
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
        return -prediction.map(in_float64)._log_tail(points).cpu()
    labels = torch.tensor(as_array("targets", targets), device="cpu")
    if prediction.log_probs.ndim != 2 or labels.numel() != len(prediction.log_probs):
        raise InputError("conformal sets need one row of classes and one label for each example")
    if (labels < 0).any():
        raise InputError("a held-out example has no label; leave it out")
    return -prediction.log_prob(labels).cpu().double()
