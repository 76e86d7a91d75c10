"""The fitted columns that a schema stores: how each parses, encodes and checks new cells."""

import math
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from bayesnn.data.options import DateOrder, Decimal
from bayesnn.data.tables.categories import category_key
from bayesnn.data.tables.cells import Cell, cell_text, is_missing, name_key, normalized, unreadable
from bayesnn.data.tables.dates import (
    UNKNOWN_ZONE,
    in_days,
    in_hours,
    is_typed_duration,
    to_dates,
    to_durations,
)
from bayesnn.data.tables.numbers import to_numbers, without_unit
from bayesnn.data.tables.text import WORD_PATTERN, hashed_words, text_key
from bayesnn.errors import InputError
from bayesnn.records import VersionedRecord

MAX_CATEGORIES = 100
# Privacy: a run is meant to be shared, so its schema holds no value that fewer rows have.
MIN_ROWS_STORED = 5
_MAX_STDS = 1e12
# A value is far if it is beyond the training range by this share of that range.
_FAR_SHARE = 0.25
# If a column has no stored range, the range is this many stds on each side of the mean.
_ASSUMED_STDS = 4
_BOOLEAN_SYNONYMS = {"0": "false", "1": "true", "false": "0", "true": "1"}
_DAYS_IN = {"day": 1.0, "year": 365.2425}
Cycle = Literal["day", "week", "year"]
InputSpec = dict[str, object]


class Seen(VersionedRecord):
    """The training values' range, rounded outward, and the moments of their log magnitudes."""

    low: float
    high: float
    log_mean: float | None = None
    log_std: float = 0.0
    num_sizes: int = 0

    @classmethod
    def of(cls, values: pd.Series) -> "Seen":
        minimum, maximum = values.min(), values.max()
        step = round_magnitude((maximum - minimum) / 8 or abs(maximum))
        low, high = step * math.floor(minimum / step), step * math.ceil(maximum / step)
        if low <= 0 < minimum:  # Keep the sign: the table recipe checks for positive targets.
            low = round_magnitude(minimum)
        seen, logs = cls(low=low, high=high), log_magnitudes(values)
        if len(logs) >= MIN_ROWS_STORED:
            seen.log_mean, seen.log_std = float(logs.mean()), float(logs.std())
            seen.num_sizes = len(logs)
        return seen

    def is_far(self, values: pd.Series) -> pd.Series:
        margin = _FAR_SHARE * (self.high - self.low)
        return (values < self.low - margin) | (values > self.high + margin)


def round_magnitude(size: float) -> float:
    """The largest of ..., 0.5, 1, 2, 5, 10, ... that is at maximum `size`; or 1 for a size of 0."""
    if not size > 0:
        return 1.0
    digit, exponent = f"{size:.12e}"[0], f"{size:.12e}".partition("e")[2]
    return float(f"{max(d for d in '125' if d <= digit)}e{exponent}")


def log_magnitudes(values: pd.Series) -> np.ndarray:
    sizes = np.abs(values.to_numpy())
    return np.log(sizes[sizes > 0])


class _Column(VersionedRecord):
    """`read` parses each cell to one value, and `inputs` turns those into the model's inputs."""

    name: str

    @abstractmethod
    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series: ...

    @abstractmethod
    def inputs(self, values: pd.Series, /) -> np.ndarray: ...

    @abstractmethod
    def described(self) -> list[InputSpec]:
        """A JSON description of each input, for a server that encodes rows itself."""

    @abstractmethod
    def shown(self, inputs: list[float]) -> str:
        """The cell's text, recovered as far as possible from one row of `inputs`."""


class NumericColumn(_Column):
    """Standardised. A gap becomes the mean, and sets a flag if the training rows had gaps."""

    mean: float
    std: float
    flags_gaps: bool = False
    seen: Seen | None = None
    missing: list[str] = Field(default_factory=list)  # Codes that stand for a gap.
    dash_is_zero: bool = False
    unit: str = ""  # What follows each number, such as kg.
    is_hours: bool = False  # The cells are times of day, or durations.

    @property
    def width(self) -> int:
        return 2 if self.flags_gaps else 1

    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series:
        """Floats, with NaN for a gap."""
        if self.is_hours:
            _require_kind(cells, "times or durations")
            values = in_hours(to_durations(cells))
        else:
            _require_kind(cells, "numbers")
            bare = without_unit(_booleans_as_digits(cells), self.unit)
            values = to_numbers(bare, decimal, self.missing, self.dash_is_zero)
        if len(huge := cells[(values - self.mean).abs() > _MAX_STDS * self.std]):
            raise InputError(
                f"line {huge.index[0]}, column {self.name!r}: {huge.iloc[0]} is absurdly far from "
                "the training values; correct or empty the cell"
            )
        gaps = int(values.isna().sum())
        notes[f"empty cell(s) in {self.name!r}, filled with the training mean"] += gaps
        return values

    def inputs(self, values: pd.Series) -> np.ndarray:
        filled = ((values - self.mean) / self.std).fillna(0).to_numpy()
        return np.stack([filled, values.isna()], axis=1) if self.flags_gaps else filled[:, None]

    def described(self) -> list[InputSpec]:
        entries: list[InputSpec] = [
            {"column": self.name, "kind": "number", "mean": self.mean, "std": self.std},
            {"column": self.name, "kind": "gap"},
        ]
        extras = {"missing": self.missing, "is_hours": self.is_hours}
        shared: InputSpec = {key: value for key, value in extras.items() if value}
        return [entry | shared for entry in entries[: self.width]]

    def value(self, inputs: list[float]) -> float | None:
        if self.flags_gaps and inputs[1]:
            return None
        # The inputs are float32, so further digits are noise.
        return round(inputs[0] * self.std + self.mean, 5 - math.floor(math.log10(self.std))) + 0.0

    def shown(self, inputs: list[float]) -> str:
        if (value := self.value(inputs)) is None:
            return ""
        if self.is_hours:
            minutes, seconds = divmod(round(abs(value) * 3600), 60)
            return f"{'-' * (value < 0)}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
        return f"{value:.12g}"

    def is_unusual(self, values: pd.Series) -> pd.Series:
        margin = _ASSUMED_STDS * self.std
        seen = self.seen or Seen(low=self.mean - margin, high=self.mean + margin)
        return seen.is_far(values) | (values.isna() & (not self.flags_gaps))


