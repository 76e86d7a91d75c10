"""Deciding what each column of a training table holds, and parsing it once."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import pandas as pd

from bayesnn.data.tables import dates
from bayesnn.data.tables.cells import (
    Decimal,
    dash_means_zero,
    holds_codes,
    holds_long_integers,
    is_numeric_column,
    mixed_units,
    name_key,
    shared_unit,
    to_numbers,
    without_unit,
)
from bayesnn.data.tables.durations import in_hours, is_duration_column, to_durations
from bayesnn.data.tables.features import read_dates
from bayesnn.data.tables.spellings import category_keys
from bayesnn.errors import InputError


class Choices(Protocol):
    """What the user has said of the columns."""

    categorical: list[str]
    numeric: list[str]
    keep: list[str]
    missing: list[str]
    date_order: dates.DateOrder
    time_zone: str | None


class Parsed(NamedTuple):
    """`values` are floats, dates, durations or pandas' categories.

    `form` says how they were written, as fields of the column that reads later tables.
    """

    values: pd.Series
    form: dict[str, Any]


def parse_column(
    cells: pd.Series, decimal: Decimal, choices: Choices, notes: Counter[str]
) -> Parsed:
    name = str(cells.name)
    if name not in choices.categorical:
        if name not in choices.numeric and dates.is_date_column(cells):
            return _parse_dates(cells, choices, notes)
        if is_duration_column(cells):
            return Parsed(to_durations(cells), {"is_hours": True})
        is_number = holds_numbers(cells, gap_codes_of(name, choices))
        if not is_number and (unit := shared_unit(cells)):
            values, form = parse_numbers(without_unit(cells, unit), decimal, choices)
            return Parsed(values, form | {"unit": unit})
        if is_number or name in choices.numeric:
            return parse_numbers(cells, decimal, choices)
        if units := mixed_units(cells):
            raise InputError(
                f"column {name!r} holds numbers in {' and '.join(units)}; write them in one unit, "
                f"or pass --drop {name!r} or --categorical {name!r}"
            )
    return Parsed(as_categories(cells), {})


def parse_numbers(cells: pd.Series, decimal: Decimal, choices: Choices) -> Parsed:
    missing, dash_is_zero = gap_codes_of(str(cells.name), choices), dash_means_zero(cells)
    values = to_numbers(cells, decimal, missing, dash_is_zero)
    return Parsed(values, {"missing": missing, "dash_is_zero": dash_is_zero})


def holds_numbers(cells: pd.Series, missing: Sequence[str] = ()) -> bool:
    """Whether the cells are amounts, and not text or codes."""
    if missing and cells.dtype == object:
        cells = cells[~cells.isin(missing)]
    if not is_numeric_column(cells) or holds_codes(cells):
        return False
    return not (holds_long_integers(cells) and 2 * cells.nunique() <= len(cells))


def gap_codes_of(name: str, choices: Choices) -> list[str]:
    """Each of `missing` is a code for every column, or COLUMN=CODE."""
    pairs = (entry.rpartition("=") for entry in choices.missing)
    return [code for column, _, code in pairs if not column or name_key(column) == name_key(name)]


def as_categories(cells: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(cells)
    categories = pd.Categorical.from_codes(codes, pd.Index(distinct.astype(object), dtype=object))
    return pd.Series(categories, cells.index, name=cells.name)


def comparable(values: pd.Series, decimal: Decimal) -> pd.Series:
    """Parsed values as floats, or as categories that have one spelling each. A gap is NaN."""
    if values.dtype == "category":
        keys = category_keys(values, decimal)[0]
        return keys.cat.remove_categories("") if "" in keys.cat.categories else keys
    if values.dtype.kind == "M":
        return dates.in_days(values)
    return in_hours(values) if values.dtype.kind == "m" else values


def _parse_dates(cells: pd.Series, choices: Choices, notes: Counter[str]) -> Parsed:
    dates.require_clear_years(cells, is_order_given=choices.date_order != "auto")
    order = dates.order_of_column(cells) if choices.date_order == "auto" else choices.date_order
    zone = choices.time_zone or dates.infer_zone(cells)
    codes = pd.Series(gap_codes_of(str(cells.name), choices), dtype=object, name=cells.name)
    codes = codes[codes.map(len) > 5]  # 32767 is a code for numbers, and no count of days.
    missing = [f"{day:%Y-%m-%d}" for day in dates.to_dates(codes, order).dropna()]
    values = read_dates(cells, order, zone, missing, notes)
    has_times = (values - values.dt.normalize()).max() > pd.Timedelta(0)
    zone = zone or (dates.UNKNOWN_ZONE if has_times else None)
    return Parsed(values, {"order": order, "zone": zone, "missing": missing})
