"""Warning of what would make a table's test scores too good to be true."""

import logging

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayesnn.data.schema import Schema

log = logging.getLogger(__name__)

_ROWS_TRIED = 2000
_LEAST_CORRELATION = 0.999
# A column copies the classes if it leaves this share of the errors of always guessing the
# commonest one, and there are enough of those to rule out chance.
_MOST_ERRORS_LEFT, _LEAST_ERRORS = 0.02, 5
_LEAST_REPEATED_SHARE = 0.02


def warn_of_copied_target(schema: Schema, x: Tensor, y: Tensor) -> None:
    step = len(y) // _ROWS_TRIED + 1
    blocks = x[::step].split([column.width for column in schema.features], dim=1)
    copies = _copies_classes if schema.task == "classification" else _copies_numbers
    for column, block in zip(schema.features, blocks, strict=True):
        if copies(block.numpy(), y[::step].numpy()):
            log.warning(
                "Column %r alone gives the target almost exactly; if it is a copy, or is not "
                "known when you predict, use --drop.",
                column.name,
            )


def warn_of_repeated_rows(train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]) -> None:
    count = int(_hashes(*test).isin(_hashes(*train)).sum())
    if count > _LEAST_REPEATED_SHARE * len(test[1]):
        log.warning(
            "%s of the %s test rows repeat a training row. If they are copies, the scores will be "
            "too good; delete the copies, or name what they share in --split-by.",
            f"{count:,}",
            f"{len(test[1]):,}",
        )


def warn_of_repeats_across_folds(x: Tensor, y: Tensor, folds: Tensor) -> None:
    hashes, is_first = _hashes(x, y), (folds == 0).numpy()
    if (share := hashes[is_first].isin(hashes[~is_first]).mean()) > _LEAST_REPEATED_SHARE:
        log.warning(
            "About %.0f%% of the training rows repeat another. If they are copies, as after "
            "oversampling, the uncertainty will be too small; delete the copies.",
            100 * share,
        )


def _copies_classes(block: np.ndarray, labels: np.ndarray) -> bool:
    from sklearn.tree import DecisionTreeClassifier

    counts = np.bincount(labels)
    guessing_errors = len(labels) - counts.max()
    if guessing_errors < _LEAST_ERRORS or counts[counts > 0].mean() < _LEAST_ERRORS:
        return False
    tree = DecisionTreeClassifier(max_leaf_nodes=len(counts), random_state=0).fit(block, labels)
    return (tree.predict(block) != labels).sum() <= _MOST_ERRORS_LEFT * guessing_errors


def _copies_numbers(block: np.ndarray, targets: np.ndarray) -> bool:
    ranks = pd.DataFrame(np.c_[block[:, 0], targets]).corr("spearman").iloc[0, 1:]
    return bool((ranks.abs() > _LEAST_CORRELATION).any())


def _hashes(x: Tensor, y: Tensor) -> pd.Series:
    rows = torch.cat([x, y.reshape(len(y), -1 if len(y) else 1).to(x)], 1).numpy()
    return pd.Series([hash(row.tobytes()) for row in rows], dtype="int64")
