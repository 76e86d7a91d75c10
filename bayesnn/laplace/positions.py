"""Which example each of a layer's positions belongs to, however the model has arranged them.

A position is one use of the layer's matrix: a row, a token or a pixel, in any of its calls.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.laplace.taps import Calls, gradients_by_layer

_UNUSED = -1


class Grouping(NamedTuple):
    """A row of position numbers for each example, and which of them are only there to fill it."""

    positions: Tensor
    is_filler: Tensor

    @classmethod
    def of(cls, owners: Tensor, num_examples: int) -> "Grouping":
        """From each position's example."""
        unused, *counts = (owners - _UNUSED).bincount(minlength=num_examples + 1).tolist()
        places = torch.arange(max(counts), device=owners.device)
        is_filler = places >= owners.new_tensor(counts)[:, None]
        positions = owners.new_zeros(is_filler.shape)
        positions[~is_filler] = owners.argsort(stable=True)[unused:]
        return cls(positions, is_filler)

    def __call__(self, values: Tensor) -> Tensor:
        """From shape (positions, groups, channels) to (examples, positions, groups, channels)."""
        positions, is_filler = (part.to(values.device) for part in self)
        return values[positions].masked_fill_(is_filler[..., None, None], 0)


def find_groupings(values: Tensor, calls: Calls) -> dict[nn.Module, Grouping | None]:
    """For the examples in the rows of `values`. It is None where a position serves several.

    Each example takes part in its own half of a few backward passes, and a position's gradient is
    exactly zero in the others. One that serves several examples is reached in more than half.
    """
    num_passes = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= len(values))
    codes = _halves(num_passes)[: len(values)]
    codes_of_examples = torch.tensor(codes, device=values.device)[:, None]
    direction = torch.randn_like(values)
    reached = {layer: torch.tensor(0, device="cpu") for layer in calls}
    for bit in (2**number for number in range(num_passes)):
        masked = direction * (codes_of_examples & bit != 0)
        for layer, grad in gradients_by_layer(calls, values, masked):
            reached[layer] = reached[layer] + bit * (grad.flatten(1) != 0).any(1).cpu()
    owner_of = {0: _UNUSED} | {code: example for example, code in enumerate(codes)}
    return {
        layer: _grouping(found, owner_of, len(values))
        for layer, found in reached.items()
        if found.any()
    }


@functools.cache
def _halves(num_bits: int) -> Sequence[int]:
    """The numbers that have half of their bits set."""
    return [code for code in range(2**num_bits) if code.bit_count() == num_bits // 2]


def _grouping(codes: Tensor, owner_of: dict[int, int], num_examples: int) -> Grouping | None:
    distinct, places = codes.unique(return_inverse=True)
    if not owner_of.keys() >= set(distinct.tolist()):
        return None
    owners = codes.new_tensor([owner_of[code] for code in distinct.tolist()])
    return Grouping.of(owners[places], num_examples)
