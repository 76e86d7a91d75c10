"""`bayesnn train`."""

import logging
from pathlib import Path
from typing import Any

import torch

from bayesnn.data import mnist
from bayesnn.errors import InputError
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.fitting import check_recipe, fit_model
from bayesnn.pipeline.limits import require_an_end
from bayesnn.pipeline.networks import anchored
from bayesnn.pipeline.splits import Splits
from bayesnn.runs import contents, folders, writing
from bayesnn.runs.run import Run, read_header, read_splits, require_trust
from bayesnn.training import environment as env
from bayesnn.training.checkpoint import epochs_done, write_history
from bayesnn.training.trainer import CHECKPOINT_FILE, HISTORY_FILE

log = logging.getLogger(__name__)

# What may differ between a run and its continuation.
_MAY_CHANGE = ("data_dir", "device", "threads", "progress", "compile", "epochs")


def train(
    values: dict[str, Any],
    out: Path | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> Path:
    """Train by the config `values`, and return the run's folder."""
    config = RunConfig.parse(values)
    if resume and overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    out = folders.latest_run() if resume and out is None else writing.destination(out, overwrite)
    place = writing.place_to_resume(out) if resume and out is not None else None
    if out is not None and place is not None:
        header = read_header(place)
        config, splits = _reopen(place, header, config, trust_code)
        job = writing.continued_run(writing.Site(out, place), header, config)
    else:
        # A job that is always started with --resume begins afresh the first time.
        config, splits = _begin(out, config, overwrite, resume)
        job = writing.new_run(out, config, splits, "train", overwrite, resume)
    torch.set_num_threads(config.threads or torch.get_num_threads())
    device = env.pick_device(config.device)

    env.start_on(device)
    with writing.on_first_rank(job) as (folder, place):
        sizes = [f"{len(pair[1]):,}" for pair in (splits.train, splits.val, splits.test)]
        log.info(
            "Data: %s, with %s training, %s validation and %s test examples.", splits.name, *sizes
        )
        log.info("Training on %s. If it stops: bayesnn train --resume --out %s", device, folder)
        run = fit_run(config, splits, place)
        if env.rank() == 0:
            # Until here, a finished run that is being extended has kept its weights and results.
            if read_header(place)[1].train_seconds != run.info.train_seconds:
                contents.clear(place, contents.RESULTS)
            run.save(place)
    is_tempered = run.method.is_variational and run.info.beta != 1
    tempered = f", tempered at beta {run.info.beta:g}" if is_tempered else ""
    log.info("Trained on %s in %.0f s%s.", splits.name, run.info.train_seconds, tempered)
    log.info("Next: bayesnn evaluate %s", folder)
    return folder


def fit_run(config: RunConfig, splits: Splits, folder: Path | None = None) -> Run:
    """Fit a model with its checkpoints and its history in `folder`, and go on from those there."""
    if folder is None:
        return Run.of(fit_model(config, splits))
    parts = folder / contents.PARTS_FOLDER
    fitted = fit_model(config, splits, lambda part: parts / part if part else folder)
    if env.rank() == 0:
        write_history(folder / HISTORY_FILE, fitted.history)
    return Run.of(fitted)


def _begin(
    out: Path | None, given: RunConfig, overwrite: bool, resume: bool
) -> tuple[RunConfig, Splits]:
    """Load the data of a new run, and raise the errors that can be foreseen."""
    env.pick_device(given.device)
    if out is not None:
        writing.require_room(out, "train", overwrite, resume)
    if resume:
        log.warning("There is no run to resume in %s, so a new one starts there.", out)
    config, splits = resolve(given)
    check_recipe(config, splits)
    return config, splits


def _reopen(
    folder: Path, header: writing.Header, given: RunConfig, trust_code: bool
) -> tuple[RunConfig, Splits]:
    """Read a run's data, and apply the changes that the user may make to its config."""
    saved, info = header
    if info.command != "train":
        raise InputError(f"{folder} came from `bayesnn {info.command}`; run that again instead")
    changes = {
        key: value
        for key, value in given.model_dump(exclude_unset=True).items()
        if value is not None or key not in ("data", *_MAY_CHANGE)  # There, null leaves it open.
    }
    for key, value in changes.items():
        was = getattr(saved, key)
        if (anchored(value) if key == "model" else value) != was and key not in _MAY_CHANGE:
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
    config = saved.model_copy(update={k: v for k, v in changes.items() if k in _MAY_CHANGE})
    require_an_end(config)
    if config.epochs < saved.epochs and config.epochs < (done := _most_epochs_done(folder)):
        log.warning("Using epochs: %d, as training has already gone that far.", done)
        config = config.model_copy(update={"epochs": done})
    copy = "" if saved.data in mnist.NAMES else f", from its own copy of {saved.data}"
    log.info("Resuming %s%s.", folder, copy)
    return config, read_splits(folder, config, info)


def _most_epochs_done(folder: Path) -> int:
    """Over all of a run's members and candidates, which must each get as many."""
    files = contents.own_files(folder, contents.TRAINED)
    return max((epochs_done(path) for path in files if path.name == CHECKPOINT_FILE), default=0)
