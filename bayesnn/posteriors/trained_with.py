"""The kind of likelihood that a posterior was trained with, and its form as a buffer."""

from typing import TypedDict

import torch
from torch import Tensor

from bayesnn.kernels.dispatch import takes_fast_path

CUSTOM = "custom likelihood"
# A state dict holds the position, so new names go at the end.
_NAMES = (
    CUSTOM,
    "unclear",
    "CategoricalLikelihood",
    "BernoulliLikelihood",
    "GaussianLikelihood",
    "HeteroscedasticGaussianLikelihood",
    "StudentTLikelihood",
    "PoissonLikelihood",
    "NegativeBinomialLikelihood",
    "ZeroInflatedLikelihood",
)


class TrainedWith(TypedDict):
    name: str
    class_dim: int


UNCLEAR = TrainedWith(name="unclear", class_dim=-1)


def encode(kind: TrainedWith | None, like: Tensor) -> Tensor:
    """The class_dim, and then the name as a one-hot vector. Before training it is all zeros.

    Tools that average weights average buffers too. So the vector has the weights' dtype, and any
    multiple of it means the same.
    """
    numbers = [0] * (1 + len(_NAMES))
    if kind is not None:
        name = kind["name"] if kind["name"] in _NAMES else CUSTOM
        numbers[0], numbers[1 + _NAMES.index(name)] = kind["class_dim"], 1
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=like.dtype, device=like.device)


def decode(numbers: Tensor) -> TrainedWith | None:
    is_readable = takes_fast_path(numbers.data) and not numbers.is_meta
    class_dim, *shares = numbers.tolist() if is_readable else [0]
    present = [(name, share) for name, share in zip(_NAMES, shares, strict=False) if share]
    if not present:
        return None
    (name, share), *others = present
    is_clear = not others and abs(class_dim / share) < 100
    return TrainedWith(name=name, class_dim=round(class_dim / share)) if is_clear else UNCLEAR


def merged(first: TrainedWith | None, second: TrainedWith | None) -> TrainedWith | None:
    """The kind of weights that have had both. If the two differ, it is unclear."""
    return UNCLEAR if first and second and first != second else first or second
