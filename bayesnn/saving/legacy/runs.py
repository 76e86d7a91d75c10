"""Runs, estimators and predictors of format 1.

Each network ended in a temperature, a log scale or a count's mean was inside a likelihood that
wrapped the real one, and the calibration of the noise was in run.json. A `Predictor` now holds
these. The first runs have no checksums, so they are judged by what a sound run must hold.
"""

import copy
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
from pydantic import Field
from torch import Tensor, nn

from bayesnn.convert.correlated import Structure, add_posteriors
from bayesnn.data.schema import Schema
from bayesnn.data.splits import Pair, Splits
from bayesnn.data.tables.columns import CategoryColumn, DateColumn, NumericColumn
from bayesnn.environment import seeded
from bayesnn.errors import InputError
from bayesnn.files import INFO_FILE, damaged, read_tensors, write_tensors
from bayesnn.likelihoods import Likelihood, NumericPrediction, RegressionPrediction
from bayesnn.likelihoods.pairing import record_kind
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.run import Run, RunInfo
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.stages import Offset, Standardize
from bayesnn.pipeline.table_network import TableDesign
from bayesnn.posteriors import named_posteriors
from bayesnn.predicting import predictor as current
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.targets import TargetTransform
from bayesnn.records import VersionedRecord
from bayesnn.runs.storage import RESTORE, require_saved_with
from bayesnn.sampling.calls import logits_of

_PARTS = "train", "val", "test"
_INFO_KEYS = {"command", "beta", "num_prior_data", "noise", "noise_scale", "noise_floor"}
_SCHEMA_KEYS = {"classes", "features", "targets", "decimal", "num_columns"}
# The user's own network may have such names too, but all of those are under "network.".
_TEMPERATURE = r"(\d+\.|stack\.)?temperature\.temperature"
_GONE = re.compile(rf"\w+\.(model\.{_TEMPERATURE}|likelihood\.(offset|(log_)?(mean|std)))")
_WRAPPED = re.compile(r"^(\w+\.likelihood\.)(gaussian|counts)\.")


class NoiseShape(VersionedRecord):
    scale: list[float]
    floor: list[float]
    tail: list[float]


class FitInfo(RunInfo):
    """run.json. `noise_floor` is in stds of the target."""

    format_version: int = 1
    design: TableDesign | None = None
    noise_scale: float = 1.0
    noise_floor: float = 0.0
    noise_shape: NoiseShape | None = None
    structures: list[Structure] = Field(default_factory=list)

    def is_sound(self) -> bool:
        return (
            self.model_fields_set >= _INFO_KEYS
            and 0 < self.noise_scale < math.inf
            and 0 <= self.noise_floor < math.inf
            and self.num_prior_data >= 0
            and _is_sound_schema(self.data_schema)
        )


class Member(nn.Module):
    """It has a `model` and a `likelihood`."""


class OnLogScale(Likelihood[NumericPrediction]):
    """A Gaussian on the standardised logarithm of the standardised target plus `offset`."""

    gaussian: Likelihood[NumericPrediction]
    offset: Tensor
    log_mean: Tensor
    log_std: Tensor

    def combine(self, outputs: Iterable[Tensor]) -> NumericPrediction:
        transform = TargetTransform(self.log_mean.tolist(), self.log_std.tolist(), is_log=True)
        positive = transform.decode(self.gaussian.combine(outputs))
        return RegressionPrediction(positive.means - self.offset.cpu(), positive.noise)


class OfCounts(Likelihood[NumericPrediction]):
    """The output is the logarithm of a count's mean over the data's `mean`."""

    counts: Likelihood[NumericPrediction]
    mean: Tensor

    def combine(self, outputs: Iterable[Tensor]) -> NumericPrediction:
        return self.counts.combine(map(Offset(self.mean), outputs))


class Temperature(nn.Module):
    """A network from `load` that was pickled still ends in one."""

    temperature: Tensor

    def forward(self, output: Any) -> Tensor:
        return logits_of(output) / self.temperature


def predictor_from_weights(
    spec: RunSpec,
    info: FitInfo,
    tensors: dict[str, Tensor],
    network: nn.Module | None,
    damage: InputError | None,
) -> current.Predictor | None:
    """None if the tensors do not fit the model. `network` stands in for the user's factory.

    Without a checksum, `damage` is the error for weights that no sound run holds.
    """
    members = nn.ModuleList()
    with seeded(0):  # Building draws numbers, which the caller should not notice.
        for _ in range(spec.method.num_members):
            members.append(_new_member(spec, info, copy.deepcopy(network)))
    try:
        for member, structure in zip(members, info.structures, strict=bool(info.structures)):
            add_posteriors(member.get_submodule("model"), structure)
        members.load_state_dict(tensors)
    except (RuntimeError, AttributeError, KeyError, ValueError):
        return None
    if damage and not _are_sound_weights(members):
        raise damage
    return _predictor(spec, info, members)


