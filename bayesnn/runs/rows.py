"""A run's split. A run stores which part each row is in, and reads the rows from their source."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from bayesnn.data.holdout import Holdout
from bayesnn.data.options import NAMED_SETS, DataOptions
from bayesnn.data.splits import Layout, Splits
from bayesnn.errors import InputError
from bayesnn.files import read_tensors, under, write_tensors
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.run import RunInfo
from bayesnn.runs.folders import CONFIG_FILE, DATA_FILE, SPLIT_FILE
from bayesnn.runs.storage import RESTORE, notes_for, require_saved_with

log = logging.getLogger(__name__)


def write_split(folder: Path, config: RunConfig, splits: Splits) -> None:
    """Write the split, or the rows themselves if they came from a run of format 1."""
    notes = notes_for(config, splits.schema)
    if splits.source is not None and splits.layout is not None:
        holdouts = {"": splits.layout.holdout, "known.": splits.layout.known}
        tensors = {
            prefix + name: torch.tensor(values)
            for prefix, holdout in holdouts.items()
            for name, values in zip(Holdout._fields, holdout or (), strict=False)
        }
        write_tensors(folder / SPLIT_FILE, tensors, notes)
    elif splits.is_from_run and config.data not in NAMED_SETS:
        from bayesnn.saving.legacy.runs import write_rows

        log.warning(
            "The new run keeps the old run's copy of your rows, in %s. To share a run without "
            "them, train it again.",
            DATA_FILE,
        )
        write_rows(folder / DATA_FILE, splits, notes)


def read_splits(
    folder: Path,
    config: RunConfig,
    info: RunInfo,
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
            config.part(DataOptions),
            schema,
            layout,
            device=device,
            progress=progress,
        )
    elif config.data not in NAMED_SETS or (folder / DATA_FILE).exists():
        from bayesnn.saving.legacy.runs import read_rows

        return read_rows(folder / DATA_FILE, config, info)
    elif config.data != info.dataset:
        raise InputError(f"{folder} trained on {info.dataset}; restore data in {CONFIG_FILE}")
    else:
        splits = load_named(info.dataset, config, schema.backbone, device=device, progress=progress)
    splits.schema = info.data_schema if schema.backbone else splits.schema
    return splits


def _layout(folder: Path, config: RunConfig, info: RunInfo) -> Layout:
    tensors, notes = read_tensors(folder / SPLIT_FILE, RESTORE)
    require_saved_with(folder / SPLIT_FILE, notes, config, info.data_schema)

    def holdout(fields: dict[str, Tensor]) -> Holdout:
        return Holdout(*(fields[name].numpy() for name in Holdout._fields))

    known = under("known.", tensors)
    return Layout(info.grouping, holdout(tensors), holdout(known) if known else None)
