"""Splits of a named set, an array or a folder of images: as pixels, or a backbone's features."""

import logging
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayesnn.data import images, mnist, photos
from bayesnn.data.backbones import Backbone, Extractor
from bayesnn.data.scale import PixelScale, fit_pixel_scale
from bayesnn.errors import InputError
from bayesnn.pipeline.ignored import warn_ignored
from bayesnn.pipeline.limits import require_size
from bayesnn.pipeline.options import DataOptions
from bayesnn.pipeline.splits import Splits, image_schema, split_images
from bayesnn.training.environment import pick_device

log = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(r"train(ing)?|test(ing)?|val(id|idation)?|dev", re.IGNORECASE)
_MOST_PICTURES = 1000


def named(name: str, config: DataOptions) -> Splits:
    if config.target or config.task == "regression":
        raise InputError(f"target and task are for your own data; name it with --data, not {name}")
    x, y = mnist.load_images(name, "train", config.data_dir)
    x_test, y_test = mnist.load_images(name, "test", config.data_dir)
    backbone = pictures = None
    if extractor := _extractor(config, len(x)):
        backbone, pictures = extractor.backbone, _pictures(x_test.numpy(), 1)
        x, x_test = (_features(extractor, own.numpy(), 1, config) for own in (x, x_test))
    order = torch.from_numpy(np.random.RandomState(config.split_seed).permutation(len(y)))
    val, train = order.tensor_split([round(config.val_fraction * len(y))])
    schema = image_schema(x, "classification", PixelScale(white=255, from_integers=True), backbone)
    schema.classes = list(map(str, range(mnist.NUM_CLASSES)))
    pairs = (x[train], y[train]), (x[val], y[val]), (x_test, y_test)
    return Splits(name, schema, *pairs, test_pictures=pictures)


def of_array(name: str, x: np.ndarray, targets: pd.DataFrame, config: DataOptions) -> Splits:
    """`targets` numbers its rows from 1."""
    scale = fit_pixel_scale([x])
    if extractor := _extractor(config, len(x)):
        features = _features(extractor, x, scale.white, config)
        splits = split_images(name, features, targets, config, scale, extractor.backbone)
        rows = [int(number) - 1 for number in splits.test_names[:_MOST_PICTURES]]
        splits.test_pictures = _pictures(x[rows], scale.white)
        return splits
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
    return split_images(name, pixels, targets, config, scale)


def of_folder(root: Path, config: DataOptions) -> Splits:
    paths = images.image_paths(root)
    _require_class_folders(root, paths)
    idle = "target task" if config.task == "regression" else "target"
    warn_ignored(config, idle, "on a folder, whose images are classified by their subfolders")
    config = config.model_copy(update={"task": "classification"})
    if extractor := _extractor(config, len(paths)):
        scale = fit_pixel_scale(images.stored_values(paths))
        inputs, paths = photos.features_of_files(extractor, paths, scale.white, _has_bar(config))
    else:
        inputs, paths, scale = _pixels(paths, config)
    names = [as_unicode(path.relative_to(root).as_posix()) for path in paths]
    targets = pd.DataFrame({"class": [name.split("/")[0] for name in names]}, names, dtype=object)
    backbone = extractor.backbone if extractor else None
    splits = split_images(root.resolve().name, inputs, targets, config, scale, backbone)
    if backbone:
        by_name = dict(zip(names, paths, strict=True))
        shown = (by_name[name] for name in splits.test_names[:_MOST_PICTURES])
        splits.test_pictures = photos.thumbnails(photos.read_photo(p, scale.white) for p in shown)
    return splits


def as_unicode(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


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


def _pixels(paths: list[Path], config: DataOptions) -> tuple[Tensor, list[Path], PixelScale]:
    """Of the files that can be read."""
    require_size(len(paths), (config.image_size or 1) ** 2)
    require_size(len(paths), math.prod(images.common_shape(paths, config.image_size)))
    paths = images.readable(paths, _has_bar(config))
    shape = images.common_shape(paths, config.image_size)
    scale, count = fit_pixel_scale(images.stored_values(paths)), f"{len(paths):,}"
    log.info("Reading %s images as %d × %d × %d, with white at %d.", count, *shape, scale.white)
    if shape[0] == 3:
        log.info("For photos, --backbone timm/resnet18.a1_in1k mostly does far better.")
    return images.read_images(paths, shape, scale.white), paths, scale


def _extractor(config: DataOptions, count: int) -> Extractor | None:
    if config.backbone is None:
        return None
    device = pick_device(getattr(config, "device", "cpu"))
    extractor = Extractor(Backbone(name=config.backbone), device)
    require_size(count, extractor.width)
    log.info("Computing %d features of each image with %s.", extractor.width, extractor.backbone)
    return extractor


def _features(extractor: Extractor, x: np.ndarray, white: int, config: DataOptions) -> Tensor:
    return photos.features_of_array(extractor, x, white, _has_bar(config))


def _pictures(x: np.ndarray, white: int) -> Tensor:
    return photos.thumbnails(photos.array_photos(x[:_MOST_PICTURES], white))


def _has_bar(config: DataOptions) -> bool:
    return getattr(config, "progress", False)
