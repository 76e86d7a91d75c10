"""The groups of a table's rows, or of images."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesnn.groups import keys
from bayesnn.groups.copies import exact_copies, near_copies, sketch
from bayesnn.groups.ids import equal_rows, first_rows, group_sizes, merged, numbered

# Under this many inputs, made of under that many values, are all that there can be.
_FEW_INPUTS, _FEW_VALUES = 8, 16
_FEW_COLUMNS = 8


class Groups(NamedTuple):
    """Which rows belong together.

    Attributes:
        ids: each row's group. A row's copies are always in it.
        copies: the same for copies alone.
        key: the columns by which rows of one group were known, if any were.
        is_id: whether the first of those is an ID, whose values are only names.
    """

    ids: np.ndarray
    copies: np.ndarray
    key: tuple[str, ...] = ()
    is_id: bool = False

    @classmethod
    def none(cls, num_rows: int) -> "Groups":
        return cls(np.arange(num_rows), np.arange(num_rows))

    def describe(self) -> str:
        """What was found, or "" if every row stands alone."""
        num_rows, num_distinct = len(self.ids), self.copies.max() + 1
        parts = []
        if num_distinct < num_rows:
            parts.append(f"{num_rows - num_distinct:,} are exact or near copies of another")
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
) -> Groups:
    """Find copies, and then a repeating ID or columns that rows share.

    Args:
        values: floats and pandas' categories, with NaN for a gap.
        targets: a matrix of numbers, or one column of class numbers. NaN is not known.
        num_classes: 0 for numbers.
        named: the user's own groups, as IDs. Only copies within them are then sought.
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
        target = targets[:, :1] / keys.spread(pd.Series(targets[:, 0]))
        copies = merged(copies, near_copies(np.column_stack([points, target - target.mean()])))
    if _may_have_copies(values.iloc[:, compared], codes[:, compared]):
        cells = [numbered(values.iloc[:, index]).astype(np.int32) for index in compared]
        copies = merged(
            copies, exact_copies(np.stack([*cells, equal_rows(targets).astype(np.int32)]).T)
        )
    if named is not None:
        return Groups(named, equal_rows(np.column_stack([copies, named])))

    distinct = first_rows(copies)
    rows, row_codes = values.iloc[distinct], np.asfortranarray(codes[distinct])
    column = keys.named_id(rows, row_codes)
    is_id = column is not None
    key = [] if is_id else keys.shared_columns(rows, row_codes)
    if not is_id and not key:
        column = keys.unnamed_id(rows, row_codes, targets[distinct, 0])
        is_id = column is not None and keys.is_label(values.iloc[:, column], targets[:, 0])
    if column is not None:
        is_gap = values.iloc[:, column].isna().to_numpy()
        ids = numbered(np.where(is_gap, len(codes) + np.arange(len(codes)), codes[:, column]))
    elif key:
        ids = equal_rows(codes[:, key])
    else:
        return Groups(copies, copies)
    ids = keys.without_placeholders(ids)
    if column is not None:
        key = [column, *(i for i in keys.constant_columns(codes, ids) if i != column)]
    return Groups(merged(copies, ids), copies, tuple(values.columns[key]), is_id)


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
    """Not if new rows must repeat these too: with one category, or with a few simple inputs."""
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
        scaled[:, index] = ((column - column.median()) / keys.spread(column)).fillna(0)
    scaled = scaled.clip(-1e6, 1e6) / np.float32(max(numbers.shape[1], 1) ** 0.5)
    gaps = numbers.isna()
    kinds = equal_rows(np.column_stack([codes[:, ~is_number], gaps.loc[:, gaps.any()]]))
    offsets = np.random.default_rng(0).normal(0, 100, (kinds.max() + 1, 3)).astype(np.float32)
    return np.column_stack([sketch(scaled), (offsets - offsets[0])[kinds]])
