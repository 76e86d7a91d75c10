"""How well an uncertainty score tells unfamiliar inputs from familiar ones."""

from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from bayesnn.evaluation.statistics import as_scores, bootstrap


def ood_metrics(familiar: Any, unfamiliar: Any) -> dict[str, float]:
    """Score how well an uncertainty tells unfamiliar inputs from familiar ones.

    Args:
        familiar: the uncertainty on inputs like the training data, of shape (examples,).
        unfamiliar: the same on other inputs, where it should be higher.

    Returns:
        `auroc`, `aupr` and `fpr95`. Unfamiliar is the positive class, so `fpr95` is the share of
        familiar inputs flagged by the highest threshold that catches 95% of the unfamiliar ones.
    """
    familiar, unfamiliar = as_scores("familiar", familiar), as_scores("unfamiliar", unfamiliar)
    scores = np.concatenate([familiar, unfamiliar])
    is_unfamiliar = np.arange(len(scores)) >= len(familiar)
    false_rate, true_rate, _ = roc_curve(is_unfamiliar, scores, drop_intermediate=False)
    return {
        "auroc": float(roc_auc_score(is_unfamiliar, scores)),
        "aupr": float(average_precision_score(is_unfamiliar, scores)),
        "fpr95": float(false_rate[np.searchsorted(true_rate, 0.95)]),
    }


def auroc_interval(familiar: Any, unfamiliar: Any) -> list[float]:
    """A 95% bootstrap interval. Ranking once makes each resample a count, not a sort."""
    size = len(familiar)
    ranks = rankdata(np.concatenate([familiar, unfamiliar]), method="dense").astype(int)

    def auroc(familiar_rows: np.ndarray, unfamiliar_rows: np.ndarray) -> dict[str, float]:
        counts = np.bincount(ranks[familiar_rows], minlength=len(ranks) + 1)
        below = counts.cumsum() - counts / 2  # A tie counts half.
        return {"auroc": below[ranks[size + unfamiliar_rows]].mean() / size}

    return bootstrap(auroc, size, len(unfamiliar))["auroc"]
