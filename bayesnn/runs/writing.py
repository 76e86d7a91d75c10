"""Holding a run's folder while a command trains in it: a new run, an overwrite or a resumption."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from bayesnn import environment as env
from bayesnn.data.splits import Splits
from bayesnn.errors import InputError
from bayesnn.files import CHECKPOINT_FILE, INFO_FILE, is_real_folder, normalize_path, not_ours
from bayesnn.limits import check_epoch_limit
from bayesnn.pipeline.config import BoundOptions, CertifyConfig, RunConfig
from bayesnn.pipeline.networks import anchored
from bayesnn.pipeline.run import RunInfo
from bayesnn.runs import folders
from bayesnn.runs.folders import (
    CERTIFICATE_FILE,
    CONFIG_FILE,
    HISTORY_FILE,
    PARTS_FOLDER,
    STAGING_FOLDER,
    is_run,
)
from bayesnn.runs.manifest import State
from bayesnn.runs.rows import read_splits, write_split
from bayesnn.runs.storage import read_header, require_trust, write_config, write_info
from bayesnn.saving.legacy.runs import upgrade_checkpoint
from bayesnn.training.checkpoint import epochs_done

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=RunConfig)
Header = tuple[RunConfig, RunInfo]
# What may differ between a run and its continuation.
_MAY_CHANGE = ("data_dir", "device", "threads", "progress", "compile", "epochs")
_FILE_ENDINGS = ".csv .html .json .onnx .parquet .pkl .pt .pth .safetensors .tsv .xlsx .yaml .zip"


class RunPaths(NamedTuple):
    """A run's `folder`, and the one that it trains in, which differs during an --overwrite."""

    folder: Path
    working: Path

    def checkpoints(self, part: str) -> Path:
        """The folder for `Trainer` to write a part of the fit in. The unnamed part is the run's."""
        inner = Path(PARTS_FOLDER, part) if part else Path()
        if env.rank() == 0:
            names = [(inner / name).as_posix() for name in (CHECKPOINT_FILE, HISTORY_FILE)]
            folders.require_replaceable(self.working, names)
            folders.claim(self.working, names)
        return self.working / inner


@contextmanager
def training(
    given: Config,
    prepare: Callable[[Config], tuple[Config, Splits]],
    out: Path | None,
    *,
    resume: bool,
    overwrite: bool,
    trust_code: bool,
) -> Iterator[tuple[Config, Splits, RunPaths]]:
    """Begin or resume a run, and give its resolved config, its data and its locked folder.

    `prepare` resolves the `given` config and loads the data of a new run.
    """
    if resume and overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    command = _command_of(given)
    out = folders.latest_run() if resume and out is None else destination(out, overwrite)
    working = _folder_to_resume(out, command) if resume and out else None
    if out and working:
        header = read_header(working)
        config, splits = _reopen(working, header, given, trust_code)
        job = _resumed_run(RunPaths(out, working), header, config)
    else:
        if out:
            require_vacant(out, command, overwrite, resume)
        if out and resume:  # A batch job may always pass --resume.
            _require_new_run_described(out, given)
            log.warning("There is no run to resume in %s, so a new one starts there.", out)
        env.pick_device(given.device)
        config, splits = prepare(given)
        job = _new_run(out, config, splits, overwrite, resume)
    torch.set_num_threads(config.threads or torch.get_num_threads())
    env.start_on(env.pick_device(config.device))
    with _on_first_rank(job) as paths:
        yield config, splits, paths


@contextmanager
def whole_run(
    out: Path | None, config: RunConfig, splits: Splits, overwrite: bool
) -> Iterator[RunPaths]:
    """Write a run that needs no training. It appears whole or not at all."""
    folder = out or folders.new_folder(splits.name)
    with folders.locked(folder):
        require_vacant(folder, "fit-posterior", overwrite)
        _discard_staged(folder)
        with folders.updating(folder, overwrite=True, stale=folders.EVERYTHING) as scratch:
            _write_header(scratch, config, splits)
            yield RunPaths(folder, scratch)


def destination(out: Path | None, overwrite: bool) -> Path | None:
    if out is None and overwrite:
        log.warning("Ignoring --overwrite: without --out, a run gets a new folder.")
    return out and normalize_path(out)


def require_vacant(folder: Path, command: str, overwrite: bool, resume: bool = False) -> None:
    """Refuse a folder that a new run may not take. `resume` may take a run that never began."""
    folders.recover(folder)
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is a file; give --out a folder")
    if not folder.exists() and folder.suffix.lower() in _FILE_ENDINGS.split():
        raise InputError(f"a run is a folder; give --out a name without {folder.suffix}")
    if not is_run(folder):
        if taken := [name for name in folders.RESERVED if os.path.lexists(folder / name)]:
            raise InputError(
                f"{folder} is not a run, and a run would replace its {taken[0]}; choose another "
                "--out"
            )
    elif overwrite or (resume and _folder_to_resume(folder, command) is None):
        folders.require_replaceable(folder, _names_to_write(folder, command), overwrite=True)
    else:
        advice = "--overwrite to replace it, or another --out"
        with suppress(InputError):
            if read_header(_folder_to_resume(folder, command) or folder)[1].command == command:
                advice = f"--resume to continue it, {advice}"
        raise InputError(f"{folder} already holds a run; pass {advice}")


