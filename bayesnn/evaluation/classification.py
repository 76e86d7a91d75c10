"""Accuracy and calibration of class probabilities."""

from typing import NamedTuple

import numpy as np

from bayesnn.errors import InputError, require_count
from bayesnn.evaluation.inputs import Values, read_classes
from bayesnn.evaluation.intervals import mean_interval, percentiles, rate_interval, resample
from bayesnn.groups.ids import numbered, read_groups
from bayesnn.likelihoods.targets import IGNORE_INDEX

NUM_BINS = 15


class _Scores(NamedTuple):
    """A value for each example. Under a soft label, it is the average over labels drawn from it."""

    correct: np.ndarray
    confidence: np.ndarray
    nll: np.ndarray
    brier: np.ndarray


def classification_metrics(
    probs: Values, labels: Values, num_bins: int = NUM_BINS, *, ignore_index: int = IGNORE_INDEX
) -> dict[str, float]:
    """Score class probabilities.

    Args:
        probs: probabilities of shape (examples, ..., classes). Use float64 if some are below 1e-38.
        labels: the true classes, of shape (examples, ...), or soft labels in the shape of `probs`.
        num_bins: how many equal-width bins of confidence there are.
        ignore_index: a label that is left out of every score.

    Returns:
        `accuracy`, `nll`, `brier` (summed over classes) and `ece` (of the top class).
    """
    probs, labels, _ = read_classes(probs, labels, ignore_index)
    correct, confidence, nll, brier = _per_example(probs, labels)
    gaps = np.bincount(_bins(confidence, num_bins), confidence - correct)
    scores = correct.mean(), nll.mean(), brier.mean(), np.abs(gaps).sum() / len(correct)
    return dict(zip(("accuracy", "nll", "brier", "ece"), map(float, scores), strict=True))


def bootstrap_intervals(
    probs: Values, labels: Values, *, ignore_index: int = IGNORE_INDEX, groups: Values | None = None
) -> dict[str, list[float]]:
    """95% intervals for what `classification_metrics` would give on unlimited such examples.

    Accuracy's is Clopper and Pearson's. The others are from a bootstrap that allows for a mistake
    not yet seen. Noise inflates a measured ECE, so its interval often reaches down to 0.

    Args:
        probs: probabilities of shape (examples, classes). Use float64 if some are below 1e-38.
        labels: the true classes, of shape (examples,), or soft labels in the shape of `probs`.
        ignore_index: a label that is left out of every score.
        groups: a label for each example, if some belong together. Only groups are then independent.

    Returns:
        The lower and upper bound of each metric.
    """
    probs, labels, scored = read_classes(probs, labels, ignore_index)
    if scored.size != len(scored):
        raise InputError(
            "intervals need independent labels, and the pixels or tokens of one example are not; "
            "pass one position of each example, in probs of shape (examples, classes)"
        )
    scores = _per_example(probs, labels)
    ids = numbered(read_groups(groups, len(scored))[scored.ravel()])
    # An unseen mistake costs what the least likely class does on average, or the worst seen. A few
    # examples understate both; by simulation, the factor makes up for that.
    factor = 1 + 10 / (ids.max() + 1)
    worst_nll = factor * max(_negative_log(probs.min(1)).mean(), scores.nll.max())
    return {
        "accuracy": rate_interval(scores.correct, ids),
        "nll": mean_interval(scores.nll, 0, worst_nll, ids),
        "brier": mean_interval(scores.brier, 0, 2, ids),
        "ece": _ece_interval(scores, ids),
    }


def reliability(
    probs: Values, labels: Values, num_bins: int = NUM_BINS, *, ignore_index: int = IGNORE_INDEX
) -> dict[str, list[float]]:
    """Bin the examples by confidence, for a reliability diagram.

    Args:
        probs: probabilities of shape (examples, ..., classes). Use float64 if some are below 1e-38.
        labels: the true classes, of shape (examples, ...), or soft labels in the shape of `probs`.
        num_bins: how many equal-width bins of confidence there are.
        ignore_index: a label that is left out of every bin.

    Returns:
        Each bin's `count`, mean `confidence` and `accuracy`; NaN where it is empty.
    """
    probs, labels, _ = read_classes(probs, labels, ignore_index)
    correct, confidence, _, _ = _per_example(probs, labels)
    bins = _bins(confidence, num_bins)
    count = np.bincount(bins, minlength=num_bins)
    with np.errstate(invalid="ignore"):
        means = [np.bincount(bins, values, num_bins) / count for values in (confidence, correct)]
    return {"count": count.tolist(), "confidence": means[0].tolist(), "accuracy": means[1].tolist()}


def _per_example(probs: np.ndarray, labels: np.ndarray) -> _Scores:
    rows, guesses = np.arange(len(probs)), probs.argmax(1)
    if labels.ndim == 1:
        correct, truth = 1.0 * (guesses == labels), probs[rows, labels]
        nll = _negative_log(truth)
    else:
        correct, truth = labels[rows, guesses], (labels * probs).sum(1)
        nll = (labels * _negative_log(probs)).sum(1)
    return _Scores(correct, probs.max(1), nll, np.square(probs).sum(1) - 2 * truth + 1)


def _negative_log(probs: np.ndarray) -> np.ndarray:
    return -np.log(probs.clip(min=np.finfo(float).tiny))


def _ece_interval(scores: _Scores, ids: np.ndarray) -> list[float]:
    """The ECE sums each bin's absolute gap, so noise in any bin, of either sign, can inflate it."""
    is_in_bin = _bins(scores.confidence, NUM_BINS)[:, None] == np.arange(NUM_BINS)
    by_bin = is_in_bin * (scores.confidence - scores.correct)[:, None]
    gaps = by_bin.mean(0)
    resampled, unseen = resample(lambda weights: weights @ by_bin, ids)
    resampled *= 1 - unseen[:, None]
    # An unseen example has a gap of at most 1. By the triangle inequality, the true ECE is at
    # least the measured one less the noise of all the bins.
    noise = np.abs(resampled - gaps).sum(1) + unseen
    lower, upper = percentiles(np.abs(gaps).sum() - noise, np.abs(resampled).sum(1) + unseen)
    return [max(lower, 0.0), min(upper, 1.0)]


def _bins(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    """Bins are closed on the right, as in scikit-learn's `calibration_curve`."""
    require_count("num_bins", num_bins)
    return np.searchsorted(np.linspace(0, 1, num_bins + 1)[1:-1], confidence)
