"""Splits of a named set, an array or a folder of images: as pixels, or a backbone's features."""

import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from bayesnn.data import holdout, mnist
from bayesnn.data.images import feature_cache, photos
from bayesnn.data.images import pixels as images
from bayesnn.data.images.backbones import Backbone, Extractor
from bayesnn.data.images.scale import PixelScale, fit_pixel_scale
from bayesnn.data.options import DEFAULT_RULES, DataOptions, SplitRules
from bayesnn.data.schema import Schema, Task
from bayesnn.data.source import as_unicode
from bayesnn.data.splits import (
    Layout,
    Splits,
    assembled,
    fit_targets,
    labels_of,
    logged_grouping,
)
from bayesnn.data.targets import Targets, read_targets
from bayesnn.environment import pick_device
from bayesnn.errors import InputError
from bayesnn.files import checksum
from bayesnn.groups.finding import Groups, image_groups
from bayesnn.limits import require_size

log = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(r"train(ing)?|test(ing)?|val(id|idation)?|dev", re.IGNORECASE)


class Hardware(NamedTuple):
    device: str = "cpu"
    progress: bool = False


class Images(NamedTuple):
    """The images that have a target.

    Attributes:
        inputs: their pixels, or the features that `backbone` gave.
        photo: gives the image behind the features, by its name in `targets`.
    """

    inputs: Tensor
    targets: Targets
    scale: PixelScale | None = None
    backbone: Backbone | None = None
    photo: Callable[[str], Image.Image] | None = None

    @classmethod
    def of(cls, inputs: Tensor, cells: pd.DataFrame, config: DataOptions, *rest: Any) -> "Images":
        targets = read_targets(cells, "point", config, DEFAULT_RULES.min_rows)
        return cls(inputs if targets.kept.all() else inputs[targets.kept], targets, *rest)

    def with_pictures(self, splits: Splits) -> Splits:
        if (photo := self.photo) is not None:
            splits.picture = lambda index: photos.thumbnail(photo(splits.test_names[index]))
        return splits


def split_images(
    name: str, rows: Images, config: DataOptions, rules: SplitRules = DEFAULT_RULES
) -> Splits:
    targets, groups = rows.targets, Groups.none(len(rows.inputs))
    if rules.find_groups:
        groups = image_groups(rows.inputs.numpy(), len(targets.classes))
    layout = Layout(
        logged_grouping(groups),
        holdout.by_group(labels_of(targets), groups.ids, config, rules.stratify),
    )
    schema = _schema(rows.inputs, targets.task, rows.scale, rows.backbone)
    fit_targets(schema, targets, layout.holdout.train)
    return rows.with_pictures(assembled(name, schema, rows.inputs, targets, layout))


def named(
    name: str, config: DataOptions, backbone: Backbone | None, hardware: Hardware | None = None
) -> Splits:
    """It keeps its published test set."""
    hardware = hardware or Hardware(
        getattr(config, "device", "cpu"), getattr(config, "progress", False)
    )
    if config.target or config.task == "regression":
        raise InputError(f"target and task are for your own data; name it with --data, not {name}")
    x, y = mnist.load_images(name, "train", config.data_dir)
    x_test, y_test = mnist.load_images(name, "test", config.data_dir)
    pixels = x_test.numpy()
    if backbone is not None:
        x, backbone = _array_features(x.numpy(), 1, backbone, checksum(None, x), hardware)
        x_test, _ = _array_features(pixels, 1, backbone, checksum(None, x_test), hardware)
    order = torch.from_numpy(np.random.RandomState(config.split_seed).permutation(len(y)))
    val, train = order.tensor_split([round(config.val_fraction * len(y))])
    schema = _schema(x, "classification", PixelScale(white=255, from_integers=True), backbone)
    schema.classes = list(map(str, range(mnist.NUM_CLASSES)))
    pairs = (x[train], y[train]), (x[val], y[val]), (x_test, y_test)
    return Splits(name, schema, *pairs, picture=lambda index: torch.from_numpy(pixels[index]))


def of_array(
    x: np.ndarray,
    targets: pd.DataFrame,
    config: DataOptions,
    backbone: Backbone | None,
    content: str,
    hardware: Hardware,
) -> Images:
    """`targets` numbers its rows from 1. `content` is the checksum of the array's file."""
    scale = fit_pixel_scale([x])
    if backbone is not None:

        def photo(number: str) -> Image.Image:
            return next(photos.array_photos(x[int(number) - 1][None], scale.white))

        features, backbone = _array_features(x, scale.white, backbone, content, hardware)
        return Images.of(features, targets, config, scale, backbone, photo)
    channels, *size = images.array_to_images(x[:1], scale.white).shape[1:]
    shape = [
        3 if channels == 4 else channels,
        *images.fitted_size({tuple(size)}, config.image_size),
    ]
    require_size(len(x), math.prod(shape))
    log.info(
        "Reading x as images of %d × %d × %d, with white at %d. A table needs 2 dimensions.",
        *shape,
        scale.white,
    )
    pixels = torch.cat(list(images.array_chunks(x, shape, scale.white)))
    return Images.of(pixels, targets, config, scale)


