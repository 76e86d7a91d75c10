"""A run's split. A run stores which part each row is in, and reads the rows from their source."""

from pathlib import Path

import torch
from torch import Tensor

from bayesnn.data.holdout import Holdout
from bayesnn.data.options import NAMED_SETS
from bayesnn.data.splits import Layout, Splits
from bayesnn.errors import InputError
from bayesnn.files import damaged, read_tensors, under, write_tensors
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import FitInfo
from bayesnn.runs import integrity
from bayesnn.runs.folders import CONFIG_FILE, DATA_FILE, INFO_FILE, SPLIT_FILE
from bayesnn.runs.integrity import RESTORE

_PARTS = "train", "val", "test"


def write_split(folder: Path, config: RunConfig, splits: Splits) -> None:
    """Write the split, or the rows themselves if they came from a run of format 1."""
    notes = integrity.notes_for(config, splits.schema)
    if splits.source is not None and splits.layout is not None:
        holdouts = {"": splits.layout.holdout, "known.": splits.layout.known}
        tensors = {
            prefix + name: torch.tensor(values)
            for prefix, holdout in holdouts.items()
            for name, values in zip(Holdout._fields, holdout or (), strict=False)
        }
        write_tensors(folder / SPLIT_FILE, tensors, notes)
    elif splits.is_from_run and config.data not in NAMED_SETS:
        pairs = {part: zip("xy", getattr(splits, part), strict=True) for part in _PARTS}
        tensors = {f"{part}.{k}": t for part, pair in pairs.items() for k, t in pair}
        write_tensors(folder / DATA_FILE, tensors, notes | {"test_names": splits.test_names})


def read_splits(
    folder: Path,
    config: RunConfig,
    info: FitInfo,
    data: str | None = None,
    backbone: str | None = None,
) -> Splits:
    """The rows that the run trained on and held out.

    `data` and `backbone` are the new paths of those, if they have moved.
    """
    from bayesnn.data.datasets import load_again, load_named  # Predicting need not import these.

    schema, device, progress = info.data_schema, config.device, config.progress
    if backbone and schema.backbone:
        schema = schema.model_copy(update={"backbone": schema.backbone.moved_to(backbone)})
    if info.source is not None:
        path, layout = info.source.locate(data, config.data), _layout(folder, config, info)
        splits = load_again(
            info.dataset,
            path,
            info.source,
            config,
            schema,
            layout,
            device=device,
            progress=progress,
        )
    elif config.data not in NAMED_SETS or (folder / DATA_FILE).exists():
        return _saved_rows(folder / DATA_FILE, config, info)
    elif config.data != info.dataset:
        raise InputError(f"{folder} trained on {info.dataset}; restore data in {CONFIG_FILE}")
    else:
        splits = load_named(info.dataset, config, schema.backbone, device=device, progress=progress)
    splits.schema = info.data_schema if schema.backbone else splits.schema
    return splits


def _layout(folder: Path, config: RunConfig, info: FitInfo) -> Layout:
    tensors, notes = read_tensors(folder / SPLIT_FILE, RESTORE)
    integrity.require_saved_with(folder / SPLIT_FILE, notes, config, info.data_schema)

    def holdout(fields: dict[str, Tensor]) -> Holdout:
        return Holdout(*(fields[name].numpy() for name in Holdout._fields))

    known = under("known.", tensors)
    return Layout(info.grouping, holdout(tensors), holdout(known) if known else None)


def _saved_rows(path: Path, config: RunConfig, info: FitInfo) -> Splits:
    """Format 1 kept the encoded rows, and thumbnails of the first test photos."""
    tensors, notes = read_tensors(path, RESTORE)
    if notes is not None:
        integrity.require_saved_with(path, notes, config, info.data_schema)
    thumbnails, names = tensors.pop("test.pictures", ()), (notes or {}).get("test_names", ())
    if set(tensors) != {f"{part}.{k}" for part in _PARTS for k in "xy"}:
        raise damaged(path, RESTORE)
    train, val, test = pairs = [(tensors[f"{part}.x"], tensors[f"{part}.y"]) for part in _PARTS]
    if notes is None and not all(integrity.is_sound_data(p, info.data_schema) for p in pairs):
        raise InputError(f"{path} is damaged, or does not fit {INFO_FILE}; {RESTORE}")

    def picture(index: int) -> Tensor | None:
        return thumbnails[index] / 255 if index < len(thumbnails) else None

    return Splits(
        info.dataset, info.data_schema, train, val, test, names, picture, is_from_run=True
    )
