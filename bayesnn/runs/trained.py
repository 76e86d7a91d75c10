"""Opening what `Trainer` and `save_pretrained` wrote, given the model. It runs no saved code."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bayesnn import likelihoods
from bayesnn.convert.model import copy_of
from bayesnn.environment import seeded
from bayesnn.errors import InputError
from bayesnn.files import read_tensors, under
from bayesnn.huggingface.pretrained import (
    POSTERIOR_FILE,
    load_plain_weights,
    read_pretrained,
    with_saved_means,
)
from bayesnn.likelihoods.function import LikelihoodLike, as_likelihood
from bayesnn.likelihoods.pairing import attach
from bayesnn.posteriors import named_posteriors
from bayesnn.saving import saved
from bayesnn.saving.blueprint import built_from
from bayesnn.training.trainer import CHECKPOINT_FILE


def holds_trained_model(folder: Path) -> bool:
    return (folder / POSTERIOR_FILE).is_file() or (folder / CHECKPOINT_FILE).is_file()


def load_trained(
    folder: Path, model: nn.Module | None, likelihood: LikelihoodLike | None
) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{folder} holds a model's state and not its code; pass the plain model, as in "
            "load(folder, model=plain)"
        )
    with seeded(0):  # Building draws numbers, which the caller's generator should not feel.
        is_pretrained = (folder / POSTERIOR_FILE).is_file()
        model, state, notes = (_from_pretrained if is_pretrained else _from_trainer)(folder, model)
    own = _likelihood(notes.get("likelihood"), under("likelihood.", state), likelihood)
    parts = ("model.",) if own is None else ("model.", "likelihood.")
    holder = nn.ModuleDict({"model": model, "likelihood": own or nn.Module()})
    state = {name: tensor for name, tensor in state.items() if name.startswith(parts)}
    left_out = notes.get("left_out", {})
    saved.load_into(holder, saved.completed(holder, state, left_out, folder), folder)
    if "frozen" in notes:
        frozen = set(notes["frozen"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in frozen)
    for _, posterior in named_posteriors(model):
        posterior.trained_with = posterior.trained_with or notes.get("trained_with")  # Format 1.
    if own is not None:
        attach(model, own.eval())
    return model.eval()


_Opened = tuple[nn.Module, dict[str, Tensor], dict[str, Any]]


def _from_trainer(folder: Path, given: nn.Module) -> _Opened:
    tensors, notes = read_tensors(folder / CHECKPOINT_FILE, "restore it, or train again")
    state = under("best.", tensors) or under(saved.PREFIX, tensors)
    if any(named_posteriors(given)):
        return copy_of(given), state, notes
    if "blueprint" not in notes:
        raise InputError(
            f"{folder} is from a release that did not record the posteriors' places; give the "
            "Bayesian model, built as it was before training, and its likelihood="
        )
    return built_from(given, notes["blueprint"]), state, notes


def _from_pretrained(folder: Path, given: nn.Module) -> _Opened:
    state, notes = read_pretrained(folder)
    if not any(named_posteriors(given)):
        return built_from(with_saved_means(given, folder, notes), notes["blueprint"]), state, notes
    model = copy_of(given)
    load_plain_weights(model, folder, notes)
    return model, state, notes


def _likelihood(
    described: dict[str, Any] | None, state: dict[str, Tensor], given: LikelihoodLike | None
) -> likelihoods.Likelihood | None:
    """A copy of the one given, or else the saved one if it is built in."""
    if given is not None:
        return copy_of(as_likelihood(given))
    kinds = {kind.__name__: kind for kind in likelihoods.BUILT_IN}
    if not described or not described["is_built_in"] or described["name"] not in kinds:
        return None
    found = kinds[described["name"]]()
    for name in described["settings"].keys() & vars(found).keys():
        setattr(found, name, described["settings"][name])
    for name, tensor in state.items():
        delattr(found, name)
        if name in described["parameters"]:
            found.register_parameter(name, nn.Parameter(tensor))
        else:
            found.register_buffer(name, tensor)
    return found
