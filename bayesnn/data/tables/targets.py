"""Reading the target columns, as classes or as numbers."""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesnn.data.messages import Problems
from bayesnn.data.options import DataOptions, Decimal, Task
from bayesnn.data.tables.categories import category_key, usual_spellings
from bayesnn.data.tables.cells import MISSING_TEXT, as_cells, cell_text, is_missing
from bayesnn.data.tables.fitting import parse_numbers
from bayesnn.data.tables.gap_codes import gap_codes_of, refuse_gap_codes
from bayesnn.data.tables.numbers import (
    holds_long_integers,
    holds_numbers,
    is_numeric_column,
    looks_numeric,
)
from bayesnn.errors import InputError
from bayesnn.limits import MIN_ROWS

log = logging.getLogger(__name__)


MAX_CLASSES, MAX_INFERRED_CLASSES = 1000, 10
_RARE_SHARE = 0.1
_ANSWERS = {"yes", "no", "y", "n", "true", "false"}


class Targets(NamedTuple):
    """The targets of the rows that have one.

    Attributes:
        kept: marks those rows among all.
        values: a row for each. For classification it is one column, of indices into `classes`.
        weights: how much each of those rows counts, with a mean of 1; None if all count alike.
    """

    task: Task
    kept: np.ndarray
    values: pd.DataFrame
    classes: list[str]
    weights: np.ndarray | None = None

    def comparable(self) -> pd.DataFrame:
        """The values as floats, or as pandas' categories."""
        return self.values.astype("category") if self.classes else self.values

    def strata(self) -> np.ndarray:
        """Each row's class number, or 0 for every row of a regression."""
        values = self.values.to_numpy()
        return values[:, 0].astype(int) if self.classes else np.zeros(len(values), int)


def read_targets(
    cells: pd.DataFrame, decimal: Decimal, options: DataOptions, min_rows: int = MIN_ROWS
) -> Targets:
    _require_rows(len(cells), min_rows)
    cells = pd.DataFrame({name: as_cells(column) for name, column in cells.items()})
    numbers, problems = {}, Problems()
    for name, column in cells.items():
        with problems.collect():
            if (values := _as_numbers(column, decimal, options)) is not None:
                numbers[name] = values
    problems.raise_any()
    task = _infer_task(cells, numbers) if options.task == "auto" else options.task
    if task == "classification":
        return _classification_targets(cells, decimal, options, min_rows)
    if text := [name for name in cells if name not in numbers]:
        raise InputError(
            f"the target {text[0]!r} holds no numbers, so it cannot be regressed; give it alone, "
            "with --task classification"
        )
    return _regression_targets(pd.DataFrame(numbers), min_rows)


def _as_numbers(cells: pd.Series, decimal: Decimal, options: DataOptions) -> pd.Series | None:
    """The parsed numbers, or None for a target that can only be classes."""
    if options.task == "regression":
        is_number = is_numeric_column(cells) or cells.dtype == "boolean" or is_missing(cells).all()
    elif options.task == "classification" and cells.dtype == object:
        is_number = all(map(looks_numeric, cells[~is_missing(cells)].unique()))
    else:
        is_code = holds_long_integers(cells) and not holds_numbers(cells)
        is_number = is_numeric_column(cells) and not is_code
    if not is_number:
        return None
    values = parse_numbers(cells, decimal, options).values
    if cells.name not in options.keep:
        refuse_gap_codes(values)
    return values


def _infer_task(cells: pd.DataFrame, numbers: dict[Hashable, pd.Series]) -> Task:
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


def _regression_targets(values: pd.DataFrame, min_rows: int) -> Targets:
    kept = _rows_with_target(values.notna().all(axis=1), min_rows)
    if constant := [name for name, cells in values[kept].items() if cells.nunique() < 2]:
        raise InputError(f"the target {constant[0]!r} is constant; there is nothing to learn")
    return Targets("regression", kept, values[kept], [])


def _classification_targets(
    targets: pd.DataFrame, decimal: Decimal, options: DataOptions, min_rows: int
) -> Targets:
    if targets.shape[1] > 1:
        raise InputError("classification takes one target; give one, or use --task regression")
    names = _class_names(targets.iloc[:, 0], decimal, gap_codes_of(targets.columns[0], options))
    kept = _rows_with_target(names != "", min_rows)
    count = names[kept].nunique()
    if not 2 <= count <= min(MAX_CLASSES, kept.sum() // 2):
        raise InputError(
            f"the target {targets.columns[0]!r} has {count:,} different values in {kept.sum():,} "
            f"rows; classification needs 2 to {MAX_CLASSES:,} classes that repeat, so check "
            "--target and --task"
        )
    labels, classes = _class_labels(names[kept])
    values = pd.DataFrame(labels, targets.index[kept], targets.columns)
    return Targets("classification", kept, values, classes)


def _rows_with_target(has_target: pd.Series, min_rows: int) -> np.ndarray:
    if lines := has_target.index[~has_target].tolist():
        shown = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
        log.warning("Left out %d row(s) with no target, at line %s.", len(lines), shown)
    _require_rows(int(has_target.sum()), min_rows)
    return has_target.to_numpy(dtype=bool, copy=True)


def _require_rows(count: int, min_rows: int) -> None:
    if count < min_rows:
        raise InputError(f"the data has {count} usable rows; training needs at least {min_rows}")


def _class_names(cells: pd.Series, decimal: Decimal, missing: Sequence[str]) -> pd.Series:
    """Each row's class in its usual spelling, or "" for a gap. Whole numbers lose their .0."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    names = list(map(cell_text, distinct))
    if is_numeric_column(cells):
        gaps = is_missing(pd.Series(distinct, dtype=cells.dtype))
        names = ["" if is_gap else name for name, is_gap in zip(names, gaps, strict=True)]
        keys = [
            name and category_key(cell, decimal) for name, cell in zip(names, distinct, strict=True)
        ]
        are_whole = all(key.removeprefix("-").isdigit() for key in keys if key)
        is_padded = any(name[:1] == "0" and name[1:2].isdigit() for name in names)
        names = keys if cells.dtype == float or (are_whole and not is_padded) else names
    else:
        counts = Counter[str]()
        for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
            counts[name] += count
        usual = usual_spellings({n: count for n, count in counts.items() if not _is_gap(n, counts)})
        names = [usual.get(name, "") for name in names]
        if "NA" in names and "NA" not in missing:
            log.warning("'NA' is read as a class; if it stands for a gap, pass --missing NA.")
    names = ["" if name in missing else name for name in names]
    return pd.Series(np.array(names, dtype=object)[codes], cells.index, dtype=object)


def _class_labels(names: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's class number, and the classes in order."""
    counts = names.value_counts()
    order = sorted(counts.index)
    if pd.to_numeric(pd.Series(order), errors="coerce").notna().all():
        order.sort(key=float)
    shown = ", ".join(f"{name!r} ({counts[name]:,})" for name in order[:12])
    log.info("Classes: %s%s.", shown, ", ..." if len(order) > 12 else "")
    return pd.Index(order).get_indexer(names), order


def _is_gap(name: str, counts: Counter[str]) -> bool:
    """A marker such as N/A is a gap where it is rare. NA may be North America, or sodium."""
    if name.casefold() not in MISSING_TEXT:
        return False
    if not name or counts[name] >= _RARE_SHARE * counts.total():
        return not name
    others = {other.casefold() for other in counts} - MISSING_TEXT
    is_among_codes = all(len(other) <= 4 for other in others)
    return (
        name.casefold() != "na" or others <= _ANSWERS or (counts[name] < 2 and not is_among_codes)
    )
