"""What a user with a table would try instead: a linear model, and boosted trees.

Each gets the run's own rows and encoding, and is tuned and calibrated on its validation rows.
"""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from scipy.optimize import minimize_scalar
from scipy.stats import t as student_t
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import HuberRegressor, LogisticRegression, PoissonRegressor, Ridge
from torch import Tensor

from bayesnn.data.splits import Splits
from bayesnn.likelihoods import (
    ClassPrediction,
    CountPrediction,
    RegressionPrediction,
    StudentTPrediction,
)
from bayesnn.likelihoods.lognormal import OnLogScale, PositivePrediction

Prediction = ClassPrediction | RegressionPrediction | CountPrediction | StudentTPrediction
# Trees grow one ensemble for each output, so their work is rows × inputs × outputs.
_MAX_WORK, _MAX_OUTPUTS = 2**26, 50
_MAX_LINEAR_WORK, _POOLED_SIDE = 2**28, 14
_PENALTIES = (1e-2, 1e-1, 1, 1e1, 1e2, 1e3)
_LEAVES, _TREES_PER_LOOK, _MAX_TREES, _LOOKS_WITHOUT_GAIN = (4, 31), 20, 1000, 2
_LEAST_DF, _MOST_DF = 2.01, 1e3  # Above 2, as the run's is, so that there is a std.


def why_no_rivals(splits: Splits) -> str | None:
    schema = splits.schema
    num_outputs = len(schema.targets) or (len(schema.classes) if len(schema.classes) > 2 else 1)
    if not len(splits.val[1]):
        return "the run has no validation rows to tune them on"
    if schema.classes and len(splits.train[1].unique()) < 2:
        return "the training rows have only one class"
    if schema.targets and not splits.train[1].std(0).all():
        return "a target is constant in the training rows"
    work = len(splits.train[1]) * _flat(splits.train[0][:1]).numel() * num_outputs
    is_slow_for_trees = num_outputs > _MAX_OUTPUTS or work > _MAX_WORK
    if work > _MAX_LINEAR_WORK or (is_slow_for_trees and schema.kind == "table"):
        return "they would take too long on a table of this size"
    return None


