"""Recording which groups were in training, as hashes of their rounded keys."""

import numpy as np
import torch
from torch import Tensor

from bayesnn.groups.ids import equal_rows, first_rows, group_sizes
from bayesnn.groups.keys import STEPS_PER_STD
from bayesnn.predicting.known_groups import PRIME, KnownGroups, rounded

# About 1 in 150 other keys passes for a known one.
_NUM_HASHES, _SLOTS_PER_KEY, _MIN_SLOTS = 4, 12, 256
_MIN_STEPS, _MARGIN, _MAX_SHARED = 4, 4, 0.01


def fit_known_groups(x: Tensor, groups: np.ndarray, columns: list[int]) -> KnownGroups:
    """A key that several groups share, as all rare categories do, is left unknown."""
    x = x[identifying_rows(x, groups, columns)]
    # Privacy: keys can be recovered by trial, so round them as coarsely as keeps them distinct.
    steps = STEPS_PER_STD
    while steps > _MIN_STEPS and _are_distinct(x[:, columns], steps // _MARGIN):
        steps //= 2
    # Every unseen ID has the key 0, so one false match there would be one for them all.
    zero = torch.zeros(1, x.shape[1])
    is_zero_known = bool((rounded(x[:, columns], steps) == 0).all(1).any())
    generator = torch.Generator().manual_seed(0)
    while True:
        shape = len(columns) + 1, _NUM_HASHES
        multipliers = torch.randint(1, PRIME, shape, generator=generator)
        slots = torch.zeros(max(_SLOTS_PER_KEY * len(x), _MIN_SLOTS), dtype=torch.bool)
        known = KnownGroups(torch.tensor(columns), torch.tensor(steps).float(), multipliers, slots)
        slots[known.hashes(x)] = True
        if is_zero_known or not known(zero):
            return known


def identifying_rows(x: Tensor, groups: np.ndarray, columns: list[int]) -> np.ndarray:
    """The position of one row for each key that only one group has."""
    keys = equal_rows(rounded(x[:, columns], STEPS_PER_STD).numpy())
    rows = first_rows(equal_rows(np.column_stack([keys, groups])))
    return rows[group_sizes(keys[rows]) == 1]


def _are_distinct(keys: Tensor, steps: int) -> bool:
    is_shared = group_sizes(equal_rows(rounded(keys, steps).numpy())) > 1
    return bool(is_shared.sum() <= _MAX_SHARED * len(keys))
