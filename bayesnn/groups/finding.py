"""The groups of a table's rows, or of images."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesnn.groups import keys
from bayesnn.groups.copies import exact_copies, near_copies, sketch
from bayesnn.groups.ids import equal_rows, first_rows, group_sizes, merged, numbered

# Fewer distinct rows than this, made of fewer values than that, are discrete inputs and not copies.
_FEW_INPUTS, _FEW_VALUES = 8, 16
_FEW_COLUMNS = 8
# With this many groups, new ones are to be expected.
MANY_GROUPS = 30
# Rows that nearly agree in only some columns must be this close in them. Nearby towns are not.
_MAX_JITTER = 0.04


class Groups(NamedTuple):
    """Which rows belong together.

    Attributes:
        ids: each row's group. A row's copies are always in it.
        copies: the same for copies alone.
        key: the columns that identify a group, if any do.
        is_id: whether the first of those is an ID, whose values are mere labels.
    """

    ids: np.ndarray
    copies: np.ndarray
    key: tuple[str, ...] = ()
    is_id: bool = False

    @classmethod
    def none(cls, num_rows: int) -> "Groups":
        return cls(np.arange(num_rows), np.arange(num_rows))

    def describe(self) -> str:
        """A sentence about the groups, or "" if every row stands alone."""
        num_rows, num_distinct = len(self.ids), self.copies.max() + 1
        parts = []
        if num_copies := num_rows - num_distinct:
            what = "is an exact or near copy" if num_copies == 1 else "are exact or near copies"
            parts.append(f"{num_copies:,} {what} of another")
        if self.key:
            names = ", ".join(map(repr, self.key[: 1 if self.is_id else 6]))
            more = "" if self.is_id or len(self.key) <= 6 else f" and {len(self.key) - 6} more"
            count = (group_sizes(self.ids) > group_sizes(self.copies)).sum()
            parts.append(f"{count:,} share {names}{more} with another")
        if self.ids.max() + 1 == num_rows:
            return ""
        details = f": {', and '.join(parts)}" if parts else ""
        return f"The {num_rows:,} rows fall into {self.ids.max() + 1:,} groups{details}."


def table_groups(
    values: pd.DataFrame,
    targets: np.ndarray,
    num_classes: int = 0,
    named: np.ndarray | None = None,
    texts: Collection[str] = (),
) -> Groups:
    """Find copies, and then a repeating ID or columns that rows share.

    Args:
        values: floats and pandas' categories, with NaN for a gap.
        targets: a matrix of numbers, or one column of class numbers. NaN marks an unknown one.
        num_classes: 0 for numbers.
        named: group IDs from the user. Then the search is only for copies within them.
        texts: the columns of free text. Rows may be grouped by one, but it is never in the key.
    """
    if not values.shape[1]:
        return Groups.none(len(values))
    codes = keys.value_codes(values)
    # A row's serial number differs between copies, and must not tell them apart.
    compared = [i for i in range(codes.shape[1]) if not _is_serial(values.iloc[:, i], codes[:, i])]
    if len(compared) < 2:
        compared = list(range(codes.shape[1]))
    points = _points(values.iloc[:, compared], codes[:, compared])
    copies = near_copies(points, num_classes)
    if not num_classes and points.shape[1] < _FEW_COLUMNS:
        # In few columns, near copies are crowded by other rows until the target sets them apart.
        target = targets[:, :1] / keys.robust_std(pd.Series(targets[:, 0]))
        copies = merged(copies, near_copies(np.column_stack([points, target - target.mean()])))
    if _may_have_copies(values.iloc[:, compared], codes[:, compared]):
        cells = [numbered(values.iloc[:, index]).astype(np.int32) for index in compared]
        cells.append(equal_rows(targets).astype(np.int32))
        copies = merged(copies, exact_copies(np.stack(cells).T))
    if named is not None:
        return Groups(named, equal_rows(np.column_stack([copies, named])))

    distinct = first_rows(copies)
    residuals = keys.linear_residuals(values.iloc[distinct], targets[distinct, 0])
    candidates = list(_candidates(values, codes, targets[:, 0], copies, residuals))
    if not candidates:
        return Groups(copies, copies)
    # Stock phrases repeat too, and may well explain the target, so an ID goes before them.
    by_text = [bool(each.key) and each.key[0] in texts and each.is_id for each in candidates]
    others = [each for each, is_text in zip(candidates, by_text, strict=True) if not is_text]
    best = _best_grouping(others or candidates, distinct, residuals)
    key = tuple(name for name in best.key if name not in texts)
    return best._replace(key=key) if others else Groups(best.ids, copies)


def _candidates(
    values: pd.DataFrame,
    codes: np.ndarray,
    target: np.ndarray,
    copies: np.ndarray,
    residuals: np.ndarray,
) -> Iterator[Groups]:
    """Each plausible grouping, the surest first. `residuals` are those of the distinct rows."""
    distinct = first_rows(copies)
    rows, row_codes = values.iloc[distinct], np.asfortranarray(codes[distinct])

    def by_column(index: int, is_id: bool) -> Groups:
        is_gap = values.iloc[:, index].isna().to_numpy()
        ids = numbered(np.where(is_gap, len(codes) + np.arange(len(codes)), codes[:, index]))
        ids = keys.without_placeholders(ids)
        key = [index, *(i for i in keys.constant_columns(codes, ids) if i != index)]
        return Groups(merged(copies, ids), copies, tuple(values.columns[key]), is_id)

    named, shared = keys.named_ids(rows, row_codes), keys.shared_columns(rows, row_codes)
    yield from (by_column(index, True) for index in named)
    if shared:
        ids = keys.without_placeholders(equal_rows(codes[:, shared]))
        yield Groups(merged(copies, ids), copies, tuple(values.columns[shared]))
    unnamed = [index for index in keys.unnamed_ids(rows, row_codes) if index not in named + shared]
    numbers = [index for index in unnamed if keys.is_number(rows.iloc[:, index])]
    yield from (by_column(index, True) for index in unnamed if index not in numbers)
    if shared:
        return
    if close := keys.nearly_shared_columns(rows):
        ids = near_copies(_points(values.iloc[:, close], codes[:, close]), max_radius=_MAX_JITTER)
        if 1 < len(distinct) / len(np.unique(ids[distinct])) <= keys.MAX_ROWS_PER_UNNAMED:
            yield Groups(merged(copies, ids), copies)
    for index in numbers:
        if keys.has_group_effect(rows.iloc[:, index].to_numpy(), residuals):
            yield by_column(index, keys.is_label(values.iloc[:, index], target))
            return


def _best_grouping(candidates: list[Groups], distinct: np.ndarray, residuals: np.ndarray) -> Groups:
    """The grouping that explains most of the residuals: customers, not their orders or shops."""

    def rank(groups: Groups) -> tuple[bool, bool, float]:
        shared = keys.shared_variance(groups.ids[distinct], residuals)
        return shared > 0, groups.ids.max() + 1 >= MANY_GROUPS, shared

    best = max(candidates, key=rank)
    for coarser in sorted(candidates, key=lambda groups: -groups.ids.max()):
        outer = coarser.ids[first_rows(best.ids)]
        is_nested = (outer[best.ids] == coarser.ids).all() and outer.max() < best.ids.max()
        if is_nested and outer.max() + 1 >= MANY_GROUPS:
            means = np.bincount(best.ids[distinct], np.nan_to_num(residuals))
            best = coarser if keys.shared_variance(outer, means) else best
    return best


def image_groups(images: np.ndarray, num_classes: int = 0) -> Groups:
    """Find exact and near copies among images, or among their features."""
    rows = images.reshape(len(images), -1)
    points = sketch(rows)
    equal = equal_rows(points)
    if equal.max() + 1 < _FEW_INPUTS and len(np.unique(rows[first_rows(equal)])) < _FEW_VALUES:
        return Groups.none(len(rows))
    points -= points.mean(0)
    points /= np.sqrt(points.var(0).sum()) or 1
    copies = merged(equal, near_copies(points, num_classes))
    return Groups(copies, copies)


def _is_serial(column: pd.Series, codes: np.ndarray) -> bool:
    is_unique = codes.max() + 1 == len(codes)
    return bool(is_unique and (column.dtype == "category" or (column % 1 == 0).all()))


def _may_have_copies(values: pd.DataFrame, codes: np.ndarray) -> bool:
    """False for one categorical column or a few discrete inputs, where rows repeat anyway."""
    distinct = first_rows(equal_rows(codes))
    numbers = values.iloc[distinct].select_dtypes(float)
    if numbers.empty and values.shape[1] == 1:
        return False
    return len(distinct) >= _FEW_INPUTS or len(np.unique(numbers)) >= _FEW_VALUES


def _points(values: pd.DataFrame, codes: np.ndarray) -> np.ndarray:
    """Rows as points at a scale of 1. A different category or gap puts them far apart."""
    is_number = (values.dtypes != "category").to_numpy()
    numbers = values.loc[:, is_number]
    scaled = np.empty(numbers.shape, np.float32)
    for index, (_, column) in enumerate(numbers.items()):
        scaled[:, index] = ((column - column.median()) / keys.robust_std(column)).fillna(0)
    scaled = scaled.clip(-1e6, 1e6) / np.float32(max(numbers.shape[1], 1) ** 0.5)
    gaps = numbers.isna()
    kinds = equal_rows(np.column_stack([codes[:, ~is_number], gaps.loc[:, gaps.any()]]))
    offsets = np.random.default_rng(0).normal(0, 100, (kinds.max() + 1, 3)).astype(np.float32)
    return np.column_stack([sketch(scaled), (offsets - offsets[0])[kinds]])
