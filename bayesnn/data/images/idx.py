"""Moved."""

# ruff: noqa: F401
from bayesnn.data.mnist import read_idx
