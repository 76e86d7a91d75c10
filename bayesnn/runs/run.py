"""A trained run, and its folder. Opening one reads YAML, JSON and safetensors, and runs no code."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from bayesnn.data.splits import Splits
from bayesnn.devices import cpu_by_default
from bayesnn.errors import InputError
from bayesnn.files import (
    FORMAT_VERSION,
    damaged,
    json_text,
    read_tensors,
    replacing,
    require_known_format,
    write_json,
    write_tensors,
    write_text,
)
from bayesnn.likelihoods import LikelihoodLike
from bayesnn.likelihoods.lognormal import PositivePrediction
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.config_file import read_config
from bayesnn.pipeline.fitted import FitInfo, FittedModel
from bayesnn.runs import integrity, staging
from bayesnn.runs.contents import (
    CONFIG_FILE,
    INFO_FILE,
    WEIGHTS_FILE,
    is_run,
    require_replaceable,
)
from bayesnn.runs.integrity import RESTORE
from bayesnn.runs.rows import write_split
from bayesnn.runs.trained import holds_trained_model, load_trained
from bayesnn.runs.weights import MisfitError, restored, tensors_of


class RunInfo(FitInfo):
    """The content of run.json."""

    format_version: int = FORMAT_VERSION

    def content(self) -> dict[str, Any]:
        """With the version first, by which even a truncated file is known for a run's."""
        return {"format_version": self.format_version} | self.model_dump()


class Run(FittedModel):
    """A fitted model that is kept in a folder. `FittedModel` has its fields and `predict`."""

    @classmethod
    def of(cls, fitted: FittedModel) -> "Run":
        fields: dict[str, Any] = vars(fitted) | {"info": RunInfo(**dict(fitted.info))}
        return cls(**fields)

    def save(self, folder: Path) -> None:
        """Write run.json and the weights. Neither is replaced until both are on the disk."""
        require_replaceable(folder, (INFO_FILE, WEIGHTS_FILE))
        info = RunInfo(**dict(self.info))
        notes = integrity.notes_for(self.config, info)
        with replacing(folder / INFO_FILE) as scratch:
            scratch.write_text(json_text(info.content()), encoding="utf-8")
            write_tensors(folder / WEIGHTS_FILE, tensors_of(self), notes)


def load(
    run_dir: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    trust_code: bool = False,
    likelihood: LikelihoodLike | None = None,
) -> nn.Module:
    """Load a trained model.

    Args:
        run_dir: a folder from `bayesnn train`, `bayesnn certify`, `Trainer` or `save_pretrained`.
        model: the plain model, which is copied. A command's run needs it only if its config names
            the user's own factory.
        trust_code: instead, allow that factory to be imported and called.
        likelihood: the user's own, whose saved parameters are loaded into a copy. A built-in one
            is restored without it.

    Returns:
        The model in eval mode, on the CPU or where `model` is. From `Trainer` or `ELBOTrainer`, its
        `likelihood` is the trained one, which `predict` uses.
    """
    folder = Path(run_dir)
    staging.recover(folder)
    if not (folder / INFO_FILE).exists() and holds_trained_model(folder):
        return load_trained(folder, model, likelihood)
    if likelihood is not None:
        raise InputError(f"{folder} is no folder of Trainer's; leave likelihood out")
    run = open_run(run_dir, model=model, trust_code=trust_code)
    if run.prediction_type is PositivePrediction:
        warnings.warn(
            "this run's networks give the target's standardised logarithm; for the target itself, "
            "use open_run(...).predict, or train with --model mlp",
            stacklevel=2,
        )
    if run.config.has_counts:
        warnings.warn(
            "this run's networks give the logarithm of a count's mean over the training rows' "
            "mean; for the counts themselves, use open_run(...).predict",
            stacklevel=2,
        )
    return run.model


@cpu_by_default()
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
    staging.recover(folder)
    config, info = read_header(folder)
    if model is None:
        require_trust(config, trust_code)
    fix = f"finish or rebuild it with: bayesnn train --out {folder} --resume"
    fix = fix if info.command == "train" else f"run `bayesnn {info.command}` again"
    tensors, notes = read_tensors(folder / WEIGHTS_FILE, fix)
    if notes is not None:
        integrity.require_saved_with(folder / WEIGHTS_FILE, notes, config, info)
    try:
        run = Run.of(restored(config, info, tensors, model))
    except MisfitError:
        raise InputError(
            f"{folder / WEIGHTS_FILE} does not fit the model; undo any change to {CONFIG_FILE}, "
            f"{INFO_FILE} or your own model's code"
        ) from None
    if notes is None and not integrity.are_sound_weights(run.all_members()):
        raise damaged(folder / WEIGHTS_FILE, fix)
    return run


def require_trust(config: RunConfig, trust_code: bool) -> None:
    if config.has_own_model and not trust_code:
        raise InputError(
            f"this run builds its model by running the code in {config.model!r}; if you trust it, "
            "pass --trust-code (in Python, trust_code=True or model=...)"
        )


def read_header(folder: Path) -> tuple[RunConfig, RunInfo]:
    """Read a run's config.yaml and run.json."""
    path = folder / INFO_FILE
    if not path.is_file() and holds_trained_model(folder) and not (folder / CONFIG_FILE).exists():
        raise InputError(
            f"{folder} is not a run: it is from Trainer or save_pretrained; in Python, open it "
            "with load(folder, model=plain), and use the model that this gives"
        )
    if not path.is_file():
        raise InputError(
            f"{folder} is not a run: it has no {INFO_FILE}; name a folder from `bayesnn train`"
        )
    try:
        content = json.loads(path.read_bytes())
        require_known_format(path, content["format_version"])
        info = RunInfo.model_validate_json(json.dumps(content), strict=True)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        if is_run(folder):
            raise damaged(path, RESTORE) from None
        raise InputError(f"{folder} is not a run: {path} is damaged, or not bayesnn's") from None
    if not integrity.is_sound_info(info):
        raise damaged(path, RESTORE)
    values = read_config(folder / CONFIG_FILE)
    if not integrity.is_whole_config(values):
        raise damaged(folder / CONFIG_FILE, "restore it")
    try:
        return RunConfig.parse(values), info
    except InputError as error:
        raise InputError(f"{folder / CONFIG_FILE}: {error}") from None


def write_header(folder: Path, config: RunConfig, splits: Splits, info: RunInfo) -> None:
    """Write all but the weights."""
    write_json(folder / INFO_FILE, info.content())  # First, as it marks the folder as ours.
    write_split(folder, config, splits)
    write_config(folder, config)


def write_config(folder: Path, config: RunConfig) -> None:
    write_text(folder / CONFIG_FILE, yaml.safe_dump(config.model_dump(), allow_unicode=True))
