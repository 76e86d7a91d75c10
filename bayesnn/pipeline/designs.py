"""The designs of the recipe for tables: each one's bins, scale and priors, from the rows."""

import logging
import math

import numpy as np
from torch import Tensor, nn

from bayesnn.data.schema import Schema
from bayesnn.data.splits import Splits
from bayesnn.data.tables.columns import DateColumn, NumericColumn
from bayesnn.pipeline.config import parsed_design
from bayesnn.pipeline.held_out import Rows
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.table_network import TableDesign, TableNetwork, bin_edges
from bayesnn.pipeline.target_shape import is_positive_and_skewed
from bayesnn.posteriors import LearnedPrior, named_posteriors
from bayesnn.posteriors.priors import RelevancePrior

log = logging.getLogger(__name__)

DESIGN_ROWS = 50_000  # The most rows that set the bins and a log scale.
_BINS_PER_ROOT_OF_ROWS, _MIN_BINS, _MAX_BINS, _MAX_BINS_IN_ALL = 0.6, 4, 128, 512
_SPARSE_BINS_PER_ROOT = 4  # In all. More cost a sparse design time, and gain it nothing.
# A linear model's few weights have further to go.
_LINEAR_LR_FACTOR = 3
# A sparse design drops inputs for good, so its KL waits until the network has found their use. The
# later layers have a floor, or they would shrink to nothing and take every input with them.
_SPARSE_WARMUP, _MIN_INPUT_STD, _MIN_HIDDEN_STD = 0.3, 1e-3, 0.5


def table_designs(spec: RunSpec, splits: Splits) -> list[TableDesign]:
    """Those that the config names, fitted to the rows."""
    is_gaussian = spec.output.likelihood == "gaussian"
    is_log = is_gaussian and is_positive_and_skewed(splits.known or splits)
    if is_log:
        log.info("The target is positive and skewed, so the networks learn its logarithm.")
    rows, designs = Rows.in_folds(spec, splits).last(DESIGN_ROWS).x, []
    for name in spec.config.designs:
        designs.append(design := TableDesign(**parsed_design(name), is_log=is_log))
        if design.kind == "binned":
            most = round(_SPARSE_BINS_PER_ROOT * len(rows) ** 0.5) if design.is_sparse else math.inf
            edges = _edges(splits.schema, rows, int(min(most, _MAX_BINS_IN_ALL)))
            # A run of format 1 must resume with the edges that it had, and holds its rows anyway.
            design.edges = edges if splits.is_from_run else list(map(_rounded, edges))
    return designs


def trainer_options(spec: RunSpec, design: TableDesign) -> dict[str, float]:
    """Where a design trains otherwise than the spec says."""
    if design.is_sparse:
        return {"kl_warmup": spec.config.kl_warmup or _SPARSE_WARMUP * spec.training.epochs}
    return {"lr": _LINEAR_LR_FACTOR * spec.training.lr} if design.kind == "linear" else {}


def make_sparse(model: nn.Module) -> None:
    """Give each input a learned prior of its own. A prior that the user chose stays."""
    (network,) = (module for module in model.modules() if isinstance(module, TableNetwork))
    for name, posterior in named_posteriors(network):
        if type(posterior.prior) is LearnedPrior and posterior.mean.ndim == 2:
            reads_inputs = not name.startswith("rest.")
            posterior.prior = (
                RelevancePrior(_MIN_INPUT_STD) if reads_inputs else LearnedPrior(_MIN_HIDDEN_STD)
            )


def _edges(schema: Schema, rows: Tensor, most: int) -> list[list[float]]:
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
        if total <= most:
            return edges
        count = count * most // total
    return []


def _rounded(edges: list[float]) -> list[float]:
    """An edge would reveal a row's cell, so it moves by up to a quarter of the way to the next."""
    gaps = np.diff(edges, prepend=-np.inf, append=np.inf)
    steps = 2 ** np.floor(np.log2(np.minimum(gaps[:-1], gaps[1:]) / 2))
    return (np.round(edges / steps) * steps).tolist()
