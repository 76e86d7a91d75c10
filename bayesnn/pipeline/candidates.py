"""The choices that held-out rows decide among: betas, kinds of noise, and a table's designs."""

import itertools
import logging
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import skew
from torch import Tensor

from bayesnn.data.schema import Schema
from bayesnn.data.splits import Splits
from bayesnn.data.tables.columns import DateColumn, NumericColumn
from bayesnn.pipeline.held_out import Rows
from bayesnn.pipeline.outputs import MIN_SHARE_OF_MEAN, Noise
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.table_network import TableDesign, bin_edges

log = logging.getLogger(__name__)

DESIGN_ROWS = 50_000  # The most rows that set the bins and a log scale.
_BINS_PER_ROOT_OF_ROWS, _MIN_BINS, _MAX_BINS, _MAX_BINS_IN_ALL = 0.6, 4, 128, 512
_MIN_SKEW, _MAX_SKEW_LEFT = 1.0, 0.8
# With a std below this share of the mean, a logarithm in float32 loses the target's digits.
_MIN_SPREAD = 1e-3


class Candidate(NamedTuple):
    """One set of choices to train. The name is its checkpoint's, and is empty if it is alone."""

    name: str
    beta: float
    noise: Noise
    design: TableDesign | None = None


def candidates(spec: RunSpec, splits: Splits) -> list[Candidate]:
    """Every beta with every kind of noise, or in the recipe for tables, with its own designs."""
    noises = spec.output.noises(splits.schema)
    if spec.is_table_recipe:
        return [
            Candidate(f"beta-{beta}-{design.kind}", beta, noises[-1], design)
            for beta, design in _designs(spec, splits)
        ]
    choices = list(itertools.product(spec.method.betas, noises))
    if len(choices) == 1:
        return [Candidate("", *choices[0])]
    return [
        Candidate(f"beta-{beta}" + (f"-{noise}-noise" if len(noises) > 1 else ""), beta, noise)
        for beta, noise in choices
    ]


def _designs(spec: RunSpec, splits: Splits) -> list[tuple[float, TableDesign]]:
    """Each beta and design, the simplest first.

    The simpler designs take the larger betas, and a linear one is tried if there are over two.
    """
    is_gaussian = spec.output.likelihood == "gaussian"
    is_log = is_gaussian and _is_positive_and_skewed(splits.known or splits)
    if is_log:
        log.info("The target is positive and skewed, so the networks learn its logarithm.")
    betas, designs = sorted(set(spec.method.betas), reverse=True), []
    if len(betas) > 2:
        designs.append((betas.pop(0), TableDesign(kind="linear", is_log=is_log)))
    smooth = TableDesign(kind="smooth", is_log=is_log)
    edges = _edges(splits.schema, Rows.in_folds(spec, splits).last(DESIGN_ROWS).x)
    # A run of format 1 must resume with the edges that it had, and holds its rows anyway.
    edges = edges if splits.is_from_run else list(map(_rounded, edges))
    binned = TableDesign(kind="binned", is_log=is_log, edges=edges)
    designs += [(beta, smooth) for beta in betas[:-1] or betas]
    return designs + [(beta, binned) for beta in betas[1:] or betas]


def _edges(schema: Schema, rows: Tensor) -> list[list[float]]:
    """The finest bins that the rows support, and that are few enough in all."""
    numbers, start = set(), 0
    for column in schema.features:
        if isinstance(column, NumericColumn | DateColumn):
            numbers.add(start)
        start += column.width
    count = min(max(round(_BINS_PER_ROOT_OF_ROWS * len(rows) ** 0.5), _MIN_BINS), _MAX_BINS)
    while count >= _MIN_BINS:
        edges = [
            bin_edges(values, count) if i in numbers else []
            for i, values in enumerate(rows.T.numpy())
        ]
        total = TableDesign(kind="binned", edges=edges).num_bins
        if total <= _MAX_BINS_IN_ALL:
            return edges
        count = count * _MAX_BINS_IN_ALL // total
    return []


def _rounded(edges: list[float]) -> list[float]:
    """An edge would reveal a row's cell, so it moves by up to a quarter of the way to the next."""
    gaps = np.diff(edges, prepend=-np.inf, append=np.inf)
    steps = 2 ** np.floor(np.log2(np.minimum(gaps[:-1], gaps[1:]) / 2))
    return (np.round(edges / steps) * steps).tolist()


def _is_positive_and_skewed(splits: Splits) -> bool:
    """Judged without the test rows. The schema's ranges are exact, where float32 is not."""
    targets = splits.schema.targets
    if not targets or not all(target.seen and target.seen.low > 0 for target in targets):
        return False
    mean, std = splits.schema.target_scale()
    shares = 1 + torch.cat([splits.train[1], splits.val[1]]) * std / mean
    if (shares < -MIN_SHARE_OF_MEAN).any() or (std < _MIN_SPREAD * mean).any():
        return False
    shares = shares[: len(splits.train[1])].clamp_min(MIN_SHARE_OF_MEAN)
    before, after = skew(shares.numpy()), skew(shares.log().numpy())
    return bool(((before > _MIN_SKEW) & (abs(after) < _MAX_SKEW_LEFT * before)).any())
