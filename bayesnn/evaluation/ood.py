"""How well an uncertainty score tells unfamiliar inputs from familiar ones."""

import numpy as np

from bayesnn.evaluation.inputs import Values, as_scores
from bayesnn.evaluation.intervals import percentiles, resample
from bayesnn.groups.ids import read_groups


def ood_metrics(familiar: Values, unfamiliar: Values) -> dict[str, float]:
    """Score how well an uncertainty tells unfamiliar inputs from familiar ones.

    Args:
        familiar: the uncertainty on inputs like the training data, of shape (examples,).
        unfamiliar: the same on other inputs, where it should be higher.

    Returns:
        `auroc`, `aupr` and `fpr95`. Unfamiliar is the positive class, so `fpr95` is the share of
        familiar inputs flagged by the highest threshold that catches 95% of the unfamiliar ones.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve  # Slow to import.

    familiar, unfamiliar = as_scores("familiar", familiar), as_scores("unfamiliar", unfamiliar)
    scores = np.concatenate([familiar, unfamiliar])
    is_unfamiliar = np.arange(len(scores)) >= len(familiar)
    false_rate, true_rate, _ = roc_curve(is_unfamiliar, scores, drop_intermediate=False)
    return {
        "auroc": float(roc_auc_score(is_unfamiliar, scores)),
        "aupr": float(average_precision_score(is_unfamiliar, scores)),
        "fpr95": float(false_rate[np.searchsorted(true_rate, 0.95)]),
    }


def auroc_interval(
    familiar: Values,
    unfamiliar: Values,
    groups: np.ndarray | None = None,
    unfamiliar_groups: np.ndarray | None = None,
) -> list[float]:
    """A 95% interval, given each side's groups. Sorted, a resample is a running sum."""
    familiar, unfamiliar = as_scores("familiar", familiar), as_scores("unfamiliar", unfamiliar)
    order = familiar.argsort()
    ids = read_groups(None if groups is None else groups[order], len(familiar))
    familiar = familiar[order]
    below = np.searchsorted(familiar, unfamiliar, side="left")
    up_to = np.searchsorted(familiar, unfamiliar, side="right")

    def auroc(familiar_weights: np.ndarray, unfamiliar_weights: np.ndarray) -> np.ndarray:
        totals = np.pad(familiar_weights.cumsum(1), [(0, 0), (1, 0)])
        beaten = (totals[:, below] + totals[:, up_to]) / 2  # A tie counts half.
        return (unfamiliar_weights * beaten).sum(1)

    areas, unseen = resample(auroc, ids, read_groups(unfamiliar_groups, len(unfamiliar)))
    return percentiles(areas * (1 - unseen), np.minimum(areas * (1 - unseen) + unseen, 1))
