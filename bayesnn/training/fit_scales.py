"""Bringing raw inputs and a regression's targets to the scale that a network learns at."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.convert.classes import LAYER_CLASSES
from bayesnn.convert.standardize import TAKES_FEATURES, are_badly_scaled, features_of
from bayesnn.errors import InputError, overrides
from bayesnn.likelihoods import (
    GaussianLikelihood,
    HeteroscedasticGaussianLikelihood,
    Likelihood,
    StudentTLikelihood,
)
from bayesnn.likelihoods.targets import (
    Target,
    Weighted,
    aligned_weight,
    require_real_targets,
    values_of,
)
from bayesnn.outliers import are_outliers
from bayesnn.predicting.batches import Batch, aligned_after_prompt
from bayesnn.predicting.sample import Preview
from bayesnn.predicting.targets import TargetTransform
from bayesnn.sampling.calls import Inputs, call_model, cloned, is_dense, tensors_in
from bayesnn.sampling.evaluating import evaluating, same_random_state, uncompiled
from bayesnn.training.guards import Snapshot

_SCALABLE = GaussianLikelihood, StudentTLikelihood, HeteroscedasticGaussianLikelihood
_ROWS_FOR_SCALE = 16
_FAR = 1000.0  # Beyond any standardised target.
# A model has skill if its squared error is below this share of the targets' variance, or if it
# beats a constant output by this many nats for each example.
_SKILLED_ERROR, _SKILLED_GAIN = 0.5, 0.3
_FAILED_ERROR = 3.0  # As a multiple of a constant's.
_MISFIT = 100  # A ratio that shows outputs on another scale.


@contextlib.contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """Eval mode, except for a BatchNorm that has no statistics yet and would not normalise."""
    with evaluating(model), uncompiled():
        for module in model.modules():
            if getattr(module, "num_batches_tracked", None) == 0:
                module.train()
        yield


def refuse_gaps(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Refuse inputs that are not finite, unless the model deals with them."""
    for inputs, _ in batches:
        floats = [t for t in tensors_in(inputs) if t.is_floating_point() and is_dense(t)]
        if (bad := next((t for t in floats if not t.isfinite().all()), None)) is None:
            continue
        with _probing(model):
            if call_model(model, cloned(inputs)).isfinite().all():
                return
        where = f" in column {int((~bad.isfinite()).nonzero()[0, 1])}" if bad.ndim == 2 else ""
        raise InputError(f"the inputs hold NaN or an infinity{where}; fill it, or drop those rows")


def refuse_outlying_targets(targets: Target) -> None:
    """One would set a Gaussian's noise alone. Only the user knows whether it is real."""
    if isinstance(targets, Weighted) or targets.ndim > 2:
        return
    values = targets.cpu().double().view(len(targets), -1)
    if len(places := (is_outlier := are_outliers(values)).nonzero()):
        row, column = places[0].tolist()
        low, high = values[~is_outlier[:, column], column].aminmax()
        raise InputError(
            f"a target is {values[row, column]:g}, but nearly all lie from {low:g} to {high:g}; if "
            "it is an error or stands for a gap, drop such rows; if it is real, pass "
            "GaussianLikelihood() to predict the mean, or StudentTLikelihood() a typical value"
        )


def raw_inputs(model: nn.Module, batches: Sequence[Batch]) -> dict[str, Tensor]:
    """The features of each trainable layer that takes badly scaled raw inputs, by its name.

    A feature is raw if it stays the same when the trainable weights change. The others, such as an
    embedding's beside a table's numbers, will change in training, and are given as NaN.
    """
    names = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, TAKES_FEATURES) and any(p.requires_grad for p in layer.parameters())
    }
    few = batches[: math.ceil(_ROWS_FOR_SCALE / len(values_of(batches[0][1])))]
    first = _features(model, list(names), few)
    suspects = [layer for layer, features in first.items() if are_badly_scaled(features)]
    if not suspects:
        return {}
    with _other_weights(model):
        second = _features(model, suspects, few)
    is_raw = {
        layer: (first[layer] == features).all(0)
        for layer, features in second.items()
        if features.shape == first[layer].shape
    }
    layers = [layer for layer, raw in is_raw.items() if are_badly_scaled(first[layer][:, raw])]
    features = _features(model, layers, batches) if layers else {}
    return {names[layer]: rows.where(is_raw[layer], math.nan) for layer, rows in features.items()}