class CategoryColumn(_Column):
    """One-hot. A category that was unseen or rare in training sets none of the columns."""

    categories: list[str]
    # Case-sensitive categories, such as Aa beside AA, or NA beside gaps.
    verbatim: list[str] = Field(default_factory=list)
    others_are_common: bool = False  # Many training rows had a category too rare to keep.

    @property
    def width(self) -> int:
        return len(self.categories)

    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series:
        """Each cell's index among the categories, or -1."""
        positions, distinct = pd.factorize(cells, use_na_sentinel=False)
        keys = self._keys_of(distinct, decimal)
        codes = pd.Series(self._codes_of(distinct, keys)[positions], cells.index)
        gaps = np.array([key == "" for key in keys], dtype=bool)[positions]
        unseen = int(((codes < 0) & ~gaps).sum())
        notes[f"empty cell(s) in {self.name!r}, read as a category of their own"] += int(gaps.sum())
        notes[f"cell(s) in {self.name!r} with a category unseen or rare in training"] += unseen
        return codes

    def inputs(self, codes: pd.Series) -> np.ndarray:
        return codes.to_numpy()[:, None] == np.arange(len(self.categories))

    def described(self) -> list[InputSpec]:
        return [
            {"column": self.name, "kind": "category", "value": key}
            | ({"is_verbatim": True} if key in self.verbatim else {})
            for key in self.categories
        ]

    def shown(self, inputs: list[float]) -> str:
        return self.categories[inputs.index(1)] if 1 in inputs else "(other)"

    def is_unusual(self, codes: pd.Series) -> pd.Series:
        is_closed = len(self.categories) < MAX_CATEGORIES and not self.others_are_common
        return (codes < 0) & is_closed

    def _keys_of(self, cells: Iterable[Cell], decimal: Decimal) -> list[str]:
        cased = set(map(name_key, self.verbatim))

        def key(cell: Cell) -> str:
            if isinstance(cell, str) and normalized(cell) in self.verbatim:
                return normalized(cell)
            loose = category_key(cell, decimal)
            return normalized(cell) if loose in cased else loose

        return list(map(key, cells))

    def _codes_of(self, cells: Iterable[Cell], keys: list[str]) -> np.ndarray:
        """Match exactly, or else loosely: a spreadsheet saves 007 as 7, and True as 1."""
        exact = {key: index for index, key in enumerate(self.categories)}
        bare = list(map(_loose_key, self.categories))
        loose = {key: index for index, key in enumerate(bare) if bare.count(key) == 1}
        loose |= {key: exact[same] for key, same in _BOOLEAN_SYNONYMS.items() if same in exact}
        # An older run may have stored an amount such as $(5) as text, and not as its value.
        as_text = {key: index for key, index in exact.items() if key not in self.verbatim}
        codes = [
            exact.get(key, loose.get(_loose_key(key), as_text.get(str(cell).casefold(), -1)))
            for cell, key in zip(cells, keys, strict=True)
        ]
        return np.array(codes, dtype=int)


