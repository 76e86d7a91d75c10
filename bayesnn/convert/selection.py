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
# The modules from the root down to the one that holds a weight, with their names.
Lineage = tuple[tuple[str, nn.Module], ...]

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_DEFAULT_KINDS = (*LAYER_CLASSES, *EMBEDDINGS, nn.Bilinear, nn.MultiheadAttention)
_DEFAULT_KINDS += (nn.RNNBase, nn.RNNCellBase)


class Slot(NamedTuple):
    """One place that holds a weight tensor. Tied weights have several."""

    lineage: Lineage
    attribute: str
    value: nn.Parameter | Posterior

    @property
    def module(self) -> nn.Module:
        return self.lineage[-1][1]

    @property
    def name(self) -> str:
        return f"{self.lineage[-1][0]}.{self.attribute}".removeprefix(".")


def slots(module: nn.Module, name: str = "", above: Lineage = ()) -> Iterator[Slot]:
    """Each parameter and posterior in `module`, once for each place that holds it."""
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
    all_slots = list(slots(model))
    if include is None:
        wanted = [slot for slot in all_slots if why_not_by_default(slot) is None]
    else:
        wanted = matching(all_slots, include, "include")
    excluded = [slot for slot in all_slots if why_never(slot)]
    if exclude is not None:
        excluded += matching(all_slots, exclude, "exclude")
    chosen = {id(slot.value) for slot in wanted} - {id(slot.value) for slot in excluded}
    places = {
        (id(slot.module), slot.attribute): slot for slot in all_slots if id(slot.value) in chosen
    }
    return list(places.values())


def matching(all_slots: list[Slot], selectors: Selectors, option: str) -> list[Slot]:
    """The slots that the selectors name. It is an error if one names none."""
    selected = []
    for selector in selectors if isinstance(selectors, list | tuple | set) else [selectors]:
        if isinstance(selector, nn.Module) or not (isinstance(selector, str) or callable(selector)):
            raise InputError(
                f"{option} takes name patterns, module types and predicates, got {shown(selector)}"
            )
        matched = [slot for slot in all_slots if _matches(selector, slot)]
        if not matched:
            names = list(dict.fromkeys(slot.lineage[-1][0] or slot.name for slot in all_slots))
            listed = names if len(names) <= 8 else [*names[:4], "...", *names[-4:]]
            raise InputError(
                f"{option}={selector!r} matches no parameter; the model's layers are named "
                + ", ".join(listed)
            )
        if option == "include":
            matched = [
                s for s in matched if not _is_normalization(s.module) or _names_exactly(selector, s)
            ]
        selected += matched
    return selected


def _matches(selector: Selector, slot: Slot) -> bool:
    if isinstance(selector, str) and fnmatchcase(slot.name, selector):
        return True
    return any(_matches_module(selector, name, module) for name, module in slot.lineage)


def _names_exactly(selector: Selector, slot: Slot) -> bool:
    """Whether the selector picks this layer itself, and not through a wildcard or a container."""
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
    has_norm_in_name = any("Norm" in kind.__name__ for kind in type(module).__mro__)
    return has_norm_in_name and not isinstance(module, _DEFAULT_KINDS)
