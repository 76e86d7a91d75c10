"""What is saved beside a model's state, so that it opens from the plain model and no code."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.files import checksum
from bayesnn.posteriors import named_posteriors
from bayesnn.saving.blueprint import blueprint_of

# Before the names in the state dict of a module that holds `model` and `likelihood`.
PREFIX = "objective."
# The checksum of each parameter that a file leaves out, by its name.
LeftOut = dict[str, str]


def notes_on(model: nn.Module, likelihood: nn.Module | None, left_out: LeftOut) -> dict[str, Any]:
    trained_with = [q.trained_with for _, q in named_posteriors(model) if q.trained_with]
    return {
        "blueprint": blueprint_of(model),
        "likelihood": None if likelihood is None else _described(likelihood),
        "trained_with": trained_with[-1] if trained_with else None,
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "left_out": left_out,
    }


def checksums_of(holder: nn.Module, parameters: Iterable[Tensor]) -> LeftOut:
    """Under every name that they have in `holder`."""
    sums = {parameter: checksum(None, parameter.detach()) for parameter in parameters}
    named = holder.named_parameters(remove_duplicate=False)
    return {name: sums[parameter] for name, parameter in named if parameter in sums}


def plain_parameters(model: nn.Module) -> set[Tensor]:
    random = {p for _, posterior in named_posteriors(model) for p in posterior.parameters()}
    return {parameter for parameter in model.parameters() if parameter not in random}


def frozen_backbone(model: nn.Module) -> set[Tensor]:
    """The frozen parameters of pretrained models, which the user can load again by name."""
    marks = "save_pretrained", "pretrained_cfg"  # Of transformers and peft, and of timm.
    found: set[Tensor] = set()
    own: set[Tensor] = set()
    for module in model.modules():
        if any(hasattr(module, mark) for mark in marks):
            found.update(p for p in module.parameters() if not p.requires_grad)
            # An idle adapter is no part of the backbone, nor a new head that peft has set aside.
            parts = {"original_module", *getattr(module, "peft_config", ())}
            own.update(p for name, p in module.named_parameters() if parts & set(name.split(".")))
    return (found - own) & plain_parameters(model)


def completed(
    holder: nn.Module, state: Mapping[str, Tensor], left_out: LeftOut, path: Path
) -> dict[str, Tensor]:
    """`state`, with what it leaves out taken from `holder`, where that must be as it was."""
    own = dict(holder.named_parameters(remove_duplicate=False))
    found = checksums_of(holder, {own[name] for name in left_out if name in own})
    for name, expected in left_out.items():
        if found.get(name) != expected:
            raise InputError(
                f"{path} leaves out the frozen {name.removeprefix('model.')}, and this model's is "
                "another; give the same pretrained weights, in the same dtype, and the same seed "
                "for any new layer that is frozen"
            )
    return {name: own[name].detach() for name in left_out} | dict(state)


def load_into(holder: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    try:
        holder.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(
            f"{path} was saved from a different model; use the same one ({cause})"
        ) from None


def _described(likelihood: nn.Module) -> dict[str, Any]:
    kind = type(likelihood)
    settings = {k: v for k, v in vars(likelihood).items() if type(v) in (bool, int, float)}
    return {
        "name": kind.__name__,
        "is_built_in": kind.__module__.startswith("bayesnn."),
        "settings": settings,
        "parameters": [name for name, _ in likelihood.named_parameters()],
    }
