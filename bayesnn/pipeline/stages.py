"""The fixed stages before and after a run's network."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn.sampling.calls import logits_of

_FEATURES_LENGTH = 16


class Standardize(nn.Module):
    """Scales pixels, and lays them out channels-last, in which a CPU pools three times as fast."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("std", torch.tensor(0.25))

    def fit(self, images: Tensor) -> None:
        # NumPy sums in one order, whatever the number of threads.
        pixels = images[:10_000].numpy()
        self.mean.fill_(float(pixels.mean()))
        self.std.fill_(float(pixels.std()) or 1)

    def forward(self, images: Tensor) -> Tensor:
        scaled = (images - self.mean) / self.std
        return scaled.movedim(-3, -1).clone(memory_format=torch.contiguous_format).movedim(-1, -3)


class FixedLength(nn.Module):
    """Gives every example's features one length, so that one prior suits any backbone."""

    def forward(self, features: Tensor) -> Tensor:
        return _FEATURES_LENGTH * F.normalize(features, dim=-1)


class PrincipalAxes(nn.Module):
    """Rotates features onto their principal axes, and keeps them all.

    Mean-field weights on those axes are correlated weights on the features. A zero-mean prior with
    one std is the same on any axes, so the KL is too.
    """

    axes: Tensor
    # The axes fit the training rows far better than new ones, so novelty reads the features here.
    shows_novelty = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.eye(width))

    def fit(self, features: Tensor) -> None:
        directions = F.normalize(features[:10_000].double())
        self.axes.copy_(torch.linalg.eigh(directions.T @ directions).eigenvectors)

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.axes


class HideWords(nn.Module):
    """Passes a table's rows on, and shows novelty only how many different words each one has.

    New words are usual in familiar text. Each would fill a bucket that no training row has used,
    and so make its row novel.
    """

    words: Tensor
    others: Tensor

    def __init__(self, words: list[int], num_inputs: int) -> None:
        super().__init__()
        others = sorted(set(range(num_inputs)) - set(words))
        self.register_buffer("words", torch.tensor(words), persistent=False)
        self.register_buffer("others", torch.tensor(others, dtype=torch.long), persistent=False)
        self.shown = _Shown()

    def forward(self, rows: Tensor) -> Tensor:
        count = (rows.index_select(-1, self.words) != 0).to(rows.dtype).sum(-1, keepdim=True)
        self.shown(torch.cat([rows.index_select(-1, self.others), (1 + count).log()], -1))
        return rows


class _Shown(nn.Identity):
    shows_novelty = True


class Offset(nn.Module):
    """Adds the logarithm of each count's mean, so that a new network starts at that mean."""

    log_means: Tensor

    def __init__(self, means: Tensor) -> None:
        super().__init__()
        self.register_buffer("log_means", means.float().clamp_min(1e-6).log(), persistent=False)

    def forward(self, output: object) -> Tensor:
        return logits_of(output) + self.log_means
