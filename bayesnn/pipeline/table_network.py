"""The network for a table: a linear model, plus an MLP that may also see each number's bins."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from bayesnn.records import VersionedRecord

# Beyond this many stds an input grows as its logarithm, so that a wild one cannot swamp the rest.
_LINEAR_STDS = 4
# A number's bins all move its effect at once, so each should weigh less than the number itself.
_BIN_HEIGHT = 0.5


class TableDesign(VersionedRecord):
    """One kind of network in the recipe, and what the training rows decide about it.

    Attributes:
        kind: a linear model alone, or with an MLP that is smooth or sees bins.
        is_sparse: whether each input has a prior of its own. An MLP then has no linear model.
        beta: the weight of the KL.
        edges: for each input, the edges of its bins, if it has any.
        is_log: whether the outputs are of the targets' logarithms.
    """

    kind: Literal["linear", "smooth", "binned"] = "smooth"
    is_sparse: bool = False
    beta: float = 1.0
    edges: list[list[float]] = Field(default_factory=list)
    is_log: bool = False

    @property
    def name(self) -> str:
        return f"beta-{self.beta}-{'sparse-' * self.is_sparse}{self.kind}"

    @property
    def num_bins(self) -> int:
        return sum(len(edges[1:]) for edges in self.edges)


def bin_edges(values: np.ndarray, count: int) -> list[float]:
    """Up to `count` bins of about equal shares, where no one value takes more than a share."""
    distinct, repeats = np.unique(values, return_counts=True)
    if len(distinct) <= count + 1:
        return distinct.tolist() if len(distinct) > 2 else []
    # The commonest values each get a bin, and the other bins share the rows that are left.
    commonest = np.sort(repeats)[::-1]
    left = commonest[::-1].cumsum()[::-1][:count]
    totals = np.minimum(repeats, (left / np.arange(count, 0, -1)).min()).cumsum()
    chosen = np.searchsorted(totals, np.linspace(0, totals[-1], count + 1))
    return np.unique(distinct[chosen]).tolist()


class Bins(nn.Module):
    """Ramps that each rise across one bin of one input (Gorishniy et al. 2022), less their mean."""

    inputs: Tensor
    starts: Tensor
    widths: Tensor
    means: Tensor

    def __init__(self, edges: Sequence[Sequence[float]]) -> None:
        super().__init__()
        bins = [(i, *pair) for i, each in enumerate(edges) for pair in itertools.pairwise(each)]
        # Sizes are checked on the meta device, where arithmetic would import torch's compiler.
        inputs, starts, ends = (
            torch.tensor(each, device="cpu") for each in zip(*bins, strict=True)
        )
        self.register_buffer("inputs", inputs, persistent=False)
        self.register_buffer("starts", starts, persistent=False)
        self.register_buffer("widths", ends - starts, persistent=False)
        self.register_buffer("means", torch.zeros_like(starts))

    @staticmethod
    def fit_all(alike: Sequence["Bins"], rows: Tensor) -> None:
        """Centre the ramps of each of several copies."""
        means = alike[0].ramps(rows).mean(0) if alike else 0
        for bins in alike:
            bins.means[:] = means

    def forward(self, rows: Tensor) -> Tensor:
        return _BIN_HEIGHT * (self.ramps(rows) - self.means)

    def ramps(self, rows: Tensor) -> Tensor:
        return ((rows.index_select(-1, self.inputs) - self.starts) / self.widths).clamp(0, 1)


class TableNetwork(nn.Module):
    """A binned design has ReLUs, to follow steps and kinks. A smooth one has SiLUs."""

    def __init__(
        self, design: TableDesign, num_inputs: int, hidden: Sequence[int], num_outputs: int
    ) -> None:
        super().__init__()
        widths = [num_outputs] if design.kind == "linear" else [*hidden, num_outputs]
        activation = nn.ReLU if design.kind == "binned" else nn.SiLU
        has_linear = len(widths) > 1 and not design.is_sparse
        self.linear = nn.Linear(num_inputs, num_outputs, bias=False) if has_linear else None
        self.first = nn.Linear(num_inputs, widths[0])
        self.bins = self.from_bins = None
        if design.num_bins:  # A layer of their own has its own learned prior.
            self.bins = Bins(design.edges)
            self.from_bins = nn.Linear(design.num_bins, widths[0], bias=False)
        layers = [(activation(), nn.Linear(*pair)) for pair in itertools.pairwise(widths)]
        self.rest = nn.Sequential(*itertools.chain.from_iterable(layers))

    def forward(self, rows: Tensor) -> Tensor:
        near = rows.clamp(-_LINEAR_STDS, _LINEAR_STDS)
        squashed = near + rows.sign() * (1 + (rows - near).abs()).log()
        hidden = self.first(squashed)
        if self.bins is not None and self.from_bins is not None:
            hidden = hidden + self.from_bins(self.bins(rows))
        if self.linear is None:
            return self.rest(hidden)
        return self.linear(squashed) + self.rest(hidden)
