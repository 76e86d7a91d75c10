"""The rows of delimited text, as people save it: any common delimiter, packed or not."""

import bz2
import codecs
import contextlib
import csv
import gzip
import io
import itertools
import logging
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from bayesnn.data.tables.cells import PADDED_DASH, Row, looks_numeric, names_in
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

# On a tie the earlier one wins: a decimal comma makes a comma the likeliest impostor.
DELIMITERS = "\t;|,"
_ROWS_SNIFFED = 200
_LONGEST_LINE = 2**26
# A last line of our own. A quote that is left open swallows it, and so shows itself.
_END = "\uffff"


class DelimitedText:
    """`encoding` is the user's word. `usual_encoding` serves for a file that is not Unicode."""

    def __init__(
        self, path: Path, expected: Sequence[str], encoding: str | None, usual_encoding: str | None
    ) -> None:
        self.path = path
        self.encoding = encoding or _unicode_encoding(path) or _assumed(path, usual_encoding)
        self.delimiter = max(DELIMITERS, key=lambda mark: self._regularity(mark, expected))

    def rows(self, delimiter: str | None = None) -> Iterator[Row]:
        delimiter = delimiter or self.delimiter
        with _unpacked(self.path) as raw, io.TextIOWrapper(raw, self.encoding, newline="") as file:
            read = iter(lambda: file.readline(_LONGEST_LINE), "")
            lines = (line.lstrip("\ufeff").rstrip("\x1a") for line in read)
            reader = csv.reader(
                itertools.chain(lines, [_END]), delimiter=delimiter, skipinitialspace=True
            )
            start = 1
            try:
                for cells in reader:
                    if cells and _END in cells[-1] and start < reader.line_num:
                        raise csv.Error("a quote opens here and never closes")
                    if start < reader.line_num and _swallows_rows(cells, delimiter):
                        raise csv.Error(
                            f"a stray quote joins the rows up to line {reader.line_num}"
                        )
                    if cells == [_END]:
                        return
                    if not (start == 1 and re.fullmatch(r"sep=.?", delimiter.join(cells))):
                        yield (
                            start,
                            [cell if cell == PADDED_DASH else cell.strip() for cell in cells],
                        )
                    start = reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{self.path}, line {start}: {error}; mend that line") from None
            except UnicodeError:
                raise InputError(
                    f"{self.path} is not {self.encoding} text; name its encoding with --encoding"
                ) from None

    def _regularity(self, delimiter: str, expected: Sequence[str]) -> tuple[int, int]:
        """How many expected names the delimiter uncovers, and how many rows it cuts alike."""
        rows: list[Row] = []
        with contextlib.suppress(InputError):  # It is raised again if this delimiter wins.
            for row in first_rows(self.rows(delimiter)):
                rows.append(row)  # The rows before an error count.
        if not rows:
            return 0, 0
        width, count = Counter(len(cells) for _, cells in rows).most_common(1)[0]
        overlap = max(names_in(cells, expected) for _, cells in rows)
        if width > 1 and all(
            looks_numeric(c) for _, cells in rows if len(cells) == width for c in cells
        ):
            count = -1  # It cuts no header, so it is a decimal mark, or the header is missing.
        return overlap, count if width > 1 else 0


def first_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Enough filled rows to tell the delimiter and the header by."""
    return itertools.islice((row for row in rows if not is_blank(row[1])), _ROWS_SNIFFED)


def is_blank(cells: list[Any]) -> bool:
    return cells.count("") == len(cells)


def unpacks_to_over(path: Path, limit: int) -> bool:
    with _unpacked(path) as file:
        file.seek(limit)
        return bool(file.read(1))


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files; unpack it, and name the table")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # A password, or a method that Python lacks.
            raise zipfile.BadZipFile(error) from None


_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    unpack = _UNPACKERS.get(path.suffix.lower())
    with path.open("rb") as stored:
        if unpack is None:
            yield stored
            return
    try:
        with unpack(path) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be unpacked ({error}); save it again, as CSV") from None


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether the lines inside a quoted cell are cut just as whole rows are."""
    inner = [line for cell in cells for line in cell.splitlines()[1:-1]]
    return len(cells) > 1 and {line.count(delimiter) for line in inner} == {len(cells) - 1}


def _unicode_encoding(path: Path) -> str | None:
    with _unpacked(path) as file:
        head = file.read(4096)
        if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 > 10 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
        if even or odd or head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
            raise InputError(
                f"{path} is not a text table; unpack it, or give it the ending of what it is: "
                f".xlsx, .parquet, {', '.join(_UNPACKERS)}"
            )
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(2**20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return None
    return "utf-8"


def _assumed(path: Path, usual: str | None) -> str:
    is_usable = usual is not None and not codecs.lookup(usual).name.startswith(("utf", "ascii"))
    name = usual if usual and is_usable else "Windows-1252"
    log.info("%s is not UTF-8; reading it as %s. If that is wrong, pass --encoding.", path, name)
    return codecs.lookup(name).name
