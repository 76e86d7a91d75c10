"""Parsing dates, times of day and durations. The order of 01/02/2024 is never guessed."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesnn.data.options import DateOrder
from bayesnn.data.tables.cells import TIME_OF_DAY, cell_text, filled_sample, unreadable
from bayesnn.errors import InputError

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_DAY, _YEAR = r"\d\d?(st|nd|rd|th)?", r"(\d\d)?\d\d"
_NO_VERSION = r"(?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)"  # 1.2.10 is a version number.
_FORMS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",  # 2024-03-31
    r"\d{4}[-/]\d\d",  # 2024-03
    r"\d{4}[- ]?q[1-4]",  # 2024Q1
    r"\d{4}-?w[0-5]\d",  # 2024-W13
    rf"{_MONTH}-\d\d",  # Mar-24, as Excel writes a month
    r"(19|20)\d{6}",  # 20240331
    rf"{_MONTH}[- ]\d{{4}}",  # March 2024
    rf"([a-z]+,? )?({_DAY}[-/. ]+{_MONTH}|{_MONTH}[-/ ]{_DAY})[-/, ]+{_YEAR}",  # Sun, 31 Mar 2024
    rf"{_NO_VERSION}(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>{_YEAR})",  # 31/03/2024
)
_TIMES = (
    r"[ T,_]+(?P<hour>\d\d?)([:.h](?P<minute>\d\d)([:.](?P<sec>\d\d([.,]\d+)?))?|h)?"
    r"( ?(?P<half>[ap])\.?m\.?)?",  # 14:05:00, 14 or 2 pm
    r"(T|(?<=^\d{8}) ?)(?P<digits>(\d\d){1,3})",  # 140500, 1405 or 14
)
_ZONE = r" ?(?P<zone>[a-z]{0,5}) ?(?P<offset>[-+]\d\d?(:?\d\d)?)?"
_DATE = re.compile(
    rf"(?P<date>{'|'.join(_FORMS)})((?P<time>{'|'.join(_TIMES)}){_ZONE})?", re.IGNORECASE
)
# Hours east of UTC. Ambiguous names, such as CST and IST, are left out.
_ZONE_HOURS = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONE_HOURS |= {"edt": -4, "est": -5, "cdt": -5, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8}
# Stands for the zone of training times that had no offset from UTC.
UNKNOWN_ZONE = "unknown"
_SHORT_YEAR = re.compile(r"^(?!\d{4}).*[-/., ](\d\d)$")
# A spreadsheet's serial day number (1954 to 2091), as shown by a date that has lost its format.
_SERIAL = re.compile(r"[2-6]\d{4}([.,]\d+)?")
_EPOCH, _SERIAL_EPOCH = pd.Timestamp(0), pd.Timestamp("1899-12-30")
# A date outside these years is a placeholder, such as 9999-12-31, and is read as a gap.
YEARS = 1500, 2200
_FIRST_SHORT_YEAR, _LONGEST_SHORT_SPAN = 1969, 60
_MIN_REGULAR_DATES = 6
# Such as 14:05, 2:05:30 pm, 2 pm, 14h05, 36:00:00, or pandas' 1 days 12:00:00.
_DURATION = re.compile(
    r"((?P<days>-?\d{1,5}) days?,? ?\+?)?"
    r"((?P<sign>-)?(?P<hours>\d{1,5})"
    r"([:h](?P<minutes>[0-5]\d)(:(?P<seconds>[0-5]\d([.,]\d+)?))?|(?= ?[ap]\.?m))"
    r"(\s?(?P<half>[ap])\.?m\.?)?)?",
    re.IGNORECASE,
)


def is_date_column(cells: pd.Series) -> bool:
    """Whether most filled cells look like dates, and nearly all of those are valid."""
    if cells.dtype not in (object, float):
        return pd.api.types.is_datetime64_any_dtype(cells)
    sample = list(map(cell_text, filled_sample(cells, 200)))
    is_named = re.search(r"(?<![a-z])date|Date|DATE", str(cells.name))
    datelike = [c for c in sample if _DATE.fullmatch(c) or (is_named and _SERIAL.fullmatch(c))]
    if 2 * len(datelike) <= len(sample):
        return False
    return (_parsed(datelike, "day").notna() | _parsed(datelike, "month").notna()).mean() > 0.95


def to_dates(cells: pd.Series, order: DateOrder, zone: str | None = None) -> pd.Series:
    """Parse to local times in `zone`, or to the times as written if that is None.

    A cell with no offset is taken to be in `zone`. A cell that is not a date gives NaT.
    """
    if pd.api.types.is_datetime64_any_dtype(cells):
        clock = cells.dt.tz_localize(None)
        instants = cells.dt.tz_convert("UTC") if cells.dt.tz else None
    else:
        order = infer_order([cells]) if order == "auto" else order
        for line, cell, proved in _order_evidence(cells):
            if proved not in (order, "auto"):
                raise InputError(
                    f"line {line}, column {cells.name!r}: {cell!r} has the {proved} first, unlike "
                    "the other dates or --date-order; write them all one fix"
                )
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        texts = list(map(cell_text, distinct))
        clock = pd.Series(_parsed(texts, order)[codes], cells.index, name=cells.name)
        clock = clock.where(clock.dt.year.between(*YEARS))
        instants = (clock - _offsets(texts)[codes]).dt.tz_localize("UTC") if zone else None
    if zone and instants is not None:
        clock = _in_zone(clock, instants, zone)
    return clock.where(clock.dt.year.between(*YEARS))


def infer_zone(cells: pd.Series) -> str | None:
    """The zone of a typed column, or the commonest offset that text names."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return cells.dt.tz and pa.lib.tzinfo_to_string(cells.dt.tz)
    offsets = pd.Series(_offsets(map(cell_text, filled_sample(cells)))).mode()
    if offsets.empty:
        return None
    minutes = round(offsets[0].total_seconds() / 60)
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def in_days(dates: pd.Series) -> pd.Series:
    """Days since 1970, as floats."""
    return (dates.dt.as_unit("ms") - _EPOCH.as_unit("ms")) / pd.Timedelta(days=1).as_unit("ms")


