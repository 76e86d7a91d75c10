"""The networks that a table's recipe tries, as its rows decide them."""

import logging

import numpy as np
import torch
from scipy.stats import skew
from torch import Tensor

from bayesnn.data.schema import Schema
from bayesnn.data.splits import Splits
from bayesnn.data.tables.features import CategoryColumn
from bayesnn.likelihoods.lognormal import LEAST_SHARE_OF_MEAN
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.table.network import TableDesign, bin_edges

log = logging.getLogger(__name__)

_BINS_PER_ROOT_OF_ROWS, _FEWEST_BINS, _MOST_BINS, _MOST_BINS_IN_ALL = 0.6, 4, 128, 512
_LEAST_SKEW, _MOST_SKEW_LEFT = 1.0, 0.8
# With a std below this share of the mean, a logarithm in float32 loses the target's digits.
_LEAST_SPREAD = 1e-3


def candidates(config: RunConfig, splits: Splits, rows: Tensor) -> list[tuple[float, TableDesign]]:
    """Each beta and design, the simplest first. `rows` are a sample of those that train.

    The simpler designs take the larger betas, and a linear one is tried if there are over two.
    """
    if is_log := config.likelihood == "gaussian" and _is_positive_and_skewed(
        splits.known or splits
    ):
        log.info("The target is positive and skewed, so the networks learn its logarithm.")
    betas, found = sorted(set(config.beta_grid or [config.beta]), reverse=True), []
    if len(betas) > 2:
        found.append((betas.pop(0), TableDesign(kind="linear", is_log=is_log)))
    smooth = TableDesign(kind="smooth", is_log=is_log)
    edges = _edges(splits.schema, rows)
    # A run of format 1 must resume with the edges that it had, and holds its rows anyway.
    edges = edges if splits.is_from_run else list(map(_rounded, edges))
    binned = TableDesign(kind="binned", is_log=is_log, edges=edges)
    found += [(beta, smooth) for beta in betas[:-1] or betas]
    return found + [(beta, binned) for beta in betas[1:] or betas]


def _edges(schema: Schema, rows: Tensor) -> list[list[float]]:
    """The finest bins that the rows support, and that are few enough in all."""
    numbers, start = set(), 0
    for column in schema.features:
        if not isinstance(column, CategoryColumn):
            numbers.add(start)
        start += column.width
    count = min(max(round(_BINS_PER_ROOT_OF_ROWS * len(rows) ** 0.5), _FEWEST_BINS), _MOST_BINS)
    while count >= _FEWEST_BINS:
        edges = [
            bin_edges(own, count) if i in numbers else [] for i, own in enumerate(rows.T.numpy())
        ]
        total = TableDesign(kind="binned", edges=edges).num_bins
        if total <= _MOST_BINS_IN_ALL:
            return edges
        count = count * _MOST_BINS_IN_ALL // total
    return []


def _rounded(edges: list[float]) -> list[float]:
    """An edge is some row's cell, so it moves by up to a quarter of the way to the next."""
    gaps = np.diff(edges, prepend=-np.inf, append=np.inf)
    steps = 2 ** np.floor(np.log2(np.minimum(gaps[:-1], gaps[1:]) / 2))
    return (np.round(edges / steps) * steps).tolist()


def _is_positive_and_skewed(splits: Splits) -> bool:
    """Judged without the test rows. The schema's ranges are exact, where float32 is not."""
    targets = splits.schema.targets
    if not targets or not all(own.seen and own.seen.low > 0 for own in targets):
        return False
    mean, std = splits.schema.target_scale()
    shares = 1 + torch.cat([splits.train[1], splits.val[1]]) * std / mean
    if (shares < -LEAST_SHARE_OF_MEAN).any() or (std < _LEAST_SPREAD * mean).any():
        return False
    shares = shares[: len(splits.train[1])].clamp_min(LEAST_SHARE_OF_MEAN)
    before, after = skew(shares.numpy()), skew(shares.log().numpy())
    return bool(((before > _LEAST_SKEW) & (abs(after) < _MOST_SKEW_LEFT * before)).any())
