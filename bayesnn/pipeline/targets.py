"""Reading the target columns, as classes or as numbers."""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesnn.data.cells import Decimal, as_cells, is_missing, is_numeric_column, to_numbers
from bayesnn.data.columns import class_labels, class_names, infer_task
from bayesnn.data.schema import Task
from bayesnn.errors import InputError
from bayesnn.pipeline.options import DataOptions

log = logging.getLogger(__name__)

MAX_CLASSES = 1000


class Targets(NamedTuple):
    """`kept` marks the rows that have a target, and `values` has a row for each of those.

    For classes, `values` has one column, of indices into `classes`.
    """

    task: Task
    kept: np.ndarray
    values: pd.DataFrame
    classes: list[str]


def read_targets(cells: pd.DataFrame, decimal: Decimal, config: DataOptions) -> Targets:
    cells = as_cells(cells)
    _require_rows(len(cells), config.fewest_rows)
    task = infer_task(cells, decimal) if config.task == "auto" else config.task
    return (_numbers if task == "regression" else _classes)(cells, decimal, config.fewest_rows)


def _numbers(targets: pd.DataFrame, decimal: Decimal, fewest: int) -> Targets:
    if text := [name for name, cells in targets.items() if _holds_text(cells)]:
        raise InputError(
            f"the target {text[0]!r} holds text, so it cannot be regressed; give it alone, with "
            "--task classification"
        )
    values = targets.apply(to_numbers, decimal=decimal)
    kept = _with_target(values.notna().all(axis=1), fewest)
    if constant := [name for name, cells in values[kept].items() if cells.nunique() < 2]:
        raise InputError(f"the target {constant[0]!r} is constant; there is nothing to learn")
    return Targets("regression", kept, values[kept], [])


def _classes(targets: pd.DataFrame, decimal: Decimal, fewest: int) -> Targets:
    if targets.shape[1] > 1:
        raise InputError("classification takes one target; give one, or use --task regression")
    names = class_names(targets.iloc[:, 0], decimal)
    kept = _with_target(names != "", fewest)
    count = names[kept].nunique()
    if not 2 <= count <= min(MAX_CLASSES, kept.sum() // 2):
        raise InputError(
            f"the target {targets.columns[0]!r} has {count:,} different values in {kept.sum():,} "
            f"rows; classification needs 2 to {MAX_CLASSES:,} classes that repeat, so check "
            "--target and --task"
        )
    labels, classes = class_labels(names[kept])
    values = pd.DataFrame(labels, targets.index[kept], targets.columns)
    return Targets("classification", kept, values, classes)


def _holds_text(cells: pd.Series) -> bool:
    return not is_numeric_column(cells) and not is_missing(cells).all()


def _with_target(has_target: pd.Series, fewest: int) -> np.ndarray:
    if lines := has_target.index[~has_target].tolist():
        shown = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
        log.warning("Left out %d row(s) with no target, at line %s.", len(lines), shown)
    _require_rows(int(has_target.sum()), fewest)
    return has_target.to_numpy(dtype=bool, copy=True)


def _require_rows(count: int, fewest: int) -> None:
    if count < fewest:
        raise InputError(f"the data has {count} usable rows; training needs at least {fewest}")
