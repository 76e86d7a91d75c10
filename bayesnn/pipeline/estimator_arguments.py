"""An estimator's arguments in the terms of the command's options."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

from bayesnn.data.tables.cells import as_cells, name_key
from bayesnn.data.tables.columns import MIN_ROWS_STORED
from bayesnn.data.tables.dates import is_date_column, is_duration_column
from bayesnn.errors import InputError, require_non_negative, shown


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


def read_sample_weight(sample_weight: Any, num_rows: int) -> np.ndarray:
    """A weight for each row, as a new array."""
    if sample_weight is None:
        return np.ones(num_rows)
    try:
        weights = np.asarray(sample_weight).astype(float)
    except (TypeError, ValueError):
        raise InputError("sample_weight must hold numbers, one for each row") from None
    if weights.shape not in ((), (num_rows,)):
        raise InputError(
            f"sample_weight has shape {weights.shape}; give one number for each of the "
            f"{num_rows:,} rows"
        )
    weights = weights * np.ones(num_rows)
    for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise InputError(
            f"sample_weight holds {weights[row]:g} at position {row}; give each row a finite "
            "weight of 0 or more"
        )
    return weights


def class_indices(classes: Sequence[Any] | np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each label's index among the classes, or -1. Case is ignored if that leaves one class."""
    # Python holds True equal to 1, and pandas does not.
    indices = {name: index for index, name in enumerate(classes)}
    codes, distinct = pd.factorize(y)
    labels = np.array([*(indices.get(name, -1) for name in distinct), -1])[codes]
    keys = [name_key(str(name)) for name in classes]
    loose = {key: index for index, key in enumerate(keys) if keys.count(key) == 1}
    labels[labels < 0] = [loose.get(name_key(str(name)), -1) for name in y[labels < 0]]
    return labels


def read_class_weight(class_weight: Any, y: np.ndarray) -> np.ndarray:
    """Each row's weight by a dict of classes. "balanced" gives 1 here, as it needs the others."""
    if class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced"):
        return np.ones(len(y))
    if not isinstance(class_weight, Mapping):
        raise InputError(
            f"class_weight takes 'balanced' or a dict of weights, got {shown(class_weight)}"
        )
    for name, weight in class_weight.items():
        require_non_negative(f"class_weight[{name!r}]", weight)
    names = list(class_weight)
    indices = class_indices(names, y)
    # As in scikit-learn, a fold may lack a class if the dict has all of those that it does hold.
    unused = [names[index] for index in np.setdiff1d(range(len(names)), indices)]
    if unused and (indices < 0).any():
        raise InputError(
            f"class_weight names {unused[0]!r}, which y does not hold; use its labels, such as "
            f"{y[indices < 0].tolist()[0]!r}"
        )
    return np.array([*class_weight.values(), 1], float)[indices]
