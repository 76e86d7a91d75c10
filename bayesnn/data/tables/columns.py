"""Fitting the columns of a schema to the training rows, and saying what was decided."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesnn.data.tables.cells import Decimal, cell_text
from bayesnn.data.tables.dates import in_days
from bayesnn.data.tables.durations import in_hours
from bayesnn.data.tables.features import (
    FEWEST_ROWS_STORED,
    MAX_CATEGORIES,
    CategoryColumn,
    Column,
    Cycle,
    DateColumn,
    NumericColumn,
    Seen,
    round_size,
)
from bayesnn.data.tables.spellings import category_keys
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

_CONSTANT = "constant in the training rows"
# From this share of the training rows, a category that was not kept is nothing unusual.
_COMMON = 0.05
# A cycle is learnt from dates that are closer than its period, and span nearly a whole one.
_CYCLE_DAYS: dict[Cycle, float] = {"day": 1, "week": 7, "year": 365}
_CYCLE_NAMES = {"day": "time of day", "week": "weekday", "year": "season"}
_TOTAL = re.compile(r"(grand )?(totals?|sum|average):?", re.IGNORECASE)


def fit_column(values: pd.Series, form: Mapping[str, Any], decimal: Decimal) -> Column | str:
    """The column for the parsed values of the training rows, or why they are of no use."""
    if values.isna().all():
        return "empty in the training rows"
    if values.dtype == "category":
        return _fit_categories(values, decimal)
    if values.dtype.kind == "M":
        return _fit_dates(values, form)
    numbers = in_hours(values) if values.dtype.kind == "m" else values
    if numbers.min() == numbers.max() and not numbers.hasnans:
        return _CONSTANT
    return fit_scale(str(values.name), numbers).model_copy(update=form)


def usable_columns(fitted: Mapping[str, Column | str]) -> list[Column]:
    """The columns in `fitted`. A string there says why one is left out, and goes in a warning."""
    left_out: dict[str, list[str]] = {}
    for name, reason in fitted.items():
        if isinstance(reason, str):
            left_out.setdefault(reason, []).append(repr(name))
    for reason, names in left_out.items():
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        log.warning("Left out %s%s: %s.", ", ".join(names[:20]), more, reason)
    if columns := [column for column in fitted.values() if not isinstance(column, str)]:
        return columns
    reasons = "".join(f"{', '.join(names[:3])}: {why}; " for why, names in left_out.items())
    raise InputError(f"no usable column is left beside the target; {reasons}add inputs that vary")


def fit_scale(name: str, values: pd.Series) -> NumericColumn:
    filled = values.dropna()
    mean, std = float(filled.mean()), float(filled.std(ddof=0))
    if (filled != filled.median()).sum() < FEWEST_ROWS_STORED:  # Exact moments would reveal cells.
        std = round_size(std if filled.min() < filled.max() else abs(mean))
        mean = math.copysign(std * math.ceil(abs(mean) / std), mean)
    return NumericColumn(
        name=name, mean=mean, std=std or 1, flags_gaps=values.hasnans, seen=Seen.of(filled)
    )


def refuse_totals(frame: pd.DataFrame) -> None:
    for name, cell in frame.iloc[-1].items() if len(frame) else ():
        is_total = isinstance(cell, str) and _TOTAL.fullmatch(cell)
        if is_total and (frame[[name]] == cell).to_numpy().sum() == 1:
            raise InputError(
                f"line {frame.index[-1]} holds totals ({cell!r}), not an example; delete it"
            )


def _fit_dates(dates: pd.Series, form: Mapping[str, Any]) -> DateColumn | str:
    name, days = str(dates.name), in_days(dates)
    distinct = np.unique(days.dropna())
    if len(distinct) < 2 and not days.hasnans:
        return _CONSTANT
    step = np.quantile(np.diff(distinct), 0.25) if len(distinct) > 1 else math.inf
    cycles = [c for c, length in _CYCLE_DAYS.items() if step < 0.9 * length <= np.ptp(distinct)]
    parts = ", ".join(["trend", *(_CYCLE_NAMES[cycle] for cycle in cycles)])
    first = "" if form["order"] == "auto" else f", with the {form['order']} first"
    period = f"from {dates.min():%Y-%m-%d} to {dates.max():%Y-%m-%d}"
    log.info("Column %r holds dates %s%s; using their %s.", name, period, first, parts)
    scale = fit_scale(name, days).model_copy(update={"missing": form["missing"]})
    return DateColumn(name=name, days=scale, cycles=cycles, order=form["order"], zone=form["zone"])


def _fit_categories(cells: pd.Series, decimal: Decimal) -> CategoryColumn | str:
    keys, verbatim = category_keys(cells, decimal)
    counts = pd.Series(np.bincount(keys.cat.codes), keys.cat.categories)
    if len(counts) < 2:
        return "empty in the training rows" if "" in counts else _CONSTANT
    if counts.max() < FEWEST_ROWS_STORED:
        return f"no value is in {FEWEST_ROWS_STORED} training rows, as with an ID or a comment"
    common = counts[(counts >= FEWEST_ROWS_STORED) | (counts.index == "")].sort_index()
    kept = sorted(common.sort_values(ascending=False, kind="stable").index[:MAX_CATEGORIES])
    others = counts.drop(kept)
    pooled = f"; {len(others):,} rarer one(s) are read as one" if len(others) else ""
    log.info("Column %r is categorical, with %d categories%s.", cells.name, len(kept), pooled)
    _note_spellings(cells[keys.isin(kept) & (keys != "")], keys)
    return CategoryColumn(
        name=str(cells.name),
        categories=kept,
        verbatim=[key for key in kept if key in verbatim],
        others_are_common=len(others) > 1 and others.sum() >= max(_COMMON * len(cells), 10),
    )


def _note_spellings(cells: pd.Series, keys: pd.Series) -> None:
    firsts = cells.drop_duplicates()
    spellings: dict[str, list[str]] = {}
    for cell, key in zip(firsts, keys[firsts.index], strict=True):
        spellings.setdefault(key, []).append(repr(cell_text(cell)))
    if merged := [" = ".join(texts[:3]) for texts in spellings.values() if len(texts) > 1]:
        log.warning("In %r, these are read as one category: %s.", cells.name, "; ".join(merged[:5]))
