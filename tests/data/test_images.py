import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.testing import assert_close

from bayesnn import InputError
from bayesnn.data import arrays
from bayesnn.data.images import photos
from bayesnn.data.images.backbones import Backbone, Extractor
from bayesnn.data.images.pixels import array_to_images, fit_pixel_scale


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "colour", "grey"),
    [
        ("L", 51, 0.2),
        ("RGB", (51,) * 3, 0.2),
        ("RGBA", (0, 0, 0, 0), 1.0),
        ("LA", (0, 204), 0.2),
        ("I;16", 13107, 0.2),
    ],
)
def test_any_mode_and_size(mode, colour, grey, channels):
    Image.new(mode, (50, 9), colour).save("a.png")
    assert_close(
        photos.read_images([Path("a.png")], [channels, 4, 5]), torch.full((1, channels, 4, 5), grey)
    )


def test_photos_are_rotated_upright():
    image, exif = Image.fromarray(np.array([[0, 255], [0, 255]], np.uint8)), Image.Exif()
    exif[0x0112] = 3  # Upside down.
    image.save("a.png", exif=exif)
    assert_close(photos.read_images([Path("a.png")], [1, 2, 2])[0, 0, 0], torch.tensor([1.0, 0.0]))


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_arrays_in_any_channel_order_and_scale(white):
    array = np.random.RandomState(0).randint(256, size=(2, 5, 6, 3)).astype(np.uint8)
    other = array.transpose(0, 3, 1, 2) / 255 * white
    assert_close(*(array_to_images(a, fit_pixel_scale([a]).white) for a in (array, other)))


def test_bad_files_are_named(monkeypatch):
    Path("a.png").write_text("no image")
    with pytest.raises(InputError, match=r"a\.png is not a readable image"):
        photos.read_images([Path("a.png")], [1, 2, 2])
    Image.new("L", (9, 9)).save("b.png")
    monkeypatch.setattr(photos, "MAX_PIXELS", 80)
    with pytest.raises(InputError, match="scale it down"):
        photos.readable([Path("b.png")])


def test_an_archive_is_never_unpickled():
    np.savez("a.npz", x=np.array([{}], dtype=object))
    with pytest.raises(InputError, match=r"not a readable \.npz"):
        arrays.read_array(Path("a.npz"), ["x"])
    with pytest.raises(InputError, match="no array named y"):
        arrays.read_array(Path("a.npz"), ["y"])


def by_pixels(paths):
    return photos.read_images(photos.readable(paths), photos.common_shape(paths, None))


def by_backbone(paths):
    white = fit_pixel_scale(photos.stored_values(paths)).white
    return photos.features_of_files(Extractor(Backbone(name="wavelets")), paths, white)[0]


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_as_pillow_does(orientation, suffix):
    path, exif = Path(f"a.{suffix}"), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.random.randint(256, size=(4, 6, 3), dtype=np.uint8)).save(path, exif=exif)
    with path.open("rb") as file:
        expected = np.array(ImageOps.exif_transpose(Image.open(file)))
    assert expected.shape[:2] == ((4, 6) if orientation < 5 else (6, 4))
    assert (np.asarray(photos.read_photo(path, 255)) == expected).all()
    assert_close(by_pixels([path])[0].permute(1, 2, 0), torch.from_numpy(expected) / 255)


def test_avif_keeps_its_colour():
    Image.new("RGB", (8, 8), (204, 51, 102)).save("a.avif")
    pixels = by_pixels(photos.image_paths(Path()))
    assert_close(pixels.mean((0, 2, 3)), torch.tensor([0.8, 0.2, 0.4]), rtol=0, atol=0.02)


@pytest.mark.parametrize("read", [by_pixels, by_backbone])
def test_an_odd_file_is_read_or_else_named_and_skipped(read, caplog):
    photo = Image.fromarray(np.random.randint(256, size=(10, 20, 3), dtype=np.uint8))
    # The orientation, and a resolution that is text where a number belongs.
    tags = struct.pack("<HHI4sHHI4s", 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72")
    photo.save("wrong_tag.png", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    photo.rotate(-90, expand=True).save("good.png")
    photo.save("large_profile.png", icc_profile=bytes(2_000_000))
    photo.save("no_tags.png", exif=b"Exif\0\0nonsense")
    photo.save("cut.avif")
    Path("cut.avif").write_bytes(Path("cut.avif").read_bytes()[:-40])
    Path("cut.ppm").write_bytes(b"P6 2")
    good, with_wrong_tag = read(photos.image_paths(Path()))
    assert_close(with_wrong_tag, good)
    for name in "large_profile.png", "no_tags.png", "cut.avif", "cut.ppm":
        assert f"Skipped a file: {name} is not a readable image" in caplog.text


def test_a_strip_that_preprocessing_would_make_huge_is_named():
    Image.new("L", (20_000, 1)).save("strip.png")
    with pytest.raises(InputError, match=r"strip\.png is too long and thin"):
        photos.read_photo(Path("strip.png"), 255, least_side=448)
