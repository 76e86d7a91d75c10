"""Telling which of a new table's rows, and which of its columns, are unlike those trained on."""

import logging
import math
from collections import Counter

import numpy as np
import pandas as pd

from bayesnn.data.schema import Schema
from bayesnn.data.tables.features import NumericColumn, log_sizes

log = logging.getLogger(__name__)

# A column has changed if its typical size has moved by this factor and this many standard errors.
_LEAST_FACTOR, _LEAST_ERRORS = 1.5, 5
# Fewer rows say nothing of a column as a whole.
_LEAST_ROWS = 5


class Novelty:
    """Looks at a file's frames in turn, and then reports on the whole."""

    def __init__(self, schema: Schema, *, skips_constants: bool = False) -> None:
        self.features, self._skips_constants = schema.features, skips_constants
        self._num_rows = self._num_flagged = 0
        self._flags: Counter[str] = Counter()
        self._log_sums: dict[str, np.ndarray] = {}

    def flag(self, values: pd.DataFrame) -> list[str]:
        """For each row of `schema.read(frame)`, the names of the columns that make it unusual."""
        names: list[list[str]] = [[] for _ in range(len(values))]
        for column in self.features:
            for row in np.flatnonzero(column.is_unusual(values[column.name])):
                names[row].append(column.name)
                self._flags[column.name] += 1
            # One value throughout may be a partial dependence, and no sample of the column.
            is_skipped = self._skips_constants and values[column.name].nunique() < 2
            if isinstance(column, NumericColumn) and not is_skipped:
                logs = log_sizes(values[column.name])
                sums = self._log_sums.setdefault(column.name, np.zeros(2))
                sums += len(logs), logs.sum()
        self._num_rows += len(names)
        self._num_flagged += sum(map(bool, names))
        return ["; ".join(own) for own in names]

    def report(self) -> None:
        for column in self.features:
            if isinstance(column, NumericColumn) and (factor := self._factor(column)):
                log.warning(
                    "The values of %r are about %.2g times those in training; if its unit has "
                    "changed, convert it.",
                    column.name,
                    factor,
                )
            elif 2 * self._flags[column.name] > self._num_rows >= _LEAST_ROWS:
                log.warning(
                    "Most of %r is unlike its training values; if its form has changed, write it "
                    "as it was then.",
                    column.name,
                )
        if self._num_flagged:
            log.warning(
                "%s of %s row(s) are unlike the training rows, in %s; do not trust their "
                "uncertainty.",
                f"{self._num_flagged:,}",
                f"{self._num_rows:,}",
                ", ".join(repr(name) for name, _ in self._flags.most_common(5)),
            )

    def _factor(self, column: NumericColumn) -> float | None:
        """The ratio of the geometric means, if chance does not explain it."""
        count, total = self._log_sums.get(column.name, (0, 0))
        if column.seen is None or column.seen.log_mean is None or count < _LEAST_ROWS:
            return None
        shift = total / count - column.seen.log_mean
        error = column.seen.log_std * math.sqrt(1 / count + 1 / column.seen.num_sizes)
        is_changed = abs(shift) > max(math.log(_LEAST_FACTOR), _LEAST_ERRORS * error)
        return math.exp(min(shift, 700)) if is_changed else None
