"""A run's folder: its names, its manifest, its lock, and updating its files together.

An update is written in a scratch folder, with the run's next manifest. Renaming that folder to
`_INCOMING` commits the update. Its files are then moved into place, by this process or, if it is
killed, by the next one to open the run.
"""

import itertools
import logging
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from filelock import FileLock, Timeout

from bayesnn.errors import InputError
from bayesnn.files import (
    CHECKPOINT_FILE,
    INFO_FILE,
    SCRATCH_PATTERN,
    is_real_folder,
    move_over,
    not_ours,
    remove_abandoned_scratch,
    require_own,
    scratch_folder,
)
from bayesnn.runs.manifest import Entry, Manifest, State, needs_overwrite
from bayesnn.saving.folder import MODEL_FILE, WEIGHTS_FILE
from bayesnn.saving.legacy import folders as legacy
from bayesnn.training.checkpoint import HISTORY_FILE

log = logging.getLogger(__name__)

RUNS = Path("runs")
MANIFEST_FILE, CONFIG_FILE = "manifest.json", "config.yaml"
SPLIT_FILE, PARTS_FOLDER = "split.safetensors", "parts"
DATA_FILE = "data.safetensors"  # Format 1's copy of the rows.
METRICS_FILE, REPORT_FILE, CERTIFICATE_FILE = "metrics.json", "report.html", "certificate.json"
FIGURES_FOLDER = "figures"
# An --overwrite trains here, so that the old run is usable until the new one is whole.
STAGING_FOLDER = ".bayesnn-replacement"
LOCK_FILE = ".lock"

RESULTS = (METRICS_FILE, REPORT_FILE, CERTIFICATE_FILE, FIGURES_FOLDER)
TRAINED = (MODEL_FILE, WEIGHTS_FILE, CHECKPOINT_FILE, HISTORY_FILE, PARTS_FOLDER)
# These only let a command refuse before it works. The manifest says what a run holds.
RESERVED = (INFO_FILE, CONFIG_FILE, MANIFEST_FILE, SPLIT_FILE, DATA_FILE, *TRAINED, *RESULTS)
EVERYTHING = (".",)

_INCOMING = ".bayesnn-incoming"
_OUTGOING = ".outgoing.json"  # In an update: a manifest of the files that it replaces or removes.
_UPDATE_SECONDS = 10


def is_run(folder: Path) -> bool:
    with suppress(OSError, InputError):
        if INFO_FILE in Manifest.read(folder / MANIFEST_FILE, folder).files:
            return (folder / INFO_FILE).is_file()
    return legacy.is_run(folder)


def manifest_of(folder: Path) -> Manifest:
    """The run's manifest. A run of format 1 has none, so its files count as unchanged."""
    if os.path.lexists(folder / MANIFEST_FILE):
        return Manifest.read(folder / MANIFEST_FILE, folder)
    paths = legacy.written_files(folder) if legacy.is_run(folder) else []
    return Manifest(folder, {path.relative_to(folder).as_posix(): Entry.of(path) for path in paths})


def is_within(name: str, names: Iterable[str]) -> bool:
    """Whether `name` is one of `names`, or lies in a folder that is."""
    return any(PurePath(name).is_relative_to(other) for other in names)


def written_files(folder: Path, names: Collection[str]) -> list[Path]:
    """The files under `names` that the manifest lists, and that are still bayesnn's."""
    manifest = manifest_of(folder)
    listed = [name for name in manifest.files if is_within(name, names)]
    present = [name for name in listed if (folder / name).exists()]
    return [folder / name for name in present if manifest.state(name) <= State.EDITED]


def is_part_of_a_run(path: Path) -> bool:
    real = path.parent.resolve() / path.name
    return any(
        is_within(real.relative_to(folder).as_posix(), [*RESERVED, *manifest_of(folder).files])
        for folder in filter(is_run, real.parents)
    )


def new_folder(name: str) -> Path:
    """Make runs/NAME, or runs/NAME-2 if that is taken, and so on."""
    stem = re.sub(r"[^\w-]+", "-", Path(name).stem) or "run"
    RUNS.mkdir(exist_ok=True)
    numbers, folder = itertools.count(2), RUNS / stem
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        if any(folder.glob(SCRATCH_PATTERN)):  # A command may have been killed as it began there.
            remove_abandoned_scratch(folder)
            if set(os.listdir(folder)) <= {LOCK_FILE}:
                return folder
        folder = RUNS / f"{stem}-{next(numbers)}"


def latest_run() -> Path:
    """The run in runs/ that was last started, resumed or overwritten."""
    started = [
        (config.stat().st_mtime_ns, folder)
        for folder in RUNS.glob("*")
        for inner in (".", STAGING_FOLDER, _INCOMING)
        if (config := folder / inner / CONFIG_FILE).is_file()
        and (is_run(folder) or (folder / _INCOMING).exists())
    ]
    if not started:
        raise InputError(f"there is no run in {RUNS}/; name one, or make one with `bayesnn train`")
    return max(started)[1]


class _FolderBusyError(InputError):
    """Another process holds the folder's lock."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder, and first settle what a killed one left there.

    The system frees the lock however this process ends.
    """
    folder.mkdir(parents=True, exist_ok=True)
    require_own(folder / LOCK_FILE, rb"\d+\s")  # Empty, or the holder's process number.
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise _FolderBusyError(
            f"another process is training or evaluating in {folder}; wait, or stop it"
        ) from None
    try:
        _settle(folder)
        yield
    finally:
        lock.release()