def _names_to_write(folder: Path, command: str) -> list[str]:
    """The files that training in a run's folder may replace, as far as that can be foreseen."""
    for inner in folder / PARTS_FOLDER, folder / STAGING_FOLDER:
        if os.path.lexists(inner) and not is_real_folder(inner):
            raise not_ours(inner)
    others = *folders.RESULTS, folders.MANIFEST_FILE
    names = dict.fromkeys([*folders.RESERVED, *folders.manifest_of(folder).files])
    files = [name for name in names if name != PARTS_FOLDER and not folders.is_within(name, others)]
    return [*files, CERTIFICATE_FILE] if command == "certify" else files


def _command_of(config: RunConfig) -> str:
    return "certify" if isinstance(config, CertifyConfig) else "train"


def _write_header(folder: Path, config: RunConfig, splits: Splits) -> None:
    """config.yaml holds the options of `train`. Those that only `certify` has are in run.json."""
    options = config.part(BoundOptions).model_dump() if isinstance(config, CertifyConfig) else {}
    beta = None if config.beta_grid or config.designs else config.beta
    info = RunInfo.of(splits, command=_command_of(config), beta=beta, certify_options=options)
    write_info(folder, info)
    write_split(folder, config, splits)
    write_config(folder, config.part(RunConfig))


@contextmanager
def _new_run(
    out: Path | None, config: RunConfig, splits: Splits, overwrite: bool, resume: bool
) -> Iterator[RunPaths]:
    command = _command_of(config)
    name = splits.name if command == "train" else f"{Path(splits.name).stem}-certified"
    folder = out or folders.new_folder(name)
    with folders.locked(folder):
        require_vacant(folder, command, overwrite, resume)
        _discard_staged(folder)  # It outlives `rm RUN/*`, and a later --resume would take it up.
        paths = RunPaths(folder, folder / STAGING_FOLDER if is_run(folder) else folder)
        with _finishing(paths):
            with folders.updating(paths.working) as scratch:
                _write_header(scratch, config, splits)
            yield paths


@contextmanager
def _resumed_run(paths: RunPaths, header: Header, config: RunConfig) -> Iterator[RunPaths]:
    """Go on with the run whose `header` was read, under the new `config`."""
    folder, working = paths
    command = _command_of(config)
    with folders.locked(folder):
        if _folder_to_resume(folder, command) != working or read_header(working) != header:
            raise InputError(f"another command has just changed {folder}; try again")
        if is_real_folder(staged := folder / STAGING_FOLDER) and not _has_begun(staged):
            raise InputError(
                f"an --overwrite of {folder} was stopped before it saved its options; run that "
                f"command again, or delete {staged} to resume the old run"
            )
        _require_resumable(working, command)
        if working != folder:
            require_vacant(folder, command, overwrite=True)
            log.warning("This is an unfinished --overwrite, which will replace %s.", folder)
        trained = folders.written_files(working, folders.TRAINED)
        names = [path.name for path in trained]
        if folders.WEIGHTS_FILE in names and CHECKPOINT_FILE not in names:
            log.warning("%s has no checkpoint, so it trains again from the start.", working)
        with _finishing(paths):
            checkpoints = [path for path in trained if path.name == CHECKPOINT_FILE]
            names = [path.relative_to(working).as_posix() for path in checkpoints]
            folders.claim(working, [CONFIG_FILE, INFO_FILE, *names])
            write_config(working, config.part(RunConfig))
            for path in checkpoints:
                upgrade_checkpoint(path)
            yield paths


def _require_resumable(working: Path, command: str) -> None:
    # The header has just been read, so it is the run's however the user has laid it out.
    names = [n for n in _names_to_write(working, command) if n not in (CONFIG_FILE, INFO_FILE)]
    folders.require_replaceable(working, names, overwrite=True)
    manifest = folders.manifest_of(working)
    for name in CONFIG_FILE, INFO_FILE:
        if manifest.state(name) == State.NOT_A_FILE:
            raise not_ours(working / name)
    for name in names:
        is_output = Path(name).name in (HISTORY_FILE, CERTIFICATE_FILE)
        if is_output and manifest.state(name) != State.UNCHANGED:
            raise InputError(
                f"{working / name} has changed since bayesnn wrote it, and resuming would replace "
                "it; move it away"
            )


