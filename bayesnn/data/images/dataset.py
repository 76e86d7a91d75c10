"""Images for training: from an array or a folder, as pixels or as a backbone's features."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from bayesnn.data.images import feature_cache, photos
from bayesnn.data.images.backbones import Backbone, Extractor
from bayesnn.data.images.pixels import PixelScale, array_chunks, array_to_images, fit_pixel_scale
from bayesnn.data.options import DataOptions
from bayesnn.data.source import as_unicode
from bayesnn.data.tables.targets import Targets, read_targets
from bayesnn.environment import pick_device
from bayesnn.errors import InputError
from bayesnn.limits import require_size

log = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(r"train(ing)?|test(ing)?|val(id|idation)?|dev", re.IGNORECASE)


class Images(NamedTuple):
    """The images that have a target.

    Attributes:
        inputs: their pixels, or the features that `backbone` gave.
        photo: with a backbone, it gives an image by its name in the index of `targets`.
    """

    inputs: Tensor
    targets: Targets
    scale: PixelScale | None = None
    backbone: Backbone | None = None
    photo: Callable[[str], Image.Image] | None = None


@dataclass(frozen=True)
class ImageReader:
    """Reads images, through the backbone if there is one.

    The methods' `content` is a checksum of the images, under which their features are cached.
    """

    options: DataOptions
    backbone: Backbone | None
    device: str = "cpu"
    progress: bool = False

    def read_array(self, x: np.ndarray, cells: pd.DataFrame, content: str) -> Images:
        """`cells` holds the targets, in rows that are numbered from 1."""
        scale = fit_pixel_scale([x])

        def photo(number: str) -> Image.Image:
            return next(photos.array_photos(x[int(number) - 1][None], scale.white))

        if self.backbone is None:
            inputs, backbone = self._array_pixels(x, scale.white), None
        else:
            inputs, backbone = self.array_features(x, scale.white, content)
        targets = read_targets(cells, "point", self.options)
        inputs = inputs if targets.kept.all() else inputs[targets.kept]
        return Images(inputs, targets, scale, backbone, photo if backbone else None)

    def read_folder(self, root: Path, content: str) -> Images:
        """Each subfolder is a class."""
        paths = photos.image_paths(root)
        _require_class_folders(root, paths)
        given = {"target": self.options.target, "task": self.options.task == "regression"}
        if ignored := [name for name, is_given in given.items() if is_given]:
            reason = "on a folder, whose images are classified by their subfolders"
            log.warning("Ignoring %s: no effect %s.", ", ".join(ignored), reason)
        name_of = {path: as_unicode(path.relative_to(root).as_posix()) for path in paths}

        def compute(extractor: Extractor) -> tuple[Tensor, list[str]]:
            features, kept = photos.features_of_files(extractor, paths, scale.white, self.progress)
            return features, [name_of[path] for path in kept]

        def photo(name: str) -> Image.Image:
            return photos.read_photo(next(p for p in paths if name_of[p] == name), scale.white)

        if self.backbone is None:
            inputs, readable, scale = self._file_pixels(paths)
            names, backbone = [name_of[path] for path in readable], None
        else:
            scale = fit_pixel_scale(photos.stored_values(paths))
            inputs, names, backbone = self._cached_features(compute, len(paths), content)
        cells = pd.DataFrame({"class": [name.split("/")[0] for name in names]}, names, dtype=object)
        options = self.options.model_copy(update={"task": "classification"})
        targets = read_targets(cells, "point", options)
        inputs = inputs if targets.kept.all() else inputs[targets.kept]
        return Images(inputs, targets, scale, backbone, photo if backbone else None)

    def array_features(self, x: np.ndarray, white: int, content: str) -> tuple[Tensor, Backbone]:
        """The features, and the backbone's record with its checksum."""

        def compute(extractor: Extractor) -> tuple[Tensor, list[str]]:
            return photos.features_of_array(extractor, x, white, self.progress), []

        features, _, backbone = self._cached_features(compute, len(x), content)
        return features, backbone

    def _array_pixels(self, x: np.ndarray, white: int) -> Tensor:
        channels, *size = array_to_images(x[:1], white).shape[1:]
        fitted_size = photos.fitted_size({tuple(size)}, self.options.image_size)
        shape = [3 if channels == 4 else channels, *fitted_size]
        require_size(len(x), math.prod(shape))
        log.info(
            "Reading x as images of %d × %d × %d, with white at %d. A table needs 2 dimensions.",
            *shape,
            white,
        )
        return torch.cat(list(array_chunks(x, shape, white)))

    def _file_pixels(self, paths: list[Path]) -> tuple[Tensor, list[Path], PixelScale]:
        """The pixels of the files that can be read, those files, and their scale."""
        side = self.options.image_size
        # Refuse too large a set before the files are opened, and again before they are decoded.
        require_size(len(paths), (side or 1) ** 2)
        require_size(len(paths), math.prod(photos.common_shape(paths, side)))
        paths = photos.readable(paths, self.progress)
        shape = photos.common_shape(paths, side)
        scale, count = fit_pixel_scale(photos.stored_values(paths)), f"{len(paths):,}"
        log.info("Reading %s images as %d × %d × %d, with white at %d.", count, *shape, scale.white)
        if shape[0] == 3:
            log.info("For photos, --backbone timm/resnet18.a1_in1k mostly does far better.")
        return photos.read_images(paths, shape, scale.white), paths, scale

    def _cached_features(
        self, compute: Callable[[Extractor], tuple[Tensor, list[str]]], count: int, content: str
    ) -> tuple[Tensor, list[str], Backbone]:
        """What `compute` returns, from the cache if possible, and the backbone's full record."""
        assert self.backbone is not None
        # A run's record has the checksum, so a cache hit spares loading the backbone.
        if cached := feature_cache.fetch(content, self.backbone):
            return *cached, self.backbone
        extractor = Extractor(self.backbone, pick_device(self.device))
        backbone = extractor.backbone
        require_size(count, extractor.width)
        if cached := feature_cache.fetch(content, backbone):
            return *cached, backbone
        log.info("Computing %d features of each image with %s.", extractor.width, backbone)
        features, names = compute(extractor)
        feature_cache.store(content, backbone, features, names)
        return features, names, backbone


def _require_class_folders(root: Path, paths: list[Path]) -> None:
    loose = [path for path in paths if path.parent == root]
    if loose or not paths:
        problem = f"{loose[0]} is in no class's folder" if loose else f"{root} holds no images"
        raise InputError(f"{problem}; give each class a folder, as in {root / 'cats' / '1.png'}")
    folders = sorted({path.relative_to(root).parts[0] for path in paths})
    split_names = [name for name in folders if _SPLIT_NAME.fullmatch(name)]
    if len(split_names) > 1:
        raise InputError(
            f"{root} holds splits ({', '.join(split_names)}), not classes; give --data one of them"
        )
    if len(folders) < 2:
        raise InputError(f"{root} has one class, {folders[0]}; give --data the classes' parent")
