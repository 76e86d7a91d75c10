"""Accuracy and calibration of class probabilities."""

from typing import Any

import numpy as np

from bayesnn.errors import InputError, require_count
from bayesnn.evaluation.statistics import as_array, as_scores, bootstrap

NUM_BINS = 15


def classification_metrics(probs: Any, labels: Any, num_bins: int = NUM_BINS) -> dict[str, float]:
    """Score class probabilities.

    Args:
        probs: probabilities of shape (examples, classes). Use float64 if some are below 1e-38.
        labels: the true classes, of shape (examples,).
        num_bins: how many equal-width bins of confidence there are.

    Returns:
        `accuracy`, `nll`, `brier` (summed over classes) and `ece` (of the top class).
    """
    return _averages(_per_example(probs, labels), num_bins)


def bootstrap_intervals(probs: Any, labels: Any) -> dict[str, list[float]]:
    """95% intervals for `classification_metrics`, from resampling the examples.

    Resampling inflates an ECE, so its interval is centred on the estimate.

    Args:
        probs: probabilities of shape (examples, classes). Use float64 if some are below 1e-38.
        labels: the true classes, of shape (examples,).

    Returns:
        The lower and upper bound of each metric.
    """
    table = _per_example(probs, labels)
    intervals = bootstrap(lambda rows: _averages(table[:, rows], NUM_BINS), table.shape[1])
    ece, reach = _averages(table, NUM_BINS)["ece"], (intervals["ece"][1] - intervals["ece"][0]) / 2
    return intervals | {"ece": [max(ece - reach, 0.0), ece + reach]}


def reliability(probs: Any, labels: Any, num_bins: int = NUM_BINS) -> dict[str, list[float]]:
    """Bin the examples by confidence, for a reliability diagram.

    Args:
        probs: probabilities of shape (examples, classes). Use float64 if some are below 1e-38.
        labels: the true classes, of shape (examples,).
        num_bins: how many equal-width bins of confidence there are.

    Returns:
        Each bin's `count`, mean `confidence` and `accuracy`; NaN where it is empty.
    """
    correct, confidence, _, _ = _per_example(probs, labels)
    bins = _bins(confidence, num_bins)
    count = np.bincount(bins, minlength=num_bins)
    with np.errstate(invalid="ignore"):
        means = [np.bincount(bins, values, num_bins) / count for values in (confidence, correct)]
    return {"count": count.tolist(), "confidence": means[0].tolist(), "accuracy": means[1].tolist()}


def _per_example(probs: Any, labels: Any) -> np.ndarray:
    """Rows: whether the top class is right, its probability, the NLL and the Brier score."""
    probs, labels = as_array(probs), as_scores("labels", labels)
    if probs.ndim != 2 or len(probs) != len(labels):
        raise InputError(f"probs must have shape ({len(labels)}, classes), got {probs.shape}")
    if not ((probs >= 0).all() and np.allclose(probs.sum(1), 1, atol=1e-2)):
        raise InputError("each row of probs must be probabilities that sum to 1; apply softmax")
    if not np.isin(labels, np.arange(probs.shape[1])).all():
        raise InputError(
            f"labels are out of range: use whole numbers from 0 to {probs.shape[1] - 1}"
        )
    truth = probs[np.arange(len(probs)), labels.astype(int)]
    nll = -np.log(truth.clip(min=np.finfo(float).tiny))
    brier = np.square(probs).sum(1) - 2 * truth + 1
    return np.stack([probs.argmax(1) == labels, probs.max(1), nll, brier])


def _averages(table: np.ndarray, num_bins: int) -> dict[str, float]:
    correct, confidence, nll, brier = table
    gaps = np.bincount(_bins(confidence, num_bins), confidence - correct)
    scores = correct.mean(), nll.mean(), brier.mean(), np.abs(gaps).sum() / len(correct)
    return dict(zip(("accuracy", "nll", "brier", "ece"), map(float, scores), strict=True))


def _bins(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    """Bins are closed on the right, as in scikit-learn's `calibration_curve`."""
    require_count("num_bins", num_bins)
    return np.searchsorted(np.linspace(0, 1, num_bins + 1)[1:-1], confidence)
