"""The scores of one prediction of the test rows. A run and its baselines get the same ones."""

import math
import warnings

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor

from bayesnn.data.tables.columns import MIN_ROWS_STORED
from bayesnn.evaluation import Conformal, bootstrap_intervals
from bayesnn.evaluation.intervals import unbounded_mean_interval
from bayesnn.evaluation.ood import auroc_interval
from bayesnn.evaluation.regression import RegressionScores
from bayesnn.evaluation.shift import precise_probs, summarize
from bayesnn.groups.ids import numbered
from bayesnn.likelihoods import ClassPrediction
from bayesnn.reports import Metrics

# Later targets get no confidence intervals, which are slow, and so no verdict.
MAX_TARGETS = 10
_THRESHOLDS = 0.001, 0.002, 0.005, 0.01, 0.02, *(step / 20 for step in range(1, 20))
_SET_LEVEL, _SET_FOLDS = 0.9, 10


def of_classes(
    prediction: ClassPrediction, labels: Tensor, groups: np.ndarray, positive: int | None
) -> Metrics:
    """With two classes, `positive` is the one that the AUC and the average precision look for."""
    probs = precise_probs(prediction)
    confidence, guesses = probs.max(1)
    scores: Metrics = summarize(prediction, labels) | {
        "mistakes": int((guesses != labels).sum()),
        "expected_mistakes": (1 - confidence).sum().item(),
    }
    intervals = bootstrap_intervals(probs, labels, groups=groups)
    if positive is not None and len(labels.unique()) == 2:
        is_positive, ranks = (labels == positive).numpy(), probs[:, positive].numpy()
        scores["auc"] = roc_auc_score(is_positive, ranks)
        scores["average_precision"] = average_precision_score(is_positive, ranks)
        intervals["auc"] = auroc_interval(
            ranks[~is_positive], ranks[is_positive], groups[~is_positive], groups[is_positive]
        )
    return scores | {"intervals": intervals}


def of_numbers(
    scores: RegressionScores, targets: Tensor, groups: np.ndarray, names: list[str]
) -> Metrics:
    """The averages over all targets, and in `by_target` each one's scores and total."""
    overall, by_target = scores.averages() | {"intervals": scores.intervals(groups)}, {}
    for index, name in enumerate(names):
        column = scores.of_target(index)
        by_target[name] = column.averages()
        if index < MAX_TARGETS:
            intervals = column.intervals(groups) if names[1:] else overall["intervals"]
            total = _total(column.error[:, 0], targets[:, index].numpy(), groups)
            by_target[name] |= total | {"intervals": intervals | total.get("intervals", {})}
    return overall | {"by_target": by_target}


def lead(run_losses: np.ndarray, baseline_losses: np.ndarray, groups: np.ndarray) -> list[float]:
    """The 95% interval of how much lower the run's loss is, from each row's difference."""
    if not (np.isfinite(run_losses).all() and np.isfinite(baseline_losses).all()):
        return [-math.inf, math.inf]
    leads = (baseline_losses - run_losses).reshape(len(groups), -1).mean(1)
    return unbounded_mean_interval(leads, groups=groups)


def by_class(
    prediction: ClassPrediction, labels: Tensor, groups: np.ndarray, classes: list[str]
) -> list[Metrics]:
    """A share of no examples is NaN, which is saved as null."""
    guesses, size = precise_probs(prediction).argmax(1), len(classes)
    counts, hits = labels.bincount(minlength=size), labels[guesses == labels].bincount(None, size)
    columns = {
        "count": counts,
        "hits": hits,
        "recall": hits.double() / counts,
        "precision": hits.double() / guesses.bincount(minlength=size),
        "nll": labels.bincount(-prediction.log_prob(labels), size) / counts,
    }
    if (sets := _conformal_sets(prediction, labels, groups)) is not None:
        is_covered = sets.gather(1, labels[:, None])[:, 0]
        columns["set_coverage"] = labels.bincount(is_covered.double(), size) / counts
        columns["set_size"] = labels.bincount(sets.sum(1).double(), size) / counts
    return [
        {"class": name} | {key: values[index].item() for key, values in columns.items()}
        for index, name in enumerate(classes)
    ]


def by_threshold(prediction: ClassPrediction, labels: Tensor, positive: int) -> list[Metrics]:
    """What comes of predicting `positive` wherever its probability is above each threshold."""
    probs, is_positive = precise_probs(prediction)[:, positive], labels == positive

    def row(threshold: float) -> Metrics:
        outcomes = is_positive[probs > threshold].double()
        return {
            "threshold": threshold,
            "predicted": len(outcomes),
            "hits": int(outcomes.sum()),
            "recall": (outcomes.sum() / is_positive.sum()).item(),
            "precision": outcomes.mean().item(),
        }

    return list(map(row, _THRESHOLDS))


def _total(errors: np.ndarray, actual: np.ndarray, groups: np.ndarray) -> Metrics:
    if (actual != np.median(actual)).sum() < MIN_ROWS_STORED:
        return {}  # The total would give a cell away.
    total, excess = float(actual.sum()), float(errors.sum())
    ends = [len(errors) * end for end in unbounded_mean_interval(errors, groups=groups)]
    figures = {"actual": total, "predicted": total + excess, "excess": excess}
    if actual.min() >= 0:  # With both signs, the total may be near 0, and a share of it anything.
        figures["bias"] = excess / total
    return {"total": figures, "intervals": {"total.excess": ends}}


def _conformal_sets(
    prediction: ClassPrediction, labels: Tensor, groups: np.ndarray
) -> Tensor | None:
    """The test rows size a run's own sets, so a fair test sizes each row's on the other folds."""
    folds = torch.from_numpy(numbered(groups) % _SET_FOLDS)
    if folds.max() < _SET_FOLDS - 1:
        return None
    sets = torch.zeros_like(prediction.log_probs, dtype=torch.bool)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The table shows what a class with few rows gets.
        for inside in (folds == fold for fold in range(_SET_FOLDS)):
            conformal = Conformal(
                prediction.take(~inside), labels[~inside], groups[~inside.numpy()]
            )
            sets[inside] = conformal.sets(prediction.take(inside), _SET_LEVEL)
    return sets
