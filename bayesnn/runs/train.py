"""`bayesnn train`."""

import functools
import logging
from pathlib import Path
from typing import Any

import torch

from bayesnn import environment as env
from bayesnn.data.splits import Splits
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.fitting import check_recipe, fit_model
from bayesnn.pipeline.summaries import summarise
from bayesnn.runs import contents, resuming, writing
from bayesnn.runs.run import Run, read_header
from bayesnn.training.checkpoint import write_history
from bayesnn.training.trainer import HISTORY_FILE

log = logging.getLogger(__name__)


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
    out, place = resuming.locate(out, "train", resume, overwrite)
    if out is not None and place is not None:
        header = read_header(place)
        config, splits = resuming.reopen(place, header, "train", config, trust_code)
        job = writing.continued_run(writing.Site(out, place), header, config)
    else:
        env.pick_device(config.device)
        config, splits = resolve(config)
        check_recipe(config, splits)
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
            summarise(run, splits)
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
    fitted = fit_model(config, splits, functools.partial(contents.folder_of_part, folder))
    if env.rank() == 0:
        write_history(folder / HISTORY_FILE, fitted.history)
    return Run.of(fitted)
