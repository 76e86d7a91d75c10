"""Reading the text of cells as dates. One such as 01/02/2024 is never guessed at."""

import re
from collections.abc import Iterable
from typing import Literal

import pandas as pd

from bayesnn.data.cells import is_missing
from bayesnn.errors import InputError

# Which comes first in a date such as 01/02/2024.
DateOrder = Literal["auto", "day", "month"]

_TIME = r"(?P<time>[ T,]+\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?|T\d{6})?"
_ZONE = r"(?(time) ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)?)"
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_DAY = r"\d\d?(st|nd|rd|th)?"
_FORMS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d{4}[-/]\d\d",
    r"(19|20)\d\d[01]\d[0-3]\d",
    rf"([a-z]+,? )?({_DAY}[-/. ]+{_MONTH}|{_MONTH}[-/ ]{_DAY})[-/, ]+(\d\d)?\d\d",
    rf"{_MONTH}[- ]\d{{4}}",
    # With points it may be a version, such as 1.2.10, unless its parts have their full lengths.
    r"(?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.](?P<year>(\d\d)?\d\d)",
)
_DATE = re.compile(rf"(?P<date>{'|'.join(_FORMS)}){_TIME}{_ZONE}", re.IGNORECASE)
# A spreadsheet's count of days, from 1954 to 2091, which shows where a cell has lost its format.
_SERIAL = re.compile(r"[2-6]\d{4}([.,]\d+)?")
_EPOCH, _SERIAL_EPOCH = pd.Timestamp(0), pd.Timestamp("1899-12-30")


class AmbiguousDatesError(InputError):
    """No cell shows whether the day or the month comes first."""


def is_date_column(cells: pd.Series) -> bool:
    """Whether most filled cells are dates, in one order or the other."""
    if cells.dtype != object:
        return pd.api.types.is_datetime64_any_dtype(cells)
    filled = cells[~is_missing(cells)]
    sample = filled.iloc[:: len(filled) // 200 + 1]
    is_date = to_dates(sample, "day").notna() | to_dates(sample, "month").notna()
    if not re.search(r"(?<![a-z])[dD]ate|Date|DATE", str(cells.name)):
        is_date &= ~sample.map(lambda cell: bool(_SERIAL.fullmatch(cell))).astype(bool)
    return 2 * is_date.sum() > len(sample)


def to_dates(cells: pd.Series, order: DateOrder) -> pd.Series:
    """The time on the clock as it is written, whatever its zone. NaT where a cell is no date."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return cells.dt.tz_localize(None)
    codes, unique = pd.factorize(cells, use_na_sentinel=False)
    texts = [_unambiguous(str(cell), order) for cell in unique]
    dates = pd.to_datetime(pd.Index(texts, dtype=object), format="mixed", errors="coerce")
    return pd.Series(dates[codes], cells.index, name=cells.name)


def in_days(dates: pd.Series) -> pd.Series:
    """Since 1970, as floats."""
    return (dates.dt.as_unit("ms") - _EPOCH.as_unit("ms")) / pd.Timedelta(days=1).as_unit("ms")


def infer_order(chunks: Iterable[pd.Series], usual: DateOrder = "auto") -> DateOrder:
    """The order that a column's cells prove, or else the `usual` one; "auto" if none needs one."""
    doubt = None
    for cells in chunks:
        for line, cell in cells.drop_duplicates().items() if cells.dtype == object else ():
            if (match := _DATE.fullmatch(cell)) and match["a"]:
                first, second = int(match["a"]), int(match["b"])
                if min(first, second) <= 12 < max(first, second) <= 31:
                    return "day" if first > 12 else "month"
                if first != second and doubt is None:
                    doubt = f"line {line}, column {cells.name!r}: {cell!r}"
    if doubt and usual == "auto":
        raise AmbiguousDatesError(
            f"{doubt} could begin with the day or the month; pass --date-order day or month"
        )
    return usual


def _unambiguous(cell: str, order: DateOrder) -> str | None:
    if _SERIAL.fullmatch(cell):
        days = pd.Timedelta(days=float(cell.replace(",", ".")))
        return (_SERIAL_EPOCH + days).round("s").isoformat()
    match = _DATE.fullmatch(cell)
    if match is None:
        return None
    date, time = match["date"], match["time"] or ""
    if match["a"]:
        day, month = map(int, match.group("a", "b") if order == "day" else match.group("b", "a"))
        year = int(match["year"])
        if len(match["year"]) == 2:
            year += 1900 if year >= 69 else 2000
        date = f"{year:04}-{month:02}-{day:02}"
    if re.match(r"\d{4}[-/.](1[3-9]|[2-9]\d)", date):  # The parser would swap the two.
        return None
    return date + time
