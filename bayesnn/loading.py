"""`load`, which opens every kind of folder that bayesnn writes."""

import os
from pathlib import Path

from torch import nn

from bayesnn.errors import InputError
from bayesnn.files import CHECKPOINT_FILE, INFO_FILE, POSTERIOR_FILE, read_tensors, under
from bayesnn.huggingface.pretrained import load_pretrained
from bayesnn.likelihoods import LikelihoodLike
from bayesnn.predicting.predictor import refuse_second_likelihood
from bayesnn.runs.folders import recover
from bayesnn.saving import form
from bayesnn.saving.folder import MODEL_FILE, read_model


def load(
    run_dir: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    trust_code: bool = False,
    likelihood: LikelihoodLike | None = None,
) -> nn.Module:
    """Open a stored model or `Predictor`. No stored code runs.

    Args:
        run_dir: a folder from `save`, a command, `Trainer` or `save_pretrained`.
        model: the plain model, or one component of a mixture, which is copied. A command's run
            needs it only if its config names the user's own factory.
        trust_code: instead, allow that factory to be imported and called.
        likelihood: the user's own, whose saved parameters are loaded into a copy. A built-in one
            is restored without it.

    Returns:
        What was stored, in eval mode, on the CPU or where `model` is. A run gives a `Predictor`.
        A model that was stored with a likelihood has it as `likelihood`, which `predict` uses.
    """
    folder = Path(run_dir).expanduser()
    recover(folder)
    stored = [
        name for name in (MODEL_FILE, POSTERIOR_FILE, CHECKPOINT_FILE) if (folder / name).is_file()
    ]
    if (folder / INFO_FILE).exists() or not stored:
        from bayesnn.runs.storage import open_run  # It needs pandas.

        run = open_run(folder, model=model, trust_code=trust_code)
        refuse_second_likelihood(likelihood)
        return run.predictor
    if MODEL_FILE in stored and len(stored) > 1:
        raise InputError(
            f"{folder} holds two models, in {MODEL_FILE} and in {stored[1]}; move one of them"
        )
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{folder} holds a model's state and not its code; pass the plain model, as in "
            "load(folder, model=plain), or for a copy of a run's predictor, model=load(run)"
        )
    if stored[0] == POSTERIOR_FILE:
        return load_pretrained(folder, model, likelihood)
    if stored[0] == MODEL_FILE:
        description, state, _ = read_model(folder, "save the model again")
    else:
        tensors, description = read_tensors(folder / CHECKPOINT_FILE, "restore it, or train again")
        state = under("best.", tensors) or under(form.PREFIX, tensors)
    return form.restored(description, state, model, likelihood, folder)
