"""Choosing the rows that train, validate and test: at random, by group or by time."""

import logging
import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesnn.data.cells import Decimal, is_numeric_column, to_numbers
from bayesnn.data.columns import are_years
from bayesnn.data.dates import in_days, infer_order, is_date_column, to_dates
from bayesnn.data.features import category_keys
from bayesnn.errors import InputError
from bayesnn.pipeline.options import DataOptions

log = logging.getLogger(__name__)


class Grouping(NamedTuple):
    """Rows with one key stay together. If the keys are times, the latest rows are held out."""

    keys: pd.Series
    is_time: bool

    @classmethod
    def by(cls, cells: pd.Series, decimal: Decimal, config: DataOptions) -> "Grouping":
        is_free = cells.name not in config.categorical
        if is_free and is_date_column(cells):
            order = infer_order([cells]) if config.date_order == "auto" else config.date_order
            found = cls(in_days(to_dates(cells, order)), True)
        elif cells.name in config.numeric or (is_free and _holds_years(cells, decimal)):
            found = cls(to_numbers(cells, decimal), True)
        else:
            keys = category_keys(cells, decimal)
            found = cls(keys.mask(keys == ""), False)
        how = "the latest rows by" if found.is_time else "whole groups, and so not learning from,"
        log.info("Holding out %s %r.", how, cells.name)
        return found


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
    """Each held-out part takes groups in turn, as many as bring it nearest to its size."""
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
    sizes, parts = np.bincount(groups), []
    for wanted, num_later in (num_test, 1 + bool(num_val)), (num_val, 1):
        totals = sizes[waiting[:-num_later]].cumsum()
        taken, waiting = np.split(waiting, [np.abs(totals - wanted).argmin() + 1 if wanted else 0])
        parts.append(taken)
    return [np.flatnonzero(np.isin(groups, part)) for part in (waiting, *parts[::-1])]


def _holds_years(cells: pd.Series, decimal: Decimal) -> bool:
    """IDs may lie in the range of years too, so the name must agree."""
    is_named = any(word in str(cells.name).casefold() for word in ("year", "yr"))
    return is_named and is_numeric_column(cells) and are_years(to_numbers(cells, decimal))
