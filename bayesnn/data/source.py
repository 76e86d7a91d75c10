"""Which files a run's data is, and their checksum. The run itself keeps no copy of them."""

import hashlib
import os
from pathlib import Path

from bayesnn.errors import InputError
from bayesnn.files import INFO_FILE, file_checksum
from bayesnn.records import VersionedRecord

IMAGE_SUFFIXES = tuple(".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .avif .pgm .ppm".split())  # noqa: SIM905


class Source(VersionedRecord):
    """A file or a folder of images, with the SHA-256 of its content."""

    path: str
    checksum: str

    @classmethod
    def of(cls, path: Path) -> "Source":
        return cls(path=as_unicode(os.path.abspath(path)), checksum=_checksum(path))

    def locate(self, given: str | None, as_typed: str | None) -> Path:
        """Find the data, unchanged: at `given`, or else at its absolute path or `as_typed`."""
        places = [given] if given else [self.path, as_typed or self.path]
        present = [path for name in places if (path := Path(name).expanduser()).exists()]
        for path in present:
            if _checksum(path) == self.checksum:
                return path
        if present:
            raise InputError(
                f"{present[0]} differs from the data that this run was trained on; give the "
                "original with --data, or train again"
            )
        raise InputError(
            f"{places[0]} is not there, and a run keeps no copy of its data; give its place with "
            "--data"
        )


def files_under(folder: Path) -> list[Path]:
    """All files, sorted, except hidden ones and those of any run that is kept in the folder."""
    return [
        path
        for entry in sorted(folder.iterdir())
        if not entry.name.startswith((".", "__MACOSX")) and not (entry / INFO_FILE).is_file()
        for path in (files_under(entry) if entry.is_dir() else [entry])
    ]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def as_unicode(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _checksum(path: Path) -> str:
    if not path.is_dir():
        return file_checksum(path)
    digest = hashlib.sha256()
    for image in filter(is_image, files_under(path)):
        # Training skips a file that cannot be opened, too.
        if os.access(image, os.R_OK):
            name = os.fsencode(image.relative_to(path).as_posix())
            digest.update(name + b"\0" + file_checksum(image).encode())
    return digest.hexdigest()
