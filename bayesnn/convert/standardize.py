"""Standardising raw inputs inside the layer that first takes them.

The layer gets two buffers and a hook, so the model keeps its names and its `forward`. It takes the
same raw inputs as before, and does so when it is saved or exported too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.convert.classes import LAYER_CLASSES
from bayesnn.outliers import without_outliers
from bayesnn.sampling.calls import device_of, dtype_of

TAKES_FEATURES = (*LAYER_CLASSES, nn.RNNBase)
# Initialisers and learning rates suit features between these sizes.
_MIN_STD, _MAX_SIZE = 0.03, 4.0
# A feature that is nearly always the same is divided by this share of its range, not by its std.
_MIN_SHARE_OF_RANGE = 0.1
# Ordinary values then lie within 10. An outlier must not drown the others' gradients.
_LIMIT = 30.0
_MAX_ROWS = 2048


def features_of(layer: nn.Module, inputs: Tensor) -> Tensor:
    """A layer's inputs with a column for each feature or channel, in float64, or some rows."""
    inputs = inputs.detach().movedim(_feature_dim(layer), -1)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > _MAX_ROWS:  # Even steps could all fall on an image's border.
        generator = torch.Generator().manual_seed(0)
        chosen = torch.randint(len(rows), (_MAX_ROWS,), generator=generator, device="cpu")
        rows = rows[chosen.to(rows.device)]
    return rows.cpu().double()


def are_badly_scaled(features: Tensor) -> bool:
    if len(features) < 2 or not features.numel() or not features.isfinite().all():
        return False
    is_large = features.square().mean(0).sqrt().max() > _MAX_SIZE
    return bool(is_large or 0 < features.std(0).max() < _MIN_STD)


def standardize_inputs(layer: nn.Module, features: Tensor) -> None:
    """From now on, the layer first gives these features a mean of 0 and a std of about 1.

    A column of NaN stands for a feature to leave as it is.
    """
    is_kept = features.isnan().all(0)
    features = without_outliers(features.nan_to_num())
    std, mean = torch.std_mean(features, 0)
    spread = features.amax(0) - features.amin(0)
    scale = std.maximum(_MIN_SHARE_OF_RANGE * spread)
    # Nothing shows how much a constant feature may vary, so it gets the largest scale.
    scale = scale.where(spread > 0, mean.abs().clamp_min(scale.max()).clamp_min(1))
    add_input_scaling(layer, len(mean))
    layer.get_buffer("input_center").copy_(mean)
    layer.get_buffer("input_scale").copy_(scale.masked_fill(is_kept, 1))


def add_input_scaling(layer: nn.Module, num_features: int) -> None:
    """Give the layer its buffers and its hook. They change nothing until the buffers are set."""
    if has_input_scaling(layer):
        return
    ones = torch.ones(num_features, device=device_of(layer), dtype=dtype_of(layer))
    layer.register_buffer("input_center", torch.zeros_like(ones))
    layer.register_buffer("input_scale", ones)
    layer.register_forward_pre_hook(_standardized, prepend=True)


def has_input_scaling(layer: nn.Module) -> bool:
    return "input_center" in dict(layer.named_buffers(recurse=False))


def scaled_layers(model: nn.Module) -> dict[str, int]:
    """The number of features of each layer that standardises its inputs, by the layer's name."""
    layers = {name: layer for name, layer in model.named_modules() if has_input_scaling(layer)}
    return {name: len(layer.get_buffer("input_center")) for name, layer in layers.items()}


def _feature_dim(layer: nn.Module) -> int:
    return -1 - len(getattr(layer, "kernel_size", ()))


def _standardized(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    shape = -1, *[1] * (-1 - _feature_dim(layer))
    inputs = (args[0] - layer.input_center.view(shape)) / layer.input_scale.view(shape)
    return inputs.clamp(-_LIMIT, _LIMIT), *args[1:]
