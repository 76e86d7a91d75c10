"""Which files bayesnn wrote, and whether the user has changed them since.

A file's checksum is recorded when it is written. A run keeps the checksums in its manifest.json, a
file of predictions in a hidden manifest beside it, and an ONNX file in its own last bytes.
"""

import enum
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath

from bayesnn.errors import InputError
from bayesnn.files import file_checksum, is_real_folder, not_ours, replacing, write_text

# One more entry of an ONNX model's `metadata_props` in protobuf's encoding, up to its 64 digits.
_ONNX_CHECKSUM_KEY = b"\x72\x52\x0a\x0ebayesnn_sha256\x12\x40"


class State(enum.IntEnum):
    """What lies at a path, in rising order of the harm in replacing it."""

    UNCHANGED = 0  # As bayesnn wrote it, or empty, or absent.
    EDITED = 1  # Changed or damaged, but it still begins as it did.
    REWRITTEN = 2  # Listed, but even its beginning differs, so it may be another file.
    UNLISTED = 3
    NOT_A_FILE = 4  # A folder, a link, or a path through a link.


@dataclass
class Entry:
    """An entry with no checksum is a claim on a file that training is still writing."""

    sha256: list[str] = field(default_factory=list)
    start: str = ""

    @classmethod
    def of(cls, path: Path) -> "Entry":
        return cls([file_checksum(path)], _start_of(path))


@dataclass
class Manifest:
    """The files that bayesnn wrote, by their POSIX paths within `folder`."""

    folder: Path
    files: dict[str, Entry] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, folder: Path) -> "Manifest":
        try:
            listed = json.loads(path.read_bytes())["written_by_bayesnn"].items()
            files = {name: Entry(list(e["sha256"]), str(e["start"])) for name, e in listed}
            # A run may come from anyone, and the files that it lists can be deleted.
            if any(PurePath(name).anchor or ".." in PurePath(name).parts for name in files):
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(
                f"{path} is damaged, or is not bayesnn's; restore it, or move it away"
            ) from None
        return cls(folder, files)

    def write(self, path: Path) -> None:
        entries = {name: asdict(self.files[name]) for name in sorted(self.files)}
        write_text(path, json.dumps({"written_by_bayesnn": entries}, indent=2) + "\n")

    def state(self, name: str) -> State:
        path, entry = self.folder / name, self.files.get(name)
        parents = [self.folder / parent for parent in PurePath(name).parents[:-1]]
        if any(os.path.lexists(parent) and not is_real_folder(parent) for parent in parents):
            return State.NOT_A_FILE
        if not os.path.lexists(path):
            return State.UNCHANGED
        if path.is_symlink() or not path.is_file():
            return State.NOT_A_FILE
        if not path.stat().st_size:
            return State.UNCHANGED
        if entry is None:
            return State.UNLISTED
        if not entry.sha256 or file_checksum(path) in entry.sha256:
            return State.UNCHANGED
        return State.EDITED if entry.start.startswith(_start_of(path)) else State.REWRITTEN


def _start_of(path: Path) -> str:
    """The file's first few bytes in hex, apart from white space and YAML's comments."""
    with path.open("rb") as file:
        return re.sub(rb"(?m)^#.*|\s", b"", file.read(4096))[:10].hex()


def needs_overwrite(path: Path, cause: str = "has changed since bayesnn wrote it") -> InputError:
    flag = "--overwrite (in Python, overwrite=True)" if path.suffix == ".onnx" else "--overwrite"
    return InputError(
        f"{path} {cause}, so it is never replaced by default; move it, or pass {flag}"
    )


def _require_replaceable(manifest: Manifest, name: str, overwrite: bool) -> None:
    path, state = manifest.folder / name, manifest.state(name)
    if state == State.NOT_A_FILE:
        raise not_ours(path)
    if overwrite:
        return
    if state == State.UNLISTED:
        raise needs_overwrite(path, "exists, and bayesnn has no record of its content")
    if state != State.UNCHANGED:
        raise needs_overwrite(path)
    if path.exists() and not path.stat().st_mode & stat.S_IWUSR:
        raise needs_overwrite(path, "is read-only")


@contextmanager
def writing_output(path: Path, overwrite: bool) -> Iterator[Path]:
    """A scratch path that replaces `path`, unless that is the user's file or has their edits."""
    # A file's name has at most 255 bytes.
    record = path.with_name(f".{os.fsdecode(os.fsencode(path.name)[:240])}.bayesnn")

    def checked_manifest() -> Manifest:
        manifest = Manifest(path.parent)
        with suppress(OSError, InputError):
            manifest = Manifest.read(record, path.parent)
        _require_replaceable(manifest, path.name, overwrite)
        return manifest

    checked_manifest()
    with replacing(path) as scratch:
        yield scratch
        manifest, entry = checked_manifest(), Entry.of(scratch)  # It may have changed meanwhile.
        # The old output stays listed, in case the process is killed before it is replaced.
        if path.exists() and manifest.state(path.name) == State.UNCHANGED:
            entry.sha256.append(file_checksum(path))
        manifest.files[path.name] = entry
        manifest.write(record)


@contextmanager
def writing_onnx(path: Path, overwrite: bool) -> Iterator[Path]:
    """Like `writing_output`, but the file holds its own checksum, so it stays the only file."""

    def require_replaceable() -> None:
        claimed = {path.name: Entry()} if _has_own_checksum(path) else {}
        _require_replaceable(Manifest(path.parent, claimed), path.name, overwrite)

    require_replaceable()
    with replacing(path) as scratch:
        yield scratch
        last_bytes = _ONNX_CHECKSUM_KEY + file_checksum(scratch).encode()
        with scratch.open("ab") as file:
            file.write(last_bytes)
        require_replaceable()


def _has_own_checksum(path: Path) -> bool:
    if not path.is_file():
        return False
    content, length = memoryview(path.read_bytes()), len(_ONNX_CHECKSUM_KEY) + 64
    digits = hashlib.sha256(content[:-length]).hexdigest()
    return content[-length:] == _ONNX_CHECKSUM_KEY + digits.encode()
