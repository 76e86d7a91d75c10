"""Moved."""

# ruff: noqa: F401
from bayesnn.data.tables.columns import MIN_ROWS_STORED, CategoryColumn, DateColumn, NumericColumn

FEWEST_ROWS_STORED = MIN_ROWS_STORED
