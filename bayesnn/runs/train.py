"""`bayesnn train`."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import torch

from bayesnn.data import mnist
from bayesnn.errors import InputError
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.fitting import check_recipe, fit_model
from bayesnn.pipeline.networks import anchored
from bayesnn.pipeline.splits import Splits
from bayesnn.runs import folders
from bayesnn.runs.run import (
    CONFIG_FILE,
    INFO_FILE,
    WEIGHTS_FILE,
    Run,
    RunInfo,
    read_header,
    read_splits,
    require_trust,
    write_config,
    write_header,
)
from bayesnn.training import environment as env
from bayesnn.training.checkpoint import write_history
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
    if resume:
        out = out or folders.latest_run()
    # With --out, a job that is always started with --resume begins afresh the first time.
    continues = (
        resume and out is not None and all((out / n).exists() for n in (INFO_FILE, CONFIG_FILE))
    )
    if out is not None and continues:
        config, splits = _reopen(out, config, trust_code)
    else:
        env.pick_device(config.device)
        if out is not None:
            never_began = resume and not any(
                (out / n).exists() for n in (WEIGHTS_FILE, CHECKPOINT_FILE, folders.PARTS_FOLDER)
            )
            folders.require_vacant(out, overwrite or never_began)
        config, splits = resolve(config)
    torch.set_num_threads(config.threads or torch.get_num_threads())
    device = env.pick_device(config.device)
    check_recipe(config, splits)

    env.join_process_group(device)
    with contextlib.ExitStack() as stack:
        writes = env.rank() == 0
        if writes:
            out = out or folders.new_folder(splits.name)
            stack.enter_context(folders.locked(out))
            if continues:
                write_config(out, config)
            else:
                folders.clear(out)
                write_header(
                    out, config, splits, RunInfo(dataset=splits.name, data_schema=splits.schema)
                )
        folder = Path(env.from_first_rank(out) or "")
        sizes = [f"{len(pair[1]):,}" for pair in (splits.train, splits.val, splits.test)]
        log.info(
            "Data: %s, with %s training, %s validation and %s test examples.", splits.name, *sizes
        )
        log.info("Training on %s. If it stops: bayesnn train --resume --out %s", device, folder)
        run = fit_run(config, splits, folder)
        if writes:
            # Until here, a finished run that is being extended has kept its weights and results.
            if continues and read_header(folder)[1].train_seconds != run.info.train_seconds:
                folders.clear(folder, folders.RESULTS)
            run.save(folder)
    is_tempered = run.method.is_bayesian and run.info.beta != 1
    tempered = f", tempered at beta {run.info.beta:g}" if is_tempered else ""
    log.info("Trained on %s in %.0f s%s.", splits.name, run.info.train_seconds, tempered)
    log.info("Next: bayesnn evaluate %s", folder)
    return folder


def fit_run(config: RunConfig, splits: Splits, folder: Path | None = None) -> Run:
    """Fit a model with its checkpoints and its history in `folder`, and go on from those there."""
    if folder is None:
        return Run.of(fit_model(config, splits))
    parts = folder / folders.PARTS_FOLDER
    fitted = fit_model(config, splits, lambda part: parts / part if part else folder)
    if env.rank() == 0:
        write_history(folder / HISTORY_FILE, fitted.history)
    return Run.of(fitted)


def _reopen(folder: Path, given: RunConfig, trust_code: bool) -> tuple[RunConfig, Splits]:
    """Read a run's config and data, and apply the changes that the user may make to it."""
    saved, info = read_header(folder)
    if info.command != "train":
        raise InputError(f"{folder} came from `bayesnn {info.command}`; run that again instead")
    changes = {
        key: value
        for key, value in given.model_dump(exclude_unset=True).items()
        if value is not None
    }
    for key, value in changes.items():
        was = getattr(saved, key)
        if (anchored(value) if key == "model" else value) != was and key not in _MAY_CHANGE:
            raise InputError(
                f"{folder} was started with {key}: {was}, not {value}; leave that option out to "
                "resume, or start a new run"
            )
    require_trust(saved, trust_code or "model" in changes)
    config = saved.model_copy(update={k: v for k, v in changes.items() if k in _MAY_CHANGE})
    copy = "" if saved.data in mnist.NAMES else f", from its own copy of {saved.data}"
    log.info("Resuming %s%s.", folder, copy)
    return config, read_splits(folder, config, info)
