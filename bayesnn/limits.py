"""Sizes beyond reason, refused before they take the machine's memory or never end."""

from bayesnn.errors import InputError

MAX_PARAMETERS, MAX_FEATURE_MAP = 2**28, 2**24
MAX_WIDTH, MAX_LAYERS, MAX_MEMBERS, MAX_BETAS, MAX_DESIGNS = 2**20, 1000, 1000, 100, 400
MAX_EPOCHS, MAX_PASSES, MAX_COUNT = 10**6, 10**5, 2**63
MIN_ROWS, MAX_VALUES = 20, 2**28


def require_within(what: str, count: int, limit: int, fix: str) -> None:
    if count > limit:
        raise InputError(f"{what}: {count:,} is over the limit of {limit:,}; {fix}")


def require_size(count: int, values_each: int, is_table: bool = False) -> None:
    if count * values_each > MAX_VALUES:
        fix = "rows or columns" if is_table else "examples, a smaller --image-size, or a --backbone"
        raise InputError(
            f"{count:,} examples of {values_each:,} values are over the limit of {MAX_VALUES:,} "
            f"values; use fewer {fix}"
        )


def check_epoch_limit(epochs: int, patience: int | None) -> None:
    """Limit the epochs, unless they are only a ceiling over a `patience` that can run out."""
    can_stop = patience is not None and patience <= MAX_EPOCHS
    require_within("epochs", epochs, MAX_COUNT if can_stop else MAX_EPOCHS, "lower it")
