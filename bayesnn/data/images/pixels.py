"""Image files and arrays, of any size and colour mode, as tensors of one shape."""

import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor
from tqdm.auto import tqdm

from bayesnn.data.images.scale import fit_pixel_scale, white_of_type
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

SUFFIXES = tuple(".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .avif .pgm .ppm".split())  # noqa: SIM905
MAX_PIXELS = 80_000_000
DEFAULT_SIZE, MAX_NATIVE_SIZE = 32, 64
_IMAGES_AT_ONCE, _VALUES_AT_ONCE = 512, 2**24
_LUMA = (0.299, 0.587, 0.114)
# What undoes each EXIF orientation.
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
        note = (
            "Skipped %d file(s), such as %s, that are not images in a format such as JPEG or PNG."
        )
        log.warning(note, len(others), others[0])
    return images


def files_under(folder: Path) -> list[Path]:
    """Sorted, without hidden files, and without the figures of any run that is kept there."""
    return [
        path
        for entry in sorted(folder.iterdir())
        if not entry.name.startswith((".", "__MACOSX")) and not (entry / "run.json").is_file()
        for path in (files_under(entry) if entry.is_dir() else [entry])
    ]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def each_readable(
    paths: Sequence[Path], read: Callable[[Path], T], progress: bool = False
) -> Iterator[tuple[Path, T]]:
    """Each file with what `read` makes of it. One that fails is skipped, unless all do."""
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
    """Grey if every readable image is. Small ones of one size keep it, unless `size` is given."""
    sizes: set[tuple[int, ...]] = set()
    is_grey = True
    for path in paths:
        with suppress(InputError), opened(path) as image:
            # Turning an image decodes it, and a large one is made square anyway.
            is_small = max(image.size) <= MAX_NATIVE_SIZE
            sizes.add((upright(image) if is_small else image).size[::-1])
            is_grey &= Image.getmodebase(image.mode) == "L"
    return [1 if is_grey else 3, *fitted_size(sizes, size)]


def fitted_size(sizes: set[tuple[int, ...]], wanted: int | None) -> tuple[int, ...]:
    first = next(iter(sizes), ())
    if wanted is None and len(sizes) == 1 and max(first) <= MAX_NATIVE_SIZE:
        return first
    return (wanted or DEFAULT_SIZE,) * 2


def stored_values(paths: Sequence[Path]) -> Iterator[np.ndarray]:
    """Each readable file's pixels, to judge their scale. An 8-bit one gives only its type."""
    for path in paths:
        with suppress(InputError), opened(path) as image:
            yield deep_pixels(image, path)


def deep_pixels(image: Image.Image, path: Path) -> np.ndarray:
    pixels = np.asarray(image) if is_deep(image) else np.empty(0, np.uint8)
    if not np.isfinite(pixels).all():
        raise InputError(f"{path} has pixels that are NaN or infinite; replace or remove it")
    return pixels


def read_images(paths: Sequence[Path], shape: Sequence[int], white: int | None = None) -> Tensor:
    """Pixels from 0 to 1. What is transparent becomes white.

    `white` serves the files whose type does not tell it. By default it is judged from them all.
    """
    white = white or fit_pixel_scale(stored_values(paths)).white
    images = torch.empty(len(paths), *shape)
    for index, path in enumerate(paths):
        pixels = _decode(path, (shape[2], shape[1]))
        own_white = white_of_type(pixels.dtype) or white
        scaled = array_to_images(pixels[None], own_white, channels_last=True)
        images[index] = conform(scaled, shape)[0]
    return images


def _decode(path: Path, size: tuple[int, int]) -> np.ndarray:
    """RGBA pixels at `size`, or those of a deep image at its own."""
    with opened(path) as stored:
        image = upright(stored)
        if is_deep(image):
            return deep_pixels(image, path)
        return np.asarray(image.convert("RGBA").resize(size, Image.Resampling.BILINEAR))


def upright(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, it does not rewrite the other tags, which can fail."""
    image.load()  # This rotates a TIFF, and drops its tag.
    transpose = _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def array_chunks(array: np.ndarray, shape: Sequence[int], white: int) -> Iterator[Tensor]:
    """An array's images in `shape`, a few at a time."""
    size = images_at_once(shape, array.shape[1:])
    for start in range(0, len(array), size):
        yield conform(array_to_images(array[start : start + size], white), shape)


def images_at_once(*shapes: Sequence[int]) -> int:
    return max(1, min(_IMAGES_AT_ONCE, _VALUES_AT_ONCE // max(map(math.prod, shapes))))


def white_level(array: np.ndarray) -> int:
    """The value of white: by the type for 8 and 16 bits, and otherwise by the values' range."""
    return fit_pixel_scale([array]).white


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


def is_deep(image: Image.Image) -> bool:
    """Whether its pixels have more than 8 bits."""
    return image.mode.startswith(("I", "F"))


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Any failure in the block, where Pillow decodes, becomes an error that names the file."""
    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels; scale it down")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            # Given a path, Pillow maps a grey TIFF into memory, and scrambles one that is turned.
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
