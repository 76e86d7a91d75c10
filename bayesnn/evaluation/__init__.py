"""Scores for any model's predictions. They take tensors or arrays, and return plain numbers."""

from typing import TYPE_CHECKING

from bayesnn._lazy import exports

# Imported on first use, as `Conformal` needs none of the SciPy that the others load.
_EXPORTS = {
    "abstention": ["abstention_threshold", "risk_coverage"],
    "classification": ["bootstrap_intervals", "classification_metrics", "reliability"],
    "conformal": ["Conformal"],
    "ood": ["ood_metrics"],
    "regression": ["regression_metrics"],
    "shift": ["shift_curve"],
}
__getattr__ = exports(__name__, _EXPORTS)

if TYPE_CHECKING:
    from bayesnn.evaluation.abstention import abstention_threshold, risk_coverage
    from bayesnn.evaluation.classification import (
        bootstrap_intervals,
        classification_metrics,
        reliability,
    )
    from bayesnn.evaluation.conformal import Conformal
    from bayesnn.evaluation.ood import ood_metrics
    from bayesnn.evaluation.regression import regression_metrics
    from bayesnn.evaluation.shift import shift_curve

__all__ = [
    "Conformal",
    "abstention_threshold",
    "bootstrap_intervals",
    "classification_metrics",
    "ood_metrics",
    "regression_metrics",
    "reliability",
    "risk_coverage",
    "shift_curve",
]
