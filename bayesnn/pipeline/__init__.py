"""A config and data in, a fitted model out. Nothing here knows a run's folder."""