def of_folder(
    root: Path, config: DataOptions, backbone: Backbone | None, content: str, hardware: Hardware
) -> Images:
    """`content` is the checksum of its images."""
    paths = images.image_paths(root)
    _require_class_folders(root, paths)
    if ignored := ["target"] * bool(config.target) + ["task"] * (config.task == "regression"):
        reason = "on a folder, whose images are classified by their subfolders"
        log.warning("Ignoring %s: no effect %s.", ", ".join(ignored), reason)
    config = config.model_copy(update={"task": "classification"})
    name_of = {path: as_unicode(path.relative_to(root).as_posix()) for path in paths}

    def compute(extractor: Extractor) -> tuple[Tensor, list[str]]:
        features, kept = photos.features_of_files(extractor, paths, scale.white, hardware.progress)
        return features, [name_of[path] for path in kept]

    def photo(name: str) -> Image.Image:
        return photos.read_photo(next(p for p in paths if name_of[p] == name), scale.white)

    if backbone is None:
        inputs, readable, scale = _pixels(paths, config, hardware)
        names = [name_of[path] for path in readable]
    else:
        scale = fit_pixel_scale(images.stored_values(paths))
        inputs, names, backbone = _features(compute, len(paths), backbone, content, hardware)
    targets = pd.DataFrame({"class": [name.split("/")[0] for name in names]}, names, dtype=object)
    return Images.of(inputs, targets, config, scale, backbone, photo if backbone else None)


def _schema(
    inputs: Tensor, task: Task, scale: PixelScale | None, backbone: Backbone | None
) -> Schema:
    return Schema(
        kind="features" if backbone else "images",
        task=task,
        input_shape=list(inputs.shape[1:]),
        pixel_scale=scale,
        backbone=backbone,
    )


def _require_class_folders(root: Path, paths: list[Path]) -> None:
    loose = [path for path in paths if path.parent == root]
    if loose or not paths:
        found = f"{loose[0]} is in no class's folder" if loose else f"{root} holds no images"
        raise InputError(f"{found}; give each class a folder, as in {root / 'cats' / '1.png'}")
    folders = sorted({path.relative_to(root).parts[0] for path in paths})
    split_names = [name for name in folders if _SPLIT_NAME.fullmatch(name)]
    if len(split_names) > 1:
        raise InputError(
            f"{root} holds splits ({', '.join(split_names)}), not classes; give --data one of them"
        )
    if len(folders) < 2:
        raise InputError(f"{root} has one class, {folders[0]}; give --data the classes' parent")


def _pixels(
    paths: list[Path], config: DataOptions, hardware: Hardware
) -> tuple[Tensor, list[Path], PixelScale]:
    """Of the files that can be read."""
    require_size(len(paths), (config.image_size or 1) ** 2)
    require_size(len(paths), math.prod(images.common_shape(paths, config.image_size)))
    paths = images.readable(paths, hardware.progress)
    shape = images.common_shape(paths, config.image_size)
    scale, count = fit_pixel_scale(images.stored_values(paths)), f"{len(paths):,}"
    log.info("Reading %s images as %d × %d × %d, with white at %d.", count, *shape, scale.white)
    if shape[0] == 3:
        log.info("For photos, --backbone timm/resnet18.a1_in1k mostly does far better.")
    return images.read_images(paths, shape, scale.white), paths, scale


def _features(
    compute: Callable[[Extractor], tuple[Tensor, list[str]]],
    count: int,
    backbone: Backbone,
    content: str,
    hardware: Hardware,
) -> tuple[Tensor, list[str], Backbone]:
    """What `compute` gives, from the cache if it is there, and the backbone with its checksum."""
    if cached := feature_cache.fetch(content, backbone):
        return *cached, backbone
    extractor = Extractor(backbone, pick_device(hardware.device))
    require_size(count, extractor.width)
    if cached := feature_cache.fetch(content, extractor.backbone):
        return *cached, extractor.backbone
    log.info("Computing %d features of each image with %s.", extractor.width, extractor.backbone)
    features, names = compute(extractor)
    feature_cache.store(content, extractor.backbone, features, names)
    return features, names, extractor.backbone


def _array_features(
    x: np.ndarray, white: int, backbone: Backbone, content: str, hardware: Hardware
) -> tuple[Tensor, Backbone]:
    def compute(extractor: Extractor) -> tuple[Tensor, list[str]]:
        return photos.features_of_array(extractor, x, white, hardware.progress), []

    features, _, backbone = _features(compute, len(x), backbone, content, hardware)
    return features, backbone
