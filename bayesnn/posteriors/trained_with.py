"""The kind of likelihood that a posterior was trained with, and its form as a buffer."""

from typing import TypedDict

import torch
from torch import Tensor

from bayesnn.kernels.dispatch import takes_fast_path

OWN = "custom likelihood"
# A state dict holds the position, so new names go at the end.
_NAMES = (
    OWN,
    "unclear",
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


UNCLEAR = TrainedWith(name="unclear", class_dim=-1)


def encoded(kind: TrainedWith | None, like: Tensor) -> Tensor:
    """(1, the name's position, class_dim), or zeros before training.

    Weights get averaged with their buffers, so it is in their dtype, and its first number shows
    what it was multiplied by.
    """
    numbers = [0, 0, 0]
    if kind is not None:
        name = kind["name"] if kind["name"] in _NAMES else OWN
        numbers = [1, _NAMES.index(name), kind["class_dim"]]
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=like.dtype, device=like.device)


def decoded(numbers: Tensor) -> TrainedWith | None:
    scale, *scaled = (
        numbers.tolist() if takes_fast_path(numbers.data) and not numbers.is_meta else [0]
    )
    if not scale:
        return None
    position, class_dim = (number / scale for number in scaled)
    names = (name for index, name in enumerate(_NAMES) if abs(position - index) < 0.1)
    name = next(names, None) if abs(class_dim) < 100 else None
    return UNCLEAR if name is None else TrainedWith(name=name, class_dim=round(class_dim))


def merged(first: TrainedWith | None, second: TrainedWith | None) -> TrainedWith | None:
    """If they differ, only the user knows which one the weights will end up with."""
    return UNCLEAR if first and second and first != second else first or second