def with_designs(config: RunConfig) -> RunConfig:
    """The recipe for tables shared its betas among three designs, the largest to the simplest."""
    if config.model != "table":
        return config
    betas = sorted(set(config.betas), reverse=True)
    designs = [f"linear:{betas.pop(0)}"] if len(betas) > 2 else []
    designs += [f"smooth:{beta}" for beta in betas[:-1] or betas]
    designs += [f"binned:{beta}" for beta in betas[1:] or betas]
    return config.model_copy(update={"designs": designs})


def run_from_pickle(state: dict[str, Any]) -> Run:
    spec, info = RunSpec.of(state["config"]), FitInfo.model_construct(**vars(state["info"]))
    return Run(spec, info, _predictor(spec, info, state["members"]), state.get("history", ()))


def upgrade_predictor(predictor: current.Predictor) -> None:
    """Give a pickled predictor the attributes that it lacks."""
    fresh = current.Predictor.of(predictor.model, predictor.likelihood)
    vars(predictor).update(vars(fresh) | vars(predictor))
    predictor.holds_draws = True


def upgrade_state_dict(predictor: current.Predictor, state: dict[str, Any], prefix: str) -> None:
    """Rewrite the state dict of what `load(run)` gave, or of a predictor of that, in place."""
    today = predictor.state_dict(prefix=prefix)
    pattern = re.compile(rf"{re.escape(prefix)}(model\.)?{_TEMPERATURE}")
    keys = [key for key in state if pattern.fullmatch(key) and key not in today]
    if not keys:
        return
    temperature, *_ = [state.pop(key).item() for key in keys]
    if not keys[0].startswith(f"{prefix}model."):  # It holds the networks alone.
        for key in [key for key in state if key.startswith(prefix)]:
            state[f"{prefix}model.{key.removeprefix(prefix)}"] = state.pop(key)
    replaced = f"{prefix}model.", f"{prefix}draws_"
    state |= {key: t for key, t in today.items() if not key.startswith(replaced)} | state
    state[f"{prefix}calibration.temperature"] = torch.tensor(temperature, dtype=torch.float64)


def upgrade_estimator(state: dict[str, Any]) -> None:
    """A pickled estimator kept its conformal scores itself, in the shape of `y`."""
    conformal = state.pop("_conformal")
    if conformal is not None and "model_" in state:
        tensors = conformal.state()
        if state.get("_is_flat"):
            tensors |= {"scores": tensors["scores"][:, None], "shape": torch.tensor([1])}
        state["model_"].predictor.conformal = type(conformal).from_state(tensors)


