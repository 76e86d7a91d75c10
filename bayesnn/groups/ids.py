"""Arithmetic on group IDs: an integer for each row, equal for the rows of one group."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesnn.errors import InputError


def read_groups(groups: ArrayLike | None, num_rows: int) -> np.ndarray:
    """IDs from a user's labels of any type. Without labels, each row is its own group."""
    if groups is None:
        return np.arange(num_rows)
    labels = np.asarray(groups.cpu() if hasattr(groups, "cpu") else groups)
    if labels.shape not in ((num_rows,), (num_rows, 1)):
        raise InputError(
            f"groups has shape {labels.shape}; give one label for each of the {num_rows:,} rows"
        )
    if (is_missing := pd.isna(labels.ravel())).any():
        raise InputError(f"groups has no label at position {is_missing.argmax()}; give it one")
    return numbered(labels.ravel())


def numbered(labels: np.ndarray) -> np.ndarray:
    """IDs from 0, in the order in which the labels first come."""
    return pd.factorize(labels, use_na_sentinel=False)[0]


def equal_rows(columns: np.ndarray) -> np.ndarray:
    """One ID for the rows of a matrix that are equal. NaN equals NaN."""
    ids = np.zeros(len(columns), np.int64)
    for column in columns.T:
        ids = numbered(ids * len(ids) + numbered(column))
        if ids.max(initial=0) == len(ids) - 1:
            break
    return ids


def first_rows(ids: np.ndarray) -> np.ndarray:
    """The position of each group's first row, in order."""
    return np.sort(np.unique(ids, return_index=True)[1])


def group_sizes(ids: np.ndarray) -> np.ndarray:
    """For each row, the number of rows in its group."""
    return np.bincount(ids)[ids]


def ranks_within(ids: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows its group has."""
    return pd.Series(ids).groupby(ids).cumcount().to_numpy()


def num_pairs(ids: np.ndarray) -> float:
    """How many pairs of rows share a group."""
    sizes = np.bincount(ids).astype(float)
    return float(sizes @ (sizes - 1) / 2)


def linked(num_rows: int, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The connected components, with an edge from each of `rows` to its partner in `others`."""
    from scipy.sparse import coo_array  # Slow to import.
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(rows), bool), (rows, others)), (num_rows, num_rows))
    return numbered(connected_components(graph, directed=False)[1])


def merged(*groupings: np.ndarray) -> np.ndarray:
    """Rows share a group if they share one in any of the groupings."""
    count = len(groupings[0])
    firsts = [first_rows(ids)[ids] for ids in map(numbered, groupings)]
    return linked(count, np.tile(np.arange(count), len(firsts)), np.concatenate(firsts))


def balanced_rows(ids: np.ndarray) -> np.ndarray:
    """A mask that cuts each group down to the median size, so that no large one dominates."""
    if not len(ids):
        return np.zeros(0, bool)
    ids = numbered(ids)
    return ranks_within(ids) < np.median(np.bincount(ids))


def effective_size(ids: np.ndarray) -> float:
    """Kish's effective sample size, if the rows of a group are perfectly correlated."""
    return len(ids) ** 2 / (2 * num_pairs(ids) + len(ids))


def standard_error(values: np.ndarray, ids: np.ndarray) -> float:
    """The cluster-robust standard error of the mean of `values`."""
    return float(np.linalg.norm(np.bincount(ids, values - values.mean())) / len(values))
