"""Moved."""

# ruff: noqa: F401
from bayesnn.data.tables.categories import usual_spellings