def upgrade_checkpoint(path: Path) -> None:
    """Rename a run's checkpoint's tensors for today's networks. A newer one is left as it is."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            if not any(map(_GONE.fullmatch, file.keys())):
                return
    except safetensors.SafetensorError:
        return  # Resuming names the damage.
    tensors, notes = read_tensors(path, "restore it from a backup, or delete it to start again")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        return  # A new checksum would hide the damage.
    if (log_mean := tensors.get("best.likelihood.log_mean")) is not None:
        # On a log scale the NLL was the target's, and is now its logarithm's. `patience` compares
        # the two, so the earlier ones lose the mean log Jacobian.
        jacobian = (log_mean + tensors["best.likelihood.log_std"].log()).sum().item()
        for record in notes["history"]:
            if "val_nll" in record:
                record["val_nll"] -= jacobian
    kept = {_WRAPPED.sub(r"\1", k): t for k, t in tensors.items() if not _GONE.fullmatch(k)}
    write_tensors(path, kept, notes)


def read_rows(path: Path, config: RunConfig, info: RunInfo) -> Splits:
    """A run kept its encoded rows, and thumbnails of the first test photos."""
    tensors, notes = read_tensors(path, RESTORE)
    if notes is not None:
        require_saved_with(path, notes, config, info.data_schema)
    thumbnails, names = tensors.pop("test.pictures", ()), (notes or {}).get("test_names", ())
    if set(tensors) != {f"{part}.{k}" for part in _PARTS for k in "xy"}:
        raise damaged(path, RESTORE)
    train, val, test = pairs = [(tensors[f"{part}.x"], tensors[f"{part}.y"]) for part in _PARTS]
    if notes is None and not all(_is_sound_data(p, info.data_schema) for p in pairs):
        raise InputError(f"{path} is damaged, or does not fit {INFO_FILE}; {RESTORE}")

    def picture(index: int) -> Tensor | None:
        return thumbnails[index] / 255 if index < len(thumbnails) else None

    return Splits(
        info.dataset, info.data_schema, train, val, test, names, picture, is_from_run=True
    )


def write_rows(path: Path, splits: Splits, notes: dict[str, Any]) -> None:
    """For a new run that is made from such a run, whose rows have no other source."""
    pairs = {part: zip("xy", getattr(splits, part), strict=True) for part in _PARTS}
    tensors = {f"{part}.{k}": t for part, pair in pairs.items() for k, t in pair}
    write_tensors(path, tensors, notes | {"test_names": splits.test_names})


def _new_member(spec: RunSpec, info: FitInfo, network: nn.Module | None) -> Member:
    schema, member = info.data_schema, Member()
    model, likelihood = spec.plain_member(schema, info.noise, info.design, network)
    model.network = spec.method.convert(model.get_submodule("network"), None)
    model.temperature = Temperature()
    model.temperature.register_buffer("temperature", torch.ones(()))
    member.model, member.likelihood = model, likelihood
    if spec.output.has_counts:
        member.likelihood, names = OfCounts(), ["mean", "std"]
        member.likelihood.counts = likelihood
    elif info.design is not None and info.design.is_log:
        member.likelihood, names = OnLogScale(), ["offset", "log_mean", "log_std"]
        member.likelihood.gaussian = likelihood
    else:
        names = []
    for name in names:
        member.likelihood.register_buffer(name, torch.ones(len(schema.targets)))
    return member


def _predictor(spec: RunSpec, info: FitInfo, old_members: Iterable[Any]) -> current.Predictor:
    schema, members = info.data_schema, []
    target, stds = spec.output.transform(schema), [column.std for column in schema.targets]
    target = target and TargetTransform(target.center, target.scale)  # It had no bounds.
    for old in old_members:
        model, likelihood = old.model, old.likelihood
        temperature = model.temperature.temperature.item()
        del model.temperature
        if isinstance(likelihood, OfCounts):
            likelihood, model.offset = likelihood.counts, Offset(schema.target_scale()[0])
        if isinstance(likelihood, OnLogScale):
            center = schema.target_scale()[1].log() + likelihood.log_mean.cpu()
            target = TargetTransform(center.tolist(), likelihood.log_std.tolist(), is_log=True)
            likelihood = likelihood.gaussian
        record_kind(model, likelihood)
        for _, posterior in named_posteriors(model) if info.num_prior_data else ():
            posterior.prior.mark_as_from_data()
        members.append(current.Member(model, likelihood))
    predictor = current.Predictor.of(*current.join_members(members))
    predictor.target, predictor.is_stochastic = target, spec.method.is_stochastic
    predictor.calibration = Calibration(temperature)
    if shape := info.noise_shape:
        predictor.calibration = Calibration(1.0, shape.scale, shape.floor, shape.tail)
    elif (info.noise_scale, info.noise_floor) != (1, 0):
        floors = [info.noise_floor * std for std in stds]
        predictor.calibration = Calibration(1.0, [info.noise_scale] * len(stds), floors)
    return predictor


def _are_sound_weights(members: nn.Module) -> bool:
    divisors = [m.temperature for m in members.modules() if isinstance(m, Temperature)]
    divisors += [m.std for m in members.modules() if isinstance(m, Standardize)]
    return all(0 < divisor < math.inf for divisor in divisors) and all(
        parameter.isfinite().all() for parameter in members.parameters()
    )


def _is_sound_schema(schema: Schema) -> bool:
    numbers = [c for c in (*schema.features, *schema.targets) if isinstance(c, NumericColumn)]
    numbers += [c.days for c in schema.features if isinstance(c, DateColumn)]
    categories = [c.categories for c in schema.features if isinstance(c, CategoryColumn)]
    names = [column.name for column in schema.features]
    if schema.kind == "table":
        width = sum(column.width for column in schema.features)
        has_inputs = schema.input_shape == [width]
    else:
        has_inputs = len(schema.input_shape) == (3 if schema.backbone is None else 1)
    if schema.task == "classification":
        has_outputs = len(schema.classes) > 1 and not schema.targets
    else:
        has_outputs = bool(schema.targets) and not schema.classes
    return (
        schema.model_fields_set >= _SCHEMA_KEYS
        and has_inputs
        and (schema.kind == "features") == (schema.backbone is not None)
        and has_outputs
        and min(schema.input_shape) > 0
        and all(math.isfinite(column.mean) and 0 < column.std < math.inf for column in numbers)
        and all(len(set(each)) == len(each) for each in (names, schema.classes, *categories))
    )


def _is_sound_data(pair: Pair, schema: Schema) -> bool:
    x, y = pair
    if schema.task == "classification":
        is_label = (y >= 0) & (y < len(schema.classes))
        has_targets = y.shape == x.shape[:1] and y.dtype == torch.long and is_label.all()
    else:
        has_targets = y.shape == (len(x), len(schema.targets)) and y.isfinite().all()
    return bool(has_targets and list(x.shape[1:]) == schema.input_shape and x.isfinite().all())
