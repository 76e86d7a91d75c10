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
        calibrates: whether each row, when held out, is like those that will be predicted.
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
        """For parts of these sizes, whose rows are all independent."""
        rows = np.arange(sum(sizes))
        return cls.of(np.split(rows, np.cumsum(sizes[:2])), rows)


def by_group(
    labels: np.ndarray, groups: np.ndarray, config: DataOptions, stratify: bool = True
) -> Holdout:
    """Hold out whole groups, with each class in proportion. Every class trains."""
    if (count := groups.max() + 1) < 2 + bool(config.val_fraction):
        raise InputError(
            f"the {len(groups):,} rows fall into {count} group(s), too few to hold any out; add "
            "rows that are no copies of these, or more groups"
        )
    parts = _stratified(labels, groups, config, np.ones(len(labels), bool), stratify=stratify)
    return Holdout.of(parts, groups)


def within_groups(
    labels: np.ndarray, groups: np.ndarray, copies: np.ndarray, config: DataOptions
) -> Holdout:
    """Hold out rows of groups that train too. Copies still stay together."""
    distinct = first_rows(copies)
    has_mate = (group_sizes(groups[distinct]) > 1)[copies]
    order = np.random.RandomState(config.split_seed).permutation(len(labels))
    trains = np.isin(copies, copies[order[first_rows(groups[order])]])
    parts = _stratified(labels, copies, config, has_mate, trains)
    return Holdout.of(parts, copies)._replace(calibrates=has_mate)


def by_time(
    labels: np.ndarray, times: pd.Series, groups: np.ndarray, config: DataOptions
) -> Holdout:
    """The latest rows test, and those before them validate."""
    steps = pd.factorize(times, sort=True)[0]
    waiting = np.arange(steps.max() + 1)[::-1]
    order = np.random.RandomState(config.split_seed).permutation(len(labels))
    parts = _parts(steps, order, waiting, len(labels), config, num_spared=1)
    if untrained := len(np.setdiff1d(labels, labels[parts[0]])):
        log.warning("%d class(es) occur only in held-out rows, so are never learnt.", untrained)
    return Holdout.of(parts, groups)


def require_values(keys: pd.Series, config: DataOptions) -> None:
    if keys.nunique() < 2 + bool(config.val_fraction):
        raise InputError(
            f"{keys.name!r} has {keys.nunique()} different value(s), too few to train, validate "
            "and test on; split by another column"
        )


def strata(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group, the rarest class among its rows."""
    rarest_first = np.bincount(labels)[labels].argsort(kind="stable")
    return labels[rarest_first[np.unique(groups[rarest_first], return_index=True)[1]]]


def _stratified(
    labels: np.ndarray,
    groups: np.ndarray,
    config: DataOptions,
    counted: np.ndarray,
    must_train: np.ndarray | None = None,
    stratify: bool = True,
) -> list[np.ndarray]:
    """The fractions are of the `counted` rows."""
    order = np.random.RandomState(config.split_seed).permutation(len(labels))
    if must_train is not None:  # Those were the first in this order, which would favour some.
        order = np.random.RandomState(config.split_seed).permutation(order)
    # By the place of each group's first row, as large groups would come early by their best one.
    groups = numbered(groups)
    waiting = order.argsort()[first_rows(groups)].argsort()
    order = np.argsort(waiting.argsort()[groups], kind="stable")
    sizes = np.bincount(groups)
    is_kept = np.zeros(len(sizes), bool)
    if must_train is not None:
        is_kept[groups[must_train]] = True
    count = int(counted.sum())
    excess = np.maximum(sizes - 2 * math.ceil(config.test_fraction * count), 0)
    is_kept[excess.argmax()] |= excess.any()
    if stratify:
        untrained = order[~np.isin(labels[order], labels[is_kept[groups]])]
        is_kept[groups[untrained[first_rows(labels[untrained])]]] = True
        # Each class is spread evenly along the queue, so any stretch of it has them in proportion.
        classes = pd.Series(sizes[waiting]).groupby(strata(labels, groups)[waiting])
        free = pd.Series(np.where(is_kept, 0, sizes)[waiting]).groupby(classes.ngroup())
        shares = (free.cumsum() - sizes[waiting] / 2) / classes.transform("sum")
        waiting = waiting[shares.to_numpy().argsort(kind="stable")]
    spare = waiting[~is_kept[waiting]]
    spare = spare[excess[spare].argsort(kind="stable")]  # A group that is far too large goes last.
    return _parts(groups, order, spare, count, config, num_spared=int(not is_kept.any()))


def _parts(
    groups: np.ndarray,
    order: np.ndarray,
    waiting: np.ndarray,
    count: int,
    config: DataOptions,
    num_spared: int,
) -> list[np.ndarray]:
    """The first of the `waiting` groups test, and the next validate. All others train."""
    num_test = math.ceil(config.test_fraction * count)
    num_val = math.ceil(config.val_fraction * (count - num_test))
    if num_test + num_val >= count:
        raise InputError("no rows are left to train on; lower test_fraction or val_fraction")
    if len(waiting) - num_spared < bool(num_test) + bool(num_val):
        raise InputError(
            "each class needs a group of its own to train on, which leaves none to hold out; add "
            "rows that are no copies, or more groups"
        )
    sizes = np.bincount(groups)
    test = _take(waiting[: len(waiting) - num_spared - bool(num_val)], sizes, num_test)
    val = _take(waiting[len(test) : len(waiting) - num_spared], sizes, num_val)
    part_of = np.zeros(len(sizes), int)
    part_of[val], part_of[test] = 1, 2
    return [order[part_of[groups[order]] == part] for part in range(3)]


def _take(waiting: np.ndarray, sizes: np.ndarray, wanted: int) -> np.ndarray:
    """The first groups, as many as come nearest to `wanted` rows, but never none."""
    if not wanted:
        return waiting[:0]
    return waiting[: np.abs(sizes[waiting].cumsum() - wanted).argmin() + 1]
