"""The table of closed-form KLs, by the types of the posterior and the prior."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

ClosedForm = Callable[[Any, Any], Tensor]
Function = TypeVar("Function", bound=ClosedForm)

_CLOSED_FORMS: dict[tuple[type, type], ClosedForm] = {}


def register_kl(posterior_type: type, prior_type: type) -> Callable[[Function], Function]:
    """Register the exact KL of a pair of types. A pair without one gets an unbiased estimate.

    Args:
        posterior_type: a subclass of `Posterior`.
        prior_type: a subclass of `Prior`.

    Returns:
        A decorator for a function of `(posterior, prior)` that gives KL(posterior ‖ prior) as a
        scalar in nats. It also serves subclasses; the nearest posterior type wins.
    """

    def register(function: Function) -> Function:
        _CLOSED_FORMS[posterior_type, prior_type] = function
        return function

    return register


def closed_form(posterior_type: type, prior_type: type) -> ClosedForm | None:
    """The function that is registered for the nearest bases of the two types, if any."""
    for posterior_base in posterior_type.__mro__:
        for prior_base in prior_type.__mro__:
            if (posterior_base, prior_base) in _CLOSED_FORMS:
                return _CLOSED_FORMS[posterior_base, prior_base]
    return None
