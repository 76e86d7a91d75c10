"""Sizes beyond reason, refused before they take the machine's memory or never end."""

from bayesnn.errors import InputError
from bayesnn.training.options import TrainerOptions

MAX_PARAMETERS, MAX_FEATURE_MAP = 2**28, 2**24
MAX_WIDTH, MAX_LAYERS, MAX_MEMBERS, MAX_BETAS = 2**20, 1000, 1000, 100
_MAX_PASSES = {"epochs": 10**6, "prior_epochs": 10**6, "num_passes": 10**5}


def require_within(what: str, count: int, limit: int, fix: str) -> None:
    if count > limit:
        raise InputError(f"{what}: {count:,} is over the limit of {limit:,}; {fix}")


def require_an_end(config: TrainerOptions) -> None:
    """Limit the passes over the data. With `patience`, any number of epochs is only a ceiling."""
    for name, limit in _MAX_PASSES.items():
        if name != "epochs" or config.patience is None:
            require_within(name, getattr(config, name, None) or 0, limit, "lower it")
