"""Gathering what is wrong with a table's columns, so that one error names them all."""

import contextlib
from collections.abc import Iterator

from bayesnn.errors import InputError

_MOST_SHOWN = 30


class Problems(list[str]):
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
            lines = "".join(f"\n- {problem}" for problem in self[:_MOST_SHOWN])
            more = f"\n- and {len(self) - _MOST_SHOWN:,} more" if len(self) > _MOST_SHOWN else ""
            raise InputError(f"the columns have {len(self):,} problems:{lines}{more}")
