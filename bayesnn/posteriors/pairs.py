"""The table of closed-form KLs, by the types of the posterior and the prior."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from bayesnn.errors import overrides

ClosedForm = Callable[[Any, Any], Tensor]
Function = TypeVar("Function", bound=ClosedForm)

_DEFINING = ("log_prob", "energy", "variance", "draw", "noise", "entropy")
_CLOSED_FORMS: dict[tuple[type, type], ClosedForm] = {}


def register_kl(posterior_type: type, prior_type: type) -> Callable[[Function], Function]:
    """Register the exact KL of a pair of types. A pair without one gets an unbiased estimate.

    Args:
        posterior_type: a subclass of `Posterior`.
        prior_type: a subclass of `Prior`.

    Returns:
        A decorator for a function of `(posterior, prior)` that gives KL(posterior ‖ prior) as a
        scalar in nats. It also serves subclasses that leave the distribution as it is.
    """

    def register(function: Function) -> Function:
        _CLOSED_FORMS[posterior_type, prior_type] = function
        return function

    return register


def closed_form(posterior_type: type, prior_type: type) -> ClosedForm | None:
    """The function that is registered for the nearest bases of the two types, if any."""
    for posterior_base in _bases_with_same_density(posterior_type):
        for prior_base in _bases_with_same_density(prior_type):
            if (posterior_base, prior_base) in _CLOSED_FORMS:
                return _CLOSED_FORMS[posterior_base, prior_base]
    return None


def _bases_with_same_density(kind: type) -> list[type]:
    """A formula for a base says nothing of a subclass that changes the distribution."""
    bases = [base for base in kind.__mro__ if hasattr(base, "log_prob")]
    # The last is `Posterior` or `Prior`, and a formula for one of those holds for any density.
    return [base for base in bases if base is bases[-1] or not overrides(kind, base, *_DEFINING)]
