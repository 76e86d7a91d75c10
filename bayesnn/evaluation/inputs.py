"""Reading what the scores are given. Targets follow the rule in `likelihoods.targets`."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from bayesnn.devices import float64_device
from bayesnn.errors import InputError
from bayesnn.likelihoods import NumericPrediction
from bayesnn.likelihoods.targets import (
    matched_target,
    require_binary_targets,
    require_class_targets,
    require_real_targets,
)

Values = Tensor | ArrayLike


def as_array(name: str, values: Values) -> np.ndarray:
    """`values` in float64. What a masked array hides becomes NaN."""
    if isinstance(values, Tensor):
        return values.detach().cpu().double().numpy()
    try:
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype(np.float64), np.nan)
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a tensor or an array of numbers: {error}") from None


def as_scores(name: str, values: Values) -> np.ndarray:
    scores = as_array(name, values)
    if scores.ndim != 1 or not len(scores):
        raise _not_a_list(name, scores)
    if not np.isfinite(scores).all():
        raise InputError(f"{name} holds NaN or infinity; check the model's inputs and weights")
    return scores


def read_classes(
    probs: Values, labels: Values, ignore_index: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Check class probabilities and their labels, and drop those with an ignored label.

    Returns:
        The probabilities as (scored, classes), their labels as (scored,) or, if soft, in that same
        shape, and which of the given rows these are, as a mask of shape (examples, ...).
    """
    probs, labels = as_array("probs", probs), _as_tensor("labels", labels)
    if probs.ndim < 2 or not probs.size:
        raise InputError(
            f"probs must have shape (examples, ..., classes), got {probs.shape}; for one "
            "probability p per example, stack 1 - p and p"
        )
    is_soft = labels.shape == probs.shape
    if not is_soft:
        labels = _matched("labels", labels, probs.shape[:-1])
    require_class_targets(labels, torch.Size(probs.shape), ignore_index)
    scored = np.ones(probs.shape[:-1], bool) if is_soft else _scored(labels, ignore_index)
    probs, labels = probs[scored], labels.numpy()[scored]
    if np.isnan(probs).any():
        raise InputError("probs holds NaN; check the model's inputs and weights")
    if not ((probs >= 0).all() and np.allclose(probs.sum(1), 1, atol=1e-2)):
        raise InputError(
            "each row of probs must be probabilities that sum to 1; apply softmax, with the "
            "classes last"
        )
    return probs, labels if is_soft else labels.astype(int), scored


def read_outcomes(
    confidence: Values, correct: Values, ignore_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Check confidences and whether each was right, and drop those with an ignored outcome."""
    confidence = as_array("confidence", confidence)
    if confidence.ndim != 1 or not len(confidence):
        raise _not_a_list("confidence", confidence)
    correct = _matched("correct", _as_tensor("correct", correct), confidence.shape)
    require_binary_targets(correct, ignore_index)
    scored = _scored(correct, ignore_index)
    return as_scores("confidence", confidence[scored]), correct.numpy()[scored]


def read_targets(prediction: object, targets: Values) -> Tensor:
    """Check a regression's prediction. Return its targets in its shape, on the scoring device."""
    if not isinstance(prediction, NumericPrediction):
        raise InputError(
            f"prediction must be a RegressionPrediction, got {type(prediction).__name__}; for one "
            "mean and std, pass RegressionPrediction(mean[None], std[None])"
        )
    means, stds = prediction.means, prediction.noise
    sizes = zip(reversed(stds.shape), reversed(means.shape), strict=False)
    if not means.numel() or stds.ndim > means.ndim or any(a not in (1, b) for a, b in sizes):
        raise InputError(
            "means and noise_stds must both have shape (draws, examples, ...), and not be empty; "
            f"got {tuple(means.shape)} and {tuple(stds.shape)}"
        )
    # Any NaN reaches the extremes, and they need no copy of the draws.
    if not (means.amin().isfinite() & means.amax().isfinite() & prediction._has_valid_noise()):
        raise InputError(
            "the prediction's means must be finite, and its noise_stds positive and finite; check "
            "the model's inputs and weights"
        )
    if not isinstance(targets, Tensor):
        targets = _as_tensor("targets", targets)
    require_real_targets(targets)
    return _matched("targets", targets, means.shape[1:]).to(float64_device(means.device))


def _not_a_list(name: str, values: np.ndarray) -> InputError:
    fix = (
        "; for a map, take its scored pixels, as in values[labels != 255]"
        if values.ndim > 1
        else ""
    )
    return InputError(f"{name} must be one number per example, got shape {values.shape}{fix}")


def _as_tensor(name: str, values: Values) -> Tensor:
    return torch.from_numpy(as_array(name, values).copy())


def _matched(name: str, targets: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        return matched_target(targets, torch.Size(shape))
    except InputError:
        raise InputError(
            f"the predictions call for {name} of shape {tuple(shape)}, got {tuple(targets.shape)}; "
            "give one for each prediction, with any classes last"
        ) from None


def _scored(targets: Tensor, ignore_index: int) -> np.ndarray:
    scored = targets.numpy() != ignore_index
    if not scored.any():
        raise InputError(f"every target is ignore_index ({ignore_index}), so nothing can be scored")
    return scored
