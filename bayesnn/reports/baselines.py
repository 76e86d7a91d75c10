"""The baselines that a report sets beside a run: a constant, a linear model, and boosted trees.

Each gets the run's own rows, weights and encoding, and is tuned and calibrated on its
validation rows.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from scipy.optimize import minimize, minimize_scalar
from scipy.stats import t as student_t
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import HuberRegressor, LogisticRegression, PoissonRegressor, Ridge
from torch import Tensor

from bayesnn.data.splits import Splits
from bayesnn.likelihoods import (
    AmountPrediction,
    ClassPrediction,
    CountPrediction,
    Prediction,
    RegressionPrediction,
    StudentTPrediction,
)
from bayesnn.predicting.amount_tail import with_amount_tail
from bayesnn.predicting.calibration import Calibration
from bayesnn.reports.weighting import drawn_rows

# Trees grow one ensemble for each output, so their work is rows × inputs × outputs.
_MAX_TREE_WORK, _MAX_TREE_OUTPUTS, _MAX_LINEAR_WORK = 2**26, 50, 2**28
_POOLED_SIDE = 14
_PENALTIES = (1e-2, 1e-1, 1, 1e1, 1e2, 1e3)
LEAVES, MAX_TREES = (4, 31), 1000
# Trees are added in rounds, until validation has not improved for `_PATIENCE` of them.
_TREES_PER_ROUND, _PATIENCE = 20, 2
_MIN_DF, _MAX_DF = 2.01, 1e3  # Above 2, as the run's is, so that there is a std.
# A fitted mean may be negative, and an amount's may not. This is a share of the average target.
_LEAST_MEAN = 0.05
_MAX_LOGIT, _RELATIVE_STDS = 10, (0.05, 5)


def why_no_baselines(splits: Splits) -> str | None:
    schema = splits.schema
    num_outputs = len(schema.targets) or (len(schema.classes) if len(schema.classes) > 2 else 1)
    if not len(splits.val[1]):
        return "the run has no validation rows to tune them on"
    if schema.classes and len(splits.train[1].unique()) < 2:
        return "the training rows have only one class"
    if schema.targets and not splits.train[1].std(0).all():
        return "a target is constant in the training rows"
    work = len(splits.train[1]) * _flat(splits.train[0][:1]).numel() * num_outputs
    is_slow_for_trees = num_outputs > _MAX_TREE_OUTPUTS or work > _MAX_TREE_WORK
    if work > _MAX_LINEAR_WORK or (is_slow_for_trees and schema.kind == "table"):
        return "they would take too long on a table of this size"
    return None


def predict_baselines(splits: Splits, likelihood: str, refits: bool) -> dict[str, Prediction]:
    """Each baseline's prediction for the test rows, in the units of the targets in `splits`.

    Args:
        splits: the run's rows. Their targets are labels, standardised numbers, scaled amounts, or
            raw counts.
        likelihood: the run's, which sets a regression's loss and noise.
        refits: fit the best setting again with the validation rows, as the run's was.
    """
    is_table, classifies = splits.schema.kind == "table", bool(splits.schema.classes)
    splits = splits if is_table else _as_table(splits)
    task = _CLASSES if classifies else _REGRESSIONS.get(likelihood, _REGRESSIONS["gaussian"])
    columns = [None] if classifies else range(len(splits.schema.targets))

    def predict(try_candidates: Callable[[_Search], None]) -> Prediction:
        searches = [_Search(splits, column, task) for column in columns]
        for search in searches:
            try_candidates(search)
            if refits:
                search.refit()
        return task.calibrate(searches)

    models = {"linear model": _try_linear} | ({"boosted trees": _try_trees} if is_table else {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Validation judges each fit.
        return {name: predict(try_candidates) for name, try_candidates in models.items()}


def predict_constant(splits: Splits, has_counts: bool) -> Prediction:
    """The training targets' distribution, whatever the input, in the target's own units."""
    y, count = splits.train[1], len(splits.test[1])
    weights = splits.importance("train")
    if splits.schema.classes:
        logits = (y.bincount(weights, len(splits.schema.classes)) + 1.0).log()
        return ClassPrediction.from_logits([logits.expand(1, count, -1)])
    mean, std = splits.schema.target_scale()
    if splits.weights is not None:  # The targets were standardised without their weights.
        shares = weights.double() / weights.sum()
        centre = shares @ y.double()
        spread = (shares @ (y - centre).square()).sqrt().clamp_min(1e-6)
        mean, std = mean + std * centre, std * spread
    mean, std = mean.expand(1, count, -1), std.expand(1, count, -1)
    if not has_counts:
        return RegressionPrediction(mean, std)
    mean = mean.clamp_min(1e-6)
    return CountPrediction(mean, ((std.square() - mean) / mean.square()).clamp_min(1e-6))


def constant_crps(train: Tensor, test: Tensor, importance: Tensor) -> np.ndarray:
    """Each test target's CRPS under the training targets' own distribution, by their weights.

    A Gaussian would be too easy to beat on a skewed target, even without reading the inputs.
    """
    columns, weights = [], importance.double().numpy()
    for values, points in zip(train.numpy().T, test.numpy().T, strict=True):
        order = values.argsort()
        values, shares = values[order], weights[order] / weights.sum()
        values, points = values - values[0], points - values[0]  # A large offset would cost digits.
        cdf, sums = np.r_[0, shares.cumsum()], np.r_[0, (shares * values).cumsum()]
        below = values.searchsorted(points)
        distance = points * (2 * cdf[below] - 1) + sums[-1] - 2 * sums[below]
        half_spread = (shares * values) @ (cdf[:-1] + cdf[1:] - 1)
        columns.append((distance - half_spread).clip(min=0))
    return np.stack(columns, 1)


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


class _Task(NamedTuple):
    """All that differs between the kinds of target."""

    linear_model: Callable[[float, int], BaseEstimator]  # From the penalty and the number of rows.
    trees: Callable[..., BaseEstimator]
    loss: Callable[[Tensor, Tensor], Tensor]  # On the validation rows; it chooses the candidate.
    calibrate: Callable[[list["_Search"]], Prediction]


class _Search:
    """Fits candidates to one target, and keeps the outputs of the best on the validation rows."""

    def __init__(self, splits: Splits, column: int | None, task: _Task) -> None:
        self.splits, self.task, self.num_classes = splits, task, len(splits.schema.classes)
        targets = splits.train[1], splits.val[1]
        self.y, self._all_y_val = (y if column is None else y[:, column] for y in targets)
        rows = drawn_rows(splits.importance("val"), may_repeat=True)
        self.x_val, self.y_val = splits.val[0][rows], self._all_y_val[rows]
        self.best_loss, self.val, self.test = math.inf, torch.empty(0), torch.empty(0)

    def try_out(self, model: BaseEstimator) -> float:
        """Fit the model, and return its validation loss."""
        model.fit(self.splits.train[0].double().numpy(), self.y.numpy(), self._weights("train"))
        val = self._outputs(model, self.x_val)
        loss = self.task.loss(val, self.y_val).item()
        if loss < self.best_loss:
            self.best_loss, self.val, self._best = loss, val, clone(model)
            self.test = self._outputs(model, self.splits.test[0])
        return loss

    def refit(self) -> None:
        x = torch.cat([self.splits.train[0], self.splits.val[0]])
        y = torch.cat([self.y, self._all_y_val])
        self._best.fit(x.double().numpy(), y.numpy(), self._weights("train", "val"))
        self.test = self._outputs(self._best, self.splits.test[0])

    def _weights(self, *parts: str) -> np.ndarray | None:
        if self.splits.weights is None:
            return None  # Trees are faster without any.
        return torch.cat([self.splits.importance(part) for part in parts]).double().numpy()

    def _outputs(self, model: BaseEstimator, x: Tensor) -> Tensor:
        if not self.num_classes:
            return torch.from_numpy(model.predict(x.double().numpy())).float()
        probs = np.zeros((len(x), self.num_classes))
        probs[:, model.classes_] = model.predict_proba(x.double().numpy())
        return torch.from_numpy(probs).clamp_min(1e-12).log().float()


def _try_linear(search: _Search) -> None:
    # Pixels are slow to fit, and their penalty hardly matters.
    for penalty in _PENALTIES[2::2] if search.splits.schema.kind == "images" else _PENALTIES:
        search.try_out(search.task.linear_model(penalty, len(search.y)))


def _try_trees(search: _Search) -> None:
    options = {"warm_start": True, "early_stopping": False, "random_state": 0}
    options["min_samples_leaf"] = min(20, math.ceil(len(search.y) / 20))
    for leaves in LEAVES:
        model, losses = search.task.trees(max_leaf_nodes=leaves, **options), []
        for count in range(_TREES_PER_ROUND, MAX_TREES + 1, _TREES_PER_ROUND):
            losses.append(search.try_out(model.set_params(max_iter=count)))
            if np.argmin(losses) < len(losses) - _PATIENCE:
                break


def _with_temperature(searches: list[_Search]) -> Prediction:
    (search,) = searches
    temperature = best_temperature(search.val, search.y_val)
    return ClassPrediction.from_logits([search.test[None] / temperature])


def _with_gaussian_noise(searches: list[_Search]) -> Prediction:
    """The std is the validation RMSE."""
    stds = torch.tensor([search.best_loss for search in searches]).sqrt().clamp_min(1e-6)
    return RegressionPrediction(_test_means(searches), stds).broadcast()


def _with_student_noise(searches: list[_Search]) -> Prediction:
    """The scale and the degrees of freedom maximise the validation likelihood."""
    fits = [student_t.fit((search.y_val - search.val).numpy(), floc=0) for search in searches]
    dfs, _, scales = torch.tensor(fits, dtype=torch.float32).T
    noise = scales.clamp_min(1e-6), dfs.clamp(_MIN_DF, _MAX_DF)
    return StudentTPrediction(_test_means(searches), *noise).broadcast()


def _with_dispersion(searches: list[_Search]) -> Prediction:
    """The noise is negative binomial, with the dispersion that is best on the validation rows."""

    def dispersion(search: _Search) -> float:
        def nll(log: float) -> float:
            prediction = CountPrediction(search.val[None], torch.tensor(math.exp(log)))
            return -prediction.log_prob(search.y_val).mean().item()

        return math.exp(minimize_scalar(nll, bounds=(-12, 5)).x)

    dispersions = torch.tensor(list(map(dispersion, searches)))
    return CountPrediction(_test_means(searches), dispersions).broadcast()


def _with_zeros(searches: list[_Search]) -> Prediction:
    """Each keeps its mean, and gets a chance of an amount, and the model's family of amounts."""
    val, test = map(_as_columns, zip(*map(_fit_amounts, searches), strict=True))
    y = torch.stack([search.y_val for search in searches], 1).double()
    unchanged = Calibration(noise_scale=[1.0] * len(searches), noise_floor=[0.0])
    return with_amount_tail(unchanged, val, y, torch.ones(len(y))).on_numbers(test)


