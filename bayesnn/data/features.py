"""The kinds of column that a table has: how each is read, encoded, and known to be unusual."""

import math
import re
from abc import abstractmethod
from collections import Counter
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesnn.data.cells import (
    MISSING_TEXT,
    Decimal,
    is_missing,
    looks_numeric,
    name_key,
    parse_number,
    to_numbers,
)
from bayesnn.data.dates import DateOrder, in_days, to_dates
from bayesnn.errors import InputError
from bayesnn.training.growing import GrowingModel

MAX_CATEGORIES = 100
_MAX_STDS = 1e12
# A value is far if it is beyond the training range by this share of that range.
_FAR_SHARE = 0.25
# A run that did not record the range takes it to be this many stds on each side.
_ASSUMED_STDS = 4
_TRUTHS = {"0": "false", "1": "true"}
_DAYS_IN = {"day": 1.0, "year": 365.2425}
Cycle = Literal["day", "week", "year"]


class Seen(GrowingModel):
    """The range of a column's training values, and the spread of their logarithms."""

    low: float
    high: float
    log_mean: float | None = None
    log_std: float = 0.0
    num_sizes: int = 0

    @classmethod
    def of(cls, values: pd.Series) -> "Seen":
        seen, logs = cls(low=values.min(), high=values.max()), log_sizes(values)
        if len(logs):
            seen.log_mean, seen.log_std = float(logs.mean()), float(logs.std())
            seen.num_sizes = len(logs)
        return seen

    def is_far(self, values: pd.Series) -> pd.Series:
        margin = _FAR_SHARE * (self.high - self.low)
        return (values < self.low - margin) | (values > self.high + margin)


def log_sizes(values: pd.Series) -> np.ndarray:
    sizes = np.abs(values.to_numpy())
    return np.log(sizes[sizes > 0])


