"""Sentinel values, such as -999 or 1900-01-01, that stand for a gap."""

import re

import numpy as np
import pandas as pd

from bayesnn.data.options import TableOptions
from bayesnn.data.tables.cells import name_key
from bayesnn.errors import InputError

_USUAL_CODE = re.compile(
    r"-?(9+[6-9]|8{3,}|7{3,})(\.9+|\.25)?|-(1|[789]|9\.9+|77|88|200|1000|32768)"
    r"|32767|65535|2147483647"
)
# The first and last days of databases and spreadsheets, and what people type for "never".
_USUAL_DATES = pd.to_datetime(
    [f"{year}-01-01" for year in (1753, 1800, 1900, 1901, 1904, 1970, 2099, 2100)]
    + ["1899-12-30", "1899-12-31", "2079-06-06", "2099-12-31"]
)
# A code must occur this often, or lie this many times the other values' range away from them.
_MIN_REPEATS, _VERY_FAR = 3, 8


def gap_codes_of(name: str, options: TableOptions) -> list[str]:
    """The codes that the user gave for this column, as CODE or as COLUMN=CODE."""
    pairs = (entry.rpartition("=") for entry in options.missing)
    return [code for column, _, code in pairs if not column or name_key(column) == name_key(name)]


def columns_with_codes(options: TableOptions) -> list[str]:
    """The columns that `--missing` names."""
    return [name for entry in options.missing if (name := entry.rpartition("=")[0])]


def refuse_gap_codes(values: pd.Series) -> None:
    """Raise if a column of floats or dates seems to hold a code that the user has not declared."""
    are_dates = values.dtype.kind == "M"
    values = values.dt.normalize() if are_dates else values
    if codes := _date_codes(values) if are_dates else _number_codes(values):
        name, is_code = values.name, values.isin(codes)
        texts, rest = [_text(code) for code in codes], values[~is_code]
        everywhere = " ".join(map(repr, texts) if are_dates else texts)
        here = " ".join(repr(f"{name}={text}") for text in texts)
        raise InputError(
            f"column {name!r} holds {' and '.join(texts)} in {is_code.sum():,} row(s), from line "
            f"{is_code.idxmax()}, and otherwise {_text(rest.min())} to {_text(rest.max())}; to "
            f"read a gap there, pass --missing {everywhere} for every column or --missing {here} "
            f"for this one, and to keep the value, pass --keep {name!r}"
        )


def _date_codes(days: pd.Series) -> list[pd.Timestamp]:
    counts = days.value_counts().sort_index()
    is_usual = counts.index.isin(_USUAL_DATES)
    rest = counts.index[~is_usual]
    if len(rest) < 2:
        return []
    span, step = rest[-1] - rest[0], pd.Series(rest).diff().max()
    return [
        day
        for day, count in zip(counts.index[is_usual], counts[is_usual], strict=True)
        if max(rest[0] - day, day - rest[-1])
        > max(3 * step, (0.25 if count >= _MIN_REPEATS else 2) * span)
    ]


def _number_codes(values: pd.Series) -> list[float]:
    """The values at either end of the column that look like codes, and stand apart."""
    distinct, counts = np.unique(values.dropna().to_numpy(), return_counts=True)
    start, stop = 0, len(distinct)
    while start < stop and distinct[start] < 0 and _is_usual_code(distinct[start]):
        start += 1
    while start < stop and distinct[stop - 1] > 0 and _is_usual_code(distinct[stop - 1]):
        stop -= 1
    rest, rest_counts = distinct[start:stop], counts[start:stop]
    if len(rest) < 2:
        return []
    below = [
        distinct[i] for i in range(start) if _is_low_code(distinct[i], counts[i], rest, rest_counts)
    ]
    above = [
        distinct[i]
        for i in range(stop, len(distinct))
        if _is_high_code(distinct[i], counts[i], rest)
    ]
    return below + above or _unusual_codes(distinct, counts)


def _is_low_code(code: float, count: int, rest: np.ndarray, rest_counts: np.ndarray) -> bool:
    distance = (rest[0] - code) / (rest[-1] - rest[0])
    if distance > (2 if code < -9 else _VERY_FAR) and code < -1:
        return True
    if count < _MIN_REPEATS:
        return False
    if rest[0] < 0:
        return distance > (0.25 if code < -9 else 2)
    if code < -1:
        return code < -9 or rest[0] - code > 3 * np.median(np.diff(rest))
    # A -1 may be the lowest step of a scale, such as a floor or a temperature.
    is_next_step = rest[0] + 1 <= 1.5 * np.median(np.diff(rest))
    is_spike = len(rest) >= 10 and count >= 10 and count > 3 * rest_counts[:3].max()
    return len(rest) >= 4 and (is_spike or not is_next_step)


def _is_high_code(code: float, count: int, rest: np.ndarray) -> bool:
    if (rest % 10 >= 9).mean() > 0.5:  # Prices end in 9, so 999 is a real one.
        return False
    span = rest[-1] - rest[0]
    # After a long tail, 99999 is a cap on real amounts.
    has_long_tail = span > 4 * (np.median(rest) - rest[0])
    min_distance = (
        _VERY_FAR if count < _MIN_REPEATS else 3 if has_long_tail or len(rest) < 10 else 0.5
    )
    return code - rest[-1] > min_distance * span


def _unusual_codes(distinct: np.ndarray, counts: np.ndarray) -> list[float]:
    """Any whole number that repeats, far from the rest. Zero is exempt: it is a real count."""
    if len(distinct) <= 10:
        return []
    ends = (0, distinct[1:]), (-1, distinct[:-1])
    return [
        distinct[end]
        for end, rest in ends
        if distinct[end] % 1 == 0
        and distinct[end] != 0
        and counts[end] >= 2 * _MIN_REPEATS
        and np.abs(rest - distinct[end]).min() > _VERY_FAR * np.ptp(rest)
    ]


def _is_usual_code(value: float) -> bool:
    return _USUAL_CODE.fullmatch(_text(value)) is not None


def _text(value: float | pd.Timestamp) -> str:
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d}"
    return f"{value:.0f}" if value % 1 == 0 else f"{value:.7g}"