def recover(folder: Path) -> None:
    """Wait for an update that is under way, or finish one that was killed."""
    deadline, staged = time.monotonic() + _UPDATE_SECONDS, folder / STAGING_FOLDER
    while any(is_real_folder(run / _INCOMING) for run in (folder, staged)) or _has_swap_mark(
        staged
    ):
        try:
            with locked(folder):
                return
        except _FolderBusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _has_swap_mark(staged: Path) -> bool:
    """Whether an --overwrite of format 1 was killed as it swapped the runs."""
    marks = legacy.REMOVING_OLD, legacy.MOVING_NEW
    return is_real_folder(staged) and any((staged / mark).exists() for mark in marks)


def _settle(folder: Path) -> None:
    staged = folder / STAGING_FOLDER
    for run in (folder, staged) if is_real_folder(staged) else (folder,):
        _finish_update(run)
        parts = (run / PARTS_FOLDER).glob("*") if is_real_folder(run / PARTS_FOLDER) else ()
        for each in run, *filter(is_real_folder, parts):
            remove_abandoned_scratch(each)
        if not (run / MANIFEST_FILE).exists():
            legacy.remove_scratch(run)
    if _has_swap_mark(staged):
        stale = EVERYTHING if (staged / legacy.REMOVING_OLD).exists() else ()
        publish(staged, folder, overwrite=True, stale=stale)


def require_replaceable(folder: Path, names: Iterable[str], overwrite: bool = False) -> None:
    """Refuse if writing under `names` would destroy something of the user's.

    A result that they have changed needs `overwrite`. The run's other files are replaced even if
    they are damaged, as that is how they are mended.
    """
    manifest = manifest_of(folder)
    for name in names:
        state = manifest.state(name)
        if state > State.REWRITTEN:
            raise not_ours(folder / name)
        if state == State.REWRITTEN and name not in RESULTS:
            raise InputError(
                f"{folder / name} is not the file that this run wrote, so it is never replaced; "
                "move it away, or restore the run's"
            )
        if state != State.UNCHANGED and name in RESULTS and not overwrite:
            raise needs_overwrite(folder / name)


def claim(folder: Path, names: Iterable[str]) -> None:
    """List files that are about to be written in place. `record_claimed` adds their checksums."""
    manifest = manifest_of(folder)
    manifest.files |= {name: Entry() for name in names}
    manifest.write(folder / MANIFEST_FILE)


def record_claimed(folder: Path) -> None:
    manifest = manifest_of(folder)
    for name in [name for name, entry in manifest.files.items() if not entry.sha256]:
        del manifest.files[name]
        if (folder / name).is_file():
            manifest.files[name] = Entry.of(folder / name)
    manifest.write(folder / MANIFEST_FILE)


@contextmanager
def updating(
    folder: Path, *, overwrite: bool = False, stale: Collection[str] = ()
) -> Iterator[Path]:
    """A scratch folder whose files join the run's together, if the block ends well.

    Args:
        folder: the run.
        overwrite: whether to replace or remove results that the user has edited.
        stale: files and folders of the run that the update removes.
    """
    with scratch_folder(folder) as scratch:
        yield scratch
        publish(scratch, folder, overwrite=overwrite, stale=stale)


def publish(source: Path, folder: Path, *, overwrite: bool, stale: Collection[str]) -> None:
    """Move the files of `source` into the run, as `updating` describes."""
    old, removable = manifest_of(folder), State.EDITED if overwrite else State.UNCHANGED
    for name in _files_in(source):
        # The report holds a copy of each figure, so the file can be left out.
        if is_within(name, [FIGURES_FOLDER]) and old.state(name) > removable:
            log.warning("Not writing %s: that place is not bayesnn's.", folder / name)
            (source / name).unlink()
    written = _files_in(source)
    require_replaceable(folder, written, overwrite)
    dropped = [name for name in old.files if is_within(name, stale) and name not in written]
    removed = [name for name in dropped if old.state(name) <= removable]
    for name in dropped:
        if name in RESULTS and name not in removed:
            log.warning("Keeping %s, which you have changed. It is out of date.", folder / name)

    outgoing = [name for name in (*written, *removed) if (folder / name).exists()]
    Manifest(folder, {name: Entry.of(folder / name) for name in outgoing}).write(source / _OUTGOING)
    kept = {name: entry for name, entry in old.files.items() if name not in dropped}
    added = {name: Entry.of(source / name) for name in written}
    Manifest(folder, kept | added).write(source / MANIFEST_FILE)
    source.rename(folder / _INCOMING)
    _finish_update(folder)


def _finish_update(folder: Path) -> None:
    """Carry out a committed update. It can be stopped and begun again at any point."""
    incoming = folder / _INCOMING
    if not is_real_folder(incoming):
        return
    if (incoming / MANIFEST_FILE).exists():
        outgoing = Manifest.read(incoming / _OUTGOING, folder)
        listed = Manifest.read(incoming / MANIFEST_FILE, folder).files
        for name in outgoing.files.keys() - listed.keys():
            if outgoing.state(name) == State.UNCHANGED:
                (folder / name).unlink(missing_ok=True)
                for parent in PurePath(name).parents[:-1]:
                    with suppress(OSError):  # It is not empty.
                        (folder / parent).rmdir()
        for name in _files_in(incoming):
            if outgoing.state(name) != State.UNCHANGED:
                raise not_ours(folder / name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            move_over(incoming / name, folder / name)
        (incoming / MANIFEST_FILE).replace(folder / MANIFEST_FILE)
    shutil.rmtree(incoming)


def _files_in(folder: Path) -> list[str]:
    """All but the manifest and what is hidden."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return sorted(name for name in names if name != MANIFEST_FILE and "/." not in f"/{name}")
