"""Knowing a run's data again, since the run does not keep it."""

import hashlib
import os
from pathlib import Path

from bayesnn.errors import InputError
from bayesnn.files import file_checksum
from bayesnn.records import VersionedRecord


class Source(VersionedRecord):
    """A file or a folder of images, with the SHA-256 of its content."""

    path: str
    checksum: str

    @classmethod
    def of(cls, path: Path) -> "Source":
        return cls(path=as_unicode(os.path.abspath(path)), checksum=_checksum(path))

    def locate(self, given: str | None, as_typed: str | None) -> Path:
        """The `given` path, or else where the data was: in full, or `as_typed` to train."""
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


def as_unicode(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _checksum(path: Path) -> str:
    if not path.is_dir():
        return file_checksum(path)
    from bayesnn.data.images.pixels import files_under, is_image  # A table needs no Pillow.

    digest = hashlib.sha256()
    for image in filter(is_image, files_under(path)):
        # One that cannot be opened is skipped in training too.
        if os.access(image, os.R_OK):
            name = os.fsencode(image.relative_to(path).as_posix())
            digest.update(name + b"\0" + file_checksum(image).encode())
    return digest.hexdigest()
