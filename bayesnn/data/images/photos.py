"""Image files, read with Pillow: as pixels of one shape, or at full size through a backbone."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor
from tqdm.auto import tqdm

from bayesnn.data.images.backbones import Extractor
from bayesnn.data.images.pixels import (
    array_chunks,
    array_to_images,
    conform,
    fit_pixel_scale,
    white_of_type,
)
from bayesnn.data.source import files_under, is_image
from bayesnn.errors import InputError

log = logging.getLogger(__name__)


MAX_PIXELS = 80_000_000
DEFAULT_SIZE, MAX_NATIVE_SIZE = 32, 64
_THUMBNAIL_SIDE = 64
# The transpose that undoes each EXIF orientation.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

T = TypeVar("T")


def image_paths(source: Path) -> list[Path]:
    """An image file, or those anywhere under a folder, sorted by path."""
    if source.is_file():
        return [source]
    visible = files_under(source)
    images = list(filter(is_image, visible))
    if others := [path for path in visible if not is_image(path)]:
        log.warning(
            "Skipped %d file(s), such as %s, that are not images in a format such as JPEG or PNG.",
            len(others),
            others[0],
        )
    return images


def each_readable(
    paths: Sequence[Path], read: Callable[[Path], T], progress: bool = False
) -> Iterator[tuple[Path, T]]:
    """Yield each path with `read(path)`. A file that fails is skipped, unless they all do."""
    skipped = 0
    for path in tqdm(paths, "Reading", unit="image", leave=False, delay=1, disable=not progress):
        try:
            content = read(path)
        except InputError as error:
            if (skipped := skipped + 1) == len(paths):
                raise
            with tqdm.external_write_mode(sys.stderr):
                log.warning("Skipped a file: %s.", error)
            continue
        yield path, content


def readable(paths: Sequence[Path], progress: bool = False) -> list[Path]:
    return [path for path, _ in each_readable(paths, lambda path: _decode(path, (1, 1)), progress)]


def common_shape(paths: Sequence[Path], size: int | None) -> list[int]:
    """The shape to read these files at: grey if they all are, and of their `fitted_size`."""
    sizes: set[tuple[int, ...]] = set()
    is_grey = True
    for path in paths:
        with suppress(InputError), _opened(path) as image:
            # Rotating an image decodes it, which a large one is spared: it is made square anyway.
            is_small = max(image.size) <= MAX_NATIVE_SIZE
            sizes.add((_upright(image) if is_small else image).size[::-1])
            is_grey &= Image.getmodebase(image.mode) == "L"
    return [1 if is_grey else 3, *fitted_size(sizes, size)]


def fitted_size(sizes: set[tuple[int, ...]], wanted: int | None) -> tuple[int, ...]:
    """Small images of one size keep it, unless a side is `wanted`. Others become squares."""
    first = next(iter(sizes), ())
    if wanted is None and len(sizes) == 1 and max(first) <= MAX_NATIVE_SIZE:
        return first
    return (wanted or DEFAULT_SIZE,) * 2


def stored_values(paths: Sequence[Path]) -> Iterator[np.ndarray]:
    """Each readable file's pixels, to judge their scale. An 8-bit file gives an empty array."""
    for path in paths:
        with suppress(InputError), _opened(path) as image:
            yield _deep_pixels(image, path)


def read_images(paths: Sequence[Path], shape: Sequence[int], white: int | None = None) -> Tensor:
    """Pixels from 0 to 1, in `shape`. Transparent areas become white.

    `white` applies to files whose dtype does not tell it. By default it is judged from them all.
    """
    white = white or fit_pixel_scale(stored_values(paths)).white
    images = torch.empty(len(paths), *shape)
    for index, path in enumerate(paths):
        pixels = _decode(path, (shape[2], shape[1]))
        file_white = white_of_type(pixels.dtype) or white
        scaled = array_to_images(pixels[None], file_white, channels_last=True)
        images[index] = conform(scaled, shape)[0]
    return images


def features_of_files(
    extractor: Extractor, paths: Sequence[Path], white: int, progress: bool = False
) -> tuple[Tensor, list[Path]]:
    """The features of the files that can be read, and those files."""
    kept: list[Path] = []

    def read(path: Path) -> Image.Image:
        photo = read_photo(path, white, extractor.least_side)
        kept.append(path)
        return photo

    photos = (photo for _, photo in each_readable(paths, read, progress))
    return extractor.features(photos, len(paths)), kept


def features_of_array(
    extractor: Extractor, array: np.ndarray, white: int, progress: bool = False
) -> Tensor:
    bar = {"unit": "image", "leave": False, "delay": 1, "disable": not progress}
    photos = tqdm(array_photos(array, white), "Reading", len(array), **bar)
    return extractor.features(photos, len(array))


def read_photo(path: Path, white: int, least_side: int = _THUMBNAIL_SIDE) -> Image.Image:
    """The photo in RGB, upright and on white. A large JPEG is decoded at `least_side` or more."""
    with _opened(path) as image:
        # Preprocessing enlarges the short side to half of `least_side`, and crops only then.
        if max(image.size) / min(image.size) * (least_side / 2) ** 2 > MAX_PIXELS:
            raise InputError(f"{path} is too long and thin, at {image.size} pixels; crop it")
        image.draft(None, (least_side, least_side))
        photo = _upright(image)
        if _is_deep(photo):
            pixels = _deep_pixels(photo, path)
            return next(array_photos(pixels[None], white_of_type(pixels.dtype) or white))
        if photo.has_transparency_data:
            paper = Image.new("RGBA", photo.size, "white")
            photo = Image.alpha_composite(paper, photo.convert("RGBA"))
        return photo.convert("RGB")


def array_photos(array: np.ndarray, white: int) -> Iterator[Image.Image]:
    """An array's images as RGB photos."""
    shape = [3, *array_to_images(array[:1], white).shape[2:]]
    for chunk in array_chunks(array, shape, white):
        levels = chunk.clamp_(0, 1).mul_(255).round_().byte()
        yield from map(Image.fromarray, levels.permute(0, 2, 3, 1).contiguous().numpy())


def thumbnail(photo: Image.Image) -> Tensor:
    """Pixels from 0 to 1, in the shape (3, side, side)."""
    small = photo.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return torch.tensor(np.asarray(small)).permute(2, 0, 1) / 255


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image. Any failure inside the block becomes an error that names the file."""
    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels; scale it down")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            # Given a path, Pillow maps a grey TIFF into memory, and scrambles a rotated one.
            with path.open("rb") as file, Image.open(file) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a readable image; replace or remove it") from None
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise every kind.
        raise InputError(
            f"{path} is not a readable image ({error}); replace or remove it"
        ) from None


def _decode(path: Path, size: tuple[int, int]) -> np.ndarray:
    """RGBA pixels at `size`; or, for an image of over 8 bits, its pixels as they are stored."""
    with _opened(path) as stored:
        image = _upright(stored)
        if _is_deep(image):
            return _deep_pixels(image, path)
        return np.asarray(image.convert("RGBA").resize(size, Image.Resampling.BILINEAR))


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. `ImageOps.exif_transpose` also rewrites tags, which can fail."""
    image.load()  # This rotates a TIFF, and drops its tag.
    transpose = _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def _is_deep(image: Image.Image) -> bool:
    """Whether its pixels have more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def _deep_pixels(image: Image.Image, path: Path) -> np.ndarray:
    pixels = np.asarray(image) if _is_deep(image) else np.empty(0, np.uint8)
    if not np.isfinite(pixels).all():
        raise InputError(f"{path} has pixels that are NaN or infinite; replace or remove it")
    return pixels
