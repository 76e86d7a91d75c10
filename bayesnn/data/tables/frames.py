"""Moved."""

# ruff: noqa: F401
from bayesnn.data.tables.cells import as_cells
from bayesnn.saving.legacy.data import FrameForm
