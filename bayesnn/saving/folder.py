"""`save`: a model's stored form as two files in a folder."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.files import (
    CHECKPOINT_FILE,
    FORMAT_VERSION,
    INFO_FILE,
    MODEL_MARKER,
    POSTERIOR_FILE,
    TENSORS_MARKER,
    damaged,
    file_checksum,
    read_tensors,
    require_own,
    write_json,
    write_tensors,
)
from bayesnn.likelihoods import Likelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.pairing import last_likelihood, resolve_likelihood
from bayesnn.posteriors import named_posteriors, require_posteriors
from bayesnn.predicting.predictor import Predictor, refuse_second_likelihood
from bayesnn.saving.form import Description, stored_form

MODEL_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"


def save(
    thing: nn.Module, folder: str | os.PathLike[str], *, likelihood: LikelihoodLike | None = None
) -> None:
    """Store a Bayesian model or a `Predictor` as JSON and safetensors, for `load`.

    Args:
        thing: the model or the predictor. Its code is not stored.
        folder: where to write model.json and weights.safetensors. An earlier `save` there is
            replaced, and no other file is.
        likelihood: the one to store with a model. By default it is `model.likelihood`, or else the
            one that last trained it.
    """
    if not isinstance(thing, nn.Module):
        raise InputError(
            f"save takes a Bayesian model or a Predictor, then a folder, and got "
            f"{type(thing).__name__} first; for a run, give its .predictor"
        )
    thing = _unwrapped(thing)
    if isinstance(thing, Predictor):
        refuse_second_likelihood(likelihood)
        if thing.is_stochastic and not any(named_posteriors(thing)):
            raise InputError("save cannot store MC dropout; keep the run's folder, and load that")
    else:
        require_posteriors(thing)
        likelihood = likelihood or _needed_likelihood(thing)
    folder = Path(folder).expanduser()
    _require_replaceable(folder)
    write_model(folder, thing, likelihood)


def write_model(
    folder: Path, thing: nn.Module, likelihood: LikelihoodLike | None = None, **notes: Any
) -> None:
    """`notes` go in with the tensors.

    The weights are replaced first. They hold the description too, and the checksum of the
    model.json that is about to go, so a save that is killed between the two files still opens.
    """
    description, state = stored_form(thing, likelihood and as_likelihood(likelihood))
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(f"{name} is no tensor; let get_extra_state return a tensor")
    description = {"format_version": FORMAT_VERSION} | description
    path = folder / MODEL_FILE
    notes |= {"model": description, "replaces": file_checksum(path) if path.exists() else None}
    write_tensors(folder / WEIGHTS_FILE, state, notes)
    write_json(path, description)


def read_model(folder: Path, fix: str) -> tuple[Description, dict[str, Tensor], dict[str, Any]]:
    """The stored form, and the notes. `fix` tells the user what to do about damage."""
    path = folder / MODEL_FILE
    state, notes = read_tensors(folder / WEIGHTS_FILE, fix)
    try:
        description, is_outdated = notes["model"], notes["replaces"] == file_checksum(path)
        is_intact = is_outdated or json.loads(path.read_bytes()) == description
    except FileNotFoundError:
        raise InputError(f"{path} is missing; {fix}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged(path, fix) from None
    if not is_intact:
        raise InputError(f"{path} is edited, or was not saved with this {WEIGHTS_FILE}; {fix}")
    return description, state, notes


def _require_replaceable(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; save writes a folder, so name one")
    for name in INFO_FILE, CHECKPOINT_FILE, POSTERIOR_FILE:
        if (folder / name).exists():
            raise InputError(
                f"{folder} holds {name}, so it is a run's, Trainer's or save_pretrained's, which "
                "is never replaced; name another folder"
            )
    require_own(folder / MODEL_FILE, MODEL_MARKER)
    require_own(folder / WEIGHTS_FILE, TENSORS_MARKER)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers that would prefix every name, which the plain model lacks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = _torch.compiled_module(model)
    return model if compiled is None else _unwrapped(compiled)


def _needed_likelihood(model: nn.Module) -> Likelihood | None:
    """The one that trained it, unless `predict` would find a likelihood in the model alone."""
    try:
        resolve_likelihood(model, None)
    except InputError:
        if (likelihood := last_likelihood(model)) is not None:
            return likelihood
        warnings.warn(
            "this model does not know the likelihood that trained it, as it is a copy or has met "
            "several; to store one with it, pass likelihood=",
            stacklevel=3,
        )
    return None