@contextmanager
def _finishing(paths: RunPaths) -> Iterator[None]:
    """After the block, record what it wrote. A staged run then takes the old one's place."""
    folder, working = paths
    try:
        yield
    except BaseException as error:
        if _has_begun(working):
            with suppress(OSError):  # The disk may be full.
                folders.record_claimed(working)
        if working != folder:
            was_stopped = isinstance(error, KeyboardInterrupt)
            if _has_begun(working) and (was_stopped or _has_trained(working)):
                log.warning("The old run is kept. To give up the new one, delete %s.", working)
            else:
                _discard_staged(folder)
                log.warning("The old run is kept.")
        raise
    folders.record_claimed(working)
    if working != folder:
        folders.publish(working, folder, overwrite=True, stale=folders.EVERYTHING)


def _discard_staged(folder: Path) -> None:
    if is_real_folder(staged := folder / STAGING_FOLDER):
        (staged / CONFIG_FILE).unlink(missing_ok=True)  # So a half-deleted run is never resumed.
        shutil.rmtree(staged)


def _folder_to_resume(folder: Path, command: str) -> Path | None:
    """Where the folder's newest training is: that of an unfinished --overwrite, if there is one."""
    folders.recover(folder)
    staged = folder / STAGING_FOLDER
    if is_real_folder(staged) and _has_begun(staged) and read_header(staged)[1].command == command:
        return staged
    return folder if _has_begun(folder) or (is_run(folder) and _has_trained(folder)) else None


def _has_begun(folder: Path) -> bool:
    """Whether a run got as far as its config, which is all that resuming needs."""
    return is_run(folder) and (folder / CONFIG_FILE).exists()


def _has_trained(folder: Path) -> bool:
    return bool(folders.written_files(folder, folders.TRAINED))


def _require_new_run_described(folder: Path, given: RunConfig) -> None:
    """Refuse to train the default recipe in place of the run that the user meant to resume."""
    describes_a_run = bool(given.model_fields_set - {*_MAY_CHANGE, "backbone"})
    was_started = is_run(folder) or (folder / folders.LOCK_FILE).exists()
    if given.data is None and (was_started or not describes_a_run):
        raise InputError(
            f"there is no run to resume in {folder}; to start one there, give all of its options, "
            "including --data"
        )


def _reopen(folder: Path, header: Header, given: Config, trust_code: bool) -> tuple[Config, Splits]:
    """Read a run's data, and apply the changes that the user may make to its config."""
    (shared, info), command = header, _command_of(given)
    if info.command != command:
        raise InputError(f"{folder} came from `bayesnn {info.command}`; run that again instead")
    if command == "certify" and not info.certify_options:
        raise InputError(f"{folder} did not record its options; certify again with --overwrite")
    saved = given.parse(shared.model_dump() | info.certify_options)
    # Training a certified run for longer would be a second try at the bound's draws.
    may_change = [key for key in _MAY_CHANGE if key != "epochs" or command == "train"]
    changes = {
        key: value
        for key, value in given.model_dump(exclude_unset=True).items()
        if value is not None or key not in ("data", *_MAY_CHANGE)  # For these, null is no change.
    }
    # The data and the backbone may have moved. Their checksums show whether they are the same.
    movable = {"data": info.source, "backbone": info.data_schema.backbone}
    moved = {key: changes.pop(key) for key in movable if movable[key] and key in changes}
    for key, value in changes.items():
        was = getattr(saved, key)
        if (anchored(value) if key == "model" else value) != was and key not in may_change:
            raise InputError(
                f"{folder} was started with {key}: {was}, not {value}; leave that option out to "
                "resume, or start a new run"
            )
    if info.beta not in (None, *saved.betas):
        raise InputError(
            f"{folder} was trained with beta: {info.beta}; restore that in {CONFIG_FILE}, or start "
            "a new run"
        )
    require_trust(saved, trust_code or "model" in changes)
    config = saved.model_copy(update={k: v for k, v in changes.items() if k in may_change})
    check_epoch_limit(config.epochs, config.patience)
    if config.epochs < saved.epochs and config.epochs < (done := _most_epochs_done(folder)):
        log.warning("Using epochs: %d, as training has already gone that far.", done)
        config = config.model_copy(update={"epochs": done})
    log.info("Resuming %s.", folder)
    return config, read_splits(folder, config, info, **moved)


def _most_epochs_done(folder: Path) -> int:
    """The most of any member or candidate, as they must all get the same number."""
    files = folders.written_files(folder, folders.TRAINED)
    return max((epochs_done(path) for path in files if path.name == CHECKPOINT_FILE), default=0)


@contextmanager
def _on_first_rank(job: AbstractContextManager[RunPaths]) -> Iterator[RunPaths]:
    """Enter `job` in one process. Under torchrun, the others get its paths or its error."""
    with ExitStack() as stack:
        _wait_for_all()  # The others may still be reading the folder, here and at the end.
        outcome: RunPaths | Exception | None = None
        if env.rank() == 0:
            try:
                outcome = stack.enter_context(job)
            except (InputError, OSError) as error:
                outcome = error
        outcome = env.from_first_rank(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome is not None
        yield outcome
        _wait_for_all()


def _wait_for_all() -> None:
    if env.world_size() > 1:
        dist.barrier()
