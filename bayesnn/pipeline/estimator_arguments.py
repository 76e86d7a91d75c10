"""An estimator's arguments in the terms of the command's options, and its errors back again."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

from bayesnn.data.tables.cells import as_cells
from bayesnn.data.tables.columns import MIN_ROWS_STORED
from bayesnn.data.tables.dates import is_date_column, is_duration_column
from bayesnn.errors import InputError

_FLAG_WITH_LIST = re.compile(r"--(drop|keep|missing)((?: (?:'[^']*'|-?[\d.]*\d))+)")
_FLAG_WITH_WORD = re.compile(r"--(date-order|time-zone) (day|\w+/\w+)( or month)?")
_FLAG = re.compile(r"--(categorical|numeric|drop|keep|missing|date-order|time-zone)")


def frame_of_array(X: Any, estimator: BaseEstimator) -> pd.DataFrame:
    array = check_array(X, dtype=None, ensure_all_finite=False, estimator=estimator)
    frame = pd.DataFrame(array).infer_objects()
    for name, cells in frame.items():
        if cells.dtype == object and not cells.map(pd.api.types.is_scalar).all():
            frame[name] = cells.astype(float)  # It raises the error that scikit-learn expects.
    return frame


def position_names(count: int) -> list[str]:
    return [f"x{i}" for i in range(count)]


def are_labels(categories: pd.Series) -> bool:
    """Whether pandas' categories repeat, and are no dates or times that it merely stores so."""
    cells = as_cells(categories)
    repeats = MIN_ROWS_STORED * categories.nunique() <= len(categories)
    return repeats and not is_date_column(cells) and not is_duration_column(cells)


def as_list(given: Any) -> list[Any]:
    return np.atleast_1d(np.array([] if given is None else given, dtype=object)).tolist()


def column_names(argument: str, given: Sequence[str | int] | None, columns: list[Any]) -> list[str]:
    by_key = {key: name for i, name in enumerate(columns) for key in (i, name)}
    keys = as_list(given)
    if any(isinstance(key, bool | np.bool_) for key in keys):
        raise InputError(f"{argument} takes names or positions, not a mask; use np.flatnonzero")
    for key in keys:
        if key not in by_key:
            raise InputError(f"{argument}: X has no column {key!r}; give its name or its position")
    return [by_key[key] for key in keys]


@contextlib.contextmanager
def flags_as_arguments() -> Iterator[None]:
    """An error's `--drop 'a'` becomes `drop=['a']`."""

    def with_list(flag: re.Match[str]) -> str:
        items = re.findall(r"'[^']*'|\S+", flag[2])
        return f"{flag[1]}=[{', '.join(items)}]"

    def with_word(flag: re.Match[str]) -> str:
        return f"{flag[1].replace('-', '_')}={flag[2]!r}" + (" or 'month'" if flag[3] else "")

    try:
        yield
    except InputError as error:
        message = _FLAG_WITH_WORD.sub(with_word, _FLAG_WITH_LIST.sub(with_list, str(error)))
        raise InputError(_FLAG.sub(lambda flag: flag[1].replace("-", "_"), message)) from None
