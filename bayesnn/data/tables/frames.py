"""Bringing the many dtypes that pandas has for one meaning to one dtype each."""

import datetime
import decimal
import numbers
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from bayesnn.data.tables.cells import PADDED_DASH, cell_text
from bayesnn.data.tables.durations import TIME_OF_DAY, is_typed_duration, to_durations
from bayesnn.errors import InputError

_EXACT_IN_A_FLOAT = 2**53


def as_cells(column: pd.Series) -> pd.Series:
    """As floats, booleans, dates, durations, times of day, or else stripped text.

    Numbers stay numbers among text, as do integers that are too long for a float.
    """
    dtype = column.dtype
    if isinstance(dtype, pd.SparseDtype):
        return as_cells(column.sparse.to_dense())
    if isinstance(dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if dtype.kind == "b":
        return column.astype("boolean")
    if dtype.kind == "f" or (dtype.kind in "iu" and not _has_long_integers(column)):
        values = column.to_numpy(dtype=float, na_value=np.nan)
        if np.isinf(values).any():
            raise InputError(f"column {column.name!r} holds infinity; make it a number or a gap")
        return pd.Series(values, column.index, name=column.name)
    if dtype.kind in "mM":
        index_type = pd.DatetimeIndex if dtype.kind == "M" else pd.TimedeltaIndex
        return pd.Series(index_type(column), column.index, name=column.name)
    try:
        codes, distinct = pd.factorize(column if dtype == "category" else column.astype(object))
    except TypeError:
        raise InputError(
            f"column {column.name!r} holds lists or other objects; give one value a cell"
        ) from None
    typed = _typed([*distinct.astype(object), None], column.name)
    return typed.take(codes).set_axis(column.index).rename(column.name)


def _has_long_integers(column: pd.Series) -> bool:
    filled = column.dropna()
    return len(filled) > 0 and max(int(filled.max()), -int(filled.min())) > _EXACT_IN_A_FLOAT


def _typed(cells: list[Any], name: Any) -> pd.Series:
    """Python objects in the dtype that they have in common."""
    cells = [_stripped(cell) if isinstance(cell, str | bytes) else cell for cell in cells]
    filled = pd.Series([None if cell == "" else cell for cell in cells], dtype=object, name=name)
    kind = types.infer_dtype(filled, skipna=True)
    if kind == "boolean":
        return filled.astype("boolean")
    if kind in ("timedelta", "timedelta64"):
        return pd.to_timedelta(filled)
    if kind == "time":
        return filled.astype(TIME_OF_DAY)
    if kind == "period":
        return pd.to_datetime(filled.map(pd.Period.to_timestamp, na_action="ignore"))
    if kind in ("date", "datetime", "datetime64"):
        zones = {str(getattr(cell, "tzinfo", None)) for cell in filled.dropna()}
        if len(zones) == 1 and (dates := pd.to_datetime(filled, errors="coerce")).notna().any():
            return dates
    if kind in ("string", "empty"):
        return filled.where(filled.notna(), "")
    mixed = pd.Series(list(map(_number_or_text, cells)), dtype=object, name=name)
    is_float = all(isinstance(cell, float) or cell == "" for cell in mixed)
    return as_cells(mixed.mask(mixed == "").astype(float)) if is_float else mixed


def _stripped(text: str | bytes) -> str:
    text = str(text)
    return PADDED_DASH if text.lstrip() == PADDED_DASH else text.strip()


def _number_or_text(cell: Any) -> float | str:
    if isinstance(cell, bool) or not isinstance(cell, numbers.Real | decimal.Decimal):
        return cell_text(cell)
    number: Any = cell
    is_exact = isinstance(cell, numbers.Integral | decimal.Decimal)
    return int(number) if is_exact and abs(number) > _EXACT_IN_A_FLOAT else float(number)


class FrameForm:
    """What an estimator that release 0.1 pickled did to a frame before its schema read it."""

    zones: dict[Any, datetime.tzinfo | None]
    labels: dict[Any, dict[object, str]]

    def apply(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({name: self._column(column) for name, column in frame.items()})

    def _column(self, column: pd.Series) -> pd.Series:
        if labels := self.labels.get(column.name):
            return column.astype(object).replace(labels)
        if isinstance(column.dtype, pd.PeriodDtype):
            return column.astype(object).map(str, na_action="ignore")
        cells, zone = as_cells(column), self.zones[column.name]
        if is_typed_duration(cells) and column.dtype != "category":
            unit = 3600 if cells.dtype == TIME_OF_DAY else 86_400
            return to_durations(cells).dt.total_seconds() / unit
        if zone and getattr(next(iter(column.dropna()), None), "tzinfo", None):
            return pd.to_datetime(column, utc=True).dt.tz_convert(zone)
        return cells
