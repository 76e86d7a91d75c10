"""Moved."""

# ruff: noqa: F401
from bayesnn.data.tables.dates import is_duration_column
