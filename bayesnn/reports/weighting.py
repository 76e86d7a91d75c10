"""Rows drawn in proportion to their weights. Any plain score of them is then a weighted one."""

import dataclasses

import numpy as np
from torch import Tensor

from bayesnn.data.splits import Layout, Splits


def drawn_rows(importance: Tensor, may_repeat: bool = False) -> np.ndarray:
    """Positions in order, each as often on average as its weight says. Equal weights keep all.

    Copies lose fewer rows, but are not independent, so they suit no interval or guarantee.
    """
    weights = importance.double().numpy()
    expected = weights / (weights.mean() if may_repeat else weights.max())
    # The seed is fixed, so that runs with the same weights are scored on the same rows.
    counts = np.floor(expected + np.random.default_rng(0).random(len(weights)))
    return np.arange(len(weights)).repeat(counts.astype(int))


def with_weighted_test(splits: Splits) -> Splits:
    """The splits, with the test rows thinned to a sample of the weighted population."""
    if splits.weights is None:
        return splits
    rows, holdout = drawn_rows(splits.importance("test")), splits.holdout
    return dataclasses.replace(
        splits,
        test=(splits.test[0][rows], splits.test[1][rows]),
        test_names=[splits.test_names[row] for row in rows] if splits.test_names else (),
        layout=Layout(splits.grouping, holdout._replace(test=holdout.test[rows])),
    )
