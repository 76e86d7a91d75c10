"""Writing a run, and opening one. That reads YAML, JSON and safetensors, and runs no code.

A file of tensors has a checksum, and notes that tie it to the run.json and the config.yaml that it
was saved with.
"""

import contextlib
import copy
import functools
import json
import os
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from torch import nn

from bayesnn.devices import cpu_by_default
from bayesnn.environment import seeded
from bayesnn.errors import InputError
from bayesnn.files import (
    CHECKPOINT_FILE,
    INFO_FILE,
    POSTERIOR_FILE,
    checksum,
    damaged,
    read_tensors,
    require_known_format,
    write_json,
    write_text,
)
from bayesnn.pipeline.config import ModelOptions, RunConfig
from bayesnn.pipeline.config_file import read_config
from bayesnn.pipeline.run import Run, RunInfo
from bayesnn.pipeline.spec import RunSpec
from bayesnn.predicting.predictor import Predictor, join_members
from bayesnn.runs import folders
from bayesnn.runs.folders import CONFIG_FILE
from bayesnn.saving import form
from bayesnn.saving.folder import MODEL_FILE, WEIGHTS_FILE, read_model, write_model

RESTORE = "restore it, or train again"
# Keys that are in every run, and whose defaults would give another model or other data.
_CONFIG_KEYS = {"method", "model", "dropout", "pool_sizes", "prior", "data", "split_seed"}
_CONFIG_KEYS |= {"val_fraction", "val_samples"}  # The last that every release writes.
# A factory's file may move, and run.json holds the noise that was chosen.
_TIED_OPTIONS = {*ModelOptions.model_fields, "split_seed", "val_fraction"} - {"model", "noise"}


def write_run(folder: Path, run: Run) -> None:
    """Write run.json and the predictor."""
    write_info(folder, run.info)
    write_model(folder, run.predictor, **notes_for(run.config, run.info))


def write_info(folder: Path, info: RunInfo) -> None:
    write_json(folder / INFO_FILE, info.model_dump())


def write_config(folder: Path, config: RunConfig) -> None:
    write_text(folder / CONFIG_FILE, yaml.safe_dump(config.model_dump(), allow_unicode=True))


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
        The run, with its `config`, `schema`, `predictor` and `predict`, on the CPU.
    """
    folder = Path(run_dir).expanduser()
    folders.recover(folder)
    config, info = read_header(folder)
    if model is None:
        require_trust(config, trust_code)
    spec, path = RunSpec.of(config), folder / WEIGHTS_FILE
    fix = f"finish or rebuild it with: bayesnn train --out {folder} --resume"
    fix = fix if info.command == "train" else f"run `bayesnn {info.command}` again"
    if info.format_version == 1:
        from bayesnn.saving.legacy.runs import FitInfo, predictor_from_weights

        assert isinstance(info, FitInfo)
        tensors, notes = read_tensors(path, fix)
        if notes is not None:
            require_saved_with(path, notes, config, info)
        damage = damaged(path, fix) if notes is None else None
        predictor = predictor_from_weights(spec, info, tensors, model, damage)
    else:
        description, tensors, notes = read_model(folder, fix)
        require_saved_with(path, notes, config, info)
        predictor, untrained = None, _untrained(spec, info, model)
        with contextlib.suppress(InputError):
            predictor = form.restored_predictor(description, tensors, untrained, None, path)
    if predictor is None and model is not None:
        fix = "give what the run's factory builds" if config.has_own_model else "leave model= out"
        raise InputError(f"{path} does not fit the model that you gave; {fix}")
    if predictor is None:
        raise InputError(
            f"{path} does not fit the model; undo any change to {CONFIG_FILE}, {INFO_FILE} or "
            "your own model's code"
        )
    return Run(spec, info, predictor)


def _untrained(spec: RunSpec, info: RunInfo, network: nn.Module | None) -> Predictor:
    """Each fit's plain network, or a table's plain networks. Known groups have their own."""
    designs = [design for design in info.designs for _ in range(spec.method.num_members)]
    with seeded(0):  # Building draws numbers, which the caller should not notice.
        member = functools.partial(spec.plain_member, info.data_schema, info.noise)
        plain = list(map(member, designs)) or [member(network=copy.deepcopy(network))]
    predictor = Predictor.of(*join_members(plain))
    predictor.known = _untrained(spec, info.known, network) if info.known else None
    return predictor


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
        stored = MODEL_FILE, CHECKPOINT_FILE, POSTERIOR_FILE
        if (
            any((folder / name).is_file() for name in stored)
            and not (folder / CONFIG_FILE).exists()
        ):
            raise InputError(
                f"{folder} is not a run: it is from save, Trainer or save_pretrained; in Python, "
                "open it with load(folder, model=plain), and use the model that this gives"
            )
        cause = f"it has no {INFO_FILE}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a run: {cause}; name a folder from `bayesnn train`")
    try:
        info = _parsed_info(path)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        if folders.is_run(folder):
            raise damaged(path, RESTORE) from None
        raise InputError(f"{folder} is not a run: {path} is damaged, or not bayesnn's") from None
    values = read_config(folder / CONFIG_FILE)
    if not set(values) >= _CONFIG_KEYS:
        raise damaged(folder / CONFIG_FILE, "restore it")
    try:
        config = RunConfig.parse(values)
    except InputError as error:
        raise InputError(f"{folder / CONFIG_FILE}: {error}") from None
    if "designs" not in values:
        from bayesnn.saving.legacy.runs import with_designs

        config = with_designs(config)
    return config, info


def _parsed_info(path: Path) -> RunInfo:
    content = json.loads(path.read_bytes())
    require_known_format(path, content["format_version"])
    if content["format_version"] != 1:
        return RunInfo.model_validate_json(json.dumps(content), strict=True)
    from bayesnn.saving.legacy.runs import FitInfo

    info = FitInfo.model_validate_json(json.dumps(content), strict=True)
    if not info.is_sound():
        raise damaged(path, RESTORE)
    return info


def fingerprint(content: BaseModel) -> str:
    """A checksum that a file's layout does not change, nor a later version's optional fields."""
    typed = content.model_validate(content.model_dump())
    return checksum(typed.model_dump(exclude_defaults=True, exclude={"format_version"}))


def notes_for(config: RunConfig, described: BaseModel) -> dict[str, Any]:
    """What ties the weights to all of run.json, and the split to its schema."""
    return {"run": fingerprint(described), "options": config.model_dump(include=_TIED_OPTIONS)}


def require_saved_with(path: Path, notes: object, config: RunConfig, described: BaseModel) -> None:
    """Refuse tensors that were saved with another run.json, or with other options."""
    if not isinstance(notes, dict) or notes.get("run") != fingerprint(described):
        raise InputError(
            f"{path} was not saved with this {INFO_FILE}: one is damaged or edited, or another "
            f"command has just replaced it; {RESTORE}"
        )
    for key, was in notes["options"].items():
        if getattr(config, key, was) != was:
            raise InputError(f"{path} was saved with {key}: {was}; restore that in {CONFIG_FILE}")
