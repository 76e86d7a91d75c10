"""A backbone's features, kept in the user's cache so that each photo passes through it once."""

import contextlib
import logging
import os
from pathlib import Path

from torch import Tensor

from bayesnn.data.images.backbones import Backbone
from bayesnn.data.mnist import cache_dir
from bayesnn.errors import InputError
from bayesnn.files import checksum, read_tensors, write_tensors

log = logging.getLogger(__name__)

MAX_BYTES = 2**31
_VERSION = 2  # Raise it when the same files come to give other features.


def fetch(content: str, backbone: Backbone) -> tuple[Tensor, list[str]] | None:
    """The features of the photos whose checksum is `content`, and their file names."""
    path = _path(content, backbone)
    try:
        tensors, names = read_tensors(path, "")
    except (InputError, OSError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return tensors["features"], names


def store(content: str, backbone: Backbone, features: Tensor, names: list[str]) -> None:
    """Store the features, and evict the least recently used files if the cache is full."""
    path = _path(content, backbone)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_tensors(path, {"features": features}, names)
        files = path.parent.glob("*.safetensors")
        total = 0
        for file in sorted(files, key=lambda file: -file.stat().st_mtime_ns):
            if (total := total + file.stat().st_size) > MAX_BYTES:
                file.unlink()
    except OSError as error:
        log.warning("The features are not cached (%s), so evaluate will compute them again.", error)


def _path(content: str, backbone: Backbone) -> Path:
    name = checksum([_VERSION, content, backbone.checksum or backbone.name])
    return cache_dir() / "features" / f"{name}.safetensors"
