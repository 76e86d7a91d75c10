"""Photos at their own size, streamed from files or from an array through a backbone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from bayesnn.data.images import pixels as images
from bayesnn.data.images.backbones import Extractor
from bayesnn.data.images.scale import white_of_type
from bayesnn.errors import InputError

_THUMBNAIL_SIDE = 64


def features_of_files(
    extractor: Extractor, paths: Sequence[Path], white: int, progress: bool = False
) -> tuple[Tensor, list[Path]]:
    """The features of the files that can be read, and those files."""
    kept: list[Path] = []

    def read(path: Path) -> Image.Image:
        photo = read_photo(path, white, extractor.least_side)
        kept.append(path)
        return photo

    photos = (photo for _, photo in images.each_readable(paths, read, progress))
    return extractor.features(photos, len(paths)), kept


def features_of_array(
    extractor: Extractor, array: np.ndarray, white: int, progress: bool = False
) -> Tensor:
    bar = {"unit": "image", "leave": False, "delay": 1, "disable": not progress}
    photos = tqdm(array_photos(array, white), "Reading", len(array), **bar)
    return extractor.features(photos, len(array))


def read_photo(path: Path, white: int, least_side: int = _THUMBNAIL_SIDE) -> Image.Image:
    """Upright, in RGB and on white. A large JPEG is decoded at no less than `least_side`."""
    with images.opened(path) as image:
        # Preprocessing enlarges the short side to half of `least_side`, and crops only then.
        if max(image.size) / min(image.size) * (least_side / 2) ** 2 > images.MAX_PIXELS:
            raise InputError(f"{path} is too long and thin, at {image.size} pixels; crop it")
        image.draft(None, (least_side, least_side))
        upright = images.upright(image)
        if images.is_deep(upright):
            pixels = images.deep_pixels(upright, path)
            return next(array_photos(pixels[None], white_of_type(pixels.dtype) or white))
        if upright.has_transparency_data:
            paper = Image.new("RGBA", upright.size, "white")
            upright = Image.alpha_composite(paper, upright.convert("RGBA"))
        return upright.convert("RGB")


def array_photos(array: np.ndarray, white: int) -> Iterator[Image.Image]:
    shape = [3, *images.array_to_images(array[:1], white).shape[2:]]
    for chunk in images.array_chunks(array, shape, white):
        levels = chunk.clamp_(0, 1).mul_(255).round_().byte()
        yield from map(Image.fromarray, levels.permute(0, 2, 3, 1).contiguous().numpy())


def thumbnail(photo: Image.Image) -> Tensor:
    """Pixels from 0 to 1, in the shape (3, side, side)."""
    small = photo.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return torch.tensor(np.asarray(small)).permute(2, 0, 1) / 255
