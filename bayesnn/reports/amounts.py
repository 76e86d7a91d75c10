"""Writing a number that is in the target's units, which may be of any size."""


def amount(value: float, digits: int = 4, separator: str = ",") -> str:
    """At least `digits` significant digits. A price is written in full, as 1,250,000."""
    is_large = 10 ** (digits - 1) <= abs(value) < 1e12
    return format(value, separator + (".0f" if is_large else f".{digits}g"))
