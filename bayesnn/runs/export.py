"""`export_onnx`, and `bayesnn export`."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bayesnn.convert.model import copy_of
from bayesnn.environment import seeded
from bayesnn.errors import InputError, require_fraction
from bayesnn.likelihoods import LikelihoodLike
from bayesnn.pipeline.run import Run
from bayesnn.predicting.moments import NUM_SAMPLES
from bayesnn.predicting.predictor import Predictor, refuse_second_likelihood
from bayesnn.predicting.runner import PredictionMethod, require_method
from bayesnn.runs.manifest import writing_onnx
from bayesnn.runs.storage import open_run
from bayesnn.sampling.calls import Inputs
from bayesnn.saving.onnx import require_room, write_onnx

log = logging.getLogger(__name__)


def export_onnx(
    model: nn.Module | Run | str | os.PathLike[str],
    path: str | os.PathLike[str],
    example: Inputs = None,
    likelihood: LikelihoodLike | None = None,
    *,
    num_samples: int | None = None,
    method: PredictionMethod | None = None,
    level: float = 0.9,
    seed: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write an ONNX file that predicts with uncertainty, for batches of any size.

    It carries moments, or holds fixed draws. It is kept only if ONNX Runtime gives the results that
    torch does.

    Args:
        model: a Bayesian model, a `Predictor` with any draws of its own, or a run or its folder.
            The last two keep their calibration, their novelty and the target's units.
        path: the file to write.
        example: for a model, a batch of inputs: a tensor, a tuple of them or a dict.
        likelihood: for a model, as for `predict`.
        num_samples: draws of the weights; 32 by default.
        method: "draws", or "moments" for one pass. A `Predictor` or a run keeps its own, unless
            `num_samples` or `seed` asks for draws. A model takes draws by default.
        level: the probability between a regression's `lower` and `upper`.
        seed: of the draws; 0 by default.
        overwrite: replace a file that has been edited since it was exported.
    """
    require_method(method, num_samples, seed)
    require_fraction("level", level)
    if method is None and (num_samples, seed) != (None, None):
        method = "draws"
    with writing_onnx(Path(path), overwrite) as scratch, seeded(seed or 0):
        thing = open_run(model) if isinstance(model, str | os.PathLike) else model
        notes: dict[str, Any] = {}
        if isinstance(thing, Run):
            if example is not None or likelihood is not None:
                raise InputError("a run knows its inputs and its likelihood; leave them out")
            predictor, notes = _of_run(thing, num_samples, thing.method_for(method))
            example = torch.rand(5, *thing.schema.input_shape)
        elif not isinstance(thing, nn.Module):
            raise InputError(f"export_onnx takes a model or a run, got a {type(thing).__name__}")
        elif example is None:
            raise InputError("a model needs an example; pass a batch of its inputs after the path")
        elif isinstance(thing, Predictor) and thing.is_fixed and method in (None, thing.method):
            refuse_second_likelihood(likelihood)
            predictor = copy_of(thing).cpu()
        else:
            if method != "moments":
                require_room(thing, num_samples or NUM_SAMPLES)
            predictor = Predictor(thing, likelihood, num_samples=num_samples, method=method).cpu()
        how: dict[str, Any] = {"method": predictor.method}
        if predictor.method == "draws" or not predictor.is_stochastic:
            how["num_samples"] = predictor.passes(predictor.num_samples) * len(predictor.members)
        if (form := predictor.input_form) and form.kind == "frames":
            example = form.prepared(example, predictor.model)
            notes = {"columns": form.columns, "targets": form.target_columns}
        write_onnx(predictor, example, scratch, level, how | notes)


def _of_run(
    run: Run, num_samples: int | None, method: PredictionMethod
) -> tuple[Predictor, dict[str, Any]]:
    """The predictor with any draws, and what a server must know of the run's inputs and outputs."""
    if run.method.is_stochastic and not run.method.is_bayesian:
        raise InputError(f"{run.method.title} has no draws to fix; export a run of another method")
    if method == "draws":
        require_room(run.predictor, num_samples or NUM_SAMPLES)
    predictor, schema = copy_of(run.predictor).cpu().float(), run.schema
    predictor.fix(num_samples, method)
    notes: dict[str, Any] = {"classes": schema.classes}
    notes["targets"] = [target.name for target in schema.targets]
    if schema.kind == "table":
        notes["inputs"] = [each for column in schema.features for each in column.described()]
    if schema.backbone:
        notes["backbone"] = schema.backbone.model_dump()
        log.warning("The file holds the head alone; give it the features of %s.", schema.backbone)
    return predictor, notes
