import functools
import hashlib
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from bayesnn import InputError
from bayesnn.data import mnist
from bayesnn.data.images.transforms import overlay, random_affine, rotate
from tests.helpers import ROOT, assert_mean, write_digits, write_idx


def test_the_sample_is_small_and_whole():
    assert sum(path.stat().st_size for path in (ROOT / "bayesnn/data/sample").iterdir()) < 2e6
    x, y = mnist.load_images("mnist-sample", "train")
    assert x.shape == (6000, 1, 28, 28)
    assert (x.min(), x.max()) == (0, 1)
    assert y.bincount().min() > 500


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("name", mnist.FULL_SETS)
def test_reads_torchvisions_layout(name, suffix, monkeypatch):
    write_digits("data", mnist.FULL_SETS[name], suffix)
    monkeypatch.setenv("BAYESNN_DATA", "data")
    expected = [tensor[:100] for tensor in mnist.load_images("mnist-sample", "test")]
    assert_close(mnist.load_images(name, "test"), expected)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("kept", [0, 10, -30])
def test_a_truncated_file_is_named(suffix, kept):
    path = write_digits("data", suffix=suffix) / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        mnist.load_images("mnist", "test", "data")


@pytest.mark.parametrize(("labels", "message"), [([10] * 100, "label 10"), ([1], "1 labels")])
def test_wrong_labels_are_named(labels, message):
    write_idx(write_digits("data") / "t10k-labels-idx1-ubyte.gz", np.array(labels))
    with pytest.raises(InputError, match=message):
        mnist.load_images("mnist", "test", "data")


@pytest.fixture
def mirror(monkeypatch):
    """Points torchvision at a loopback server, and gives the folder that it serves."""
    from torchvision.datasets import MNIST

    folder = write_digits("served").resolve()
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(MNIST, "mirrors", [url + "missing/", url])
        sums = [
            (path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in folder.iterdir()
        ]
        monkeypatch.setattr(MNIST, "resources", sums)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("BAYESNN_OFFLINE", "0")
        yield folder
        server.shutdown()


def test_downloads_from_the_first_mirror_that_works(mirror):
    assert len(mnist.load_images("mnist", "train", "data")[1]) == 300
    assert len(list(Path("data/MNIST/raw").iterdir())) == 2


def test_downloads_to_the_cache_if_the_data_folder_cannot_be_written(mirror):
    Path("data").touch()
    assert len(mnist.load_images("mnist", "test", "data")[1]) == 100
    assert Path("cache/bayesnn/MNIST/raw/t10k-labels-idx1-ubyte.gz").exists()


def test_a_corrupt_download_leaves_nothing(mirror):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(b"<html>")
    with pytest.raises(mnist.UnavailableError, match="download failed; put train-images"):
        mnist.load_images("mnist", "train", "data")
    assert not list(Path("data/MNIST/raw").iterdir())


def test_a_silent_server_times_out(mirror, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        monkeypatch.setattr("torchvision.datasets.MNIST.mirrors", [url])
        monkeypatch.setattr(mnist, "TIMEOUT_SECONDS", 0.05)
        assert mnist.full_or_sample("mnist", ("train",), "data") == "mnist-sample"
    assert socket.getdefaulttimeout() is None


def test_offline_forbids_downloads(mirror, monkeypatch):
    monkeypatch.setenv("BAYESNN_OFFLINE", "1")
    with pytest.raises(mnist.UnavailableError, match="BAYESNN_OFFLINE"):
        mnist.load_images("mnist", "train", "data")
    assert not Path("data").exists()


def test_transforms():
    images = torch.rand(2, 1, 6, 6)
    assert_close(rotate(images, 90), images.rot90(1, (2, 3)))
    assert_close(random_affine(images, 0), images)
    assert not torch.allclose(*random_affine(images[:1].expand(2, -1, -1, -1)))


def test_overlay_mixes_a_share_of_the_images_evenly():
    images = torch.eye(400).view(400, 1, 20, 20)
    lit = (overlay(images, 0.25) > 0).flatten(1)
    assert lit.diag().all()
    assert set(lit.sum(1).tolist()) == {1, 16}
    assert_mean(lit.sum(1) > 1, 0.25)
