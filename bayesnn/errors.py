"""The errors that bayesnn raises on purpose, and the checks that most of them come from."""

import math
import numbers
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The command line imports this before torch.
    from torch import Tensor

MAX_SAMPLES = 1_000_000


class InputError(ValueError):
    """A mistake in an argument, a config or a file. The message names the cause and the fix."""


class NonFiniteLossError(RuntimeError):
    """Training met a loss or an update that is NaN or infinite. The message names the step."""


class PosteriorWarning(UserWarning):
    """A posterior is no wider than a point, or has fallen back to its prior."""


class ConvergenceWarning(UserWarning):
    """Training ended before the fit had converged. The message names the setting to change."""


def shown(value: object) -> str:
    """A wrong argument, for a message. What may hold a data set is given by its type alone."""
    is_short = isinstance(value, list | tuple) and len(value) <= 4 and all(map(_is_setting, value))
    if not is_short and not _is_setting(value):
        return f"a {type(value).__name__}"
    return text if len(text := repr(value)) <= 100 else f"{text[:100]}..."


def _is_setting(value: object) -> bool:
    return value is None or isinstance(value, numbers.Number | str | type)


def require_positive(name: str, value: "float | Tensor") -> None:
    from torch import Tensor

    if isinstance(value, Tensor):
        if not value.is_meta and not bool((value.isfinite() & (value > 0)).all()):
            raise InputError(f"{name} must be positive and finite, but holds {value.min():g}")
    elif not isinstance(value, numbers.Real) or not 0 < value < math.inf:
        raise InputError(f"{name} must be positive and finite, got {shown(value)}")


def require_non_negative(name: str, value: "float | Tensor") -> None:
    """A tensor passes unread, since a schedule sets one in every step."""
    from torch import Tensor

    is_valid = isinstance(value, numbers.Real) and 0 <= value < math.inf
    if not is_valid and not isinstance(value, Tensor):
        raise InputError(f"{name} must be zero or positive, got {shown(value)}")


def require_decay_rate(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= value < 1:
        raise InputError(f"{name} must be at least 0 and below 1, got {shown(value)}")


def require_adam_betas(name: str, betas: tuple[float, float]) -> None:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise InputError(
            f"{name} must be Adam's two decay rates, got {shown(betas)}; the KL's weight is beta"
        )
    for rate in betas:
        require_decay_rate(f"each of {name}", rate)


def require_count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{name} must be a positive integer, got {shown(value)}")


def require_fraction(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < value < 1:
        raise InputError(f"{name} must lie strictly between 0 and 1, got {shown(value)}")


def require_samples(num_samples: int) -> None:
    require_count("num_samples", num_samples)
    if num_samples > MAX_SAMPLES:
        raise InputError(f"num_samples is over the limit of {MAX_SAMPLES:,}; 32 is usually enough")


def overrides(subclass: type, base: type, *names: str) -> bool:
    """Whether `subclass` has its own version of any of these, which a shortcut must not ignore."""
    return any(getattr(subclass, name, None) is not getattr(base, name, None) for name in names)
