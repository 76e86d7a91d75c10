"""Images have one scale and their upright size, in training and in prediction."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from bayesnn import InputError, open_run
from bayesnn.data.datasets import load_splits
from bayesnn.data.images import photos
from bayesnn.data.inputs import read_inputs
from bayesnn.data.options import DataOptions


def save(path, values, dtype):
    """Flat images, one for each value: as an array, or as TIFFs in a folder for each class."""
    array = np.array(values, dtype)[:, None, None] * np.ones((4, 4), dtype)
    if path.endswith(".npz"):
        np.savez(path, x=array, y=np.arange(len(array)) % 2)
    elif path.endswith(".npy"):
        np.save(path, array)
    else:
        for index, pixels in enumerate(array):
            Path(path, str(index % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{path}/{index % 2}/{index:02}.tif")
    return path


def levels(x):
    return x[:, 0, 0, 0].unique().tolist()


def predicted_levels(path, schema):
    return levels(torch.cat([x for x, _ in read_inputs(Path(path), schema)]))


@pytest.mark.parametrize("source", ["old", "old.npz"])
def test_the_runs_scale_serves_every_kind_of_file(cli, source):
    values = [1.9, 2.1, 250, 260]
    splits = load_splits(DataOptions(data=save(source, values * 6, np.float32)))
    assert levels(splits.train[0]) == pytest.approx([value / 65535 for value in values])
    cli("train", f"--data={source}", "--epochs=1", "--beta=1", "--no-progress", "--out=run")
    for path in "new", "new.npz", "new.npy":
        predicted = predicted_levels(save(path, [0.5], np.float32), open_run("run").schema)
        assert predicted == pytest.approx([0.5 / 65535])


@pytest.mark.parametrize(
    ("trained", "value", "dtype", "expected"),
    [
        (np.uint8, 1, np.int32, 1 / 255),
        (np.uint8, 1, np.float32, 1 / 255),
        (np.uint8, 0.5, np.float32, 0.5),
        (np.uint8, 13107, np.uint16, 0.2),
        (np.uint16, 200, np.int32, 200 / 65535),
        (np.float32, 51, np.uint8, 0.2),
    ],
)
@pytest.mark.parametrize("path", ["new", "new.npz"])
def test_inputs_of_another_type(trained, value, dtype, expected, path):
    schema = load_splits(DataOptions(data=save("old", [10, 200] * 12, trained))).schema
    assert predicted_levels(save(path, [value], dtype), schema) == pytest.approx([expected])


def test_a_run_with_no_saved_scale_judges_all_its_inputs_together():
    schema = load_splits(DataOptions(data=save("old.npz", [0, 9] * 12, np.uint8))).schema
    schema.pixel_scale = None
    predicted = predicted_levels(save("new", [1, 51], np.float32), schema)
    assert predicted == pytest.approx([1 / 255, 0.2])


def test_a_file_with_nan_is_named():
    with pytest.raises(InputError, match=r"01\.tif has pixels that are NaN"):
        photos.read_images(photos.image_paths(Path(save("a", [1, np.nan], "f"))), [1, 4, 4])


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_a_rotated_photo_has_its_upright_size(suffix):
    pixels, exif, path = np.zeros((20, 40), np.uint8), Image.Exif(), Path(f"a.{suffix}")
    pixels[:, :16] = 255
    exif[0x0112] = 6  # The left side is the top.
    Image.fromarray(pixels).save(path, exif=exif)
    shape = photos.common_shape([path], None)
    assert shape[1:] == [40, 20]
    expected = torch.tensor(pixels.T / 255).float()
    assert_close(photos.read_images([path], shape)[0, 0], expected, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("trained", "dtype", "warns"),
    [(260, np.uint8, True), (200, np.uint16, True), (200, np.uint8, False), (1, np.uint8, False)],
)
def test_a_type_that_tells_another_scale_is_warned_of(caplog, trained, dtype, warns):
    schema = load_splits(DataOptions(data=save("old", [0, trained] * 12, np.float32))).schema
    predicted_levels(save("new", [200], dtype), schema)
    assert ("another scale" in caplog.text) == warns


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only Unicode names")
def test_a_name_that_is_not_utf_8_is_escaped(cli):
    old = save("old", [10, 200] * 12, np.uint8)
    cli("train", f"--data={old}", "--epochs=1", "--beta=1", "--no-progress", "--out=run")
    Path("old/0/00.tif").rename("old/0/caf\udce9.tif")
    cli("predict", "run", "old", "--out=out.csv")
    assert r"0/caf\udce9.tif" in Path("out.csv").read_text()
    Path("old/0").rename("old/\udce9")
    Path("old").rename("d\udce9")
    cli("train", "--data=d\udce9", "--epochs=1", "--beta=1", "--no-progress", "--out=other")
    assert open_run("other").schema.classes == ["1", r"\udce9"]
