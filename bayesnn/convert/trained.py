"""Telling trained weights from freshly initialised ones, by their values alone."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from bayesnn.convert.selection import EMBEDDINGS, Slot, slots, why_not_by_default
from bayesnn.posteriors import Posterior

# The part of a matrix that is tested, which bounds the time.
_MAX_ROWS, _MAX_COLUMNS = 256, 1024
_TRAINED_SCORE = 8.0  # In stds of the score of a random matrix.
# With fewer weights, a low score does not show that they are random.
_WEIGHTS_FOR_PROOF = 2**14


def matrices(model: nn.Module) -> Iterator[tuple[Slot, Tensor]]:
    """Each weight tensor of two or more dimensions, once. A posterior gives its mean."""
    seen = set()
    for slot in slots(model):
        weights = slot.value.mean if isinstance(slot.value, Posterior) else slot.value
        if weights.ndim > 1 and weights.is_floating_point() and weights not in seen:
            seen.add(weights)
            yield slot, weights


def is_layer(slot: Slot) -> bool:
    """Whether every example meets all of its weights, as it does not an embedding's."""
    return not isinstance(slot.module, EMBEDDINGS)


def trained_matrices(model: nn.Module, has_skill: bool = False) -> set[Tensor]:
    """The weights that have been trained, frozen or not.

    A small tensor may show nothing either way. It then counts as trained if a layer is, or if the
    caller has seen that the model `has_skill` on some data.
    """
    verdicts = {weights: _is_trained(slot, weights) for slot, weights in matrices(model)}
    # Word vectors or fixed positions say nothing of the layers that take them.
    layers = (w for slot, w in matrices(model) if is_layer(slot) and not why_not_by_default(slot))
    if_unclear = has_skill or any(verdicts[weights] for weights in layers)
    return {w for w, verdict in verdicts.items() if (if_unclear if verdict is None else verdict)}


def structure_score(weights: Tensor) -> float:
    """How far the rows' signs are correlated, in stds of what independent weights would give.

    Initialisers draw weights independently, or orthogonally, which scores lower still. Training
    adds products of activations and gradients, which many rows share. Signs make the score the
    same for any distribution, and for blocks with different scales.
    """
    matrix = weights.detach()
    matrix = (matrix.squeeze() if matrix.squeeze().ndim > 1 else matrix).flatten(1)
    matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
    steps = math.ceil(len(matrix) / _MAX_ROWS), math.ceil(matrix.shape[1] / _MAX_COLUMNS)
    matrix = matrix[:: steps[0], :: steps[1]].float().cpu()
    if len(matrix) < 2:
        return 0.0
    signs = (matrix - matrix.median()).sign()
    overlaps = (signs @ signs.T).triu(1).square() / signs.shape[1]
    pairs = math.comb(len(signs), 2)
    return (overlaps.sum().item() - pairs) / math.sqrt(2 * pairs)


def _is_trained(slot: Slot, weights: Tensor) -> bool | None:
    low, high = (value.item() for value in torch.aminmax(weights.detach().float()))
    if low == high:
        return False
    if structure_score(weights) > _TRAINED_SCORE:
        return True
    if why_not_by_default(slot) and weights.squeeze().ndim < 2:
        return None  # A class token or a layer's scale has no usual first size.
    is_torch_default = max(-low, high) <= 1.01 * weights[0].numel() ** -0.5
    bias = dict(slot.module.named_parameters(recurse=False)).get(
        slot.attribute.replace("weight", "bias")
    )
    bias = None if bias is weights else bias
    has_zero_bias = bias is not None and not bias.any()
    # An embedding starts large, so training may hardly show in it.
    is_large = weights.numel() >= _WEIGHTS_FOR_PROOF and is_layer(slot)
    return False if is_torch_default or has_zero_bias or is_large else None
