"""NumPy .npz archives and .npy files, read without pickle."""

import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from bayesnn.errors import InputError

INPUT_KEYS = ("x", "inputs", "features", "images", "data", "arr_0")
TARGET_KEYS = ("y", "targets", "target", "labels", "arr_1")
MAX_BYTES = 2**30


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def read_array(path: Path, keys: Sequence[str]) -> np.ndarray:
    """The first of the arrays named in `keys` that the archive has, whatever the case.

    An .npy file is read as an archive of inputs alone.
    """
    try:
        with _opened(path, keys) as (name, size, file):
            if size > MAX_BYTES:
                raise InputError(
                    f"{path} holds an array of over 1 GiB, the limit; use a part of it"
                )
            array = np.lib.format.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(
            f"{path} is not a readable {path.suffix} of numbers or strings ({error}); save it again"
        ) from None
    if not array.ndim or not array.size or array.dtype.kind not in "buifUS":
        raise InputError(f"{path}: {name} must hold real numbers or strings, in rows")
    if array.dtype.kind == "f" and np.isinf(array).any():
        raise InputError(f"{path}: {name} holds infinite values; make them NaN for gaps")
    return array


def read_target_frame(path: Path, names: Sequence[str], num_inputs: int) -> pd.DataFrame:
    """The arrays with these names side by side, or else the usual array of targets."""
    frames = []
    for name in names or [""]:
        y = read_array(path, [name] if name else TARGET_KEYS)
        if len(y) != num_inputs:
            raise InputError(
                f"{path} has {num_inputs:,} inputs and {len(y):,} targets; save one for each"
            )
        frames.append(array_to_frame(y, name or "y"))
    return pd.concat(frames, axis=1)


@contextmanager
def _opened(path: Path, keys: Sequence[str]) -> Iterator[tuple[str, int, IO[bytes]]]:
    """The array's name, its size in bytes, and its content."""
    if path.suffix.lower() == ".npy":
        _first_present(path, keys, INPUT_KEYS[:1])
        with path.open("rb") as file:
            yield "the array", path.stat().st_size, file
        return
    with zipfile.ZipFile(path) as archive:
        members = {Path(m.filename).stem.casefold(): m for m in archive.infolist()}
        member = members[_first_present(path, keys, members)]
        with archive.open(member) as content:
            yield member.filename, member.file_size, content


def _first_present(path: Path, keys: Sequence[str], names: Collection[str]) -> str:
    for key in keys:
        if key.casefold() in names:
            return key.casefold()
    raise InputError(
        f"{path} has no array named {' or '.join(keys[:3])}, only {', '.join(names)}; save it "
        "with np.savez(file, x=..., y=...)"
    )


def array_to_frame(array: np.ndarray, prefix: str) -> pd.DataFrame:
    """Columns are named by position, and rows are numbered from 1."""
    columns = array.reshape(len(array), -1)
    names = [f"{prefix}{i}" for i in range(columns.shape[1])] if columns.shape[1] > 1 else [prefix]
    if array.dtype.kind == "S":
        columns = np.char.decode(columns, "utf-8", "backslashreplace")
    # An array's booleans are the numbers 0 and 1.
    dtype = {"U": object, "S": object, "b": float}.get(array.dtype.kind)
    return pd.DataFrame(columns, range(1, len(array) + 1), names, dtype=dtype)


def require_columns(path: Path, frame: pd.DataFrame, names: Iterable[str]) -> None:
    if unknown := set(names) - set(frame):
        raise InputError(f"{path} has no column {min(unknown)!r}; they are named x0, x1, ...")
