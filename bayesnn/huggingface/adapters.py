"""A model's peft adapters: where `save_pretrained` puts them, and adding them again from there."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypedDict

from torch import nn

from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError

_CONFIG_FILE, _DEFAULT = "adapter_config.json", "default"


class Adapters(TypedDict):
    """What peft's own files do not say.

    Attributes:
        folders: the folder of each adapter's config, within the saved one, by the adapter's name.
        active: the names of those in use.
        is_wrapped: true in a `PeftModel`, and false after transformers' `add_adapter`.
    """

    folders: dict[str, str]
    active: list[str]
    is_wrapped: bool


def has_adapters(model: nn.Module) -> bool:
    return _is_wrapped(model) or getattr(model, "_hf_peft_config_loaded", False)


def with_only(model: Any, names: Collection[str]) -> nn.Module:
    """The model without its other adapters. It shares its memory with `model`."""
    if not (others := [name for name in model.peft_config if name not in names]):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("peft cannot remove a prompt from a model; leave out selected_adapters")
    model = copy_of(model, shares_tensors=True)
    for name in others:
        model.delete_adapter(name)
    return model


def complete_folder(model: Any, folder: Path) -> Adapters:
    """After `save_pretrained`, add the configs that it leaves out, and describe the adapters."""
    is_wrapped = _is_wrapped(model)
    active = model.active_adapters if is_wrapped else model.active_adapters()
    at_top = _DEFAULT if is_wrapped else active[0]
    folders = {name: "" if name == at_top else name for name in model.peft_config}
    if not is_wrapped:  # transformers saves only the active one.
        for name in folders.keys() - {at_top}:
            model.peft_config[name].save_pretrained(folder / name)
    return Adapters(folders=folders, active=list(active), is_wrapped=is_wrapped)


def found_in(folder: Path, notes: dict[str, Any]) -> Adapters:
    """The adapters of an older folder, whose notes omit them. The active one was not frozen."""
    frozen = {part for name in notes["frozen"] for part in name.split(".")}
    random = {part for name in notes["blueprint"]["posteriors"] for part in name.split(".")}
    folders = {_DEFAULT: ""} if (folder / _CONFIG_FILE).is_file() else {}
    names = sorted(path.parent.name for path in folder.glob(f"*/{_CONFIG_FILE}"))
    folders |= {name: name for name in names if name in frozen | random}
    active = [name for name in folders if name not in frozen or len(folders) == 1]
    if len(active) != 1:
        raise InputError(f"{folder} does not say which adapter was in use; give the peft model")
    return Adapters(folders=folders, active=active, is_wrapped=True)


def with_adapters(plain: nn.Module, folder: Path, adapters: Adapters) -> nn.Module:
    """A model like `plain` with each of these adapters, ready for a state dict."""
    model: Any = copy_of(plain)
    for name, subfolder in adapters["folders"].items():
        if name not in getattr(model, "peft_config", ()):
            model = _add(model, name, folder / subfolder, adapters["is_wrapped"])
    first, *others = active = adapters["active"]
    model.set_adapter(first)
    if others:
        (model.base_model if _is_wrapped(model) else model).set_adapter(active)
    return model


def _add(model: Any, name: str, folder: Path, is_wrapped: bool) -> nn.Module:
    import peft

    if not (folder / _CONFIG_FILE).is_file():  # peft would look for it on the hub.
        raise InputError(f"{folder / _CONFIG_FILE} is missing; save the model again")
    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    if not is_wrapped:
        model.add_adapter(config, name)
    elif config.is_prompt_learning:
        # peft would load only the finished prompt, without the network that makes it.
        config.inference_mode = False
        config.prompt_tuning_init = "RANDOM"  # Other kinds load a tokenizer or a pickle.
        if not _is_wrapped(model):
            return peft.get_peft_model(model, config, name)
        model.add_adapter(name, config)
    elif _is_wrapped(model):
        model.load_adapter(folder, name)
    else:
        return peft.PeftModel.from_pretrained(model, folder, name)
    return model


def _is_wrapped(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")
