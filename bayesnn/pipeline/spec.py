"""A flat config as frozen, typed parts, and the options that those parts leave unread."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from bayesnn.data.options import NAMED_SETS, DataOptions, ImageOptions, TableOptions
from bayesnn.data.schema import Schema
from bayesnn.data.splits import Splits, input_positions
from bayesnn.limits import MAX_PARAMETERS, require_within
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.methods import METHODS, PRIORS, Method
from bayesnn.pipeline.networks import NETWORKS, Factory, Linear, Network, TableRecipe
from bayesnn.pipeline.outputs import Noise, Output
from bayesnn.pipeline.stages import FixedLength, HideWords, Offset, PrincipalAxes, Standardize
from bayesnn.pipeline.table_network import TableDesign
from bayesnn.predicting.predictor import Member
from bayesnn.records import warn_ignored
from bayesnn.training.options import TrainerOptions

Part = TypeVar("Part")
_MAX_AXES = 4096


@dataclass(frozen=True)
class RunSpec:
    """All that fitting reads.

    Attributes:
        config: the flat form, with every default settled, which a run keeps as config.yaml.
        training: `Trainer`'s options, less those of the objective, which are the method's.
    """

    config: RunConfig
    data: DataOptions
    network: Network
    method: Method
    output: Output
    training: TrainerOptions
    calibrate: bool
    seed: int

    @classmethod
    def of(cls, config: RunConfig) -> "RunSpec":
        method = _filled(METHODS[config.method], config)
        training = config.model_dump(
            include=set(TrainerOptions.model_fields) - {"beta", "kl_warmup"}
        )
        if config.plain_lr is not None and not method.is_variational:
            training |= {"optimizer": "adam", "lr": config.plain_lr}
        return cls(
            config,
            config.part(DataOptions),
            _filled(NETWORKS.get(config.model, Factory), config),
            method,
            _filled(Output, config),
            TrainerOptions.parse(training),
            config.calibrate,
            config.seed,
        )

    @property
    def is_table_recipe(self) -> bool:
        return isinstance(self.network, TableRecipe)

    def plain_member(
        self,
        schema: Schema,
        noise: Noise,
        design: TableDesign | None = None,
        network: nn.Module | None = None,
    ) -> Member:
        """A new network between its fixed stages, before any posterior, and its likelihood.

        A given `network` stands in for what the user's factory would build.
        """
        likelihood, num_outputs = self.output.build(schema, noise)
        stages: OrderedDict[str, nn.Module] = OrderedDict()
        if network is None and isinstance(self.network, Factory):
            network = self.network.build(schema.input_shape, num_outputs, self.method.before_dense)
        elif network is None:
            network = self._built_in_network(schema.input_shape, num_outputs, design)
            if schema.kind == "images":
                stages["standardize"] = Standardize()
            if schema.kind == "features":
                stages["length"] = FixedLength()
                if isinstance(self.network, Linear) and schema.input_shape[0] <= _MAX_AXES:
                    stages["rotation"] = PrincipalAxes(schema.input_shape[0])
        if texts := schema.texts:
            stages["words"] = HideWords(input_positions(schema, texts), schema.input_shape[0])
        stages["network"] = self.method.prepare(network)
        if self.output.has_counts:
            stages["offset"] = Offset(schema.target_scale()[0])
        member = Member(nn.Sequential(stages), likelihood)
        if self.is_table_recipe:  # Whatever torch's default type is.
            nn.ModuleList(member).float()
        return member

    def new_member(self, splits: Splits, noise: Noise, design: TableDesign | None = None) -> Member:
        """A member that is ready to train."""
        member = self.plain_member(splits.schema, noise, design)
        member.model.network = self.method.convert(member.model.get_submodule("network"), splits)
        return member

    def _built_in_network(
        self, shape: list[int], num_outputs: int, design: TableDesign | None
    ) -> nn.Module:
        arguments: list[Any] = [shape, num_outputs, self.method.before_dense]
        arguments += [design] if self.is_table_recipe else []
        with torch.device("meta"):  # It takes no memory, and draws no numbers.
            count = sum(p.numel() for p in self.network.build(*arguments).parameters())
        fix = "lower hidden, channels, members, components or image_size"
        total = count * self.method.num_members
        require_within("the number of parameters", total, MAX_PARAMETERS, fix)
        return self.network.build(*arguments)


def _filled(kind: type[Part], config: RunConfig) -> Part:
    """The part, with each of its fields from the config's key of that name."""
    values = {name: getattr(config, name) for name in _fields_of(kind)}
    values = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
    if "prior" in values:
        values["prior"] = _filled(PRIORS[config.prior], config)
    return kind(**values)


def _fields_of(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def options_of(*kinds: Any) -> list[str]:
    """The keys that any of these kinds of part may read, those of a prior included."""
    names = [name for kind in kinds for name in _fields_of(kind)]
    return list(dict.fromkeys(names + (options_of(*PRIORS.values()) if "prior" in names else [])))


def warn_of_unread_options(given: RunConfig, spec: RunSpec, schema: Schema) -> None:
    """`given` is what the user asked for, before the defaults were settled."""
    for names, reason in _unread_options(given, spec, schema):
        warn_ignored(given, " ".join(names), reason)


def _unread_options(
    given: RunConfig, spec: RunSpec, schema: Schema
) -> Iterator[tuple[Iterable[str], str]]:
    def of_other_kinds(chosen: Any, kinds: dict[str, Any]) -> list[str]:
        return [name for name in options_of(*kinds.values()) if name not in options_of(chosen)]

    config, method = spec.config, spec.method
    # A `beta_grid` or a `likelihood` that has no use is an error, so it needs no warning.
    of_methods = [name for name in of_other_kinds(method, METHODS) if name != "beta_grid"]
    yield of_methods, f"with method: {config.method}"
    if method.is_variational:
        yield of_other_kinds(PRIORS[config.prior], PRIORS), f"with prior: {config.prior}"
    of_networks = of_other_kinds(spec.network, NETWORKS)
    if isinstance(spec.network, Factory):
        yield of_networks, "on your own model"
        if "dropout" in options_of(method):
            yield ["dropout"], "on your own model, whose layers keep their rates"
    else:
        of_networks += [] if spec.network.has_convolutions else ["conv_estimator"]
        yield of_networks, f"with model: {config.model}"
    if schema.classes:
        yield ["noise"], "in classification"
    if schema.kind == "table":
        yield ImageOptions.model_fields, "on a table"
    else:
        yield TableOptions.model_fields, "on images"

    # In these, one option's value makes another idle.
    if config.beta_grid:
        yield ["beta"], "with a beta_grid"
    if spec.is_table_recipe and "designs" in given.model_fields_set:
        yield ["beta", "beta_grid"], "with designs, which have their own"
    if schema.backbone:
        yield ["image_size"], "with a backbone, which has its own"
    if config.data in NAMED_SETS:
        yield ["image_size", "test_fraction"], f"on {config.data}"