def rival_predictions(
    splits: Splits, refits: bool = False, likelihood: str = "gaussian"
) -> dict[str, Prediction]:
    """Each rival's prediction for the test rows. Regression stays in standardised units.

    With `refits`, the best setting is fitted again with the validation rows, as the run's was.
    Their loss and noise follow the run's `likelihood`. Counts are predicted as they are.
    """

    if splits.schema.kind != "table":
        splits = _as_table(splits)

    def fit(explore: Callable[[_Search], None]) -> Prediction:
        columns = [None] if splits.schema.classes else range(len(splits.schema.targets))
        searches = [_Search(splits, column, likelihood) for column in columns]
        for search in searches:
            explore(search)
            if refits:
                search.refit()
        if splits.schema.classes:
            return _classify(searches[0])
        return {"gaussian": _regress, "student-t": _regress_robustly}.get(likelihood, _count)(
            searches
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Validation judges each fit.
        found = {"linear model": fit(_linear)}
        return found | ({"boosted trees": fit(_trees)} if splits.schema.kind == "table" else {})


def on_log_scale(splits: Splits, refits: bool, scale: OnLogScale) -> dict[str, Prediction]:
    """For a run that learnt the target's logarithm, rivals that do so too."""
    scale = copy.deepcopy(scale).cpu()
    train, val = ((x, scale.to_logs(y)) for x, y in (splits.train, splits.val))
    found: Any = rival_predictions(dataclasses.replace(splits, train=train, val=val), refits)
    return {name: PositivePrediction(*scale.from_logs(own)) for name, own in found.items()}


def constant(splits: Splits, has_counts: bool) -> Prediction:
    """What the training targets say without the inputs, in the units of `rival_predictions`."""
    y, count = splits.train[1], len(splits.test[1])
    if splits.schema.classes:
        logits = (y.bincount(minlength=len(splits.schema.classes)) + 1.0).log()
        return ClassPrediction.from_logits([logits.expand(1, count, -1)])
    if not has_counts:
        return RegressionPrediction(
            torch.zeros(1, count, y.shape[1]), torch.ones(1, count, y.shape[1])
        )
    mean, std = splits.schema.target_scale()
    mean = mean.clamp_min(1e-6)
    dispersion = ((std.square() - mean) / mean.square()).clamp_min(1e-6)
    return CountPrediction(mean.expand(1, count, -1), dispersion.expand(1, count, -1))


def _flat(x: Tensor) -> Tensor:
    if x.ndim == 4:
        height, width = (min(side, _POOLED_SIDE) for side in x.shape[2:])
        x = F.adaptive_avg_pool2d(x, (height, width))
    return x.flatten(1)


def _as_table(splits: Splits) -> Splits:
    """Features or pooled pixels, centred, and with a mean square of 1."""
    pairs = [(_flat(x), y) for x, y in (splits.train, splits.val, splits.test)]
    mean = pairs[0][0].mean(0)
    scale = pairs[0][0].var(0, correction=0).mean().sqrt().item() or 1
    train, val, test = (((x - mean) / scale, y) for x, y in pairs)
    return Splits(splits.name, splits.schema, train, val, test)


def best_temperature(logits: Tensor, labels: Tensor) -> float:
    return minimize_scalar(
        lambda value: F.cross_entropy(logits / value, labels).item(), bounds=(0.2, 5)
    ).x


class _Search:
    """Fits candidates to one target, and keeps the outputs of the best on the validation rows."""

    def __init__(self, splits: Splits, column: int | None, likelihood: str) -> None:
        self.splits, self.num_classes = splits, len(splits.schema.classes)
        self.is_robust = likelihood == "student-t"
        self.counts = likelihood != "gaussian" and not self.is_robust
        targets = [splits.train[1], splits.val[1]]
        self._loss: Callable[..., Tensor] = F.cross_entropy if self.num_classes else F.mse_loss
        if self.is_robust:
            self._loss = F.l1_loss
        if self.counts:
            mean, std = splits.schema.target_scale()
            targets = [(y * std + mean).round().float() for y in targets]
            self._loss = functools.partial(F.poisson_nll_loss, log_input=False)
        self.y, self.y_val = (y if column is None else y[:, column] for y in targets)
        self.best_loss, self.val, self.test = math.inf, torch.empty(0), torch.empty(0)

    def try_out(self, model: Any) -> float:
        """Fit the model, and return its validation loss."""
        model.fit(self.splits.train[0].double().numpy(), self.y.numpy())
        val = self._outputs(model, self.splits.val[0])
        loss = self._loss(val, self.y_val).item()
        if loss < self.best_loss:
            self.best_loss, self.val, self._best = loss, val, clone(model)
            self.test = self._outputs(model, self.splits.test[0])
        return loss

    def refit(self) -> None:
        x = torch.cat([self.splits.train[0], self.splits.val[0]])
        self._best.fit(x.double().numpy(), torch.cat([self.y, self.y_val]).numpy())
        self.test = self._outputs(self._best, self.splits.test[0])

    def _outputs(self, model: Any, x: Tensor) -> Tensor:
        if not self.num_classes:
            return torch.from_numpy(model.predict(x.double().numpy())).float()
        probs = np.zeros((len(x), self.num_classes))
        probs[:, model.classes_] = model.predict_proba(x.double().numpy())
        return torch.from_numpy(probs).clamp_min(1e-12).log().float()


def _linear(search: _Search) -> None:
    # A set of pixels is large, and its penalty hardly matters.
    for penalty in _PENALTIES[2::2] if search.splits.schema.kind == "images" else _PENALTIES:
        if search.num_classes:
            search.try_out(LogisticRegression(C=1 / penalty))
        elif search.counts:  # Its loss is a mean, where the others' is a sum.
            search.try_out(PoissonRegressor(alpha=penalty / len(search.y)))
        else:
            search.try_out((HuberRegressor if search.is_robust else Ridge)(alpha=penalty))


def _trees(search: _Search) -> None:
    kind = HistGradientBoostingClassifier if search.num_classes else HistGradientBoostingRegressor
    least_rows = min(20, math.ceil(len(search.y) / 20))
    options: dict[str, Any] = {"warm_start": True, "early_stopping": False, "random_state": 0}
    options |= {"loss": "poisson"} if search.counts else {}
    options |= {"loss": "absolute_error"} if search.is_robust else {}
    for leaves in _LEAVES:
        model, losses = kind(max_leaf_nodes=leaves, min_samples_leaf=least_rows, **options), []
        for count in range(_TREES_PER_LOOK, _MAX_TREES + 1, _TREES_PER_LOOK):
            losses.append(search.try_out(model.set_params(max_iter=count)))
            if np.argmin(losses) < len(losses) - _LOOKS_WITHOUT_GAIN:
                break


def _classify(search: _Search) -> Prediction:
    temperature = best_temperature(search.val, search.y_val)
    return ClassPrediction.from_logits([search.test[None] / temperature])


def _count(searches: list[_Search]) -> Prediction:
    """The noise is negative binomial, with the dispersion that is best on the validation rows."""

    def dispersion(search: _Search) -> float:
        def nll(log: float) -> float:
            own = CountPrediction(search.val[None], torch.tensor(math.exp(log)))
            return -own.log_prob(search.y_val).mean().item()

        return math.exp(minimize_scalar(nll, bounds=(-12, 5)).x)

    means = torch.stack([search.test for search in searches], 1)[None]
    return CountPrediction(means, torch.tensor(list(map(dispersion, searches))).expand_as(means))


def _regress_robustly(searches: list[_Search]) -> Prediction:
    """The noise is the Student's t that is likeliest on the validation rows."""
    fits = [student_t.fit((search.y_val - search.val).numpy(), floc=0) for search in searches]
    dfs, _, scales = torch.tensor(fits, dtype=torch.float32).T
    means = torch.stack([search.test for search in searches], 1)[None]
    noise = scales.clamp_min(1e-6), dfs.clamp(_LEAST_DF, _MOST_DF)
    return StudentTPrediction(means, *(own.expand_as(means) for own in noise))


def _regress(searches: list[_Search]) -> Prediction:
    """The noise is Gaussian and constant, at the validation RMSE."""
    means = torch.stack([search.test for search in searches], 1)[None]
    stds = torch.tensor([search.best_loss for search in searches]).sqrt().clamp_min(1e-6)
    return RegressionPrediction(means, stds.expand_as(means))
