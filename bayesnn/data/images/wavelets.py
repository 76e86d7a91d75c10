"""Fixed features of handwriting, with nothing fitted.

Runs and certificates depend on these exact features. Give any others a new name.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

if TYPE_CHECKING:
    from PIL import Image

# This design was tuned on MNIST's training set, so a certificate there pays for this many priors.
NUM_DESIGNS = 10**8
_SIDE, _INK_STD = 28, 0.4  # The std is in units of half the side.
_ANGLES, _WAVELET_STD, _RADIANS_PER_STD, _RADIUS = 8, 1.3, 1.5, 5
_CELLS, _CELL_SIDE, _POWER = 5, 4.8, 0.33


class Wavelets(nn.Module):
    """Straightens a light glyph on a dark ground, and pools its rectified Morlet responses."""

    filters: Tensor
    pooling: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filters", _morlets().float())
        centres = (_SIDE - 1) / 2 + _CELL_SIDE * (torch.arange(_CELLS) - _CELLS // 2)
        distances = (torch.arange(_SIDE) - centres[:, None]) / (_CELL_SIDE / 2)
        self.register_buffer("pooling", (-distances.square() / 2).softmax(1).float())

    def prepare(self, photo: "Image.Image") -> Tensor:
        from PIL import Image

        grey = photo.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.asarray(grey, np.float32)[None] / 255)

    def forward(self, images: Tensor) -> Tensor:
        responses = F.conv2d(straightened(images), self.filters, padding=_RADIUS)
        signed = torch.cat([responses.relu(), (-responses).relu()], 1)
        cells = (self.pooling @ signed @ self.pooling.T).pow(_POWER)
        return (cells - cells.mean(1, keepdim=True)).flatten(1)


def straightened(images: Tensor) -> Tensor:
    """Each image with its ink centred, upright, of one height, and halfway to one width."""
    ink = images[:, 0] + 1e-9  # A blank image has moments too.
    ink = ink / ink.sum((1, 2), keepdim=True)
    places = (2 * torch.arange(_SIDE).to(images) + 1) / _SIDE - 1

    def mean(values: Tensor) -> Tensor:
        return (ink * values).sum((1, 2), keepdim=True)

    x_mean, y_mean = mean(places), mean(places[:, None])
    x, y = places - x_mean, places[:, None] - y_mean
    slant = mean(x * y) / mean(y * y)
    height = mean(y * y).sqrt() / _INK_STD
    width = (height * mean((x - slant * y).square()).sqrt() / _INK_STD).sqrt()
    rows = width, slant * height, x_mean, torch.zeros_like(width), height, y_mean
    grid = F.affine_grid(torch.cat(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def _morlets() -> Tensor:
    """An even and an odd filter at each angle, each with a sum of zero."""
    y, x = torch.meshgrid(*[torch.arange(-_RADIUS, _RADIUS + 1) / _WAVELET_STD] * 2, indexing="ij")
    angles = torch.arange(_ANGLES).view(-1, 1, 1) * math.pi / _ANGLES
    across, along = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    window = (-(across.square() + (along / 2).square()) / 2).exp()
    window = window / window.sum((1, 2), keepdim=True)
    waves = torch.stack([(_RADIANS_PER_STD * across).cos(), (_RADIANS_PER_STD * across).sin()])
    return (window * (waves - (window * waves).sum((2, 3), keepdim=True))).flatten(0, 1)[:, None]
