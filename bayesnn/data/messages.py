"""Errors, warnings and log records that are collected first and given together."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

from bayesnn.errors import InputError

log = logging.getLogger(__name__)

_MAX_SHOWN = 30


class Problems(list[str]):
    """Collects the errors of several columns, so that one error names them all."""

    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def raise_any(self) -> None:
        if len(self) == 1:
            raise InputError(self[0])
        if self:
            lines = "".join(f"\n- {problem}" for problem in self[:_MAX_SHOWN])
            more = f"\n- and {len(self) - _MAX_SHOWN:,} more" if len(self) > _MAX_SHOWN else ""
            raise InputError(f"the columns have {len(self):,} problems:{lines}{more}")


def warn_of(notes: Counter[str]) -> None:
    """Log each note after the number of rows or cells that it applies to."""
    for note, count in (+notes).items():
        log.warning("%s %s.", f"{count:,}", note)


class DeferredLog(logging.Handler):
    """Holds back what `bayesnn.data` logs inside its `with` block, until `replay` is called."""

    def __enter__(self) -> "DeferredLog":
        self._records: list[logging.LogRecord] = []
        self._logger = logging.getLogger("bayesnn.data")
        self._logger.addHandler(self)
        self._logger.propagate = False
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.propagate = True
        self._logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append(record)

    def replay(self) -> None:
        for record in self._records:
            self._logger.handle(record)
