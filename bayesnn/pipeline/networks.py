"""The values of `model`: the plain networks that a config can name, each with its own options."""

import importlib
import inspect
import math
import runpy
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from torch import nn

from bayesnn.errors import InputError
from bayesnn.limits import MAX_FEATURE_MAP, require_within
from bayesnn.pipeline.table_network import TableDesign, TableNetwork

_Layers = list[tuple[str, nn.Module]]
# Gives the named layers to put before each dense layer that takes hidden features.
BeforeDense = Callable[[], dict[str, nn.Module]]


@dataclass(frozen=True)
class Network:
    """A subclass's fields are the config's keys that it reads."""

    has_convolutions: ClassVar[bool] = False
    # Whether a mixture's components train as one model, on the same batches and one likelihood.
    # Otherwise each trains alone, from its own seed.
    trains_together: ClassVar[bool] = False

    def build(self, shape: list[int], num_outputs: int, before_dense: BeforeDense) -> nn.Module:
        """A new plain network for examples of this shape."""
        raise NotImplementedError


@dataclass(frozen=True)
class Linear(Network):
    trains_together = True

    def build(self, shape: list[int], num_outputs: int, before_dense: BeforeDense) -> nn.Module:
        return _with_dense_layers([], [math.prod(shape), num_outputs], before_dense)


@dataclass(frozen=True)
class MLP(Network):
    trains_together = True
    hidden: Sequence[int]

    def build(self, shape: list[int], num_outputs: int, before_dense: BeforeDense) -> nn.Module:
        return _with_dense_layers([], [math.prod(shape), *self.hidden, num_outputs], before_dense)


@dataclass(frozen=True)
class CNN(Network):
    has_convolutions = True
    channels: Sequence[int]
    kernel_sizes: Sequence[int]
    pool_sizes: Sequence[int]
    norm: Literal["none", "batch", "group"]
    hidden: Sequence[int]

    def build(self, shape: list[int], num_outputs: int, before_dense: BeforeDense) -> nn.Module:
        if len(shape) != 3:
            raise InputError("model: cnn needs images; use mlp for a table or a backbone")
        layers: _Layers = []
        for index, width in enumerate(self.channels):
            kernel = self.kernel_sizes[index % len(self.kernel_sizes)]
            pool = self.pool_sizes[index % len(self.pool_sizes)]
            name = f"conv{index + 1}"
            sides = [side - kernel + 1 for side in shape[1:]]
            if min(sides) < pool:
                raise InputError(
                    f"the images are too small for {name}; raise image_size, use smaller "
                    "kernel_sizes, or use model: mlp"
                )
            values, fix = width * math.prod(sides), "lower channels or image_size"
            require_within(f"{name}'s outputs for each image", values, MAX_FEATURE_MAP, fix)
            layers.append((name, nn.Conv2d(shape[0], width, kernel, bias=self.norm == "none")))
            # Pooling first leaves less for the rest to do.
            if pool > 1:
                layers.append((f"{name}_pool", nn.MaxPool2d(pool)))
            if self.norm != "none":
                norm = nn.BatchNorm2d(width) if self.norm == "batch" else nn.GroupNorm(1, width)
                layers.append((f"{name}_norm", norm))
            layers.append((f"{name}_relu", nn.ReLU()))
            shape = [width, *(side // pool for side in sides)]
        widths = [math.prod(shape), *self.hidden, num_outputs]
        return _with_dense_layers(layers, widths, before_dense)


@dataclass(frozen=True)
class TableRecipe(Network):
    """Several designs of network train on folds, and those that do best together are mixed."""

    trains_together = True
    hidden: Sequence[int]
    designs: Sequence[str]

    def build(
        self,
        shape: list[int],
        num_outputs: int,
        before_dense: BeforeDense,
        design: TableDesign | None = None,
    ) -> nn.Module:
        return TableNetwork(design or TableDesign(), shape[0], self.hidden, num_outputs)


@dataclass(frozen=True)
class Factory(Network):
    """The user's `module:function` or `file.py:function`. Building it runs their code."""

    has_convolutions = True
    model: str

    def build(self, shape: list[int], num_outputs: int, before_dense: BeforeDense) -> nn.Module:
        source, _, name = self.model.rpartition(":")
        sys.path.insert(0, str(Path(source).parent if source.endswith(".py") else Path.cwd()))
        try:
            is_file = source.endswith(".py")
            factory = (
                runpy.run_path(source) if is_file else vars(importlib.import_module(source))
            ).get(name)
        except (ImportError, OSError, SyntaxError, ValueError) as error:
            raise InputError(f"model: cannot import {source!r}: {error}") from None
        finally:
            sys.path.pop(0)
        if not callable(factory):
            raise InputError(f"model: {source} has no function {name!r}")
        offered = {"input_shape": tuple(shape), "num_outputs": num_outputs}
        signature = inspect.signature(factory)
        arguments = {key: value for key, value in offered.items() if key in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError:
            raise InputError(
                f"model: {name} may require only input_shape and num_outputs"
            ) from None
        network = factory(**arguments)
        if not isinstance(network, nn.Module):
            raise InputError(
                f"model: {name} must return an nn.Module, got {type(network).__name__}"
            )
        return network


NETWORKS: dict[str, type[Network]] = {
    "cnn": CNN,
    "mlp": MLP,
    "linear": Linear,
    "table": TableRecipe,
}


def anchored(model: str) -> str:
    """Name a factory's file by its full path, so that no other file of that name is run for it."""
    source, _, name = model.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else model


def _with_dense_layers(layers: _Layers, widths: list[int], before_dense: BeforeDense) -> nn.Module:
    takes_hidden_features = bool(layers)
    layers = [*layers, ("flatten", nn.Flatten())]
    for index in range(1, len(widths)):
        if takes_hidden_features or index > 1:
            layers += [(f"{name}{index}", layer) for name, layer in before_dense().items()]
        layers.append((f"dense{index}", nn.Linear(widths[index - 1], widths[index])))
        layers.append((f"dense{index}_relu", nn.ReLU()))
    return nn.Sequential(OrderedDict(layers[:-1]))
