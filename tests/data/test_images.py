from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from bayesnn import InputError
from bayesnn.data import arrays, images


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
        images.read_images([Path("a.png")], [channels, 4, 5]), torch.full((1, channels, 4, 5), grey)
    )


def test_photos_are_turned_upright():
    image, exif = Image.fromarray(np.array([[0, 255], [0, 255]], np.uint8)), Image.Exif()
    exif[0x0112] = 3  # Upside down.
    image.save("a.png", exif=exif)
    assert_close(images.read_images([Path("a.png")], [1, 2, 2])[0, 0, 0], torch.tensor([1.0, 0.0]))


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_arrays_in_any_channel_order_and_scale(white):
    array = np.random.RandomState(0).randint(256, size=(2, 5, 6, 3)).astype(np.uint8)
    other = array.transpose(0, 3, 1, 2) / 255 * white
    assert_close(*(images.array_to_images(a, images.white_level(a)) for a in (array, other)))


def test_bad_files_are_named(monkeypatch):
    Path("a.png").write_text("no image")
    with pytest.raises(InputError, match=r"a\.png is not a readable image"):
        images.read_images([Path("a.png")], [1, 2, 2])
    Image.new("L", (9, 9)).save("b.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 80)
    with pytest.raises(InputError, match="scale it down"):
        images.readable([Path("b.png")])


def test_an_archive_is_never_unpickled():
    np.savez("a.npz", x=np.array([{}], dtype=object))
    with pytest.raises(InputError, match=r"not a readable \.npz"):
        arrays.read_array(Path("a.npz"), ["x"])
    with pytest.raises(InputError, match="no array named y"):
        arrays.read_array(Path("a.npz"), ["y"])
