"""Which predictions a person should check, and which examples the report shows."""

from typing import Any

import numpy as np
import torch
from scipy.stats import hypergeom, mannwhitneyu
from torch import Tensor

from bayesnn.data.schema import Schema
from bayesnn.data.splits import Splits
from bayesnn.evaluation.intervals import rate_interval
from bayesnn.groups.ids import first_rows
from bayesnn.reports.amounts import amount
from bayesnn.reports.plots import Metrics

# Check the fewest that the model expects to hold this share of its mistakes, up to the next share.
_MISTAKES_CAUGHT, _MOST_CHECKED = 2 / 3, 0.3
_WIDEST_CHECKED = 0.1
_NUM_SHOWN = 10


def check_of_classes(confidence: np.ndarray, correct: np.ndarray, groups: np.ndarray) -> Metrics:
    """No label chooses the threshold, so the error that is left is a fair test of it."""
    ranked = np.sort(confidence)
    expected = np.cumsum(1 - ranked)
    count = np.searchsorted(expected, _MISTAKES_CAUGHT * expected[-1]) + 1
    threshold = ranked[min(count, int(_MOST_CHECKED * len(ranked)))]
    is_left, firsts = confidence >= threshold, first_rows(groups)
    left, wrong, kept = 1 - correct[is_left], 1 - correct[firsts], is_left[firsts]
    return {
        "threshold": threshold,
        "share": 1 - len(left) / len(correct),
        "error": left.mean(),
        "interval": rate_interval(left, groups[is_left]),
        "expected_error": 1 - confidence.mean(),
        # The chance that checking as many at random would leave no more mistakes.
        "p_value": hypergeom.cdf(wrong[kept].sum(), len(firsts), wrong.sum(), kept.sum()),
    }


def check_of_numbers(stds: Tensor, errors: Tensor, groups: np.ndarray) -> Metrics:
    """For one target."""
    threshold = stds.sort(descending=True).values[int(_WIDEST_CHECKED * len(stds))]
    is_left = stds <= threshold
    firsts = first_rows(groups)
    sizes = [errors[firsts][side[firsts]].abs() for side in (~is_left, is_left)]
    return {
        "p_value": mannwhitneyu(*sizes, alternative="greater").pvalue
        if all(map(len, sizes))
        else 1.0,
        "threshold": threshold.item(),
        "share": 1 - is_left.double().mean().item(),
        "rmse": errors[is_left].square().mean().sqrt().item(),
        "rmse_of_all": errors.square().mean().sqrt().item(),
    }


def examples_of_classes(
    splits: Splits, prediction: Any, confidence: Tensor, correct: Tensor, shows_data: bool
) -> Metrics:
    classes, guesses = splits.schema.classes, prediction.probs.argmax(1)
    scores = {"mistakes": confidence.masked_fill(correct, 0), "least_sure": 1 - confidence}
    if splits.schema.kind != "table":
        scores |= {key: getattr(prediction, key) for key in ("aleatoric", "epistemic")}

    def entry(i: int) -> Metrics:
        answers = {"prediction": classes[guesses[i]], "confidence": confidence[i].item()}
        return _described(splits, i, classes[splits.test[1][i]] if shows_data else None) | answers

    return {key: list(map(entry, _highest(score))) for key, score in scores.items()}


def examples_of_numbers(
    splits: Splits, means: Tensor, stds: Tensor, y: Tensor, shows_data: bool
) -> Metrics:
    """For one target. A confident mistake is one of many stds."""
    scores = {"mistakes": (y - means).abs() / stds, "least_sure": stds / stds.median()}

    def entry(i: int) -> Metrics:
        # A close prediction would give the target away, if it had all its digits.
        prediction = (
            amount(means[i].item(), 6, "")
            if shows_data
            else amount(float(f"{means[i]:.3g}"), 3, "")
        )
        label = amount(y[i].item(), 6, separator="") if shows_data else None
        return _described(splits, i, label) | {"prediction": prediction, "std": stds[i].item()}

    return {key: list(map(entry, _highest(score))) for key, score in scores.items()}


def _highest(score: Tensor) -> list[int]:
    return [i for i in score.argsort(descending=True)[:_NUM_SHOWN].tolist() if score[i] > 1e-6]


def _described(splits: Splits, index: int, label: str | None) -> Metrics:
    """Where the example is. Only with its `label` does it hold any of the user's data."""
    entry: Metrics = {"index": index}
    if splits.test_names:
        entry["name"] = splits.test_names[index]
    if label is not None:
        entry["label"] = label
    if label is not None and splits.schema.kind == "table":
        entry["cells"] = _cells(splits.schema, splits.test[0][index])
    return entry


def _cells(schema: Schema, row: Tensor) -> dict[str, str]:
    parts = torch.split(row.double(), [column.width for column in schema.features])
    return {c.name: c.shown(part.tolist()) for c, part in zip(schema.features, parts, strict=True)}
