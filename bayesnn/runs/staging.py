"""Old import paths, until their users import from `folders`."""

from bayesnn.runs.folders import locked as exclusive  # noqa: F401
from bayesnn.runs.folders import recover  # noqa: F401
