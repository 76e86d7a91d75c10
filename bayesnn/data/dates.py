"""Reading the text of cells as dates. One such as 01/02/2024 is never guessed at."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import pandas as pd

from bayesnn.data.cells import filled_sample
from bayesnn.errors import InputError

# Which comes first in a date such as 01/02/2024.
DateOrder = Literal["auto", "day", "month"]

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_DAY, _YEAR = r"\d\d?(st|nd|rd|th)?", r"(\d\d)?\d\d"
_NO_VERSION = r"(?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)"  # Such as 1.2.10.
_FORMS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",  # 2024-03-31
    r"\d{4}[-/]\d\d",  # 2024-03
    r"(19|20)\d{6}",  # 20240331
    rf"{_MONTH}[- ]\d{{4}}",  # March 2024
    rf"([a-z]+,? )?({_DAY}[-/. ]+{_MONTH}|{_MONTH}[-/ ]{_DAY})[-/, ]+{_YEAR}",  # Sun, 31 Mar 2024
    rf"{_NO_VERSION}(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>{_YEAR})",  # 31/03/2024
)
_TIME = r"[ T,]+\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?|T\d{6}"
_ZONE = r" ?[a-z]{0,5}([-+]\d\d?(:?\d\d)?)?"
_DATE = re.compile(rf"(?P<date>{'|'.join(_FORMS)})((?P<time>{_TIME}){_ZONE})?", re.IGNORECASE)
_SHORT_YEAR = re.compile(r"^(?!\d{4}).*[-/., ](\d\d)$")
# A spreadsheet's count of days, from 1954 to 2091, which shows where a cell has lost its format.
_SERIAL = re.compile(r"[2-6]\d{4}([.,]\d+)?")
_EPOCH, _SERIAL_EPOCH = pd.Timestamp(0), pd.Timestamp("1899-12-30")
# Any other year stands for "unknown", as in 9999-12-31.
YEARS = 1500, 2200
_FIRST_SHORT_YEAR, _LONGEST_SHORT_SPAN = 1969, 60


class AmbiguousDatesError(InputError):
    """The cells could mean other dates than those that they would be read as."""


def is_date_column(cells: pd.Series) -> bool:
    """Whether most filled cells have the form of a date, and nearly all of those exist."""
    if cells.dtype != object:
        return pd.api.types.is_datetime64_any_dtype(cells)
    sample = filled_sample(cells, 200)
    is_named = re.search(r"(?<![a-z])date|Date|DATE", str(cells.name))
    alike = [c for c in sample if _DATE.fullmatch(c) or (is_named and _SERIAL.fullmatch(c))]
    exists = _parsed(alike, "day").notna() | _parsed(alike, "month").notna()
    return 2 * len(alike) > len(sample) and exists.mean() > 0.95


def to_dates(cells: pd.Series, order: DateOrder) -> pd.Series:
    """The time on the clock as it is written, whatever its zone. NaT where a cell is no date."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        dates = cells.dt.tz_localize(None)
    else:
        order = infer_order([cells]) if order == "auto" else order
        for line, cell, proved in _orders_shown(cells):
            if proved not in (order, "auto"):
                raise AmbiguousDatesError(
                    f"line {line}, column {cells.name!r}: {cell!r} has the {proved} first, unlike "
                    "the other dates or --date-order; write them all one way"
                )
        codes, unique = pd.factorize(cells, use_na_sentinel=False)
        texts = [str(cell).removesuffix(".0") for cell in unique]
        dates = pd.Series(_parsed(texts, order)[codes], cells.index, name=cells.name)
    return dates.where(dates.dt.year.between(*YEARS))


def in_days(dates: pd.Series) -> pd.Series:
    """Since 1970, as floats."""
    return (dates.dt.as_unit("ms") - _EPOCH.as_unit("ms")) / pd.Timedelta(days=1).as_unit("ms")


def infer_order(chunks: Iterable[pd.Series], usual: DateOrder = "auto") -> DateOrder:
    """The order that a column's cells prove, or else the `usual` one; "auto" if none needs one."""
    doubt = None
    for cells in chunks:
        for line, cell, proved in _orders_shown(cells):
            if proved != "auto":
                return proved
            doubt = doubt or f"line {line}, column {cells.name!r}: {cell!r}"
    if doubt and usual == "auto":
        raise AmbiguousDatesError(
            f"{doubt} could begin with the day or the month; pass --date-order day or month"
        )
    return usual


def require_clear_years(cells: pd.Series, is_order_given: bool) -> None:
    """Refuse two-digit years that may be of another century, or may stand first."""
    texts = cells.unique() if cells.dtype == object else []
    matches = [m for m in map(_DATE.fullmatch, texts) if m and _SHORT_YEAR.match(m["date"])]
    years = {_full_year(match["date"][-2:]) for match in matches}
    firsts = {match["first"] for match in matches if match["first"]}
    # Days vary more than years do.
    may_be_days = 0 < len(firsts) < len(years) and all(1 <= year % 100 <= 31 for year in years)
    is_long = years and max(years) - min(years) > _LONGEST_SHORT_SPAN
    if is_long or (may_be_days and not is_order_given):
        raise AmbiguousDatesError(
            f"in {cells.name!r}, the year of dates such as {matches[0][0]!r} is unclear; write it "
            "with four digits"
        )


def _orders_shown(cells: pd.Series) -> Iterator[tuple[Any, str, DateOrder]]:
    """Each cell whose meaning hangs on the order, with its line, and any order that it proves."""
    for line, cell in cells.drop_duplicates().items() if cells.dtype == object else ():
        if (match := _DATE.fullmatch(cell)) and match["first"]:
            first, second = int(match["first"]), int(match["second"])
            if min(first, second) <= 12 < max(first, second) <= 31:
                yield line, cell, "day" if first > 12 else "month"
            elif first != second:
                yield line, cell, "auto"


def _parsed(cells: Iterable[str], order: DateOrder) -> pd.DatetimeIndex:
    texts = pd.Index([_unambiguous(cell, order) for cell in cells], dtype=object)
    return pd.to_datetime(texts, format="mixed", errors="coerce")


def _unambiguous(cell: str, order: DateOrder) -> str | None:
    if _SERIAL.fullmatch(cell):
        days = pd.Timedelta(days=float(cell.replace(",", ".")))
        return (_SERIAL_EPOCH + days).round("s").isoformat()
    match = _DATE.fullmatch(cell)
    if match is None:
        return None
    date = match["date"]
    if _SHORT_YEAR.match(date):
        date = f"{date[:-2]}{_full_year(date[-2:])}"
    if match["first"]:
        first, second = int(match["first"]), int(match["second"])
        day, month = (first, second) if order == "day" else (second, first)
        date = f"{date[-4:]}-{month:02}-{day:02}"
    if re.match(r"\d{4}[-/.]?(1[3-9]|[2-9]\d)", date):  # The parser would swap day and month.
        return None
    return date + (match["time"] or "")


def _full_year(digits: str) -> int:
    return _FIRST_SHORT_YEAR + (int(digits) - _FIRST_SHORT_YEAR) % 100
