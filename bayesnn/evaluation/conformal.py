"""Split conformal prediction: intervals and sets that cover whether or not the model is right."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnn.errors import InputError, require_fraction
from bayesnn.evaluation.inputs import read_targets
from bayesnn.likelihoods import ClassPrediction, RegressionPrediction


class Conformal:
    """Widens or narrows a model's intervals and sets by how it did on held-out examples.

    If those examples and a new one are exchangeable, the new target is covered with at least the
    probability `level`, on average over both. That promises nothing for any one kind of input.

    Args:
        prediction: a `RegressionPrediction`, or a `ClassPrediction` with a row for each example,
            for examples that played no part in fitting.
        targets: their true values or labels.

    Example:
        lower, upper = Conformal(predict(model, x_held, likelihood), y_held).interval(new, 0.9)
    """

    def __init__(self, prediction: RegressionPrediction | ClassPrediction, targets: Any) -> None:
        self._is_regression = isinstance(prediction, RegressionPrediction)
        self._scores = [_scores(prediction, targets)]

    def add(self, prediction: RegressionPrediction | ClassPrediction, targets: Any) -> "Conformal":
        """Take in more held-out examples."""
        self._require_alike(prediction)
        self._scores.append(_scores(prediction, targets))
        return self

    def interval(
        self, prediction: RegressionPrediction, level: float = 0.9
    ) -> tuple[Tensor, Tensor]:
        """The model's own central interval, at the level that held `level` of the held-out targets.

        Each of several targets has its own. If no level held enough, the bounds are infinite.
        """
        self._require_alike(prediction, wants_regression=True)
        levels, shape = self._threshold(level), prediction.means.shape
        if levels.numel() != shape[2:].numel():
            raise InputError(
                f"the held-out examples had {levels.numel()} target(s) each, and these have "
                f"{shape[2:].numel()}; predict both with one model"
            )
        columns = (f.double().expand(shape).reshape(*shape[:2], -1).unbind(2) for f in prediction)
        bounds = [
            _central(type(prediction)(*fields), own)
            for own, *fields in zip(levels.flatten().tolist(), *columns, strict=True)
        ]
        lower, upper = torch.stack(bounds, -1).reshape(2, *shape[1:]).to(prediction.means.dtype)
        return lower, upper

    def sets(self, prediction: ClassPrediction, level: float = 0.9) -> Tensor:
        """Which classes are probable enough to keep, as booleans of shape (examples, classes).

        These are the smallest sets on average (Sadinle et al. 2019), and one may be empty.
        """
        self._require_alike(prediction, wants_regression=False)
        return -prediction.log_probs.double() <= self._threshold(level).item()

    def _threshold(self, level: float) -> Tensor:
        require_fraction("level", level)
        scores = torch.cat(self._scores)
        rank = math.ceil(np.round((len(scores) + 1) * level, 6))
        if rank > len(scores):
            needed = math.ceil(np.round(level / (1 - level), 6))
            raise InputError(
                f"a conformal level of {level:g} needs {needed:,} held-out examples, and there are "
                f"{len(scores):,}; lower the level, or hold out more"
            )
        return scores.kthvalue(max(rank, 1), 0).values

    def _require_alike(self, prediction: Any, wants_regression: bool | None = None) -> None:
        kind = RegressionPrediction if self._is_regression else ClassPrediction
        if not isinstance(prediction, kind) or wants_regression is (not self._is_regression):
            method = "interval" if self._is_regression else "sets"
            raise InputError(f"this was fitted to a {kind.__name__}; give one to its {method}()")


@torch.no_grad()
def _scores(prediction: RegressionPrediction | ClassPrediction, targets: Any) -> Tensor:
    """How odd each target is: its NLL, or the level of the narrowest interval that holds it."""
    if not isinstance(prediction, ClassPrediction):
        targets = read_targets(prediction, targets)
        precise = type(prediction)(*(field.double() for field in prediction))
        return (2 * precise.cdf(targets) - 1).abs().cpu()
    labels = targets if isinstance(targets, Tensor) else torch.tensor(np.asarray(targets))
    if prediction.log_probs.ndim != 2 or labels.numel() != len(prediction.log_probs):
        raise InputError("conformal sets need one row of classes and one label for each example")
    if (labels < 0).any():
        raise InputError("a held-out example has no label; leave it out")
    return -prediction.log_prob(labels).double().cpu()


def _central(prediction: RegressionPrediction, level: float) -> Tensor:
    if (1 + level) / 2 >= 1:
        return prediction.mean.new_tensor([[-math.inf], [math.inf]]).expand(2, len(prediction.mean))
    return torch.stack(prediction.interval(max(level, 1e-12)))