def order_of_column(cells: pd.Series) -> DateOrder:
    """The order that a cell proves, or else the only one that makes the dates regular."""
    shown = {proved for _, _, proved in _order_evidence(cells)}
    return infer_order([cells], _regular_order(cells) if shown == {"auto"} else "auto")


def infer_order(chunks: Iterable[pd.Series], default: DateOrder = "auto") -> DateOrder:
    """The order that a cell proves, as 31/01 does, or else `default`.

    If there is neither, an ambiguous date is an error. "auto" means that there is no such date.
    """
    ambiguous = None
    for cells in chunks:
        for line, cell, proved in _order_evidence(cells):
            if proved != "auto":
                return proved
            ambiguous = ambiguous or f"line {line}, column {cells.name!r}: {cell!r}"
    if ambiguous and default == "auto":
        raise InputError(
            f"{ambiguous} could begin with the day or the month; pass --date-order day or month"
        )
    return default


def require_clear_years(cells: pd.Series, is_order_given: bool) -> None:
    """Refuse two-digit years if their century is unclear, or if they may be the days."""
    texts = map(cell_text, cells.unique()) if cells.dtype == object else []
    matches = [m for m in map(_DATE.fullmatch, texts) if m and _SHORT_YEAR.match(m["date"])]
    years = {_full_year(match["date"][-2:]) for match in matches}
    firsts = {match["first"] for match in matches if match["first"]}
    # Days vary more than years do.
    may_be_days = 0 < len(firsts) < len(years) and all(1 <= year % 100 <= 31 for year in years)
    is_long = years and max(years) - min(years) > _LONGEST_SHORT_SPAN
    if is_long or (may_be_days and not is_order_given):
        fix = "name the column in --drop" if is_long else "if it is last, pass --date-order"
        raise InputError(
            f"in {cells.name!r}, the year of dates such as {matches[0][0]!r} is unclear; write it "
            f"with four digits, or {fix}"
        )


def _regular_order(cells: pd.Series) -> DateOrder:
    """The order that makes the dates evenly spaced or sorted, if only one does.

    Read in the wrong order, monthly dates fall on the first twelve days of each January.
    """
    texts = list(map(cell_text, cells.unique()))
    orders: tuple[DateOrder, DateOrder] = "day", "month"
    dates = {order: _parsed(texts, order).dropna().normalize().unique() for order in orders}
    if min(map(len, dates.values())) < _MIN_REGULAR_DATES:
        return "auto"
    steps = {order: np.diff(np.sort(in_days(pd.Series(dates[order])))) for order in orders}
    spread = {order: steps[order].std() / steps[order].mean() for order in orders}
    in_sequence = {
        order: dates[order].is_monotonic_increasing or dates[order].is_monotonic_decreasing
        for order in orders
    }
    for order, other in orders, orders[::-1]:
        is_even = spread[other] > max(2.5 * spread[order], 1)
        if is_even or (in_sequence[order] and not in_sequence[other] and len(texts) > 10):
            return order
    return "auto"


def _in_zone(clock: pd.Series, instants: pd.Series, zone: str) -> pd.Series:
    moved = instants.dt.tz_convert("UTC" if zone == UNKNOWN_ZONE else zone).dt.tz_localize(None)
    if zone == UNKNOWN_ZONE and (is_shifted := moved.notna() & (moved != clock)).any():
        raise InputError(
            f"line {is_shifted.idxmax()}, column {clock.name!r}: the time has an offset from UTC, "
            "and the training times had none; name their zone, as in --time-zone Europe/Paris"
        )
    return moved.where(moved.notna(), clock)


