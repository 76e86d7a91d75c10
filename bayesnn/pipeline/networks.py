"""The plain networks that a config can name: the reference ones, and users' own."""

import importlib
import inspect
import math
import runpy
import sys
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

from bayesnn.errors import InputError
from bayesnn.limits import MAX_FEATURE_MAP, MAX_PARAMETERS, require_within
from bayesnn.pipeline.methods import MethodOptions, method_of
from bayesnn.pipeline.options import ModelOptions
from bayesnn.pipeline.table.network import TableDesign, TableNetwork


def reference_network(
    config: MethodOptions, shape: list[int], num_outputs: int, design: TableDesign | None = None
) -> nn.Module:
    """Build the CNN, the MLP, the linear model or the table's network, for examples of `shape`."""

    def build() -> nn.Module:
        if config.model == "table":
            return TableNetwork(design or TableDesign(), shape[0], config.hidden, num_outputs)
        return _network(config, shape, num_outputs)

    with torch.device("meta"):  # It takes no memory, and draws no numbers.
        count = sum(p.numel() for p in build().parameters())
    fix = "lower hidden, channels, members, components or image_size"
    require_within("the number of parameters", count * config.num_members, MAX_PARAMETERS, fix)
    return build()


def _network(config: MethodOptions, shape: list[int], num_outputs: int) -> nn.Sequential:
    layers: list[tuple[str, nn.Module]] = []
    if config.model == "cnn":
        layers, shape = _convolutions(config, shape)
    layers.append(("flatten", nn.Flatten()))
    widths = [math.prod(shape), *([] if config.model == "linear" else config.hidden), num_outputs]
    for index in range(1, len(widths)):
        if index > 1 or config.model == "cnn":
            extra = method_of(config).on_hidden_features()
            layers += [(f"{name}{index}", layer) for name, layer in extra.items()]
        layers.append((f"dense{index}", nn.Linear(widths[index - 1], widths[index])))
        layers.append((f"dense{index}_relu", nn.ReLU()))
    return nn.Sequential(OrderedDict(layers[:-1]))


def _convolutions(
    config: ModelOptions, shape: list[int]
) -> tuple[list[tuple[str, nn.Module]], list[int]]:
    """The layers, and the shape of their output."""
    if len(shape) != 3:
        raise InputError("model: cnn needs images; use mlp for a table or a backbone")
    layers: list[tuple[str, nn.Module]] = []
    for index, width in enumerate(config.channels):
        kernel = config.kernel_sizes[index % len(config.kernel_sizes)]
        pool = config.pool_sizes[index % len(config.pool_sizes)]
        name = f"conv{index + 1}"
        sides = [side - kernel + 1 for side in shape[1:]]
        if min(sides) < pool:
            raise InputError(
                f"the images are too small for {name}; raise image_size, use smaller "
                "kernel_sizes, or use model: mlp"
            )
        values, fix = width * math.prod(sides), "lower channels or image_size"
        require_within(f"{name}'s outputs for each image", values, MAX_FEATURE_MAP, fix)
        layers.append((name, nn.Conv2d(shape[0], width, kernel, bias=config.norm == "none")))
        # Pooling first leaves less for the rest to do.
        if pool > 1:
            layers.append((f"{name}_pool", nn.MaxPool2d(pool)))
        if config.norm != "none":
            norm = nn.BatchNorm2d(width) if config.norm == "batch" else nn.GroupNorm(1, width)
            layers.append((f"{name}_norm", norm))
        layers.append((f"{name}_relu", nn.ReLU()))
        shape = [width, *(side // pool for side in sides)]
    return layers, shape


def call_factory(reference: str, input_shape: list[int], num_outputs: int) -> nn.Module:
    """Import and call the user's `module:function` or `file.py:function`."""
    source, _, name = reference.rpartition(":")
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
    offered = {"input_shape": tuple(input_shape), "num_outputs": num_outputs}
    signature = inspect.signature(factory)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError:
        raise InputError(f"model: {name} may require only input_shape and num_outputs") from None
    network = factory(**arguments)
    if not isinstance(network, nn.Module):
        raise InputError(f"model: {name} must return an nn.Module, got {type(network).__name__}")
    return network


def anchored(model: str) -> str:
    """Name a factory's file by its full path, so that no other file of that name is run for it."""
    source, _, name = model.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else model
