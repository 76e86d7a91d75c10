"""Telling whether a row is of a group that training saw, from hashes of its rounded key."""

from typing import NamedTuple

from torch import Tensor

PRIME = 2**31 - 1


class KnownGroups(NamedTuple):
    """A Bloom filter of the training groups' keys, in operations that ONNX has too.

    Attributes:
        columns: the positions of the key among the model's inputs.
        steps: how many values in one std those are rounded to.
        multipliers: for each column and for a constant, one for each hash.
        slots: which slots a training group's hash has fallen in.
    """

    columns: Tensor
    steps: Tensor
    multipliers: Tensor
    slots: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.slots[self.hashes(x)].long().sum(1) == self.multipliers.shape[1]

    def hashes(self, x: Tensor) -> Tensor:
        keys = rounded(x.index_select(1, self.columns), self.steps) % PRIME
        terms = keys[:, :, None] * self.multipliers[1:] % PRIME
        sums = (terms.sum(1) + self.multipliers[0]) % PRIME
        # A square keeps evenly spaced keys from falling into evenly spaced slots.
        return sums * sums % PRIME % len(self.slots)


def rounded(x: Tensor, steps: Tensor | int) -> Tensor:
    return (x.float() * steps).round().clamp(-PRIME, PRIME).long()
