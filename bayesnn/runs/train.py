"""`bayesnn train`."""

import logging
from collections.abc import Mapping
from pathlib import Path

from bayesnn import environment as env
from bayesnn.data.splits import Splits
from bayesnn.pipeline.checks import check_recipe
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.fitting import fit_run
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.summaries import summarise
from bayesnn.runs import folders, writing
from bayesnn.runs.storage import read_header, write_run
from bayesnn.training.checkpoint import write_history

log = logging.getLogger(__name__)


def train(
    values: Mapping[str, object],
    out: Path | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> Path:
    """Train by the config `values`, and return the run's folder."""
    flags = {"resume": resume, "overwrite": overwrite, "trust_code": trust_code}
    with writing.training(RunConfig.parse(values), _load, out, **flags) as (config, splits, paths):
        sizes = [f"{len(pair[1]):,}" for pair in (splits.train, splits.val, splits.test)]
        log.info(
            "Data: %s, with %s training, %s validation and %s test examples.", splits.name, *sizes
        )
        device, folder = env.pick_device(config.device), paths.folder
        log.info("Training on %s. If it stops: bayesnn train --resume --out %s", device, folder)
        run = fit_run(RunSpec.of(config), splits, paths.checkpoints)
        if env.rank() == 0:
            write_history(paths.checkpoints("") / folders.HISTORY_FILE, run.history)
            summarise(run, splits)
            # A finished run that is being extended keeps its weights and results until here.
            has_changed = read_header(paths.working)[1].train_seconds != run.info.train_seconds
            stale = folders.RESULTS if has_changed else ()
            with folders.updating(paths.working, stale=stale) as scratch:
                write_run(scratch, run)
    is_tempered = run.method.is_variational and run.info.tempering
    tempered = f", tempered at {run.info.tempering}" if is_tempered else ""
    log.info("Trained on %s in %.0f s%s.", splits.name, run.info.train_seconds, tempered)
    log.info("Next: bayesnn evaluate %s", folder)
    return folder


def _load(given: RunConfig) -> tuple[RunConfig, Splits]:
    spec, splits = resolve(given)
    check_recipe(spec, splits)
    return spec.config, splits
