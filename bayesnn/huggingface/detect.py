"""Recognising transformers and peft without importing them.

The lower rooms import only this module of `huggingface/`. It loads the others when it meets a model
or a trainer of those libraries. Nothing here changes a class or any other global state.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, UnionType
from typing import Any

from torch import nn

_PACKAGES = "transformers", "peft"
_MERGING = {"merge", "unmerge", "merge_adapter", "unmerge_adapter", "_unload_and_optionally_merge"}


def is_from_hugging_face(definition: type | Callable[..., object]) -> bool:
    """Whether transformers or peft defines this function, this class or one of its bases."""
    definitions = getattr(definition, "__mro__", [definition])
    return any(_package(getattr(each, "__module__", "")) in _PACKAGES for each in definitions)


def patch(model: nn.Module) -> None:
    """Make the transformers and peft models inside `model`, if any, work with their posteriors."""
    if _has_hugging_face_module(model):
        from bayesnn.huggingface import patches

        patches.apply(model)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`."""
    if _has_hugging_face_module(model):
        from bayesnn.huggingface import patches

        patches.remove(model)


def check_calling_trainer() -> None:
    """If a `transformers.Trainer` is the caller, make it keep the posterior or refuse to train.

    A trainer shows itself to a model only by calling `train`, which it does before each step.
    """
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer_class and (trainer := callers_argument("self", trainer_class)) is not None:
        from bayesnn.huggingface.trainer import guard

        guard(trainer)


def callers_argument(name: str, kind: type | UnionType) -> Any:
    """The argument of this name and type in the nearest call on the stack that has one."""
    for frame in _call_stack():
        has_argument = name in frame.f_code.co_varnames[: frame.f_code.co_argcount]
        if has_argument and isinstance(value := frame.f_locals.get(name), kind):
            return value
    return None


def is_peft_merging() -> bool:
    """Whether peft is merging an adapter into a weight, or taking it out, and so needs the means.

    peft can wrap a Bayesian layer at any time without telling it, so only the call stack shows it.
    """
    return "peft" in sys.modules and any(
        frame.f_code.co_name in _MERGING and _package(frame.f_globals.get("__name__")) == "peft"
        for frame in _call_stack()
    )


def num_virtual_tokens(model: nn.Module) -> int:
    """The length of a peft model's learnt prompt, or 0."""
    if not hasattr(type(model), "active_peft_config"):
        return 0
    return getattr(model.active_peft_config, "num_virtual_tokens", 0)


def _has_hugging_face_module(model: nn.Module) -> bool:
    return any(map(is_from_hugging_face, {type(module) for module in model.modules()}))


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _call_stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
