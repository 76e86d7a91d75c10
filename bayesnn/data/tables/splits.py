"""Moved."""

# ruff: noqa: F401
from bayesnn.data.splitting import split_table
