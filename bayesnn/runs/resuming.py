"""Where a command that trains begins: afresh, or in the run that it resumes."""

import logging
from pathlib import Path
from typing import TypeVar

from bayesnn.data.splits import Splits
from bayesnn.errors import InputError
from bayesnn.limits import check_epoch_limit
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.networks import anchored
from bayesnn.runs import contents, folders, writing
from bayesnn.runs.rows import read_splits
from bayesnn.runs.run import require_trust
from bayesnn.training.checkpoint import epochs_done
from bayesnn.training.trainer import CHECKPOINT_FILE

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=RunConfig)
# What may differ between a run and its continuation.
_MAY_CHANGE = ("data_dir", "device", "threads", "progress", "compile", "epochs")


def locate(
    out: Path | None, command: str, resume: bool, overwrite: bool
) -> tuple[Path | None, Path | None]:
    """The run's folder if it is known, and the place of the files to resume, if there are any."""
    if resume and overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    out = folders.latest_run() if resume and out is None else writing.destination(out, overwrite)
    place = writing.place_to_resume(out, command) if resume and out is not None else None
    if out is not None and place is None:
        writing.require_room(out, command, overwrite, resume)
        if resume:  # A job that is always started with --resume begins afresh the first time.
            log.warning("There is no run to resume in %s, so a new one starts there.", out)
    return out, place


def reopen(
    folder: Path, header: writing.Header, command: str, given: Config, trust_code: bool
) -> tuple[Config, Splits]:
    """Read a run's data, and apply the changes that the user may make to its config."""
    shared, info = header
    if info.command != command:
        raise InputError(f"{folder} came from `bayesnn {info.command}`; run that again instead")
    if command == "certify" and not info.certify_options:
        raise InputError(f"{folder} did not record its options; certify again with --overwrite")
    saved = given.parse(shared.model_dump() | info.certify_options)
    # A certificate that was trained for longer would be a second try at the draws.
    may_change = [key for key in _MAY_CHANGE if key != "epochs" or command == "train"]
    changes = {
        key: value
        for key, value in given.model_dump(exclude_unset=True).items()
        if value is not None or key not in ("data", *_MAY_CHANGE)  # There, null leaves it open.
    }
    # Their checksums show whether these are the same in another place.
    places = {"data": info.source, "backbone": info.data_schema.backbone}
    moved = {key: changes.pop(key) for key in places if places[key] and key in changes}
    for key, value in changes.items():
        was = getattr(saved, key)
        if (anchored(value) if key == "model" else value) != was and key not in may_change:
            raise InputError(
                f"{folder} was started with {key}: {was}, not {value}; leave that option out to "
                "resume, or start a new run"
            )
    if info.beta not in (None, *(saved.beta_grid or [saved.beta])):
        raise InputError(
            f"{folder} was trained with beta: {info.beta}; restore that in {contents.CONFIG_FILE}, "
            "or start a new run"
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
    """Over all of a run's members and candidates, which must each get as many."""
    files = contents.own_files(folder, contents.TRAINED)
    return max((epochs_done(path) for path in files if path.name == CHECKPOINT_FILE), default=0)
