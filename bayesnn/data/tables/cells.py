"""A table's cells before they are parsed: their text, their gaps and their dtypes.

A column of dtype object holds text, with "" for a gap (a missing value). Numbers may stand among
the text, as they do in a workbook.
"""

import datetime
import decimal
import numbers
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from bayesnn.errors import InputError

Cell: TypeAlias = Any  # Text, or whatever a workbook or a data frame holds.
Row = tuple[int, list[Cell]]  # A line number and its cells.

TIME_OF_DAY = pd.ArrowDtype(pa.time64("us"))
# Excel's accounting formats write zero like this, so its spaces are never stripped.
PADDED_DASH = "-   "
DASHES = "-", "–", "—", PADDED_DASH
MISSING_TEXT = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
# "None" and "-" can be real categories, so they mean a gap only among numbers.
_MISSING_NUMBER = MISSING_TEXT | {*DASHES, "none", "--", ".", "#div/0!", "#value!"}
_EXACT_IN_A_FLOAT = 2**53


def normalized(text: str) -> str:
    """The text in Unicode's NFKC form, with single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def name_key(name: str) -> str:
    """A key that is equal for names that differ only in case or spacing."""
    return normalized(name).casefold()


def names_in(cells: Iterable[str], expected: Sequence[str]) -> int:
    """How many of the expected names are among the cells."""
    return len(set(map(name_key, cells)) & set(map(name_key, expected))) if expected else 0


def cell_text(cell: Cell) -> str:
    """A typed cell as a CSV would hold it."""
    if isinstance(cell, str):
        return cell
    if pd.isna(cell):
        return ""
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, pd.Timedelta):
        return str(cell.to_pytimedelta())
    return str(cell).removesuffix(".0")


def is_missing(cells: pd.Series) -> pd.Series:
    """Which cells are gaps, in a column of numbers, dates or times."""
    if cells.dtype != object:
        return cells.isna()
    texts = (cell for cell in cells.unique() if isinstance(cell, str))
    return cells.isin([text for text in texts if text.casefold() in _MISSING_NUMBER])


def filled_sample(cells: pd.Series, size: int = 500) -> pd.Series:
    """Up to `size` filled cells, evenly spaced along the column."""
    filled = cells.iloc[:: len(cells) // (20 * size) + 1]
    filled = filled[~is_missing(filled)]
    if len(filled) < size:  # The column is short, or mostly gaps.
        filled = cells[~is_missing(cells)]
    return filled.iloc[:: len(filled) // size + 1]


def unreadable(cells: pd.Series, is_unparsed: pd.Series | np.ndarray) -> pd.Series:
    """The cells that could not be parsed, although they are not gaps."""
    unparsed = cells[is_unparsed]
    return unparsed[~is_missing(unparsed)]


def as_cells(column: pd.Series) -> pd.Series:
    """Reduce pandas' many dtypes to floats, booleans, dates, durations, times of day or text.

    Numbers that stand among text stay Python numbers, as do integers too long for a float.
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
    typed = _with_common_dtype([*distinct.astype(object), None], column.name)
    return typed.take(codes).set_axis(column.index).rename(column.name)


def _has_long_integers(column: pd.Series) -> bool:
    filled = column.dropna()
    return len(filled) > 0 and max(int(filled.max()), -int(filled.min())) > _EXACT_IN_A_FLOAT


def _with_common_dtype(cells: list[Cell], name: Hashable) -> pd.Series:
    """Convert Python objects to the dtype that they have in common."""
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


def _number_or_text(cell: Cell) -> float | str:
    if isinstance(cell, bool) or not isinstance(cell, numbers.Real | decimal.Decimal):
        return cell_text(cell)
    number: Cell = cell
    is_exact = isinstance(cell, numbers.Integral | decimal.Decimal)
    return int(number) if is_exact and abs(number) > _EXACT_IN_A_FLOAT else float(number)
