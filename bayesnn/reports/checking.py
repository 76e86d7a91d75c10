"""Which predictions a person should check, and which examples the report shows."""

from typing import Any

import numpy as np
import torch
from scipy.stats import hypergeom, mannwhitneyu
from torch import Tensor

from bayesnn.data.schema import Schema
from bayesnn.evaluation.intervals import rate_interval
from bayesnn.pipeline.splits import Splits
from bayesnn.reports.amounts import amount
from bayesnn.reports.plots import Metrics

# Check the fewest that the model expects to hold this share of its mistakes, up to the next share.
_MISTAKES_CAUGHT, _MOST_CHECKED = 2 / 3, 0.3
_WIDEST_CHECKED = 0.1
_NUM_SHOWN = 10


def check_of_classes(confidence: np.ndarray, correct: np.ndarray) -> Metrics:
    """No label chooses the threshold, so the error that is left is a fair test of it."""
    ranked = np.sort(confidence)
    expected = np.cumsum(1 - ranked)
    count = np.searchsorted(expected, _MISTAKES_CAUGHT * expected[-1]) + 1
    threshold = ranked[min(count, int(_MOST_CHECKED * len(ranked)))]
    left = 1 - correct[confidence >= threshold]
    return {
        "threshold": threshold,
        "share": 1 - len(left) / len(correct),
        "error": left.mean(),
        "interval": rate_interval(left),
        "expected_error": 1 - confidence.mean(),
        # The chance that checking as many at random would leave no more mistakes.
        "p_value": hypergeom.cdf(left.sum(), len(correct), (1 - correct).sum(), len(left)),
    }


def check_of_numbers(stds: Tensor, errors: Tensor) -> Metrics:
    """For one target."""
    threshold = stds.sort(descending=True).values[int(_WIDEST_CHECKED * len(stds))]
    is_left = stds <= threshold
    sizes = errors[~is_left].abs(), errors[is_left].abs()
    return {
        "p_value": mannwhitneyu(*sizes, alternative="greater").pvalue if len(sizes[0]) else 1.0,
        "threshold": threshold.item(),
        "share": 1 - is_left.double().mean().item(),
        "rmse": errors[is_left].square().mean().sqrt().item(),
        "rmse_of_all": errors.square().mean().sqrt().item(),
    }


def examples_of_classes(
    splits: Splits, prediction: Any, confidence: Tensor, correct: Tensor
) -> Metrics:
    classes, guesses = splits.schema.classes, prediction.probs.argmax(1)
    scores = {"mistakes": confidence.masked_fill(correct, 0), "least_sure": 1 - confidence}
    if splits.schema.kind != "table":
        scores |= {key: getattr(prediction, key) for key in ("aleatoric", "epistemic")}

    def entry(i: int) -> Metrics:
        answers = {"label": classes[splits.test[1][i]], "prediction": classes[guesses[i]]}
        return _described(splits, i) | answers | {"confidence": confidence[i].item()}

    return {key: list(map(entry, _highest(score))) for key, score in scores.items()}


def examples_of_numbers(splits: Splits, means: Tensor, stds: Tensor, y: Tensor) -> Metrics:
    """For one target. A confident mistake is one of many stds."""
    scores = {"mistakes": (y - means).abs() / stds, "least_sure": stds / stds.median()}

    def entry(i: int) -> Metrics:
        label, prediction = (amount(own[i].item(), 6, separator="") for own in (y, means))
        answers = {"label": label, "prediction": prediction}
        return _described(splits, i) | answers | {"std": stds[i].item()}

    return {key: list(map(entry, _highest(score))) for key, score in scores.items()}


def _highest(score: Tensor) -> list[int]:
    return [i for i in score.argsort(descending=True)[:_NUM_SHOWN].tolist() if score[i] > 1e-6]


def _described(splits: Splits, index: int) -> Metrics:
    found: Metrics = {"index": index}
    if splits.test_names:
        found["name"] = splits.test_names[index]
    if splits.schema.kind == "table":
        found["cells"] = _cells(splits.schema, splits.test[0][index])
    return found


def _cells(schema: Schema, row: Tensor) -> dict[str, str]:
    parts = torch.split(row.double(), [column.width for column in schema.features])
    return {c.name: c.shown(part.tolist()) for c, part in zip(schema.features, parts, strict=True)}
