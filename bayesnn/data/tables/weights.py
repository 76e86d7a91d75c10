"""Reading how much each row counts."""

import logging

import numpy as np
import pandas as pd

from bayesnn.data.options import Decimal, TableOptions
from bayesnn.data.tables.cells import as_cells
from bayesnn.data.tables.fitting import parse_numbers
from bayesnn.data.tables.gap_codes import refuse_gap_codes
from bayesnn.data.tables.numbers import shared_unit, without_unit
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

_FIX = "give each row a weight of 0 or more"
# A smaller share of the mean would be zero in float32, once it is squared.
_LEAST = 1e-12
_FEW_EFFECTIVE_ROWS, _SMALL_SHARE_OF_ROWS = 10, 0.1


def parse_weights(cells: pd.Series, decimal: Decimal, options: TableOptions) -> pd.Series:
    """A file's column of weights as floats, with NaN for a gap."""
    cells = as_cells(cells)
    if cells.dtype not in (object, float, "boolean"):
        raise InputError(f"the weights in {cells.name!r} are dates or times; {_FIX}")
    try:
        weights = parse_numbers(without_unit(cells, shared_unit(cells)), decimal, options).values
    except InputError as error:  # Its advice is for an input.
        raise InputError(f"{str(error).rpartition('; ')[0]}; {_FIX}, all written one way") from None
    if not (weights.fillna(1) != 0).any():
        raise InputError(f"every weight in {cells.name!r} is zero; give some rows a positive one")
    if cells.name not in options.keep:
        refuse_gap_codes(weights)
    return weights


def relative_weights(weights: pd.Series) -> np.ndarray | None:
    """The weights over their mean, so that their unit has no effect; or None if all are equal."""
    for line, weight in weights[~(weights >= 0)].head(1).items():
        fault = "missing" if np.isnan(weight) else f"{weight:g}"
        raise InputError(f"line {line}, column {weights.name!r}: the weight is {fault}; {_FIX}")
    if weights.min() == weights.max():
        return None
    shares = weights.to_numpy() / weights.max()
    effective = shares.sum() ** 2 / np.square(shares).sum()
    if effective < min(_FEW_EFFECTIVE_ROWS, _SMALL_SHARE_OF_ROWS * len(shares)):
        log.warning(
            "The weights are so uneven that the rows count as only %.1f, and little can be learnt. "
            "Check the heaviest, in line %s, which has %.0f%% of the total.",
            effective,
            weights.idxmax(),
            100 / shares.sum(),
        )
    return np.maximum(shares / shares.mean(), _LEAST).astype(np.float32)
