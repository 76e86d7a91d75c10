"""Telling whether a row is of a group that training saw, without keeping any group's cells."""

import numpy as np
import torch
from torch import Tensor, nn

from bayesnn.groups.ids import equal_rows, first_rows, group_sizes
from bayesnn.groups.keys import STEPS_PER_STD

# About 1 in 150 other keys passes for a known one.
_NUM_HASHES, _SLOTS_PER_KEY, _FEWEST_SLOTS = 4, 12, 256
_PRIME = 2**31 - 1


class KnownGroups(nn.Module):
    """A Bloom filter of the training groups' keys, in operations that ONNX has too.

    Args:
        columns: the positions of the key among the model's inputs.
        multipliers: for each of those, one for each hash.
        slots: which slots a training group's hash has fallen in.
    """

    columns: Tensor
    multipliers: Tensor
    slots: Tensor

    def __init__(self, columns: Tensor, multipliers: Tensor, slots: Tensor) -> None:
        super().__init__()
        for name, value in ("columns", columns), ("multipliers", multipliers), ("slots", slots):
            self.register_buffer(name, value)

    @classmethod
    def of(cls, x: Tensor, groups: np.ndarray, columns: list[int]) -> "KnownGroups":
        """A key that several of the groups have, as all rare categories do, stays unknown."""
        generator = torch.Generator().manual_seed(0)
        multipliers = torch.randint(1, _PRIME, (len(columns), _NUM_HASHES), generator=generator)
        x = x[identifying_rows(x, groups, columns)]
        slots = torch.zeros(max(_SLOTS_PER_KEY * len(x), _FEWEST_SLOTS), dtype=torch.bool)
        known = cls(torch.tensor(columns), multipliers, slots)
        slots[known._hashes(x)] = True
        return known

    def forward(self, x: Tensor) -> Tensor:
        return self.slots[self._hashes(x)].long().sum(1) == self.multipliers.shape[1]

    def _hashes(self, x: Tensor) -> Tensor:
        keys = _rounded(x.index_select(1, self.columns)) % _PRIME
        # A square keeps evenly spaced keys from falling into evenly spaced slots.
        sums = (keys[:, :, None] * self.multipliers % _PRIME).sum(1) % _PRIME + 1
        return sums * sums % _PRIME % len(self.slots)


def identifying_rows(x: Tensor, groups: np.ndarray, columns: list[int]) -> np.ndarray:
    """The position of one row for each key that only one group has."""
    keys = equal_rows(_rounded(x[:, columns]).numpy())
    rows = first_rows(equal_rows(np.column_stack([keys, groups])))
    return rows[group_sizes(keys[rows]) == 1]


def _rounded(x: Tensor) -> Tensor:
    return (x.float() * STEPS_PER_STD).round().clamp(-_PRIME, _PRIME).long()
