"""Choosing the rows that train, validate and test: whole groups at random, or the latest."""

import logging
import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesnn.data.options import DataOptions
from bayesnn.errors import InputError
from bayesnn.groups.ids import first_rows, group_sizes, numbered

log = logging.getLogger(__name__)


class Holdout(NamedTuple):
    """The positions of each part's rows, in a random order of groups.

    Attributes:
        groups: each row's group. No fold divides one.
        calibrates: which rows may calibrate, being like those that will be predicted.
    """

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    groups: np.ndarray
    calibrates: np.ndarray

    @classmethod
    def of(cls, parts: list[np.ndarray], groups: np.ndarray) -> "Holdout":
        return cls(parts[0], parts[1], parts[2], groups, np.ones(len(groups), bool))

    @classmethod
    def in_order(cls, *sizes: int) -> "Holdout":
        """Consecutive parts of these sizes, whose rows are all independent."""
        rows = np.arange(sum(sizes))
        return cls.of(np.split(rows, np.cumsum(sizes[:2])), rows)


def by_group(
    labels: np.ndarray, groups: np.ndarray, options: DataOptions, stratify: bool = True
) -> Holdout:
    """Hold out whole groups. With `stratify`, each class trains, and is held out in proportion."""
    if (count := groups.max() + 1) < 2 + bool(options.val_fraction):
        raise InputError(
            f"the {len(groups):,} rows fall into {count} group(s), too few to hold any out; add "
            "rows that are no copies of these, or more groups"
        )
    parts = _random_parts(labels, groups, options, np.ones(len(labels), bool), stratify=stratify)
    return Holdout.of(parts, groups)


def within_groups(
    labels: np.ndarray, groups: np.ndarray, copies: np.ndarray, options: DataOptions
) -> Holdout:
    """Hold out rows of groups that also train, to stand for new rows of known groups.

    A row's copies still stay together.
    """
    distinct = first_rows(copies)
    has_group_mate = (group_sizes(groups[distinct]) > 1)[copies]
    order = np.random.RandomState(options.split_seed).permutation(len(labels))
    trains = np.isin(copies, copies[order[first_rows(groups[order])]])
    parts = _random_parts(labels, copies, options, has_group_mate, trains)
    return Holdout.of(parts, copies)._replace(calibrates=has_group_mate)


def by_time(
    labels: np.ndarray, times: pd.Series, groups: np.ndarray, options: DataOptions
) -> Holdout:
    """The latest rows test, and those before them validate."""
    steps = pd.factorize(times, sort=True)[0]
    queue = np.arange(steps.max() + 1)[::-1]
    order = np.random.RandomState(options.split_seed).permutation(len(labels))
    parts = _parts(steps, order, queue, len(labels), options, num_reserved=1)
    if missing := len(np.setdiff1d(labels, labels[parts[0]])):
        log.warning("%d class(es) occur only in held-out rows, so are never learnt.", missing)
    return Holdout.of(parts, groups)


def require_values(keys: pd.Series, options: DataOptions) -> None:
    if keys.nunique() < 2 + bool(options.val_fraction):
        raise InputError(
            f"{keys.name!r} has {keys.nunique()} different value(s), too few to train, validate "
            "and test on; split by another column"
        )


def strata(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group, the rarest class among its rows."""
    rarest_first = np.bincount(labels)[labels].argsort(kind="stable")
    return labels[rarest_first[np.unique(groups[rarest_first], return_index=True)[1]]]


def _random_parts(
    labels: np.ndarray,
    groups: np.ndarray,
    options: DataOptions,
    counted: np.ndarray,
    must_train: np.ndarray | None = None,
    stratify: bool = True,
) -> list[np.ndarray]:
    """The training, validation and test rows. The fractions are of the `counted` rows."""
    order = np.random.RandomState(options.split_seed).permutation(len(labels))
    if must_train is not None:  # Those rows came first in this order, so shuffle again.
        order = np.random.RandomState(options.split_seed).permutation(order)
    # Queue each group by its first row. By its earliest row in `order`, large groups would lead.
    groups = numbered(groups)
    queue = order.argsort()[first_rows(groups)].argsort()
    order = np.argsort(queue.argsort()[groups], kind="stable")
    sizes = np.bincount(groups)
    must_stay = np.zeros(len(sizes), bool)
    if must_train is not None:
        must_stay[groups[must_train]] = True
    count = int(counted.sum())
    # The largest group trains if it is more than twice the size of the test set.
    excess = np.maximum(sizes - 2 * math.ceil(options.test_fraction * count), 0)
    must_stay[excess.argmax()] |= excess.any()
    if stratify:
        # One group of each class trains.
        missing = order[~np.isin(labels[order], labels[must_stay[groups]])]
        must_stay[groups[missing[first_rows(labels[missing])]]] = True
        # Spread each class evenly along the queue, so that any stretch has them in proportion.
        classes = pd.Series(sizes[queue]).groupby(strata(labels, groups)[queue])
        free = pd.Series(np.where(must_stay, 0, sizes)[queue]).groupby(classes.ngroup())
        shares = (free.cumsum() - sizes[queue] / 2) / classes.transform("sum")
        queue = queue[shares.to_numpy().argsort(kind="stable")]
    candidates = queue[~must_stay[queue]]
    candidates = candidates[excess[candidates].argsort(kind="stable")]  # Oversized groups go last.
    return _parts(groups, order, candidates, count, options, num_reserved=int(not must_stay.any()))


def _parts(
    groups: np.ndarray,
    order: np.ndarray,
    queue: np.ndarray,
    count: int,
    options: DataOptions,
    num_reserved: int,
) -> list[np.ndarray]:
    """The first groups in the queue test, and the next validate. All others train.

    The last `num_reserved` are never held out. Each part lists its rows in `order`.
    """
    num_test = math.ceil(options.test_fraction * count)
    num_val = math.ceil(options.val_fraction * (count - num_test))
    if num_test + num_val >= count:
        raise InputError("no rows are left to train on; lower test_fraction or val_fraction")
    if len(queue) - num_reserved < bool(num_test) + bool(num_val):
        raise InputError(
            "each class needs a group of its own to train on, which leaves none to hold out; add "
            "rows that are no copies, or more groups"
        )
    sizes = np.bincount(groups)
    test = _take(queue[: len(queue) - num_reserved - bool(num_val)], sizes, num_test)
    val = _take(queue[len(test) : len(queue) - num_reserved], sizes, num_val)
    part_of = np.zeros(len(sizes), int)
    part_of[val], part_of[test] = 1, 2
    return [order[part_of[groups[order]] == part] for part in range(3)]


def _take(queue: np.ndarray, sizes: np.ndarray, wanted: int) -> np.ndarray:
    """The leading groups whose rows come nearest to `wanted`; at least one, if any is wanted."""
    if not wanted:
        return queue[:0]
    return queue[: np.abs(sizes[queue].cumsum() - wanted).argmin() + 1]
