"""Which example each position of a layer belongs to, however the model has arranged its batch."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.layers.recording import Calls, gradients_by_layer

# In place of an example's index, for a position that reaches no output.
_UNUSED = -1


class Grouping(NamedTuple):
    """A padded row of position indices for each example."""

    positions: Tensor
    is_padding: Tensor

    @classmethod
    def of(cls, owners: Tensor, num_examples: int) -> "Grouping":
        """`owners` holds the index of each position's example."""
        unused, *counts = (owners - _UNUSED).bincount(minlength=num_examples + 1).tolist()
        places = torch.arange(max(counts), device=owners.device)
        is_padding = places >= owners.new_tensor(counts)[:, None]
        positions = owners.new_zeros(is_padding.shape)
        positions[~is_padding] = owners.argsort(stable=True)[unused:]
        return cls(positions, is_padding)

    def __call__(self, values: Tensor) -> Tensor:
        """From shape (positions, groups, channels) to (examples, positions, groups, channels)."""
        positions, is_padding = (part.to(values.device) for part in self)
        return values[positions].masked_fill_(is_padding[..., None, None], 0)


def find_groupings(values: Tensor, calls: Calls) -> dict[nn.Module, Grouping | None]:
    """Each layer's grouping, or None if one of its positions serves several examples.

    `values` has a row for each example. Each example gets a binary code with half of its bits set,
    and takes part in the backward pass for each set bit. The passes in which a position's gradient
    is nonzero then spell its example's code. A shared position spells no valid code.
    """
    num_passes = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= len(values))
    codes = _balanced_codes(num_passes)[: len(values)]
    codes_of_examples = torch.tensor(codes, device=values.device)[:, None]
    direction = torch.randn_like(values)
    reached = {layer: torch.tensor(0, device="cpu") for layer in calls}
    for bit in (2**number for number in range(num_passes)):
        masked = direction * (codes_of_examples & bit != 0)
        for layer, grad in gradients_by_layer(calls, values, masked):
            reached[layer] = reached[layer] + bit * (grad.flatten(1) != 0).any(1).cpu()
    owner_of = {0: _UNUSED} | {code: example for example, code in enumerate(codes)}
    return {
        layer: _grouping(position_codes, owner_of, len(values))
        for layer, position_codes in reached.items()
        if position_codes.any()
    }


@functools.cache
def _balanced_codes(num_bits: int) -> Sequence[int]:
    """The numbers that have half of their bits set."""
    return [code for code in range(2**num_bits) if code.bit_count() == num_bits // 2]


def _grouping(codes: Tensor, owner_of: dict[int, int], num_examples: int) -> Grouping | None:
    distinct, places = codes.unique(return_inverse=True)
    if not owner_of.keys() >= set(distinct.tolist()):
        return None
    owners = codes.new_tensor([owner_of[code] for code in distinct.tolist()])
    return Grouping.of(owners[places], num_examples)
