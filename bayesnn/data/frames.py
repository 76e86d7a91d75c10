"""A user's data frame, whose types say more than a file's text does, as columns for a schema."""

import datetime

import numpy as np
import pandas as pd
from pandas.api import types

from bayesnn.data.cells import as_cells
from bayesnn.data.features import category_keys
from bayesnn.errors import InputError

# pandas' names for the values of a column, by what they mean here.
_KINDS = {
    "numbers": ("boolean", "integer", "floating", "mixed-integer-float"),
    "dates": ("datetime64", "datetime", "date"),
    "durations": ("timedelta64", "timedelta"),
    "times of day": ("time",),
}


class FrameForm:
    """The types of a training frame, to which a later frame is brought."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.kinds = {name: _kind(cells) for name, cells in frame.items()}
        self.zones = {name: getattr(cells.dtype, "tz", None) for name, cells in frame.items()}
        categorical = frame.select_dtypes("category")
        self.labels = {name: _distinct_labels(cells) for name, cells in categorical.items()}

    def apply(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Durations become days, times of day become hours, and dates take the training zone."""
        return pd.DataFrame({name: self._column(cells) for name, cells in frame.items()})

    def _column(self, cells: pd.Series) -> pd.Series:
        name, kind = cells.name, _kind(cells)
        if kind and self.kinds[name] not in (kind, None):
            raise InputError(f"column {name!r} holds {kind}, but held {self.kinds[name]} in fit")
        if cells.dtype == object and not cells.map(types.is_scalar).all():
            raise InputError(f"column {name!r} holds lists or other objects; give one value a cell")
        if labels := self.labels.get(name):
            return cells.astype(object).replace(labels)
        if kind == "numbers":
            return _finite(cells if cells.dtype != object else cells.astype("Float64"))
        if kind == "durations":
            return pd.to_timedelta(cells).dt.total_seconds() / 86_400
        if kind == "times of day":
            return cells.map(_hours, na_action="ignore").astype("Float64")
        if kind == "dates" and self.zones[name] and getattr(cells.dropna().iloc[0], "tzinfo", None):
            return pd.to_datetime(cells, utc=True).dt.tz_convert(self.zones[name])
        return cells


def _kind(cells: pd.Series) -> str | None:
    if cells.isna().all():
        return None
    found = types.infer_dtype(cells, skipna=True)
    return next((kind for kind, names in _KINDS.items() if found in names), None)


def _distinct_labels(cells: pd.Series) -> dict[object, str]:
    """New names for the categories that a file's rules would take for gaps, or for each other."""
    own = pd.Series(cells.cat.categories)
    keys = category_keys(as_cells(own.astype(object).to_frame("own"))["own"], "point")
    is_lost = keys.duplicated(keep=False) | (keys == "")
    return {label: f"{label} (category {index})" for index, label in own[is_lost].items()}


def _finite(cells: pd.Series) -> pd.Series:
    if types.is_float_dtype(cells) and np.isinf(cells).any():
        raise InputError(f"column {cells.name!r} holds infinity; replace it with NaN or a number")
    return cells


def _hours(time: datetime.time) -> float:
    return time.hour + time.minute / 60 + time.second / 3600