def _as_columns(targets: tuple[AmountPrediction, ...]) -> AmountPrediction:
    return AmountPrediction(*(torch.stack(field, -1) for field in zip(*targets, strict=True)))


def _fit_amounts(search: _Search) -> tuple[AmountPrediction, AmountPrediction]:
    """Gammas for the validation and test rows. The chance is logistic in the log of the mean."""
    average, share = search.y.mean().item(), (search.y > 0).double().mean()
    start = np.array([share.logit(1e-4).item(), 1, 1])

    def predict(outputs: Tensor, intercept: float, slope: float, std: float) -> AmountPrediction:
        means = outputs.double().clamp_min(_LEAST_MEAN * average)[None]
        logits = (intercept + slope * (means / average).log()).clamp(-_MAX_LOGIT, _MAX_LOGIT)
        return AmountPrediction.of_gammas(means, torch.full_like(means, std), logits.sigmoid())

    def loss(values: np.ndarray) -> float:
        nll = -predict(search.val, *values).log_prob(search.y_val.double().clamp_min(0)).sum()
        # A weak prior, as the validation rows may have hardly any amounts.
        return nll.item() + np.square(values - start).sum() / 2

    best = minimize(loss, start, bounds=[(None, None), (0, None), _RELATIVE_STDS]).x
    return predict(search.val, *best), predict(search.test, *best)


