"""Augmentations and corruptions of whole batches of images, on their device."""

import math

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

_OVERLAID = 16


def random_affine(images: Tensor, strength: float = 1.0) -> Tensor:
    """At strength 1, each image gets up to 12° of rotation, 10% of zoom and shear, 7% of shift."""
    uniform = 2 * torch.rand(5, len(images), device=images.device) - 1
    angle, zoom, shear, dx, dy = strength * uniform
    angle, zoom = angle * math.radians(12), 1 + zoom / 10
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    return _warp(images, torch.stack([cos, shear / 10 - sin, dx / 7, sin, cos, dy / 7], dim=1))


def overlay(images: Tensor, share: float) -> Tensor:
    """Blend `share` of the images with others of the batch, at a random brightness.

    A blend keeps its label, although many labels now fit it equally. This teaches a network to be
    uncertain about clutter, without any out-of-distribution data.
    """
    count = len(images)
    stack = sum(images.roll(shift, 0) for shift in range(_OVERLAID)) / _OVERLAID
    chance, gain = torch.rand(2, count, 1, 1, 1, device=images.device)
    return torch.where(chance < share, (stack * (1 + 3 * gain)).clamp(max=1), images)


def augment(images: Tensor, strength: float, overlay_share: float) -> Tensor:
    images = random_affine(images, strength) if strength else images
    return overlay(images, overlay_share) if overlay_share else images


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Anticlockwise, about the centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    aspect = images.shape[-2] / images.shape[-1]
    matrix = images.new_tensor([cos, -sin * aspect, 0, sin / aspect, cos, 0])
    return _warp(images, matrix.expand(len(images), 6))


def add_noise(images: Tensor, std: float) -> Tensor:
    return (images + std * torch.randn_like(images)).clamp(0, 1)


def _warp(images: Tensor, matrices: Tensor) -> Tensor:
    grid = F.affine_grid(matrices.reshape(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)
