"""Replacing a run only once the new one is whole.

The new run trains in a folder inside the old one. A mark there tells how far the swap has come, so
whoever next opens the run can finish a swap that was killed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bayesnn.runs import contents
from bayesnn.runs.contents import CERTIFICATE_FILE, HEADER, INFO_FILE, RUN_FILES, TRAINED, is_run
from bayesnn.runs.folders import STAGING_FOLDER, locked, require_vacant

_REMOVING_OLD, _MOVING_NEW = ".removing-old", ".moving-new"
_SWAP_SECONDS = 10


@contextmanager
def exclusive(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Lock a folder, and first settle whatever a killed command left there."""
    with locked(folder, wait_seconds):
        _finish_swap(folder)
        contents.remove_scratch(folder)
        contents.remove_scratch(folder / STAGING_FOLDER)
        yield


def recover(folder: Path) -> None:
    """Wait for a swap that is under way, or finish one that was killed."""
    if any((folder / STAGING_FOLDER / mark).exists() for mark in (_REMOVING_OLD, _MOVING_NEW)):
        with exclusive(folder, _SWAP_SECONDS):
            pass


def place_for_new_run(folder: Path) -> Path:
    """Where to write a new run: in the locked `folder`, or beside the run that it holds."""
    staged = folder / STAGING_FOLDER
    # It outlives `rm RUN/*`, and a later --resume would put it in the new run's place.
    if contents.is_real_folder(staged) and is_run(staged):
        discard(staged)
    if not is_run(folder):
        return folder
    contents.require_real_folder(staged)
    require_vacant(staged, overwrite=False)
    return staged


def discard(staged: Path) -> None:
    contents.clear(staged)
    contents.remove_if_empty(staged)


def publish(folder: Path) -> None:
    """Put the staged run, which is whole, in the place of the locked folder's old one."""
    _require_room(folder)
    (folder / STAGING_FOLDER / _REMOVING_OLD).touch()
    _finish_swap(folder)


def _require_room(folder: Path) -> None:
    results = contents.own_files(folder / STAGING_FOLDER, [CERTIFICATE_FILE])
    contents.require_replaceable(folder, (*HEADER, *TRAINED, *(path.name for path in results)))


def _finish_swap(folder: Path) -> None:
    staged = folder / STAGING_FOLDER
    if not contents.is_real_folder(staged):
        return
    if (staged / _REMOVING_OLD).exists():
        # run.json stays until it is replaced, so that the folder is a run throughout.
        contents.clear(folder, [name for name in RUN_FILES if name != INFO_FILE])
        (staged / _REMOVING_OLD).rename(staged / _MOVING_NEW)
    if (staged / _MOVING_NEW).exists():
        _require_room(folder)
        for path in contents.own_files(staged, reversed(RUN_FILES)):
            target = folder / path.relative_to(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        (staged / _MOVING_NEW).unlink()
        discard(staged)
