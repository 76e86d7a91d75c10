"""Holding a run's folder while a command writes it."""

import contextlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from bayesnn import environment as env
from bayesnn.data.splits import Splits
from bayesnn.errors import InputError
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import FitInfo
from bayesnn.runs import contents, folders, staging
from bayesnn.runs.run import RunInfo, read_header, write_config, write_header
from bayesnn.training.trainer import CHECKPOINT_FILE

log = logging.getLogger(__name__)

Header = tuple[RunConfig, RunInfo]


class Site(NamedTuple):
    """A run's `folder`, and the `place` of its files until it is whole."""

    folder: Path
    place: Path


def destination(out: Path | None, overwrite: bool) -> Path | None:
    if out is None and overwrite:
        log.warning("Ignoring --overwrite: without --out, a run gets a new folder.")
    return out and folders.without_detours(out)


def require_room(folder: Path, command: str, overwrite: bool, resume: bool = False) -> None:
    """Refuse a folder that a new run may not take. `resume` may take one that never began."""
    staging.recover(folder)
    overwrite = overwrite or (resume and place_to_resume(folder, command) is None)
    results = [contents.CERTIFICATE_FILE] if command == "certify" else []
    folders.require_vacant(folder, overwrite, results)


@contextmanager
def new_run(
    out: Path | None,
    config: RunConfig,
    splits: Splits,
    command: str,
    overwrite: bool,
    resume: bool = False,
    **more_info: Any,
) -> Iterator[Site]:
    """Begin a run, which takes the place of any in `out` if the block ends well."""
    name = splits.name if command == "train" else f"{Path(splits.name).stem}-certified"
    folder = out or folders.new_folder(name)
    with staging.exclusive(folder):
        require_room(folder, command, overwrite, resume)
        site = Site(folder, staging.place_for_new_run(folder))
        beta = None if config.beta_grid else config.beta
        with _replacing_old_run(site):
            header = RunInfo(**dict(FitInfo.of(splits, command=command, beta=beta, **more_info)))
            write_header(site.place, config, splits, header)
            yield site


@contextmanager
def continued_run(site: Site, header: Header, config: RunConfig) -> Iterator[Site]:
    """Go on with the run whose `header` was read, under the new `config`."""
    with staging.exclusive(site.folder):
        place = place_to_resume(site.folder, header[1].command)
        if place != site.place or read_header(site.place) != header:
            raise InputError(f"another command has just changed {site.folder}; try again")
        written = contents.CONFIG_FILE, contents.INFO_FILE, *contents.TRAINED
        contents.require_replaceable(site.place, written)
        if site.place != site.folder:
            if not contents.is_run(site.folder):
                folders.require_vacant(site.folder, overwrite=False)
            log.warning("This is an unfinished --overwrite, which will replace %s.", site.folder)
        trained = {path.name for path in contents.own_files(site.place, contents.TRAINED)}
        if contents.WEIGHTS_FILE in trained and CHECKPOINT_FILE not in trained:
            log.warning("%s has no checkpoint, so it trains again from the start.", site.place)
        write_config(site.place, config)
        with _replacing_old_run(site):
            yield site


def place_to_resume(folder: Path, command: str) -> Path | None:
    """Where the folder's newest training is: that of an unfinished --overwrite, if there is one."""
    staging.recover(folder)
    staged = folder / folders.STAGING_FOLDER
    is_staged = contents.is_real_folder(staged) and _has_begun(staged)
    if is_staged and read_header(staged)[1].command == command:
        return staged
    if not contents.is_run(folder):
        return None
    return folder if _has_begun(folder) or _has_trained(folder) else None


@contextmanager
def on_first_rank(writing: AbstractContextManager[Site]) -> Iterator[Site]:
    """Enter `writing` in one process. Under torchrun, the others share its site or its refusal."""
    with contextlib.ExitStack() as stack:
        _wait_for_all()  # The others may still be reading the folder, here and at the end.
        outcome: Site | Exception | None = None
        if env.rank() == 0:
            try:
                outcome = stack.enter_context(writing)
            except (InputError, OSError) as error:
                outcome = error
        outcome = env.from_first_rank(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome is not None
        yield outcome
        _wait_for_all()


@contextmanager
def _replacing_old_run(site: Site) -> Iterator[None]:
    if site.place == site.folder:
        yield
        return
    try:
        yield
    except BaseException as error:
        was_stopped = isinstance(error, KeyboardInterrupt)
        if _has_begun(site.place) and (was_stopped or _has_trained(site.place)):
            log.warning("The old run is kept. To give up the new one, delete %s.", site.place)
        else:
            staging.discard(site.place)
            log.warning("The old run is kept.")
        raise
    staging.publish(site.folder)


def _has_begun(place: Path) -> bool:
    """Whether a run got as far as its config, which is all that resuming needs."""
    return contents.is_run(place) and (place / contents.CONFIG_FILE).exists()


def _has_trained(place: Path) -> bool:
    return bool(contents.own_files(place, contents.TRAINED))


def _wait_for_all() -> None:
    if env.world_size() > 1:
        dist.barrier()
