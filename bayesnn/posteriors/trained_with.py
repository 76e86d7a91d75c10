"""The kind of likelihood that a posterior was trained with, and its form in a state dict."""

from typing import TypedDict

import torch
from torch import Tensor

OWN, UNCLEAR = "likelihood of your own", "different likelihood than the state dict that it loaded"
# A state dict holds the position, so new names go at the end.
_NAMES = (
    OWN,
    UNCLEAR,
    "CategoricalLikelihood",
    "BernoulliLikelihood",
    "GaussianLikelihood",
    "HeteroscedasticGaussianLikelihood",
    "StudentTLikelihood",
    "PoissonLikelihood",
    "NegativeBinomialLikelihood",
)


class TrainedWith(TypedDict):
    name: str
    class_dim: int


def as_tensor(kind: TrainedWith | None, like: Tensor) -> Tensor:
    """(1, the name's position, class_dim), or zeros before training.

    State dicts get averaged, so it is always there, in the weights' dtype, and its first number
    shows what it was multiplied by.
    """
    return torch.tensor(_numbers(kind), dtype=like.dtype, device=like.device)


def after_loading(kind: TrainedWith | None, saved: Tensor) -> TrainedWith | None:
    """If the two differ, only the user knows whether training will go on with the first."""
    scale, *scaled = [0] if saved.is_meta else saved.tolist()
    if not scale:
        return kind
    index, class_dim = (round(number / scale) for number in scaled)
    is_known = 0 <= index < len(_NAMES) and abs(scaled[0] / scale - index) < 0.1
    if not is_known or (kind is not None and _numbers(kind) != [1, index, class_dim]):
        return TrainedWith(name=UNCLEAR, class_dim=-1)
    return TrainedWith(name=_NAMES[index], class_dim=class_dim)


def _numbers(kind: TrainedWith | None) -> list[int]:
    if kind is None:
        return [0, 0, 0]
    return [1, _NAMES.index(kind["name"] if kind["name"] in _NAMES else OWN), kind["class_dim"]]
