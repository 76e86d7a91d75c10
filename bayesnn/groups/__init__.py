"""Rows that are not independent: copies, near copies, and several rows of one customer."""