class _Column(GrowingModel):
    """`read` gives one number for each cell, and `inputs` gives the model's columns from those."""

    name: str

    @abstractmethod
    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series: ...

    @abstractmethod
    def inputs(self, values: pd.Series, /) -> np.ndarray: ...

    @abstractmethod
    def described(self) -> list[dict[str, Any]]:
        """What each of the model's columns is, for a server that encodes rows itself."""

    @abstractmethod
    def shown(self, inputs: list[float]) -> str:
        """The cell behind one row of `inputs`, as far as those tell."""

    def encode(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> np.ndarray:
        return self.inputs(self.read(cells, decimal, notes))


class NumericColumn(_Column):
    """Standardised. A gap becomes the mean, and sets a flag if the training rows had gaps."""

    mean: float
    std: float
    flags_gaps: bool = False
    seen: Seen | None = None

    @property
    def width(self) -> int:
        return 2 if self.flags_gaps else 1

    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series:
        """Floats, with NaN for a gap."""
        values = to_numbers(cells, decimal)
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

    def described(self) -> list[dict[str, Any]]:
        number = {"column": self.name, "kind": "number", "mean": self.mean, "std": self.std}
        return [number, {"column": self.name, "kind": "gap"}] if self.flags_gaps else [number]

    def value(self, inputs: list[float]) -> float | None:
        if self.flags_gaps and inputs[1]:
            return None
        # The inputs are float32, so further digits are noise.
        return round(inputs[0] * self.std + self.mean, 5 - math.floor(math.log10(self.std))) + 0.0

    def shown(self, inputs: list[float]) -> str:
        return "" if (value := self.value(inputs)) is None else f"{value:.12g}"

    def is_unusual(self, values: pd.Series) -> pd.Series:
        reach = _ASSUMED_STDS * self.std
        seen = self.seen or Seen(low=self.mean - reach, high=self.mean + reach)
        return seen.is_far(values) | (values.isna() & (not self.flags_gaps))


class CategoryColumn(_Column):
    """One-hot. A category that the training rows lacked sets none of the columns."""

    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series:
        """Each cell's index among the categories, or -1."""
        keys = category_keys(cells, decimal)
        codes = keys.map(self._codes_of(keys.unique())).astype(int)
        gaps = keys == ""
        unseen = int(((codes < 0) & ~gaps).sum())
        notes[f"empty cell(s) in {self.name!r}, read as a category of their own"] += int(gaps.sum())
        notes[f"cell(s) in {self.name!r} with a category unseen or rare in training"] += unseen
        return codes

    def inputs(self, codes: pd.Series) -> np.ndarray:
        return codes.to_numpy()[:, None] == np.arange(len(self.categories))

    def described(self) -> list[dict[str, Any]]:
        return [{"column": self.name, "kind": "category", "value": key} for key in self.categories]

    def shown(self, inputs: list[float]) -> str:
        return self.categories[inputs.index(1)] if 1 in inputs else "(other)"

    def is_unusual(self, codes: pd.Series) -> pd.Series:
        """Where rare categories were left out, training has met rows without one."""
        return (codes < 0) & (len(self.categories) < MAX_CATEGORIES)

    def _codes_of(self, keys: np.ndarray) -> dict[str, int]:
        """A spreadsheet drops leading zeros, so 7 stands for 007 if nothing else could be meant."""
        exact = {key: index for index, key in enumerate(self.categories)}
        bare = [_without_zeros(key) for key in self.categories]
        loose = {key: index for index, key in enumerate(bare) if bare.count(key) == 1}
        loose |= {digit: exact[word] for digit, word in _TRUTHS.items() if word in exact}
        return {key: exact.get(key, loose.get(_without_zeros(key), -1)) for key in keys}


class DateColumn(_Column):
    """A trend, and the place in each cycle that the training dates were fine and long enough for.

    The weekday is one-hot. The time of day and the season are each two harmonics.
    """

    days: NumericColumn
    cycles: list[Cycle]
    order: DateOrder = "auto"

    @property
    def width(self) -> int:
        return self.days.width + sum(7 if cycle == "week" else 4 for cycle in self.cycles)

    def read(self, cells: pd.Series, decimal: Decimal, notes: Counter[str]) -> pd.Series:
        """Days since 1970, with NaN for a gap."""
        days = in_days(to_dates(cells, self.order))
        unread = cells[days.isna()]
        wrong = unread[~is_missing(unread)] if cells.dtype == object else unread.dropna()
        gaps = len(unread) - len(wrong)
        notes[f"empty cell(s) in {self.name!r}, filled with the training mean"] += gaps
        if len(wrong):
            first = f"{wrong.iloc[0]!r} at line {wrong.index[0]}"
            note = f"cell(s) in {self.name!r} with no date, such as {first}, read as gaps"
            notes[note] += len(wrong)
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

    def described(self) -> list[dict[str, Any]]:
        found = self.days.described()
        for cycle in self.cycles:
            if cycle == "week":
                found += [{"kind": "weekday", "value": day} for day in range(7)]
            else:
                periods = _DAYS_IN[cycle], _DAYS_IN[cycle] / 2
                found += [{"kind": kind, "period": p} for kind in ("sin", "cos") for p in periods]
        return [{"column": self.name, "is_date": True} | own for own in found]

    def shown(self, inputs: list[float]) -> str:
        if (days := self.days.value(inputs)) is None:
            return ""
        if "day" in self.cycles:
            return str(np.datetime64(round(days * 24 * 60), "m")).replace("T", " ")
        return str(np.datetime64(round(days), "D"))

    def is_unusual(self, days: pd.Series) -> pd.Series:
        return self.days.is_unusual(days)


Column = NumericColumn | CategoryColumn | DateColumn


def category_keys(cells: pd.Series, decimal: Decimal) -> pd.Series:
    """Each cell's category, whatever its case, spacing or way of writing a number; "" for a gap.

    Digits with a leading zero are a code, and stay as they are.
    """

    def key(cell: str | float) -> str:
        if isinstance(cell, str) and (not looks_numeric(cell) or re.fullmatch(r"0\d+", cell)):
            return "" if cell.casefold() in MISSING_TEXT else name_key(cell)
        number = parse_number(cell, decimal) if isinstance(cell, str) else float(cell)
        if np.isnan(number) or abs(number) >= 1e15:
            return cell if isinstance(cell, str) else ""
        return f"{number:.15g}"

    return cells.map({cell: key(cell) for cell in cells.unique()}).astype(object)


def _without_zeros(key: str) -> str:
    return re.sub(r"^0+(?=\d+$)", "", key)
