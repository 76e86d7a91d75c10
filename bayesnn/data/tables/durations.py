"""Reading cells as durations. A time of day is the duration since midnight."""

import math
import re

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesnn.data.tables.cells import cell_text, filled_sample, is_missing
from bayesnn.errors import InputError

TIME_OF_DAY = pd.ArrowDtype(pa.time64("us"))
# Such as 14:05, 2:05:30 pm, 2 pm, 14h05, 36:00:00, or pandas' 1 days 12:00:00.
_DURATION = re.compile(
    r"((?P<days>-?\d{1,5}) days?,? ?\+?)?"
    r"((?P<sign>-)?(?P<hours>\d{1,5})"
    r"([:h](?P<minutes>[0-5]\d)(:(?P<seconds>[0-5]\d([.,]\d+)?))?|(?= ?[ap]\.?m))"
    r"(\s?(?P<half>[ap])\.?m\.?)?)?",
    re.IGNORECASE,
)


def is_typed_duration(cells: pd.Series) -> bool:
    return cells.dtype == TIME_OF_DAY or cells.dtype.kind == "m"


def is_duration_column(cells: pd.Series) -> bool:
    """Whether nearly all filled cells are times. Ratios such as 16:10 and 4:3 are not."""
    if cells.dtype != object:
        return is_typed_duration(cells)
    sample = filled_sample(cells, 200)
    return sum(not math.isnan(_seconds(cell_text(cell))) for cell in sample) > 0.9 * len(sample)


def to_durations(cells: pd.Series) -> pd.Series:
    """NaT for a gap. Any other cell that is no time is an error."""
    if cells.dtype.kind == "m":
        return cells
    if cells.dtype == TIME_OF_DAY:
        seconds = pa.array(cells).cast("int64").to_numpy(zero_copy_only=False) / 1e6
    else:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        seconds = np.array([_seconds(cell_text(cell)) for cell in distinct], dtype=float)[codes]
        unread = cells[np.isnan(seconds)]
        if len(wrong := unread[~is_missing(unread)]):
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
