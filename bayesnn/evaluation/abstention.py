"""Answering only when confident: what it costs in coverage, and what it saves in errors."""

import math
from typing import Any, NamedTuple

import numpy as np

from bayesnn.errors import InputError
from bayesnn.evaluation.statistics import as_scores


class RiskCoverage(NamedTuple):
    """Answering where confidence ≥ `threshold` covers `coverage`, with an error rate of `risk`."""

    threshold: np.ndarray
    coverage: np.ndarray
    risk: np.ndarray

    @property
    def area(self) -> float:
        return float(self.risk @ np.diff(self.coverage, prepend=0))


def risk_coverage(confidence: Any, correct: Any) -> RiskCoverage:
    """Trace the error rate against the share of examples answered, most confident first.

    Args:
        confidence: a score of shape (examples,), higher where the model is surer.
        correct: whether each prediction is right, of the same shape.

    Returns:
        One point for each distinct confidence, so that tied examples are answered together.
    """
    confidence, correct = as_scores("confidence", confidence), as_scores("correct", correct)
    if len(confidence) != len(correct):
        raise InputError(f"got {len(confidence)} confidences for {len(correct)} outcomes")
    negated, group = np.unique(-confidence, return_inverse=True)
    answered, errors = np.bincount(group).cumsum(), np.bincount(group, 1 - correct).cumsum()
    return RiskCoverage(-negated, answered / len(correct), errors / answered)


def abstention_threshold(confidence: Any, correct: Any, target_error: float) -> float:
    """Choose the confidence below which to abstain. It is an estimate, not a guarantee.

    Args:
        confidence: a score of shape (examples,), on validation data.
        correct: whether each prediction is right, of the same shape.
        target_error: the error rate wanted among the answered examples.

    Returns:
        The lowest threshold whose error rate is at most `target_error`; infinite if none is.
    """
    if not 0 <= target_error <= 1:
        raise InputError(f"target_error must be a fraction from 0 to 1, got {target_error!r}")
    curve = risk_coverage(confidence, correct)
    return float(curve.threshold[curve.risk <= target_error].min(initial=math.inf))
