"""A trained run, and its folder. Opening one reads YAML, JSON and safetensors, and runs no code."""

import copy
import json
import os
from pathlib import Path

import yaml
from torch import nn

from bayesnn.data import mnist
from bayesnn.errors import InputError
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.config_file import read_config
from bayesnn.pipeline.datasets import load_splits
from bayesnn.pipeline.fitted import FitInfo, FittedModel
from bayesnn.pipeline.models import build_member
from bayesnn.pipeline.splits import Splits
from bayesnn.training.environment import seeded
from bayesnn.training.files import (
    FORMAT_VERSION,
    read_tensors,
    require_known_format,
    write_json,
    write_tensors,
    write_text,
)

CONFIG_FILE, INFO_FILE = "config.yaml", "run.json"
WEIGHTS_FILE, DATA_FILE = "weights.safetensors", "data.safetensors"
_PARTS = ("train", "val", "test")


class RunInfo(FitInfo):
    """The content of run.json."""

    format_version: int = FORMAT_VERSION


class Run(FittedModel):
    """A fitted model that is kept in a folder. `FittedModel` has its fields and `predict`."""

    @classmethod
    def of(cls, fitted: FittedModel) -> "Run":
        return cls(fitted.config, RunInfo(**dict(fitted.info)), fitted.members, fitted.history)

    def save(self, folder: Path) -> None:
        # The weights come last: a folder that has them is complete.
        write_json(folder / INFO_FILE, self.info.model_dump())
        write_tensors(folder / WEIGHTS_FILE, nn.ModuleList(self.members).state_dict())


def load(
    run_dir: str | os.PathLike[str], *, model: nn.Module | None = None, trust_code: bool = False
) -> nn.Module:
    """Load the trained model of a run.

    Args:
        run_dir: a folder from `bayesnn train` or `bayesnn certify`.
        model: for a run whose config names the user's own factory, what that factory builds.
        trust_code: instead, allow that factory to be imported and called.

    Returns:
        The model, on the CPU and in eval mode.
    """
    return open_run(run_dir, model=model, trust_code=trust_code).model


def open_run(
    run_dir: str | os.PathLike[str], *, model: nn.Module | None = None, trust_code: bool = False
) -> Run:
    """Open a run of any method, to predict in the user's own units.

    Args:
        run_dir: a folder from `bayesnn train` or `bayesnn certify`.
        model: for a run whose config names the user's own factory, what that factory builds.
        trust_code: instead, allow that factory to be imported and called.

    Returns:
        The run, with its `config`, `schema`, `model` and `predict`, on the CPU.
    """
    folder = Path(run_dir)
    config, info = read_header(folder)
    if model is None:
        require_trust(config, trust_code)
    tensors, _ = read_tensors(
        folder / WEIGHTS_FILE, f"finish or rebuild it with: bayesnn train --out {folder} --resume"
    )
    chosen = config.model_copy(update={"noise": info.noise})
    with seeded(0):  # Building a model draws numbers, which the caller's generator should not feel.
        members = [
            build_member(chosen, info.data_schema, copy.deepcopy(model))
            for _ in range(config.num_members)
        ]
    try:
        nn.ModuleList(members).eval().load_state_dict(tensors)
    except RuntimeError:
        raise InputError(
            f"{folder / WEIGHTS_FILE} does not fit the model; undo any change to {CONFIG_FILE} "
            "or to your own model's code"
        ) from None
    return Run(config, info, members)


def require_trust(config: RunConfig, trust_code: bool) -> None:
    if config.has_own_model and not trust_code:
        raise InputError(
            f"this run builds its model by running the code in {config.model!r}; if you trust it, "
            "pass --trust-code (in Python, trust_code=True or model=...)"
        )


def read_header(folder: Path) -> tuple[RunConfig, RunInfo]:
    """Read a run's config.yaml and run.json."""
    path = folder / INFO_FILE
    if not path.is_file():
        raise InputError(
            f"{folder} is not a run: it has no {INFO_FILE}; name a folder from `bayesnn train`"
        )
    try:
        content = json.loads(path.read_bytes())
        require_known_format(path, content["format_version"])
        info = RunInfo.model_validate(content)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is truncated or damaged; restore it, or train again") from None
    values = read_config(folder / CONFIG_FILE)
    if "val_samples" not in values:  # The last key that is written.
        raise InputError(f"{folder / CONFIG_FILE} is truncated or damaged; restore it")
    return RunConfig.parse(values), info


def write_header(folder: Path, config: RunConfig, splits: Splits, info: RunInfo) -> None:
    """Write all but the weights. The user's own data is copied in, to outlive its file."""
    write_json(folder / INFO_FILE, info.model_dump())  # First, as it marks the folder as ours.
    if config.data not in mnist.NAMES:
        tensors = {
            f"{part}.{k}": t
            for part in _PARTS
            for k, t in zip("xy", getattr(splits, part), strict=True)
        }
        write_tensors(folder / DATA_FILE, tensors)
    write_config(folder, config)


def write_config(folder: Path, config: RunConfig) -> None:
    write_text(folder / CONFIG_FILE, yaml.safe_dump(config.model_dump(), allow_unicode=True))


def read_splits(folder: Path, config: RunConfig, info: FitInfo) -> Splits:
    """Read the very rows that the run trained on and held out."""
    if config.data in mnist.NAMES:
        return load_splits(config)
    tensors, _ = read_tensors(folder / DATA_FILE, "restore it, or train again")
    pairs = ((tensors[f"{part}.x"], tensors[f"{part}.y"]) for part in _PARTS)
    return Splits(info.dataset, info.data_schema, *pairs)
