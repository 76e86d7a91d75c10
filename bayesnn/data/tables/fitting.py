"""Deciding what each column of a training table holds, parsing it, and fitting its encoding."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesnn.data.options import Decimal, TableOptions
from bayesnn.data.tables.categories import as_categories, category_keys
from bayesnn.data.tables.cells import cell_text
from bayesnn.data.tables.columns import (
    MAX_CATEGORIES,
    MIN_ROWS_STORED,
    CategoryColumn,
    Column,
    Cycle,
    DateColumn,
    NumericColumn,
    Seen,
    TextColumn,
    read_dates,
    round_magnitude,
)
from bayesnn.data.tables.dates import (
    UNKNOWN_ZONE,
    in_days,
    in_hours,
    infer_zone,
    is_date_column,
    is_duration_column,
    order_of_column,
    require_clear_years,
    to_dates,
    to_durations,
)
from bayesnn.data.tables.gap_codes import gap_codes_of
from bayesnn.data.tables.numbers import (
    dash_means_zero,
    holds_numbers,
    mixed_units,
    shared_unit,
    to_numbers,
    without_unit,
)
from bayesnn.data.tables.text import is_free_text, text_key
from bayesnn.errors import InputError
from bayesnn.limits import MAX_VALUES

log = logging.getLogger(__name__)


_CONSTANT = "constant in the training rows"
# If the rare categories together hold this share of the rows, a new category is not unusual.
_COMMON_SHARE = 0.05
# A cycle is encoded if the dates are closer together than its period, and span nearly a whole one.
_CYCLE_DAYS: dict[Cycle, float] = {"day": 1, "week": 7, "year": 365}
_CYCLE_NAMES = {"day": "time of day", "week": "weekday", "year": "season"}
# All of a table's text shares the most buckets. More would be more accurate, and slower to train.
_MIN_BUCKETS, _MAX_BUCKETS, _MAX_TEXT_VALUES = 16, 512, MAX_VALUES // 4
# The length of a text's inputs. They share a prior with the other columns, so a longer one overfits
# their words, and a much shorter one shrinks them to nothing.
_TEXT_LENGTH = 4.0

# How a column's cells were written, as values for the fields of its fitted `Column`.
ColumnForm = dict[str, Any]


class Parsed(NamedTuple):
    """A training column as floats, dates, durations or a pandas categorical."""

    values: pd.Series
    form: ColumnForm


def parse_column(
    cells: pd.Series, decimal: Decimal, options: TableOptions, notes: Counter[str]
) -> Parsed:
    """Decide whether the cells are dates, durations, numbers, text or categories; parse them."""
    name = str(cells.name)
    if name not in options.categorical:
        if name not in options.numeric and is_date_column(cells):
            return _parse_dates(cells, options, notes)
        if is_duration_column(cells):
            return Parsed(to_durations(cells), {"is_hours": True})
        is_number = holds_numbers(cells, gap_codes_of(name, options))
        if not is_number and (unit := shared_unit(cells)):
            values, form = parse_numbers(without_unit(cells, unit), decimal, options)
            return Parsed(values, form | {"unit": unit})
        if is_number or name in options.numeric:
            return parse_numbers(cells, decimal, options)
        if units := mixed_units(cells):
            raise InputError(
                f"column {name!r} holds numbers in {' and '.join(units)}; write them in one unit, "
                f"or pass --drop {name!r} or --categorical {name!r}"
            )
        if is_free_text(cells, MIN_ROWS_STORED, is_kept=name in options.keep):
            return Parsed(as_categories(cells), {"is_text": True})
    return Parsed(as_categories(cells), {})


def parse_numbers(cells: pd.Series, decimal: Decimal, options: TableOptions) -> Parsed:
    missing, dash_is_zero = gap_codes_of(str(cells.name), options), dash_means_zero(cells)
    values = to_numbers(cells, decimal, missing, dash_is_zero)
    return Parsed(values, {"missing": missing, "dash_is_zero": dash_is_zero})


def _parse_dates(cells: pd.Series, options: TableOptions, notes: Counter[str]) -> Parsed:
    require_clear_years(cells, is_order_given=options.date_order != "auto")
    order = order_of_column(cells) if options.date_order == "auto" else options.date_order
    zone = options.time_zone or infer_zone(cells)
    codes = pd.Series(gap_codes_of(str(cells.name), options), dtype=object, name=cells.name)
    codes = codes[codes.map(len) > 5]  # Else 32767 would be read as a serial day number.
    missing = [f"{day:%Y-%m-%d}" for day in to_dates(codes, order).dropna()]
    values = read_dates(cells, order, zone, missing, notes)
    has_times = (values - values.dt.normalize()).max() > pd.Timedelta(0)
    zone = zone or (UNKNOWN_ZONE if has_times else None)
    return Parsed(values, {"order": order, "zone": zone, "missing": missing})


def comparable(values: pd.Series, decimal: Decimal) -> pd.Series:
    """Parsed values in a form to compare rows by: floats or normalised categories, with NaN."""
    if values.dtype == "category":
        keys = category_keys(values, decimal)[0]
        return keys.cat.remove_categories("") if "" in keys.cat.categories else keys
    if values.dtype.kind == "M":
        return in_days(values)
    return in_hours(values) if values.dtype.kind == "m" else values


def fit_column(values: pd.Series, form: ColumnForm, decimal: Decimal) -> Column | str:
    """Fit a column to the parsed training values, or give the reason why they are of no use."""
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


def num_text_buckets(num_rows: int, num_texts: int) -> int:
    """For each column of free text: a power of 2, within the limits on width and on memory."""
    most = min(_MAX_BUCKETS, _MAX_TEXT_VALUES // num_rows) // max(num_texts, 1)
    return 1 << max(most, _MIN_BUCKETS).bit_length() - 1


def fit_text(cells: pd.Series, num_buckets: int) -> TextColumn | str:
    keys = set(map(text_key, cells.unique()))
    if len(keys) < 2:
        return "empty in the training rows" if "" in keys else _CONSTANT
    log.info("Column %r is free text; hashing its words into %d inputs.", cells.name, num_buckets)
    return TextColumn(
        name=str(cells.name), num_buckets=num_buckets, length=_TEXT_LENGTH, flags_gaps="" in keys
    )


def fit_scale(name: str, values: pd.Series) -> NumericColumn:
    filled = values.dropna()
    mean, std = float(filled.mean()), float(filled.std(ddof=0))
    if (filled != filled.median()).sum() < MIN_ROWS_STORED:  # Exact moments would reveal cells.
        std = round_magnitude(std if filled.min() < filled.max() else abs(mean))
        mean = math.copysign(std * math.ceil(abs(mean) / std), mean)
    return NumericColumn(
        name=name, mean=mean, std=std or 1, flags_gaps=values.hasnans, seen=Seen.of(filled)
    )


def _fit_dates(dates: pd.Series, form: ColumnForm) -> DateColumn | str:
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
    if counts.max() < MIN_ROWS_STORED:
        return f"no value is in {MIN_ROWS_STORED} training rows, as with an ID or a name"
    common = counts[(counts >= MIN_ROWS_STORED) | (counts.index == "")].sort_index()
    kept = sorted(common.sort_values(ascending=False, kind="stable").index[:MAX_CATEGORIES])
    others = counts.drop(kept)
    pooled = f"; {len(others):,} rarer one(s) are read as one" if len(others) else ""
    log.info("Column %r is categorical, with %d categories%s.", cells.name, len(kept), pooled)
    _warn_of_merged_spellings(cells[keys.isin(kept) & (keys != "")], keys)
    return CategoryColumn(
        name=str(cells.name),
        categories=kept,
        verbatim=[key for key in kept if key in verbatim],
        others_are_common=len(others) > 1 and others.sum() >= max(_COMMON_SHARE * len(cells), 10),
    )


def _warn_of_merged_spellings(cells: pd.Series, keys: pd.Series) -> None:
    firsts = cells.drop_duplicates()
    spellings: dict[str, list[str]] = {}
    for cell, key in zip(firsts, keys[firsts.index], strict=True):
        spellings.setdefault(key, []).append(repr(cell_text(cell)))
    if merged := [" = ".join(texts[:3]) for texts in spellings.values() if len(texts) > 1]:
        log.warning("In %r, these are read as one category: %s.", cells.name, "; ".join(merged[:5]))


def usable_columns(fitted: Mapping[str, Column | str]) -> list[Column]:
    """Keep the fitted columns, and warn of each one that has a reason in its place."""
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