def _features(
    model: nn.Module, layers: Sequence[nn.Module], batches: Sequence[Batch]
) -> dict[nn.Module, Tensor]:
    seen: dict[nn.Module, list[Tensor]] = {}

    def record(layer: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if args and isinstance(args[0], Tensor) and is_dense(args[0]):
            seen.setdefault(layer, []).append(features_of(layer, args[0]))

    with _probing(model), same_random_state(model), _hooked(layers, record):
        for inputs, _ in batches:
            call_model(model, cloned(inputs))
    return {layer: torch.cat(parts) for layer, parts in seen.items()}


@contextlib.contextmanager
def _other_weights(model: nn.Module) -> Iterator[None]:
    weights = [p.detach() for p in model.parameters() if p.requires_grad]
    snapshot = Snapshot(weights)
    try:
        for tensor in weights:
            tensor.mul_(0.9).add_(0.01)
        yield
    finally:
        snapshot.restore()


def is_scalable(likelihood: Likelihood) -> bool:
    """Whether its targets may be shifted and scaled, with its noise."""
    reading = "distribution", "forward", "combine", "log_prob"
    return any(not overrides(type(likelihood), kind, *reading) for kind in _SCALABLE)


def has_skill(model: nn.Module, likelihood: Likelihood, preview: Preview) -> bool:
    """Whether the model predicts these targets well already."""
    if is_scalable(likelihood):
        *errors, constant_error = _errors(model, likelihood, preview)
        return min(errors) < _SKILLED_ERROR * constant_error
    inputs, target = preview.batches[0]
    with _probing(model):
        output = call_model(model, cloned(inputs))
        output, aligned = aligned_after_prompt(model, likelihood, output, target)
        outputs = [output, output.mean(0, keepdim=True).expand_as(output)]
        if likelihood.takes_logits:  # Raw inputs give huge logits, which beat their mean by luck.
            outputs.append(torch.zeros_like(output))
        score, *constants = (likelihood.log_prob(each, aligned).mean().item() for each in outputs)
    return score > max(constants) + _SKILLED_GAIN


def target_transform(
    model: nn.Module, likelihood: Likelihood, preview: Preview
) -> TargetTransform | None:
    """The transform that standardises the targets, as far as the model's outputs can follow."""
    raw_error, standard_error, constant_error = _errors(model, likelihood, preview)
    is_trained_on_raw = raw_error < min(_SKILLED_ERROR * constant_error, standard_error)
    center, scale = _moments(preview.targets)
    # Its outputs are far too large for standardised targets, and not far too small for these.
    is_large_enough = standard_error > (scale.min().item() / _MISFIT) ** 2
    if is_trained_on_raw or (standard_error > _MISFIT * max(raw_error, 1) and is_large_enough):
        return None
    low, high = _reach(model, likelihood, preview.batches[0][0])
    if high - low < _FAR / 10:  # It ends in a sigmoid, or the like.
        return None
    if min(-low, high) < _FAR / 10:  # It keeps its sign, as after a softplus.
        center, scale = torch.zeros_like(center), center.hypot(scale)
    return TargetTransform(center.tolist(), scale.tolist())


def is_worse_than_constant(
    model: nn.Module, likelihood: Likelihood, preview: Preview, transform: TargetTransform | None
) -> bool:
    """Whether the targets' mean would predict them far better than the trained model does."""
    center, scale = torch.tensor(transform[:2] if transform else [0, 1], device="cpu").double()
    _, error, constant_error = _errors(model, likelihood, preview, (center, scale))
    return error > _FAILED_ERROR * max(constant_error, 1)


def rescale_noise(
    likelihood: Likelihood, transform: TargetTransform | None, targets: Target
) -> None:
    """Put a given noise in the network's units, and start any other at the targets' std."""
    spread = _moments(targets)[1]
    scale = spread.new_tensor([1.0] if transform is None else transform.scale)
    if isinstance(likelihood, HeteroscedasticGaussianLikelihood):
        if likelihood.min_std != HeteroscedasticGaussianLikelihood().min_std:
            likelihood.min_std /= scale.min().item()
        return
    name = "log_scale" if isinstance(likelihood, StudentTLikelihood) else "log_noise_std"
    given = getattr(likelihood, name)
    log_noise = spread.log() if likelihood.why_unset() else given.detach().cpu().double()
    log_noise = (log_noise.squeeze(0) - scale.log().squeeze(0)).to(given.dtype).to(given.device)
    if isinstance(given, nn.Parameter):
        log_noise = nn.Parameter(log_noise, given.requires_grad)
    setattr(likelihood, name, log_noise)


def _errors(
    model: nn.Module,
    likelihood: Likelihood,
    preview: Preview,
    decoding: tuple[Tensor, Tensor] | None = None,
) -> tuple[float, float, float]:
    """Squared errors over the targets' variance: of raw outputs, decoded ones, and a constant.

    By default the outputs are decoded as standardised targets. With a heavy tail, the constant's
    error is far below 1 on most samples of rows.
    """
    moments = _moments(preview.targets)
    (center, scale), std = decoding or moments, moments[1]
    with _probing(model):
        outputs = [_means(model, likelihood, inputs).flatten() for inputs, _ in preview.batches]
    means = torch.cat(outputs).cpu().double()
    values = torch.cat([_with_nan_where_masked(target).flatten() for _, target in preview.batches])
    if len(means) != len(values):  # Training will say what is wrong with the shapes.
        return math.inf, math.inf, 1
    means, values = means.view(-1, len(std)), values.view(-1, len(std))
    guesses = means, center + scale * means, values.nanmean(0)
    raw, decoded, constant = (((g - values) / std).square().nanmean().item() for g in guesses)
    return raw, decoded, constant


def _with_nan_where_masked(target: Target) -> Tensor:
    if not isinstance(target, Weighted):
        require_real_targets(target)
        return target.cpu().double()
    values = target.target.cpu().double()
    is_masked = aligned_weight(target.weight.cpu(), values.shape) == 0
    require_real_targets(values[~is_masked])
    return values.masked_fill(is_masked, math.nan)


def never_negative(*targets: Target) -> list[bool]:
    return (~(torch.cat(list(map(_columns, targets))) < 0).any(0)).tolist()


def _columns(targets: Target) -> Tensor:
    """All the values are one column, if an example is no flat row."""
    values = _with_nan_where_masked(targets)
    return values if values.ndim == 2 else values.reshape(-1, 1)


def _moments(targets: Target) -> tuple[Tensor, Tensor]:
    """The mean and the std of each column."""
    values = _columns(targets)
    center = values.nanmean(0).nan_to_num()
    scale = (values - center).square().nanmean(0).sqrt()
    return center, scale.where(scale > 1e-12 * center.abs(), 1)


def _means(model: nn.Module, likelihood: Likelihood, inputs: Inputs) -> Tensor:
    output = call_model(model, cloned(inputs))
    has_stds_too = isinstance(likelihood, HeteroscedasticGaussianLikelihood)
    return output.chunk(2, -1)[0] if has_stds_too else output


def _reach(model: nn.Module, likelihood: Likelihood, inputs: Inputs) -> tuple[float, float]:
    """The lowest and the highest output, as the last layer gives very low or very high values."""
    layers = [module for module in model.modules() if isinstance(module, tuple(LAYER_CLASSES))]
    calls: list[nn.Module] = []
    ends = []
    with _probing(model):
        with _hooked(layers, lambda layer, args, output: calls.append(layer)):
            _means(model, likelihood, inputs)
        for shift in -_FAR, _FAR:
            with _hooked(calls[-1:], functools.partial(_shifted, shift)):
                ends.append(_means(model, likelihood, inputs).float().cpu().mean().item())
    # The last layer may not reach the means at all, as where it gives the stds.
    return (min(ends), max(ends)) if ends[0] != ends[1] else (-_FAR, _FAR)


def _shifted(shift: float, layer: nn.Module, args: object, output: Tensor) -> Tensor:
    return output + shift


@contextlib.contextmanager
def _hooked(layers: Sequence[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield
