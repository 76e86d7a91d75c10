"""A Bayesian model in a `save_pretrained` folder: the means for any reader, the rest beside."""

import os
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from bayesnn.convert.model import copy_of, make_plain
from bayesnn.errors import InputError
from bayesnn.files import POSTERIOR_FILE, file_checksum, read_tensors, under, write_tensors
from bayesnn.huggingface import adapters
from bayesnn.likelihoods import LikelihoodLike
from bayesnn.posteriors import named_posteriors
from bayesnn.sampling.evaluating import seeded_generators
from bayesnn.saving import form


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    *args: Any,
    state_dict: dict[str, Tensor] | None = None,
    **kwargs: Any,
) -> None:
    if kwargs.get("push_to_hub"):
        raise InputError("push_to_hub=True would leave the posterior out; call model.push_to_hub")
    folder = Path(save_directory)
    if state_dict is not None:
        model = copy_of(model)
        model.load_state_dict(state_dict)
    _plain_view(model).save_pretrained(save_directory, *args, **kwargs)
    if not any(named_posteriors(model)) or not kwargs.get("is_main_process", True):
        return
    is_whole = not adapters.has_adapters(model)
    if kwargs.get("selected_adapters") is not None:
        model = adapters.with_only(model, kwargs["selected_adapters"])
    elsewhere = form.plain_parameters(model) if is_whole else form.frozen_backbone(model)
    notes, state = form.stored_form(model, leave_out=elsewhere)
    if not is_whole:
        notes["adapters"] = adapters.complete_folder(model, folder)
    notes |= {"is_whole": is_whole, "files": _checksums(folder, notes)}
    write_tensors(folder / POSTERIOR_FILE, {form.PREFIX + k: v for k, v in state.items()}, notes)


def load_pretrained(folder: Path, given: nn.Module, likelihood: LikelihoodLike | None) -> nn.Module:
    """What `save_pretrained` stored, built from a copy of a plain or a Bayesian model."""
    state, notes = read_pretrained(folder)
    with seeded_generators(0, None):  # Building draws numbers, which the caller should not notice.
        if any(named_posteriors(given)):
            given = copy_of(given, shares_tensors=not notes["is_whole"])
            load_plain_weights(given, folder, notes)
        else:
            given = _with_saved_means(given, folder, notes)
    return form.restored(notes, state, given, likelihood, folder)


def read_pretrained(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state of the model and its likelihood, and the notes."""
    tensors, notes = read_tensors(folder / POSTERIOR_FILE, "save the model again")
    for name, digest in _checksums(folder, notes).items():
        if notes["files"].get(name, digest) != digest:
            raise InputError(
                f"{folder / name} has changed since the posterior was saved beside it; open it "
                f"with from_pretrained, or save the Bayesian model again"
            )
    return under(form.PREFIX, tensors), notes


def _with_saved_means(plain: Any, folder: Path, notes: dict[str, Any]) -> nn.Module:
    """A model like `plain` that holds what the folder's other files do. `plain` stays as it is."""
    if notes["is_whole"]:
        if not hasattr(plain, "from_pretrained") or adapters.has_adapters(plain):
            raise InputError(f"{folder} holds a whole transformers model; give one of its class")
        options = {"config": plain.config, "dtype": plain.dtype, "use_safetensors": True}
        return type(plain).from_pretrained(folder, **options).to(plain.device)
    if "adapters" not in notes and adapters.has_adapters(plain):
        return plain
    described = notes.get("adapters") or adapters.found_in(folder, notes)
    return adapters.with_adapters(plain, folder, described)


def load_plain_weights(model: nn.Module, folder: Path, notes: dict[str, Any]) -> None:
    """Give a Bayesian model those of its weights that only the folder's other files hold."""
    if notes["is_whole"]:
        # `from_pretrained` renames and ties weights, but drops those of a head that was replaced.
        state = {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}
        state |= _with_saved_means(_plain_view(model), folder, notes).state_dict()
        weights = {name: t for name, t in state.items() if f"model.{name}" in notes["left_out"]}
        model.load_state_dict(weights, strict=False)


def _plain_view(model: nn.Module) -> Any:
    """The plain model, which shares its memory with `model`."""
    return make_plain(copy_of(model, shares_tensors=True))


def _checksums(folder: Path, notes: dict[str, Any]) -> dict[str, str]:
    """Of the files that hold the means."""
    places = {"", *notes.get("adapters", {}).get("folders", {}).values()}
    paths = [path for place in places for path in (folder / place).glob("*.safetensors")]
    return {path.relative_to(folder).as_posix(): file_checksum(path) for path in sorted(paths)}
