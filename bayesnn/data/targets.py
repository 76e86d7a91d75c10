"""Reading the target columns, as classes or as numbers."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesnn.data.options import DataOptions
from bayesnn.data.schema import Task
from bayesnn.data.tables.cells import (
    Decimal,
    holds_long_integers,
    is_missing,
    is_numeric_column,
    looks_numeric,
)
from bayesnn.data.tables.classes import class_labels, class_names
from bayesnn.data.tables.frames import as_cells
from bayesnn.data.tables.gap_codes import refuse_gap_codes
from bayesnn.data.tables.parsing import gap_codes_of, holds_numbers, parse_numbers
from bayesnn.data.tables.problems import Problems
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

MAX_CLASSES, MAX_INFERRED_CLASSES = 1000, 10


class Targets(NamedTuple):
    """`kept` marks the rows that have a target, and `values` has a row for each of those.

    For classes, `values` has one column, of indices into `classes`.
    """

    task: Task
    kept: np.ndarray
    values: pd.DataFrame
    classes: list[str]

    def comparable(self) -> pd.DataFrame:
        """The values as floats, or as pandas' categories."""
        return self.values.astype("category") if self.classes else self.values


def read_targets(
    cells: pd.DataFrame, decimal: Decimal, config: DataOptions, min_rows: int
) -> Targets:
    _require_rows(len(cells), min_rows)
    cells = pd.DataFrame({name: as_cells(column) for name, column in cells.items()})
    numbers, problems = {}, Problems()
    for name, column in cells.items():
        with problems.collect():
            if (values := _as_numbers(column, decimal, config)) is not None:
                numbers[name] = values
    problems.raise_any()
    task = _infer_task(cells, numbers) if config.task == "auto" else config.task
    if task == "classification":
        return _classes(cells, decimal, config, min_rows)
    if text := [name for name in cells if name not in numbers]:
        raise InputError(
            f"the target {text[0]!r} holds no numbers, so it cannot be regressed; give it alone, "
            "with --task classification"
        )
    return _numbers(pd.DataFrame(numbers), min_rows)


def _as_numbers(cells: pd.Series, decimal: Decimal, config: DataOptions) -> pd.Series | None:
    """None for a target that can only be classes."""
    if config.task == "regression":
        is_number = is_numeric_column(cells) or cells.dtype == "boolean" or is_missing(cells).all()
    elif config.task == "classification" and cells.dtype == object:
        is_number = all(map(looks_numeric, cells[~is_missing(cells)].unique()))
    else:
        is_code = holds_long_integers(cells) and not holds_numbers(cells)
        is_number = is_numeric_column(cells) and not is_code
    if not is_number:
        return None
    values = parse_numbers(cells, decimal, config).values
    if cells.name not in config.keep:
        refuse_gap_codes(values)
    return values


def _infer_task(cells: pd.DataFrame, numbers: dict[Any, pd.Series]) -> Task:
    name = cells.columns[0]
    task: Task = "regression"
    if cells.shape[1] > 1:
        reason = "there are several targets"
    elif name not in numbers:
        task, reason = "classification", f"{name!r} holds text"
    else:
        values = numbers[name].dropna()
        reason = f"{name!r} holds {values.nunique():,} different numbers"
        if (values % 1 == 0).all() and values.nunique() <= MAX_INFERRED_CLASSES:
            task, reason = "classification", f"{reason}, all whole"
    log.info("Task: %s, because %s. --task overrides this.", task, reason)
    return task


def _numbers(values: pd.DataFrame, fewest: int) -> Targets:
    kept = _with_target(values.notna().all(axis=1), fewest)
    if constant := [name for name, cells in values[kept].items() if cells.nunique() < 2]:
        raise InputError(f"the target {constant[0]!r} is constant; there is nothing to learn")
    return Targets("regression", kept, values[kept], [])


def _classes(
    targets: pd.DataFrame, decimal: Decimal, config: DataOptions, min_rows: int
) -> Targets:
    if targets.shape[1] > 1:
        raise InputError("classification takes one target; give one, or use --task regression")
    names = class_names(targets.iloc[:, 0], decimal, gap_codes_of(targets.columns[0], config))
    kept = _with_target(names != "", min_rows)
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


def _with_target(has_target: pd.Series, fewest: int) -> np.ndarray:
    if lines := has_target.index[~has_target].tolist():
        shown = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
        log.warning("Left out %d row(s) with no target, at line %s.", len(lines), shown)
    _require_rows(int(has_target.sum()), fewest)
    return has_target.to_numpy(dtype=bool, copy=True)


def _require_rows(count: int, fewest: int) -> None:
    if count < fewest:
        raise InputError(f"the data has {count} usable rows; training needs at least {fewest}")
