"""Outliers: a few values that lie far beyond the rest of their column, as a code for a gap does."""

import math

from torch import Tensor

# An outlier lies this many times the bulk's width outside the bulk, which is all but this share
# at each end. Of 1,000 log-normal values with a sigma of 2, the largest is about 6 away.
_WIDTHS, _TAIL = 20, 0.01


def are_outliers(values: Tensor) -> Tensor:
    """For a matrix with a column for each quantity. One that is nearly constant has none."""
    tail = min(math.ceil(_TAIL * len(values)), (len(values) - 1) // 2)
    low, high = (values.kthvalue(k, 0).values for k in (1 + tail, len(values) - tail))
    reach = _WIDTHS * (high - low)
    return (reach > 0) & ((values < low - reach) | (values > high + reach))


def without_outliers(values: Tensor) -> Tensor:
    """With its column's median for each outlier."""
    return values.where(~are_outliers(values), values.median(0).values)
