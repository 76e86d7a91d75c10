"""Atomic writes, checksums, and files of tensors that load without running code."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from bayesnn.errors import InputError

FORMAT_VERSION = 2
# The file by which each kind of folder is known: a run's, `Trainer`'s and `save_pretrained`'s.
INFO_FILE, CHECKPOINT_FILE = "run.json", "checkpoint.safetensors"
# In a folder of its own, as some servers read every safetensors file beside the config.
POSTERIOR_FILE = Path("posterior", "state.safetensors")
# How the model.json from `save` begins.
MODEL_MARKER = rb'\{\s*"format_version": \d+,\s*"blueprint":'
# How a file from `write_tensors` begins. safetensors puts the metadata's keys in any order.
TENSORS_MARKER = (
    rb'.{8}\{"__metadata__":\{("format_version":"\d+",)?("bayesnn_checksum"|"notes":"(null"|\{\\"))'
)
_MARKED_BYTES = 2**20
SCRATCH_PATTERN = ".bayesnn-*.partial"


def begins_with(path: Path, marker: bytes) -> bool:
    """Whether it is a file, not a link, that is empty or begins with the pattern `marker`."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_MARKED_BYTES)
    return not start or re.match(marker, start, re.DOTALL) is not None


def require_own(path: Path, marker: bytes) -> None:
    """Refuse to replace a file that does not begin with `marker`, in a folder with no manifest."""
    if os.path.lexists(path) and not begins_with(path, marker):
        raise not_ours(path)


def not_ours(path: Path) -> InputError:
    what = "is a link" if path.is_symlink() else "is not what bayesnn writes there"
    return InputError(f"{path} {what}, so it is never replaced; move it, or write somewhere else")


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def normalize_path(path: Path) -> Path:
    """Resolve `missing/../x` to `x`, which it would become once `missing` is made."""
    if ".." not in path.parts or path.parent.exists():
        return path
    return Path(os.path.normpath(path.parent.resolve() / path.name))


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty, hidden folder in `parent`, which is removed after the block.

    It is locked while in use. If the process is killed, the next write to `parent` removes it.
    """
    remove_abandoned_scratch(parent)
    home = parent / SCRATCH_PATTERN.replace("*", secrets.token_hex(8))
    home.mkdir(parents=True)
    lock = FileLock(home / "lock")
    try:
        with suppress(OSError, NotImplementedError):  # Some network file systems have no locks.
            lock.acquire(timeout=1)
        (home / "files").mkdir(parents=True)
        yield home / "files"
    finally:
        lock.release()
        shutil.rmtree(home, ignore_errors=True)


def remove_abandoned_scratch(parent: Path) -> None:
    """Remove the scratch folders whose lock no process holds."""
    for home in filter(is_real_folder, list(parent.glob(SCRATCH_PATTERN))):
        with suppress(OSError, NotImplementedError):
            with FileLock(home / "lock", timeout=0):
                shutil.rmtree(home / "files", ignore_errors=True)
            (home / "lock").unlink(missing_ok=True)
            home.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes `path`'s place once the block has written it without error."""
    with scratch_folder(path.parent) as folder:
        scratch = folder / path.name
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        move_over(scratch, path)


def move_over(source: Path, target: Path) -> None:
    """Replace `target`, and keep its permissions, with which the user may have made it private."""
    with suppress(OSError):  # It may be new, or on a file system with no permissions.
        shutil.copymode(target, source)
    source.replace(target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json_text(content))


def json_text(content: object) -> str:
    """Strict JSON: a number that is not finite is written as null."""
    finite = json.loads(json.dumps(content), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2, ensure_ascii=False) + "\n"


def checksum(content: object, *tensors: Tensor) -> str:
    """A digest of anything that JSON can hold, and of tensors."""
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.numel():
            # One value counts as contiguous whatever its stride, which `view` would refuse.
            values = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def file_checksum(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: object = None) -> None:
    """Save from any device. Tied tensors are stored under each of their names."""
    layout = torch.contiguous_format
    copies = {k: v.detach().to("cpu", copy=True, memory_format=layout) for k, v in tensors.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}
    metadata["bayesnn_checksum"] = _checksum_of_file(copies, metadata["notes"])
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(copies, metadata))


def read_tensors(path: Path, fix: str) -> tuple[dict[str, Tensor], Any]:
    """The tensors, on the CPU, and the notes. `fix` tells the user what to do about damage."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version, notes = int(metadata["format_version"]), json.loads(metadata["notes"])
    except FileNotFoundError:
        raise InputError(f"{path} is missing; {fix}") from None
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise damaged(path, fix) from None
    require_known_format(path, version)
    if "bayesnn_checksum" in metadata:
        is_intact = metadata["bayesnn_checksum"] == _checksum_of_file(tensors, metadata["notes"])
    else:  # Early files of format 1 have no checksum.
        is_intact = not any(tensor.isnan().any() for tensor in tensors.values())
    if not is_intact:
        raise damaged(path, fix)
    return tensors, notes


def damaged(path: Path, fix: str) -> InputError:
    return InputError(f"{path} is truncated or damaged; {fix}")


def _checksum_of_file(tensors: Mapping[str, Tensor], notes: str) -> str:
    names = sorted(tensors)
    return checksum([names, notes], *(tensors[name] for name in names))


def require_known_format(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this bayesnn reads up to {FORMAT_VERSION}; "
            "upgrade bayesnn"
        )


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
