"""Choosing a run's folder, and never overwriting one unasked."""

import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bayesnn.errors import InputError
from bayesnn.runs.run import CONFIG_FILE, DATA_FILE, INFO_FILE, WEIGHTS_FILE
from bayesnn.training.trainer import CHECKPOINT_FILE, HISTORY_FILE

RUNS = Path("runs")
PARTS_FOLDER, FIGURES_FOLDER = "parts", "figures"
METRICS_FILE, REPORT_FILE, CERTIFICATE_FILE = "metrics.json", "report.html", "certificate.json"
RESULTS = (METRICS_FILE, REPORT_FILE, CERTIFICATE_FILE, FIGURES_FOLDER)
RUN_FILES = (
    *RESULTS,
    WEIGHTS_FILE,
    CHECKPOINT_FILE,
    HISTORY_FILE,
    PARTS_FOLDER,
    DATA_FILE,
    CONFIG_FILE,
    INFO_FILE,
)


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
    found = [p.parent for p in RUNS.glob(f"*/{CONFIG_FILE}") if p.with_name(INFO_FILE).exists()]
    if not found:
        raise InputError(f"there is no run in {RUNS}/; name one, or make one with `bayesnn train`")
    return max(found, key=lambda folder: (folder / CONFIG_FILE).stat().st_mtime_ns)


def require_vacant(folder: Path, overwrite: bool, can_resume: bool = True) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file; give --out a folder")
    if (folder / INFO_FILE).exists():
        if not overwrite:
            resume = "--resume to continue it, " if can_resume else ""
            raise InputError(
                f"{folder} already holds a run; pass {resume}--overwrite to replace it, or "
                "another --out"
            )
    elif taken := [name for name in RUN_FILES if (folder / name).exists()]:
        raise InputError(
            f"{folder} is not a run, and a run would replace its {taken[0]}; choose another --out"
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder. The system frees the lock however this one ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another process is training in {folder}; wait, or stop it") from None
    try:
        yield
    finally:
        lock.release()


def clear(folder: Path, names: tuple[str, ...] = RUN_FILES) -> None:
    """Remove what bayesnn wrote, and nothing else."""
    for name in names:
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
