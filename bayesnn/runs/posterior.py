"""`bayesnn fit-posterior`."""

import logging
import shutil
from pathlib import Path

from bayesnn import environment as env
from bayesnn.errors import InputError
from bayesnn.files import CHECKPOINT_FILE
from bayesnn.pipeline.calibrating import make_ready
from bayesnn.pipeline.config import PosteriorOptions
from bayesnn.pipeline.fitting import after_training
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.summaries import summarise
from bayesnn.runs import folders, writing
from bayesnn.runs.folders import HISTORY_FILE, PARTS_FOLDER
from bayesnn.runs.rows import read_splits
from bayesnn.runs.storage import open_run, write_run

log = logging.getLogger(__name__)


def fit_posterior_of_run(
    source: Path, out: Path | None, options: PosteriorOptions, overwrite: bool = False
) -> Path:
    """Write the run that `method: laplace` would have given, and return its folder."""
    out, device = writing.destination(out, overwrite), env.pick_device(options.device)
    plain = open_run(source, trust_code=options.trust_code)
    if plain.method.is_stochastic:
        raise InputError(
            f"{source} has method: {plain.config.method}; give a run with method: plain or ensemble"
        )
    if out is not None:
        if out.resolve() == source.resolve():
            raise InputError(f"--out is {source} itself; name another folder, so that it is kept")
        writing.require_vacant(out, "fit-posterior", overwrite)
    splits = read_splits(source, plain.config, plain.info, options.data, options.backbone)
    if splits.weights is not None:
        raise InputError(
            f"{source} was trained with weights, which fit-posterior does not take; train it with "
            "--method bayesian"
        )
    changes = {
        "method": "laplace",
        "components": plain.method.num_members,
        "include": options.include,
    }
    config = plain.config.model_copy(update=changes)
    plain.predictor.to(env.make_current(device))
    run = after_training(plain, RunSpec.of(config), splits)
    run.info.source = splits.source
    make_ready(run, splits)
    summarise(run, splits)
    with writing.whole_run(out, config, splits, overwrite) as (folder, scratch):
        # With these, the new run has its training curves, and can be trained for longer.
        for path in folders.written_files(source, (CHECKPOINT_FILE, HISTORY_FILE, PARTS_FOLDER)):
            copy = scratch / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        write_run(scratch, run)
    log.info("Next: bayesnn evaluate %s --compare %s", folder, source)
    return folder
