"""Choosing the rows that train, validate and test: at random, by group or by time."""

import logging
import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesnn.errors import InputError
from bayesnn.pipeline.options import DataOptions

log = logging.getLogger(__name__)

_MOST_GROUPS_PER_ROW = 0.9
_BY_TIME = "Holding out the latest rows by %r."
_BY_GROUP = (
    "Holding out whole groups of %r, which is then no input. To split by time instead, write it "
    "as in 2024-03-31, or name it in --numeric."
)


class Grouping(NamedTuple):
    """Rows with one key stay together. If the keys are times, the latest rows are held out."""

    keys: pd.Series
    is_time: bool

    @classmethod
    def of(cls, keys: pd.Series, is_time: bool) -> "Grouping":
        log.info(_BY_TIME if is_time else _BY_GROUP, keys.name)
        return cls(keys, is_time)


def hold_out(labels: np.ndarray, config: DataOptions, by: Grouping | None) -> list[np.ndarray]:
    """The indices of the training, validation and test rows."""
    num_test = math.ceil(config.test_fraction * len(labels))
    num_val = math.ceil(config.val_fraction * (len(labels) - num_test))
    generator = np.random.RandomState(config.split_seed)
    order = generator.permutation(len(labels))
    if by is not None:
        parts = _by_group(by, generator, num_val, num_test)
        if untrained := len(np.setdiff1d(labels, labels[parts[0]])):
            log.warning("%d class(es) occur only in held-out rows, so are never learnt.", untrained)
        return [order[np.isin(order, part)] for part in parts]
    # As a rule, every class trains.
    firsts = np.unique(labels[order], return_index=True)[1]
    firsts = firsts if config.trains_on_every_class else firsts[:0]
    spare = np.delete(order, firsts)
    if num_test + num_val >= len(spare):
        raise InputError("no rows are left to train on; lower test_fraction or val_fraction")
    test, val, train = np.split(spare, [num_test, num_test + num_val])
    return [np.concatenate([order[firsts], train]), val, test]


def _by_group(
    by: Grouping, generator: np.random.RandomState, num_val: int, num_test: int
) -> list[np.ndarray]:
    if by.keys.hasnans:
        raise InputError(
            f"line {by.keys.isna().idxmax()} has no usable {by.keys.name!r} to split by; fill it "
            "in, or delete the row"
        )
    groups, keys = pd.factorize(by.keys, sort=True)
    waiting = np.arange(len(keys))[::-1] if by.is_time else generator.permutation(len(keys))
    if len(keys) < 2 + bool(num_val):
        raise InputError(
            f"{by.keys.name!r} has {len(keys)} different value(s), too few to train, validate and "
            "test on; split by another column"
        )
    sizes = np.bincount(groups)
    if not by.is_time and len(keys) > _MOST_GROUPS_PER_ROW * len(groups):
        log.warning("Nearly every row has its own %r, so the split is random.", by.keys.name)
    test = _take(waiting, sizes, num_test, by.is_time, num_spared=1 + bool(num_val))
    waiting = waiting[~np.isin(waiting, test)]
    val = _take(waiting, sizes, num_val, by.is_time, num_spared=1)
    train = waiting[~np.isin(waiting, val)]
    return [np.flatnonzero(np.isin(groups, part)) for part in (train, val, test)]


def _take(
    waiting: np.ndarray, sizes: np.ndarray, wanted: int, in_order: bool, num_spared: int
) -> np.ndarray:
    """The first groups, as many as come nearest to `wanted` rows, but never none."""
    if not wanted:
        return waiting[:0]
    if not in_order:  # A group that is far too large goes last, the largest very last.
        excess = np.maximum(sizes[waiting] - 2 * wanted, 0)
        waiting = waiting[excess.argsort(kind="stable")]
    totals = sizes[waiting[:-num_spared]].cumsum()
    return waiting[: np.abs(totals - wanted).argmin() + 1]
