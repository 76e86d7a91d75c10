"""Moved."""

# ruff: noqa: F401
from bayesnn.data.tables.gap_codes import gap_codes_of
