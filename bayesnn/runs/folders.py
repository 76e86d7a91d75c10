"""Choosing a run's folder, and keeping other commands out of it."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bayesnn.errors import InputError
from bayesnn.files import require_own
from bayesnn.runs.contents import (
    CONFIG_FILE,
    HEADER,
    INFO_FILE,
    RUN_FILES,
    TRAINED,
    is_run,
    require_replaceable,
)

RUNS = Path("runs")
STAGING_FOLDER, LOCK_FILE = ".bayesnn-replacement", ".lock"


def new_folder(name: str) -> Path:
    """Make runs/NAME, or runs/NAME-2 if that is taken, and so on."""
    stem = re.sub(r"[^\w-]+", "-", Path(name).stem) or "run"
    RUNS.mkdir(exist_ok=True)
    numbers, folder = itertools.count(2), RUNS / stem
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = RUNS / f"{stem}-{next(numbers)}"


def latest_run() -> Path:
    """The run in runs/ that was last started, resumed or overwritten."""
    started = [
        (config.stat().st_mtime_ns, folder)
        for folder in RUNS.glob("*")
        for config in (folder / CONFIG_FILE, folder / STAGING_FOLDER / CONFIG_FILE)
        if config.is_file() and is_run(folder)
    ]
    if not started:
        raise InputError(f"there is no run in {RUNS}/; name one, or make one with `bayesnn train`")
    return max(started)[1]


def without_detours(path: Path) -> Path:
    """`missing/../x` does not exist until `missing` is made, and then it is `x`."""
    if ".." not in path.parts or path.parent.exists():
        return path
    return Path(os.path.normpath(path.parent.resolve() / path.name))


def require_vacant(folder: Path, overwrite: bool, results: Iterable[str] = ()) -> None:
    """Refuse a folder where a new run, which also writes `results`, would replace anything."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is a file; give --out a folder")
    if is_run(folder):
        if not overwrite:
            raise InputError(
                f"{folder} already holds a run; pass --resume to continue it, --overwrite to "
                "replace it, or another --out"
            )
        require_replaceable(folder, (*HEADER, *TRAINED, *results))
    elif taken := [name for name in (INFO_FILE, *RUN_FILES) if os.path.lexists(folder / name)]:
        raise InputError(
            f"{folder} is not a run, and a run would replace its {taken[0]}; choose another --out"
        )


@contextmanager
def locked(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Keep other processes out of a folder. The system frees the lock however this one ends."""
    folder.mkdir(parents=True, exist_ok=True)
    require_own(folder / LOCK_FILE, rb"\d+\s")  # Empty, or the holder's process number.
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(timeout=wait_seconds)
    except Timeout:
        raise InputError(
            f"another process is training or evaluating in {folder}; wait, or stop it"
        ) from None
    try:
        yield
    finally:
        lock.release()