class DateColumn(_Column):
    """A trend, and the phase in each cycle that the training dates can resolve.

    The weekday is one-hot. The time of day and the season are each two harmonics.
    """

    days: NumericColumn
    cycles: list[Cycle]
    order: DateOrder = "auto"
    zone: str | None = None  # Times are converted to this zone. None takes them as written.

    @property
    def width(self) -> int:
        return self.days.width + sum(7 if cycle == "week" else 4 for cycle in self.cycles)

    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series:
        """Days since 1970, with NaN for a gap."""
        if cells.dtype != float:  # Numbers may be dates, as 20240331 is.
            _require_kind(cells, "dates")
        days = in_days(read_dates(cells, self.order, self.zone, self.days.missing, notes))
        gaps = int(is_missing(cells[days.isna()]).sum())
        notes[f"empty cell(s) in {self.name!r}, filled with the training mean"] += gaps
        return days

    def inputs(self, days: pd.Series) -> np.ndarray:
        parts, column = [self.days.inputs(days)], days.to_numpy()[:, None]
        for cycle in self.cycles:
            if cycle == "week":
                parts.append(np.floor(column) % 7 == np.arange(7))
            else:
                angles = 2 * np.pi * np.arange(1, 3) * column / _DAYS_IN[cycle]
                parts += [np.nan_to_num(np.sin(angles)), np.nan_to_num(np.cos(angles))]
        return np.concatenate(parts, axis=1)

    def described(self) -> list[InputSpec]:
        entries = self.days.described()
        for cycle in self.cycles:
            if cycle == "week":
                entries += [{"kind": "weekday", "value": day} for day in range(7)]
            else:
                periods = _DAYS_IN[cycle], _DAYS_IN[cycle] / 2
                entries += [{"kind": kind, "period": p} for kind in ("sin", "cos") for p in periods]
        extras = {"zone": self.zone != UNKNOWN_ZONE and self.zone, "missing": self.days.missing}
        shared: InputSpec = {key: value for key, value in extras.items() if value}
        return [{"column": self.name, "is_date": True} | shared | entry for entry in entries]

    def shown(self, inputs: list[float]) -> str:
        if (days := self.days.value(inputs)) is None:
            return ""
        if "day" in self.cycles:
            return str(np.datetime64(round(days * 24 * 60), "m")).replace("T", " ")
        return str(np.datetime64(round(days), "D"))

    def is_unusual(self, days: pd.Series) -> pd.Series:
        return self.days.is_unusual(days)


class TextColumn(_Column):
    """Hashed counts of words, at one length. It stores no word."""

    num_buckets: int
    length: float
    flags_gaps: bool = False

    @property
    def width(self) -> int:
        return self.num_buckets + self.flags_gaps

    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series:
        """Normalised text, with "" for a gap."""
        positions, distinct = pd.factorize(cells, use_na_sentinel=False)
        keys = np.array(list(map(text_key, distinct)), dtype=object)
        return pd.Series(keys[positions], cells.index, object)

    def inputs(self, keys: pd.Series) -> np.ndarray:
        counts = (self.length * hashed_words(keys, self.num_buckets)).toarray()
        return np.column_stack([counts, (keys == "").to_numpy()]) if self.flags_gaps else counts

    def described(self) -> list[InputSpec]:
        shared = {"num_buckets": self.num_buckets, "length": self.length, "pattern": WORD_PATTERN}
        entries: list[InputSpec] = [
            {"column": self.name, "kind": "words", "value": bucket} | shared
            for bucket in range(self.num_buckets)
        ]
        entries.append({"column": self.name, "kind": "gap"})
        return entries[: self.width]

    def shown(self, inputs: list[float]) -> str:
        return "(text)" if any(inputs[: self.num_buckets]) else ""

    def is_unusual(self, keys: pd.Series) -> pd.Series:
        """No letters, as when codes have taken the text's place; or a gap where none was seen."""
        has_letters = keys.map(lambda key: any(map(str.isalpha, key))).astype(bool)
        return ~has_letters & ((keys != "") | (not self.flags_gaps))


Column = NumericColumn | CategoryColumn | DateColumn | TextColumn


def read_dates(
    cells: pd.Series, order: DateOrder, zone: str | None, missing: list[str], notes: Counter[str]
) -> pd.Series:
    """Like `to_dates`, but the `missing` days become gaps, and unreadable cells are noted."""
    dates = to_dates(cells, order, zone)
    if count := len(wrong := unreadable(cells, dates.isna())):
        if cells.dtype == float and dates.isna().all():
            _require_kind(cells, "dates")
        first = f"{cell_text(wrong.iloc[0])!r} at line {wrong.index[0]}"
        notes[f"cell(s) in {cells.name!r} with no date, such as {first}, read as gaps"] += count
    return dates.mask(dates.dt.normalize().isin(pd.to_datetime(missing))) if missing else dates


def _require_kind(cells: pd.Series, trained: str) -> None:
    """Refuse a typed column of another kind than in training. Text and gaps always pass."""
    if cells.dtype == object or cells.isna().all():
        return
    is_date = pd.api.types.is_datetime64_any_dtype(cells)
    kind = "dates" if is_date else "times or durations" if is_typed_duration(cells) else "numbers"
    if kind != trained:
        raise InputError(
            f"column {cells.name!r} holds {kind}, but held {trained} in training; convert it"
        )


def _booleans_as_digits(cells: pd.Series) -> pd.Series:
    if cells.dtype != object:
        return cells
    is_true, is_false = (cells.isin([w, w.lower(), w.upper()]) for w in ("True", "False"))
    return cells.mask(is_true, "1").mask(is_false, "0")


def _loose_key(key: str) -> str:
    """The key without leading zeros, or without the digits that float32 rounding adds."""
    if re.fullmatch(r"-?\d+\.\d+", key):
        return str(np.float32(key))
    return re.sub(r"^0+(?=\d+$)", "", key)
