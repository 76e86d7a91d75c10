"""Which number stands for white, decided once for all the images of a run."""

import logging
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, PositiveInt

log = logging.getLogger(__name__)


class PixelScale(BaseModel):
    """The scale of the training images.

    Attributes:
        white: the value of white, for images whose type does not tell it.
        from_integers: whether the training images had a type of whole numbers.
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
    """The largest value of 1, 8 or 16 bits. Floats and other integers could be on any scale."""
    if dtype.kind == "u" and dtype.itemsize <= 2:
        return int(np.iinfo(dtype).max)
    return None if dtype.kind in "uif" else 1


def fit_pixel_scale(images: Iterable[np.ndarray]) -> PixelScale:
    by_type, found = _survey(images)
    if found is None:
        return PixelScale(white=by_type, from_integers=True)
    return PixelScale(white=found.white, from_integers=not found.has_floats)


def white_for(images: Iterable[np.ndarray], scale: PixelScale | None) -> int:
    """White for new images whose type does not tell it. The first release saved no scale."""
    by_type, found = _survey(images)
    if scale and by_type > 1 and scale.white not in (1, by_type):
        log.warning(
            "The pixels' type puts white at %d, and in training it was %d. If that is another "
            "scale than you mean, save them as floats.",
            by_type,
            scale.white,
        )
    if found is None or scale is None:
        return found.white if found else by_type
    # Fractions up to 1 cannot be on a scale of whole numbers.
    if scale.from_integers and found.has_fractions and 0 <= found.low <= found.high <= 1:
        return 1
    if found.white != scale.white:
        log.warning(
            "The pixels run from %g to %g, and are read with white at %d, as in training. Rescale "
            "them if they are on another scale.",
            found.low,
            found.high,
            scale.white,
        )
    return scale.white


def _survey(images: Iterable[np.ndarray]) -> tuple[int, _Range | None]:
    """The largest white that a type tells, and the range of the other images, if there are any."""
    by_type, found = 1, None
    for pixels in images:
        if white := white_of_type(pixels.dtype):
            by_type = max(by_type, white)
            continue
        found, is_float = found or _Range(), pixels.dtype.kind == "f"
        found = _Range(
            min(found.low, float(pixels.min())),
            max(found.high, float(pixels.max())),
            found.has_floats or is_float,
            found.has_fractions or (is_float and bool((pixels != pixels.round()).any())),
        )
    return by_type, found
