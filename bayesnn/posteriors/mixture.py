"""Several Bayesian networks as one posterior."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from bayesnn.errors import InputError
from bayesnn.posteriors.base import Posterior, named_posteriors
from bayesnn.posteriors.slot import HoldSlot


class Mixture(nn.ModuleList):
    """An equal mixture of Bayesian networks. A draw is one component, with a draw of its weights.

    A call runs one component, chosen at random. `predict` and `Predictor` give each the same
    number of draws. Its KL is the mean of the components' KLs, which bounds the true one from
    above. Under `posterior_mean`, a call gives the mean of the components' outputs.

    Args:
        components: Bayesian models with the same inputs and outputs. They are not copied.

    Example:
        mixture = Mixture([bayesianize(build(), init_std=0.01) for _ in range(5)])
        Trainer(mixture).fit((x, y))
    """

    def __init__(self, components: Iterable[nn.Module]) -> None:
        is_one_model = isinstance(components, nn.Module) and not isinstance(
            components, nn.ModuleList
        )
        components = [] if is_one_model else list(components)
        if not components:
            raise InputError("Mixture takes a list of Bayesian models, one for each component")
        for index, component in enumerate(components):
            if not isinstance(component, nn.Module) or not any(named_posteriors(component)):
                raise InputError(
                    f"component {index} is no Bayesian model; give what bayesianize or "
                    "fit_posterior returns"
                )
            if mixture_in(component) is not None:
                raise InputError(f"component {index} is a Mixture; give its components instead")
        if len(set(map(id, components))) < len(components):
            raise InputError("a component is given twice; build each one anew")
        super().__init__(components)
        self.slot = HoldSlot()

    @property
    def components(self) -> list[nn.Module]:
        """The networks, in order."""
        return list(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        chosen = self.slot.component
        if chosen is None and self._is_at_means():
            outputs = [component(*args, **kwargs) for component in self]
            return torch.stack([getattr(each, "logits", each) for each in outputs]).mean(0)
        return self[self.pick() if chosen is None else chosen](*args, **kwargs)

    def pick(self) -> int:
        """The index of a component, at random."""
        return int(torch.randint(len(self), (), device="cpu"))

    @contextmanager
    def choosing(self, index: int | None) -> Iterator[None]:
        """A context in which every call runs this component."""
        before, self.slot.component = self.slot.component, index
        try:
            yield
        finally:
            self.slot.component = before

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "slot": HoldSlot()}

    def _is_at_means(self) -> bool:
        return all(q.hold is not None and q.hold.kind == "mean" for _, q in named_posteriors(self))


def mixture_in(model: nn.Module) -> Mixture | None:
    """The mixture that `model` is or holds, if any."""
    return _only_mixture(model.modules())


def refuse_mixture(model: nn.Module, tool: str, fix: str) -> None:
    if mixture_in(model) is not None:
        raise InputError(f"{tool} takes one network, not a Mixture; {fix}")


def posteriors_by_component(model: nn.Module) -> list[list[Posterior]]:
    """The posteriors that a call may use, for each component. Without a mixture, one list."""
    modules = list(model.modules())
    posteriors = [module for module in modules if isinstance(module, Posterior)]
    if (mixture := _only_mixture(modules)) is None:
        return [posteriors]
    parts = [{q for _, q in named_posteriors(component)} for component in mixture]
    inside = set().union(*parts)
    return [[q for q in posteriors if q in part or q not in inside] for part in parts]


def _only_mixture(modules: Iterable[nn.Module]) -> Mixture | None:
    mixtures = [module for module in modules if isinstance(module, Mixture)]
    if len(mixtures) > 1:
        raise InputError("the model holds several Mixtures; make one, of whole networks")
    return mixtures[0] if mixtures else None
