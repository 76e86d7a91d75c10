"""Which parameters `bayesianize` converts."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from bayesnn import _torch
from bayesnn.convert.classes import LAYER_CLASSES
from bayesnn.errors import InputError, shown
from bayesnn.layers.base import SUFFIX, BayesianModule
from bayesnn.posteriors import Posterior

Selector = str | type | Callable[..., bool]
Selectors = Selector | Sequence[Selector] | None

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_DEFAULT_KINDS = (*LAYER_CLASSES, *EMBEDDINGS, nn.Bilinear, nn.MultiheadAttention)
_DEFAULT_KINDS += (nn.RNNBase, nn.RNNCellBase)


class Slot(NamedTuple):
    """One place that holds a weight tensor. Tied weights have several."""

    # The modules from the root down to the holder, with their names.
    lineage: tuple[tuple[str, nn.Module], ...]
    attribute: str
    value: nn.Parameter | Posterior

    @property
    def module(self) -> nn.Module:
        return self.lineage[-1][1]

    @property
    def name(self) -> str:
        return f"{self.lineage[-1][0]}.{self.attribute}".removeprefix(".")


def slots(module: nn.Module, name: str = "", above: tuple = ()) -> Iterator[Slot]:
    lineage = (*above, (name, module))
    for attribute, parameter in _torch.parameter_table(module).items():
        if parameter is not None:
            yield Slot(lineage, attribute, parameter)
    for attribute, child in _torch.child_table(module).items():
        if isinstance(child, Posterior):
            if isinstance(module, BayesianModule):
                attribute = attribute.removesuffix(SUFFIX)
            yield Slot(lineage, attribute, child)
        elif child is not None:
            yield from slots(child, f"{name}.{attribute}".removeprefix("."), lineage)


def why_never(slot: Slot) -> str | None:
    """Why a parameter stays deterministic even if `include` names it."""
    if not isinstance(slot.value, nn.Parameter) or not slot.value.requires_grad:
        return "frozen"
    if not slot.value.is_floating_point():
        return "not real floating point"
    if any(parametrize.is_parametrized(module) for _, module in slot.lineage[-3:]):
        return "parametrized"
    return None


def why_not_by_default(slot: Slot) -> str | None:
    if _is_normalization(slot.module):
        return "normalisation layer"
    if not isinstance(slot.module, _DEFAULT_KINDS):
        return "converted only on request (include=...)"
    return None


def select(model: nn.Module, include: Selectors, exclude: Selectors) -> list[Slot]:
    """The slots to convert. A tied weight is converted in all of its places or in none."""
    every = list(slots(model))
    if include is None:
        wanted = [slot for slot in every if why_not_by_default(slot) is None]
    else:
        wanted = matching(every, include, "include")
    barred = [slot for slot in every if why_never(slot)]
    if exclude is not None:
        barred += matching(every, exclude, "exclude")
    chosen = {id(slot.value) for slot in wanted} - {id(slot.value) for slot in barred}
    places = {(id(slot.module), slot.attribute): slot for slot in every if id(slot.value) in chosen}
    return list(places.values())


def matching(every: list[Slot], selectors: Selectors, option: str) -> list[Slot]:
    """The slots that the selectors name. It is an error if one names none."""
    found = []
    for selector in selectors if isinstance(selectors, list | tuple | set) else [selectors]:
        if (not isinstance(selector, str) and not callable(selector)) or isinstance(
            selector, nn.Module
        ):
            raise InputError(
                f"{option} takes name patterns, module types and predicates, got {shown(selector)}"
            )
        matched = [slot for slot in every if _matches(selector, slot)]
        if not matched:
            names = list(dict.fromkeys(slot.lineage[-1][0] or slot.name for slot in every))
            listed = names if len(names) <= 8 else [*names[:4], "...", *names[-4:]]
            raise InputError(
                f"{option}={selector!r} matches no parameter; the model's layers are named "
                + ", ".join(listed)
            )
        if option == "include":
            matched = [s for s in matched if not _is_normalization(s.module) or _names(selector, s)]
        found += matched
    return found


def _matches(selector: Selector, slot: Slot) -> bool:
    if isinstance(selector, str) and fnmatchcase(slot.name, selector):
        return True
    return any(_matches_module(selector, name, module) for name, module in slot.lineage)


def _names(selector: Selector, slot: Slot) -> bool:
    """Whether the selector picks this very layer, not by a wildcard or a container."""
    if isinstance(selector, str):
        return selector in (slot.name, slot.lineage[-1][0])
    return _matches_module(selector, *slot.lineage[-1])


def _matches_module(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return fnmatchcase(name, selector)
    if isinstance(selector, type):
        return isinstance(module, selector)
    takes_name = len(inspect.signature(selector).parameters) > 1
    return bool(selector(name, module) if takes_name else selector(module))


def _is_normalization(module: nn.Module) -> bool:
    # By name, because model libraries define their own, such as LlamaRMSNorm.
    is_named_so = any("Norm" in kind.__name__ for kind in type(module).__mro__)
    return is_named_so and not isinstance(module, _DEFAULT_KINDS)