def _test_means(searches: list[_Search]) -> Tensor:
    return torch.stack([search.test for search in searches], 1)[None]


_CLASSES = _Task(
    lambda penalty, _: LogisticRegression(C=1 / penalty),
    HistGradientBoostingClassifier,
    F.cross_entropy,
    _with_temperature,
)
_COUNTS = _Task(
    # Its loss is a mean over the rows, where the other models' is a sum.
    lambda penalty, num_rows: PoissonRegressor(alpha=penalty / num_rows),
    functools.partial(HistGradientBoostingRegressor, loss="poisson"),
    functools.partial(F.poisson_nll_loss, log_input=False),
    _with_dispersion,
)
_MEANS = _Task(
    lambda penalty, _: Ridge(alpha=penalty),
    HistGradientBoostingRegressor,
    F.mse_loss,
    _with_gaussian_noise,
)
_REGRESSIONS = {
    "gaussian": _MEANS,
    "zero-inflated": _MEANS._replace(calibrate=_with_zeros),
    "student-t": _Task(
        lambda penalty, _: HuberRegressor(alpha=penalty),
        functools.partial(HistGradientBoostingRegressor, loss="absolute_error"),
        F.l1_loss,
        _with_student_noise,
    ),
    "poisson": _COUNTS,
    "negative-binomial": _COUNTS,
}
