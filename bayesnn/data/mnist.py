"""MNIST and its relatives: from the data folder, by download, or from the packaged sample."""

import gzip
import logging
import math
import os
import socket
import struct
import tempfile
import zlib
from importlib.resources import files
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bayesnn.data.options import NAMED_SETS
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

Part = Literal["train", "test"]
# Each name's class and folder in torchvision.
FULL_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "kmnist": "KMNIST"}
SAMPLE, FASHION_SAMPLE = "mnist-sample", "fashion-mnist-sample"
NAMES = NAMED_SETS
NUM_CLASSES = 10
TIMEOUT_SECONDS = 10.0

_IDX_OF_BYTES = b"\0\0\x08"
_STEMS = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


class UnavailableError(InputError):
    """A data set is neither on disk nor within reach."""


def load_images(name: str, part: Part, data_dir: str | None = None) -> tuple[Tensor, Tensor]:
    """Load MNIST or one of its relatives, and download it if need be.

    Args:
        name: "mnist", "fashion-mnist", "kmnist", or the packaged "mnist-sample".
        part: "train" or "test".
        data_dir: where the full sets are; by default $BAYESNN_DATA, or ~/.cache/bayesnn.

    Returns:
        Images of shape (n, 1, 28, 28) with pixels from 0 to 1, and labels of shape (n,).
    """
    if name in (SAMPLE, FASHION_SAMPLE):
        with (files("bayesnn.data") / "sample" / f"{name}.npz").open("rb") as file:
            sample = np.load(file)
            images, labels = sample[f"{part}_images"], sample[f"{part}_labels"]
    elif name in FULL_SETS:
        images, labels = _read(*_locate(name, part, data_dir))
    else:
        raise InputError(f"unknown data set {name!r}; use one of {', '.join(NAMES)}")
    return torch.from_numpy(images).unsqueeze(1).float().div_(255), torch.from_numpy(labels).long()


def full_or_sample(name: str, parts: tuple[Part, ...], data_dir: str | None) -> str:
    """`name` if that set is within reach, or else the name of its packaged sample."""
    try:
        for part in parts:
            _locate(name, part, data_dir)
    except UnavailableError as error:
        log.warning("Using the small packaged sample, %s-sample, because %s.", name, error)
        return f"{name}-sample"
    return name


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bayesnn"


def is_offline() -> bool:
    return os.environ.get("BAYESNN_OFFLINE", "") not in ("", "0")


def why_no_download() -> str:
    return "BAYESNN_OFFLINE forbids downloads" if is_offline() else "the download failed"


def _locate(name: str, part: Part, data_dir: str | None) -> list[Path]:
    root = Path(data_dir or os.environ.get("BAYESNN_DATA") or cache_dir()).expanduser()
    folders = [base / FULL_SETS[name] / "raw" for base in (root, cache_dir())]

    def find(stem: str) -> Path | None:
        candidates = (folder / (stem + suffix) for folder in folders for suffix in ("", ".gz"))
        return next((path for path in candidates if path.is_file()), None)

    missing = [stem for stem in _STEMS[part] if find(stem) is None]
    if missing:
        if not is_offline() and _download(name, missing, folders):
            return _locate(name, part, data_dir)
        wanted = ", ".join(
            f"{stem}.gz" for stems in _STEMS.values() for stem in stems if not find(stem)
        )
        raise UnavailableError(
            f"{name} is not on disk and {why_no_download()}; put {wanted} in {folders[0]}, or name "
            "another folder with --data-dir"
        )
    return [path for stem in _STEMS[part] if (path := find(stem))]


def _download(name: str, stems: list[str], folders: list[Path]) -> bool:
    """Fetch into the first folder that can be written. A file appears only once it is verified."""
    # These are slow to import, and seldom needed.
    from http.client import HTTPException

    from torchvision import datasets

    source = getattr(datasets, FULL_SETS[name])
    folder = next(filter(_make_writable, folders), None)
    if folder is None:
        return False
    for path in (folder / f"{stem}.gz" for stem in stems):
        if os.path.lexists(path) and not path.is_file():  # Such as a link to an unmounted disk.
            raise InputError(f"{path} is a broken link or a folder; mend it, or move it away")
    log.info("Downloading %s to %s", name, folder)
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for file in (f"{stem}.gz" for stem in stems):
                for mirror in source.mirrors:
                    try:
                        md5 = dict(source.resources)[file]
                        datasets.utils.download_url(mirror + file, scratch, file, md5)
                        break
                    except (OSError, HTTPException, RuntimeError) as error:
                        log.info("Could not fetch %s: %s", mirror + file, error)
                else:
                    return False
                Path(scratch, file).replace(folder / file)
    finally:
        socket.setdefaulttimeout(previous_timeout)
    return True


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _read(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    images, labels = read_idx(images_path, 3), read_idx(labels_path, 1)
    if len(images) != len(labels) or not len(labels):
        raise InputError(
            f"{images_path} has {len(images):,} images and {labels_path.name} has "
            f"{len(labels):,} labels; copy both files again"
        )
    if labels.max() >= NUM_CLASSES:
        raise InputError(
            f"{labels_path} has label {labels.max()}, out of the range 0 to {NUM_CLASSES - 1}; "
            "copy the file again"
        )
    return images, labels


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """Read a file in MNIST's IDX format, gzipped or not."""

    def damaged(how: str) -> InputError:
        return InputError(f"{path} is {how}; delete it, and download or copy it again")

    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # Not by suffix: a browser may unpack it, and keep .gz.
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error):
            raise damaged("truncated or damaged") from None
    header_size = 4 + 4 * ndim
    if len(content) < header_size:
        raise damaged("truncated")
    if content[:4] != _IDX_OF_BYTES + bytes([ndim]):
        raise damaged(f"not an IDX file of bytes in {ndim} dimensions")
    shape = struct.unpack(f">{ndim}I", content[4:header_size])
    size, expected = len(content) - header_size, math.prod(shape)
    if size != expected:
        raise damaged(f"truncated or damaged: it holds {size:,} values, not {expected:,}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape).copy()
