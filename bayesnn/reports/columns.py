"""Which of a table's columns a model relies on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnn.environment import seeded
from bayesnn.groups.ids import standard_error
from bayesnn.pipeline.fitted import FittedModel
from bayesnn.sampling.calls import device_of

MAX_COLUMNS = 500
_ROWS, _DRAWS = 2000, 8


def column_importance(
    fitted: FittedModel, x: Tensor, y: Tensor, groups: np.ndarray
) -> list[dict[str, Any]]:
    """How much the NLL rises when a column's cells are shuffled, from the most down.

    `y` is in the user's units. Each rise comes with its standard error over the groups.
    """
    rows = torch.randperm(len(y))[:_ROWS]
    x, y, seed = x[rows], y[rows], int(torch.randint(2**62, ()))

    def nlls(inputs: Tensor) -> Tensor:
        with seeded(seed, device_of(fitted.members[0])):  # The same draws, so only inputs differ.
            return -fitted.predict(inputs, _DRAWS).log_prob(y).double()

    found, usual, start = [], nlls(x), 0
    for column in fitted.schema.features:
        shuffled, own = x.clone(), slice(start, start := start + column.width)
        shuffled[:, own] = x[:, own].roll(1, 0)
        rises = nlls(shuffled) - usual
        error = standard_error(rises.reshape(len(y), -1).mean(1).numpy(), groups[rows.numpy()])
        found.append({"column": column.name, "nll_rise": rises.mean().item(), "se": error})
    return sorted(found, key=lambda entry: -entry["nll_rise"])
