"""Arrays of pixels, of any scale, layout and colour mode, as tensors from 0 to 1 of one shape."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from bayesnn.errors import InputError

log = logging.getLogger(__name__)

_IMAGES_AT_ONCE, _VALUES_AT_ONCE = 512, 2**24
_LUMA = (0.299, 0.587, 0.114)


class PixelScale(BaseModel):
    """The scale of the training images.

    Attributes:
        white: the value of white, for images whose dtype does not tell it.
        from_integers: whether the training images had an integer dtype.
    """

    white: PositiveInt
    from_integers: bool


class _Range(NamedTuple):
    low: float = math.inf
    high: float = -math.inf
    has_floats: bool = False
    has_fractions: bool = False

    @property
    def white(self) -> int:
        return 1 if self.low < 0 or self.high < 2 else 255 if self.high < 256 else 65535


def white_of_type(dtype: np.dtype) -> int | None:
    """The value of white for 1, 8 or 16 bits. Floats and other integers could be on any scale."""
    if dtype.kind == "u" and dtype.itemsize <= 2:
        return int(np.iinfo(dtype).max)
    return None if dtype.kind in "uif" else 1


def fit_pixel_scale(images: Iterable[np.ndarray]) -> PixelScale:
    """Decide once, for all the training images, which value is white."""
    typed_white, untyped = _survey(images)
    if untyped is None:
        return PixelScale(white=typed_white, from_integers=True)
    return PixelScale(white=untyped.white, from_integers=not untyped.has_floats)


def white_for(images: Iterable[np.ndarray], scale: PixelScale | None) -> int:
    """The value of white for new images whose dtype does not tell it.

    With no stored `scale`, it is judged from the images themselves.
    """
    typed_white, untyped = _survey(images)
    if scale and typed_white > 1 and scale.white not in (1, typed_white):
        log.warning(
            "The pixels' type puts white at %d, and in training it was %d. If that is another "
            "scale than you mean, save them as floats.",
            typed_white,
            scale.white,
        )
    if untyped is None or scale is None:
        return untyped.white if untyped else typed_white
    # Fractions up to 1 cannot be on a scale of whole numbers.
    if scale.from_integers and untyped.has_fractions and 0 <= untyped.low <= untyped.high <= 1:
        return 1
    if untyped.white != scale.white:
        log.warning(
            "The pixels run from %g to %g, and are read with white at %d, as in training. Rescale "
            "them if they are on another scale.",
            untyped.low,
            untyped.high,
            scale.white,
        )
    return scale.white


def _survey(images: Iterable[np.ndarray]) -> tuple[int, _Range | None]:
    """The largest white that a dtype implies, and the range of any other images."""
    typed_white, untyped = 1, None
    for pixels in images:
        if white := white_of_type(pixels.dtype):
            typed_white = max(typed_white, white)
            continue
        untyped, is_float = untyped or _Range(), pixels.dtype.kind == "f"
        untyped = _Range(
            min(untyped.low, float(pixels.min())),
            max(untyped.high, float(pixels.max())),
            untyped.has_floats or is_float,
            untyped.has_fractions or (is_float and bool((pixels != pixels.round()).any())),
        )
    return typed_white, untyped


def array_to_images(array: np.ndarray, white: int, *, channels_last: bool = False) -> Tensor:
    """(n, channels, height, width) from grey, channels-first or channels-last images."""
    if array.ndim not in (3, 4) or array.dtype.kind not in "buif" or not np.isfinite(array).all():
        raise InputError(
            f"expected images as finite numbers in 3 or 4 dimensions, got {array.dtype} of "
            f"shape {array.shape}"
        )
    images = torch.from_numpy(array.astype(np.float32)).div_(white)
    if images.ndim == 3:
        return images.unsqueeze(1)
    if channels_last or (images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3, 4)):
        return images.permute(0, 3, 1, 2)
    return images


def conform(images: Tensor, shape: Sequence[int]) -> Tensor:
    """Change the colour mode and the size to those of `shape`."""
    channels = shape[0]
    if images.shape[1] == 4 and channels != 4:
        images = images[:, :3] * images[:, 3:] + (1 - images[:, 3:])
    if images.shape[1] == 3 and channels == 1:
        images = (images * images.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    if images.shape[1] not in (1, channels):
        raise InputError(f"the images have {images.shape[1]} channels; the model takes {channels}")
    if list(images.shape[2:]) != list(shape[1:]):
        images = F.interpolate(images, tuple(shape[1:]), mode="bilinear", antialias=True)
    return images.expand(-1, channels, -1, -1).contiguous()


def array_chunks(array: np.ndarray, shape: Sequence[int], white: int) -> Iterator[Tensor]:
    """Convert an array's images to `shape`, a few at a time."""
    size = images_at_once(shape, array.shape[1:])
    for start in range(0, len(array), size):
        yield conform(array_to_images(array[start : start + size], white), shape)


def images_at_once(*shapes: Sequence[int]) -> int:
    return max(1, min(_IMAGES_AT_ONCE, _VALUES_AT_ONCE // max(map(math.prod, shapes))))
