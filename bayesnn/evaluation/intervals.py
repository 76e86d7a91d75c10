"""95% intervals that cover with few examples too, and where no mistake has been seen.

A plain bootstrap never draws a score outside those observed. This one gives the examples
Dirichlet weights, and leaves one example's weight for the best or the worst that could still come
(Gaffke's bound). For scores of 0 and 1 that is the Clopper–Pearson interval.

Each function may be given the examples' group IDs. A group is then weighted as one, and the
examples count as many as they would if each group's scores were all alike.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.stats import beta

from bayesnn.groups.ids import effective_size, read_groups

TAIL = 0.025
_NUM_RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 2**20
# With fewer scores than this, a mean of unbounded scores gets no interval.
_MIN_UNBOUNDED_SCORES = 5


def highest_rate(count: np.ndarray | float, size: np.ndarray | float, delta: float) -> np.ndarray:
    """The Clopper–Pearson bound: a rate seen `count` times in `size` is higher with chance δ."""
    return np.where(count < size, beta.isf(delta, count + 1, size - count), 1.0)


def rate_interval(outcomes: np.ndarray, groups: np.ndarray | None = None) -> list[float]:
    """The interval for the mean of outcomes from 0 to 1, one for each example."""
    size = len(outcomes) if groups is None else effective_size(groups)
    count = outcomes.sum() * (size / len(outcomes))
    lower, upper = 1 - highest_rate(size - count, size, TAIL), highest_rate(count, size, TAIL)
    return [float(lower), float(upper)]


def mean_interval(
    scores: np.ndarray, lowest: float, highest: float, groups: np.ndarray | None = None
) -> list[float]:
    """The interval for the mean of scores, given the range in which an unseen one may lie."""
    means, unseen = resample(lambda weights: weights @ scores, read_groups(groups, len(scores)))
    return percentiles(means + unseen * (lowest - means), means + unseen * (highest - means))


def unbounded_mean_interval(
    scores: np.ndarray, floor: float = -math.inf, groups: np.ndarray | None = None
) -> list[float]:
    """The interval for the mean of unbounded scores, whose range is extrapolated."""
    ids = read_groups(groups, len(scores))
    group_means = np.bincount(ids, scores) / np.bincount(ids)
    if len(group_means) < _MIN_UNBOUNDED_SCORES:
        return [floor, math.inf]
    # The fewer the scores, the less their extremes say about the tails. By simulation, this factor
    # covers the squares of Gaussian, Laplace and Student's t errors.
    mean, factor = scores.mean(), 2 + 60 / len(group_means)
    lowest, highest = (
        mean + factor * (end - mean) for end in (group_means.min(), group_means.max())
    )
    return mean_interval(scores, max(lowest, floor), highest, groups)


def resample(
    statistic: Callable[..., np.ndarray], *samples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Recompute a statistic under random weights, the same ones at every call.

    Args:
        statistic: gets weights of shape (resamples, size) for each sample; each row sums to 1.
        samples: for each independent sample, its examples' group IDs.

    Returns:
        The statistic for each resample, and the share of the weight that the unseen examples take.
    """
    generator = np.random.default_rng(0)
    at_once, results = max(1, _WEIGHTS_AT_ONCE // sum(map(len, samples))), []

    def weights(ids: np.ndarray, count: int) -> np.ndarray:
        drawn = generator.dirichlet(np.ones(ids.max() + 1), count)[:, ids]
        return drawn / drawn.sum(1, keepdims=True)

    for start in range(0, _NUM_RESAMPLES, at_once):
        count = min(at_once, _NUM_RESAMPLES - start)
        results.append(statistic(*(weights(ids, count) for ids in samples)))
    sizes = map(effective_size, samples)
    seen = np.prod([generator.beta(size, 1, _NUM_RESAMPLES) for size in sizes], axis=0)
    return np.concatenate(results), 1 - seen


def percentiles(lower: np.ndarray, upper: np.ndarray) -> list[float]:
    """The interval from resamples of each of its ends."""
    return [
        float(np.quantile(lower, TAIL, method="lower")),
        float(np.quantile(upper, 1 - TAIL, method="higher")),
    ]