def _offsets(texts: Iterable[str]) -> pd.TimedeltaIndex:
    """How far each cell's clock is ahead of UTC, or NaT if it does not say."""

    def minutes(text: str) -> float:
        match = _DATE.fullmatch(text)
        if match is None or not match["time"]:
            return np.nan
        if not match["offset"]:
            return 60 * _ZONE_HOURS.get(match["zone"].lower(), np.nan)
        sign, digits = match["offset"][0], match["offset"][1:].replace(":", "")
        hours, rest = (digits, "0") if len(digits) < 3 else (digits[:-2], digits[-2:])
        return 60 * int(sign + hours) + int(sign + rest)

    return pd.to_timedelta(np.array(list(map(minutes, texts)), dtype=float), unit="min")


def _order_evidence(cells: pd.Series) -> Iterator[tuple[Hashable, str, DateOrder]]:
    """The line and text of each date that depends on the order, and the order that it proves."""
    for line, cell in cells.drop_duplicates().items() if cells.dtype == object else ():
        if (match := _DATE.fullmatch(cell_text(cell))) and match["first"]:
            first, second = int(match["first"]), int(match["second"])
            if min(first, second) <= 12 < max(first, second) <= 31:
                yield line, cell, "day" if first > 12 else "month"
            elif first != second:
                yield line, cell, "auto"


def _parsed(cells: Iterable[str], order: DateOrder) -> pd.DatetimeIndex:
    texts = pd.Index([_unambiguous_text(cell, order) for cell in cells], dtype=object)
    return pd.to_datetime(texts, format="mixed", errors="coerce")


def _unambiguous_text(cell: str, order: DateOrder) -> str | None:
    """Rewrite the cell so that pandas can read it in only one way. None if it is not a date."""
    if _SERIAL.fullmatch(cell):
        days = pd.Timedelta(days=float(cell.replace(",", ".")))
        return (_SERIAL_EPOCH + days).round("s").isoformat()
    match = _DATE.fullmatch(cell)
    if match is None:
        return None
    date = match["date"]
    if quarter := re.fullmatch(r"(\d{4})[- ]?[qQ](\d)", date):
        date = f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}-01"
    if week := re.fullmatch(r"(\d{4})-?[wW](\d\d)", date):
        monday = pd.to_datetime(f"{week[1]} {week[2]} 1", format="%G %V %u", errors="coerce")
        return None if pd.isna(monday) else monday.isoformat()
    if _SHORT_YEAR.match(date):
        date = f"{date[:-2]}{_full_year(date[-2:])}"
    if match["first"]:
        first, second = int(match["first"]), int(match["second"])
        day, month = (first, second) if order == "day" else (second, first)
        date = f"{date[-4:]}-{month:02}-{day:02}"
    if re.match(r"\d{4}[-/.]?(1[3-9]|[2-9]\d)", date):  # The parser would swap day and month.
        return None
    return f"{date} {_clock(match)}" if match["time"] else date


def _clock(match: re.Match[str]) -> str:
    if digits := match["digits"]:
        return "{}{}:{}{}:{}{}".format(*digits.ljust(6, "0"))
    seconds = (match["sec"] or "00").replace(",", ".")
    half = f" {match['half']}m" if match["half"] else ""
    return f"{match['hour']:0>2}:{match['minute'] or '00'}:{seconds}{half}"


def _full_year(digits: str) -> int:
    return _FIRST_SHORT_YEAR + (int(digits) - _FIRST_SHORT_YEAR) % 100


def is_typed_duration(cells: pd.Series) -> bool:
    return cells.dtype == TIME_OF_DAY or cells.dtype.kind == "m"


def is_duration_column(cells: pd.Series) -> bool:
    """Whether nearly all filled cells are times. Ratios such as 16:10 and 4:3 are not."""
    if cells.dtype != object:
        return is_typed_duration(cells)
    sample = filled_sample(cells, 200)
    return sum(not math.isnan(_seconds(cell_text(cell))) for cell in sample) > 0.9 * len(sample)


def to_durations(cells: pd.Series) -> pd.Series:
    """Parse to timedeltas, with NaT for a gap. A time of day is the duration since midnight."""
    if cells.dtype.kind == "m":
        return cells
    if cells.dtype == TIME_OF_DAY:
        seconds = pa.array(cells).cast("int64").to_numpy(zero_copy_only=False) / 1e6
    else:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        seconds = np.array([_seconds(cell_text(cell)) for cell in distinct], dtype=float)[codes]
        if len(wrong := unreadable(cells, np.isnan(seconds))):
            raise InputError(
                f"line {wrong.index[0]}, column {cells.name!r}: {wrong.iloc[0]!r} is not a time "
                "such as 14:05; correct or empty the cell, or train with the column named in "
                "--categorical or --drop"
            )
    return pd.Series(pd.to_timedelta(seconds, unit="s"), cells.index, name=cells.name)


def in_hours(durations: pd.Series) -> pd.Series:
    return durations.dt.total_seconds() / 3600


def _seconds(text: str) -> float:
    match = _DURATION.fullmatch(text)
    if not text or match is None:
        return math.nan
    days, hours, minutes, seconds = (
        float((match[part] or "0").replace(",", "."))
        for part in ("days", "hours", "minutes", "seconds")
    )
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"].lower() == "p")
    return 86_400 * days + (-1 if match["sign"] else 1) * (3600 * hours + 60 * minutes + seconds)
