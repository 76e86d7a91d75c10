"""Which predictions a person should check, and which examples the report shows."""

import math

import numpy as np
import torch
from scipy.stats import hypergeom, mannwhitneyu
from torch import Tensor

from bayesnn.data.schema import Schema
from bayesnn.data.splits import Splits
from bayesnn.evaluation.intervals import rate_interval
from bayesnn.groups.ids import first_rows
from bayesnn.likelihoods import ClassPrediction
from bayesnn.reports import Metrics
from bayesnn.reports.measures import amount

# Check the least confident examples, until the model expects them to hold this share of mistakes.
_MISTAKES_CAUGHT = 2 / 3
_MAX_SHARE_CHECKED = 0.3
_SHARE_CHECKED_BY_STD = 0.1
_NUM_SHOWN = 10
_ERROR_BANDS = 30, 10, 3  # In stds.


def rule_for_classes(confidence: np.ndarray, correct: np.ndarray, groups: np.ndarray) -> Metrics:
    """A threshold on confidence. No label sets it, so the remaining error is a fair test."""
    ranked = np.sort(confidence)
    expected = np.cumsum(1 - ranked)
    count = np.searchsorted(expected, _MISTAKES_CAUGHT * expected[-1]) + 1
    threshold = ranked[min(count, int(_MAX_SHARE_CHECKED * len(ranked)))]
    is_unchecked, independent = confidence >= threshold, first_rows(groups)
    errors_left, wrong, kept = (
        1 - correct[is_unchecked],
        1 - correct[independent],
        is_unchecked[independent],
    )
    return {
        "threshold": threshold,
        "share": 1 - len(errors_left) / len(correct),
        "error": errors_left.mean(),
        "interval": rate_interval(errors_left, groups[is_unchecked]),
        "error_of_all": 1 - correct.mean(),
        "expected_error": 1 - confidence.mean(),
        # The chance that checking as many at random would leave no more mistakes.
        "p_value": hypergeom.cdf(wrong[kept].sum(), len(independent), wrong.sum(), kept.sum()),
    }


def rule_for_numbers(stds: Tensor, errors: Tensor, groups: np.ndarray) -> Metrics:
    """A threshold on the std of one target, and the error among the rows below it."""
    threshold = stds.sort(descending=True).values[int(_SHARE_CHECKED_BY_STD * len(stds))]
    is_unchecked = stds <= threshold
    independent = first_rows(groups)
    sizes = [errors[independent][side[independent]].abs() for side in (~is_unchecked, is_unchecked)]
    p_value = mannwhitneyu(*sizes, alternative="greater").pvalue if all(map(len, sizes)) else 1.0
    return {
        "p_value": p_value,
        "threshold": threshold.item(),
        "std": threshold.item(),
        "share": 1 - is_unchecked.double().mean().item(),
        "rmse": errors[is_unchecked].square().mean().sqrt().item(),
        "rmse_of_all": errors.square().mean().sqrt().item(),
    }


def galleries_for_classes(
    splits: Splits,
    prediction: ClassPrediction,
    confidence: Tensor,
    correct: Tensor,
    shows_data: bool,
) -> Metrics:
    classes, guesses = splits.schema.classes, prediction.probs.argmax(1)
    scores = {"mistakes": confidence.masked_fill(correct, 0), "least_sure": 1 - confidence}
    if splits.schema.kind != "table":
        scores |= {key: getattr(prediction, key) for key in ("aleatoric", "epistemic")}

    def entry(i: int) -> Metrics:
        answers = {"prediction": classes[guesses[i]], "confidence": confidence[i].item()}
        return (
            _gallery_entry(splits, i, classes[splits.test[1][i]] if shows_data else None) | answers
        )

    return {key: list(map(entry, _top_indices(score))) for key, score in scores.items()}


def galleries_for_numbers(
    splits: Splits, means: Tensor, stds: Tensor, y: Tensor, shows_data: bool
) -> Metrics:
    """For one target. A confident mistake is an error of many stds."""
    sizes = {"mistakes": (y - means).abs() / stds, "least_sure": stds / stds.median()}
    scores = {key: size.nan_to_num() for key, size in sizes.items()}  # A std may be 0.

    def entry(i: int) -> Metrics:
        # A close prediction would give the target away, if it had all its digits.
        mean = means[i].item()
        prediction = amount(mean, 6, "") if shows_data else amount(float(f"{mean:.3g}"), 3, "")
        label = _as_typed(splits.schema, splits.test[1][i, 0].item()) if shows_data else None
        return _gallery_entry(splits, i, label) | {"prediction": prediction, "std": stds[i].item()}

    galleries = {key: list(map(entry, _top_indices(score))) for key, score in scores.items()}
    for mistake in galleries["mistakes"]:
        i = mistake["index"]
        mistake["error"] = _error_text((means[i] - y[i]).item(), stds[i].item(), shows_data)
    return galleries


def _error_text(error: float, std: float, shows_data: bool) -> str:
    """Beside the prediction, an exact error would give the target away."""
    side = "too high" if error > 0 else "too low"
    if shows_data:
        return f"{amount(abs(error))} {side}"
    band = next((band for band in _ERROR_BANDS if abs(error) > band * std), None)
    return f"over {band} stds {side}" if band else f"up to {_ERROR_BANDS[-1]} stds {side}"


def _as_typed(schema: Schema, standardised: float) -> str:
    """The first target's value, without the digits that come from its rounding to float32."""
    target = schema.targets[0]
    offset = standardised * target.std
    noise = torch.finfo(torch.float32).eps * max(abs(offset), 1e-6 * target.std)
    return f"{round(target.mean + offset, -math.ceil(math.log10(noise))) + 0.0:.12g}"


def _top_indices(score: Tensor) -> list[int]:
    return [i for i in score.argsort(descending=True)[:_NUM_SHOWN].tolist() if score[i] > 1e-6]


def _gallery_entry(splits: Splits, index: int, label: str | None) -> Metrics:
    """The example's position and name. It holds the user's data only if `label` is given."""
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
