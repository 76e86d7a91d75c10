"""Wild values: a few that lie far beyond the rest of their column, as a code for "missing" does."""

import math

from torch import Tensor

# A value is wild if it is this many times the bulk's width away from it. The bulk is all but this
# share at each end. Of 1,000 log-normal values with a sigma of 2, the largest is about 6 away.
_WIDTHS, _TAIL = 20, 0.01


def are_wild(values: Tensor) -> Tensor:
    """For a matrix with a column for each quantity. One that is nearly constant has none."""
    tail = min(math.ceil(_TAIL * len(values)), (len(values) - 1) // 2)
    low, high = (values.kthvalue(k, 0).values for k in (1 + tail, len(values) - tail))
    reach = _WIDTHS * (high - low)
    return (reach > 0) & ((values < low - reach) | (values > high + reach))


def tamed(values: Tensor) -> Tensor:
    """With its column's median for each wild value."""
    return values.where(~are_wild(values), values.median(0).values)
