"""Answering only when confident: what it costs in coverage, and what it saves in errors."""

import math
import numbers
import warnings
from typing import NamedTuple

import numpy as np

from bayesnn.errors import InputError, require_fraction, shown
from bayesnn.evaluation.inputs import Values, read_outcomes
from bayesnn.evaluation.intervals import highest_rate
from bayesnn.likelihoods.targets import IGNORE_INDEX

DELTA = 0.05
_MIN_CANDIDATES, _MAX_CANDIDATES = 2, 20
_SHARES_ANSWERED = 0.25, 0.5, 0.7, 0.85, 0.95, 1.0
_ROUND_TARGETS = 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5


class RiskCoverage(NamedTuple):
    """Answering where confidence ≥ `threshold` covers `coverage`, with an error rate of `risk`."""

    threshold: np.ndarray
    coverage: np.ndarray
    risk: np.ndarray

    @property
    def area(self) -> float:
        return float(self.risk @ np.diff(self.coverage, prepend=0))


def risk_coverage(
    confidence: Values, correct: Values, *, ignore_index: int = IGNORE_INDEX
) -> RiskCoverage:
    """Trace the error rate against the share of examples answered, most confident first.

    Args:
        confidence: a score of shape (examples,), higher where the model is surer.
        correct: whether each prediction is right, or the probability that it is, of the same shape.
        ignore_index: a value of `correct` that leaves its example out.

    Returns:
        One point for each distinct confidence, so that tied examples are answered together.
    """
    thresholds, answered, errors = _counts(*read_outcomes(confidence, correct, ignore_index))
    return RiskCoverage(thresholds, answered / answered[-1], errors / answered)


def abstention_threshold(
    confidence: Values,
    correct: Values,
    target_error: float,
    *,
    delta: float | None = None,
    ignore_index: int = IGNORE_INDEX,
) -> float:
    """Choose the confidence below which to abstain, with a guarantee.

    With probability 1 - `delta` over these examples, the true error rate where confidence ≥ the
    threshold is at most `target_error`. They must be independent, drawn as future inputs will be,
    and unused in fitting the model.

    Args:
        confidence: a score of shape (examples,), higher where the model is surer.
        correct: whether each prediction is right, or the probability that it is, of the same shape.
        target_error: the highest error rate to allow among the answered examples.
        delta: the chance that the guarantee fails; 0.05 if it is left out.
        ignore_index: a value of `correct` that leaves its example out.

    Returns:
        The lowest of up to 20 candidates that the examples support. If they support none, it
        is infinite, so that nothing is answered, and a warning says why.
    """
    if not isinstance(target_error, numbers.Real) or not 0 <= target_error <= 1:
        raise InputError(f"target_error must be a fraction from 0 to 1, got {shown(target_error)}")
    delta = DELTA if delta is None else delta
    require_fraction("delta", delta)
    confidence, correct = read_outcomes(confidence, correct, ignore_index)
    threshold = guaranteed_threshold(confidence, correct, target_error, delta)
    if threshold < math.inf:
        return threshold
    reason = why_no_threshold(len(correct), target_error, delta)
    warnings.warn(f"{reason} Raise target_error, or give more examples.", stacklevel=2)
    return threshold


def guaranteed_threshold(
    confidence: np.ndarray, correct: np.ndarray, target_error: float, delta: float
) -> float:
    """Test a few thresholds, each by Clopper–Pearson with its share of `delta`."""
    size = len(correct)
    if target_error == 1:
        return float(confidence.min())
    # Each candidate makes the others' tests stricter, so few examples get few candidates.
    count = int(np.clip(size * target_error / 2, _MIN_CANDIDATES, _MAX_CANDIDATES))
    needed = _examples_needed(target_error, delta / count)
    if size < needed:
        return math.inf
    thresholds, bounds = _error_bounds(confidence, correct, np.linspace(needed, size, count), delta)
    return float(thresholds[bounds <= target_error].min(initial=math.inf))


def lowest_guaranteed_error(
    confidence: np.ndarray, correct: np.ndarray, delta: float
) -> tuple[float, float]:
    """A round target that these examples support, and its threshold, which may be infinite.

    The bounds hold for all the candidates at once, so the target may be chosen after seeing them.
    """
    shares = np.array(_SHARES_ANSWERED)
    thresholds, bounds = _error_bounds(confidence, correct, shares * len(correct), delta)
    target = next((t for t in _ROUND_TARGETS if (bounds <= t).any()), _ROUND_TARGETS[-1])
    return target, float(thresholds[bounds <= target].min(initial=math.inf))


def _error_bounds(
    confidence: np.ndarray, correct: np.ndarray, counts: np.ndarray, delta: float
) -> tuple[np.ndarray, np.ndarray]:
    """The thresholds that answer at most these `counts`, and bounds on their true errors.

    The counts must be fixed before any outcome is read.
    """
    thresholds, answered, errors = _counts(confidence, correct)
    candidates = np.searchsorted(answered, counts, side="right") - 1
    candidates = candidates[candidates >= 0]
    # The example that sets a threshold is not a random draw above it, so it counts only if wrong.
    bounds = highest_rate(errors[candidates], answered[candidates] - 1, delta / len(counts))
    return thresholds[candidates], bounds


def why_no_threshold(size: int, target_error: float, delta: float) -> str:
    goal = f"an error of at most {100 * target_error:g}% with {100 * (1 - delta):g}% confidence"
    if target_error == 0:
        return f"No number of examples can guarantee {goal}."
    needed = _examples_needed(target_error, delta / _MIN_CANDIDATES)
    if size < needed:
        return (
            f"{size:,} examples are too few for an abstention threshold that guarantees {goal}: "
            f"that takes {needed:,} with no mistake among them, and more if there are some."
        )
    return (
        f"No abstention threshold guarantees {goal}: the most confident of these {size:,} "
        "examples are too few, or too often wrong."
    )


def _examples_needed(target_error: float, delta: float) -> float:
    """How many answers it takes to pass the test, if none is a mistake."""
    if target_error == 0:
        return math.inf
    return math.floor(math.log(delta) / math.log1p(-target_error)) + 2


def _counts(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each distinct confidence, highest first, with the examples and the errors at or above it."""
    negated, group = np.unique(-confidence, return_inverse=True)
    return -negated, np.bincount(group).cumsum(), np.bincount(group, 1 - correct).cumsum()
