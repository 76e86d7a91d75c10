"""Whether the rows of a group share more of the target than their inputs explain."""

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from bayesnn.groups.ids import group_sizes
from bayesnn.groups.keys import MOST_ROWS_PER_UNNAMED, is_number, standardised

_MOST_ROWS, _MOST_INPUTS, _FEWEST_VALUES = 50_000, 100, 10
# Targets that share an ID differ by at most this share of those with neighbouring IDs.
_MOST_VARIANCE_LEFT, _LEAST_Z = 0.75, 4.5


def linear_errors(values: pd.DataFrame, target: np.ndarray) -> np.ndarray:
    """What a linear model leaves of the target's ranks, or NaN where it is not known."""
    count = min(len(values) // 10, _MOST_INPUTS)
    inputs = standardised(values.select_dtypes(float).iloc[:, :count])
    ranks = rankdata(target, nan_policy="omit")
    ranks -= np.nanmean(ranks)
    rows = np.flatnonzero(~np.isnan(ranks))[:: len(target) // _MOST_ROWS + 1]
    return ranks - inputs @ np.linalg.lstsq(inputs[rows], ranks[rows], rcond=None)[0]


def shared_variance(ids: np.ndarray, errors: np.ndarray) -> float:
    """How much of a row's error the other rows of its group tell, or 0 if chance explains it."""
    errors = np.nan_to_num(errors)
    sums, num_mates = np.bincount(ids, errors), group_sizes(ids) - 1
    products = sums**2 - np.bincount(ids, errors**2)
    # The variance of those products' sum, if the errors' signs were independent.
    variance = 2 * (np.bincount(ids, errors**2) ** 2 - np.bincount(ids, errors**4)).sum()
    if products.sum() <= 3 * max(variance, 0) ** 0.5 or not variance:
        return 0.0
    guesses = (sums[ids] - errors) / (num_mates + 1)
    return float((guesses @ errors) ** 2 / (guesses @ guesses))


def has_group_effect(column: np.ndarray, errors: np.ndarray) -> bool:
    """Whether the errors are closer at one value of a number than at two adjacent ones."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(column + errors)))
    rows = shuffled[np.argsort(column[shuffled], kind="stable")]
    steps, is_same = np.diff(errors[rows]) ** 2, np.diff(column[rows]) == 0
    # Each step within a value is set against the step to the next value, where the noise is alike.
    ends = np.flatnonzero(~is_same)
    inside = np.flatnonzero(is_same[: ends.max(initial=0)])
    following = ends[np.searchsorted(ends, inside)]
    is_used = following - inside <= MOST_ROWS_PER_UNNAMED
    same, adjacent = steps[inside[is_used]], steps[following[is_used]]
    if (num_values := len(np.unique(following[is_used]))) < _FEWEST_VALUES:
        return False
    error = same.std() * (1 / len(same) + 1 / num_values) ** 0.5
    is_clear = adjacent.mean() - same.mean() > _LEAST_Z * error
    return bool(is_clear and same.mean() < _MOST_VARIANCE_LEFT * adjacent.mean())


def is_label(column: pd.Series, target: np.ndarray) -> bool:
    """Whether a column's values only name groups: the target does not follow their order."""
    if not is_number(column):
        return True
    if (column.dropna() % 1 != 0).any():
        return False
    ranks = rankdata(pd.Series(target).groupby(column.to_numpy()).mean().dropna())
    trend = np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]
    smoothness = np.corrcoef(ranks[1:], ranks[:-1])[0, 1]
    return bool(max(abs(trend), smoothness) * len(ranks) ** 0.5 < 3)
