"""`fit_posterior`."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from bayesnn.convert.correlated import Structure, add_posteriors
from bayesnn.convert.model import Model, copy_of, require_convertible
from bayesnn.convert.selection import Selectors
from bayesnn.errors import InputError, overrides
from bayesnn.laplace import layers as choice
from bayesnn.laplace.curvature import Curvature, Usage, curvature_for
from bayesnn.laplace.likelihood import LikelihoodFit
from bayesnn.laplace.linearity import is_linear_in
from bayesnn.laplace.linearizable import require_linearizable
from bayesnn.laplace.prior import PriorSearch, Residuals
from bayesnn.laplace.taps import frozen, tapped_call
from bayesnn.laplace.trials import Batch, find_trials
from bayesnn.laplace.whitening import whitened
from bayesnn.layers.derivatives import differentiable
from bayesnn.likelihoods import (
    GaussianLikelihood,
    Likelihood,
    LikelihoodLike,
    as_likelihood,
)
from bayesnn.likelihoods.pairing import own_or_assumed, remember
from bayesnn.likelihoods.targets import matched_target
from bayesnn.likelihoods.weights import has_class_weights
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.mixture import refuse_mixture
from bayesnn.predicting.batches import Batches, Data
from bayesnn.predicting.cutting import DEFAULT_BATCH_SIZE
from bayesnn.predicting.loaders import without_resampling
from bayesnn.predicting.scoring import scoring_batches, value_per_example
from bayesnn.predicting.width import warn_if_degenerate
from bayesnn.sampling.calls import call_model, cloned, device_of, dtype_of, tensors_in
from bayesnn.sampling.evaluating import evaluating, seeded_generators

# Activations grow with the inputs, so large images go in small batches.
_INPUT_VALUES_AT_ONCE = 2**21
# The examples on which priors are tried. Each draw's outputs are held, so those have a limit too.
_TRAINING_SAMPLE, _VALIDATION_SAMPLE, _SAMPLE_OUTPUTS = 1024, 4096, 2**21


def fit_posterior(
    model: Model,
    data: Data,
    likelihood: LikelihoodLike | None = None,
    *,
    val_data: Data | None = None,
    include: Selectors = None,
) -> Model:
    """Make a Bayesian copy of a trained plain model, by the Laplace approximation.

    The weights become the means, and the Gauss–Newton curvature on `data` sets a correlated
    Gaussian around them. The evidence chooses the prior's std. Nothing is trained.

    Args:
        model: a trained model with no Bayesian layer. It is left as it is.
        data: its training data, as an (x, y) pair of tensors or arrays, a `Dataset` or a loader.
        likelihood: categorical by default. Its learnable parameters, such as a noise or a
            dispersion, are fitted in place.
        val_data: held-out examples, whose NLL then chooses the prior's std and those parameters.
        include: the linear and convolutional layers that get a posterior, as for `bayesianize`.
            `"*"` is all of them. By default it is the last layer, or each of several heads.

    Returns:
        A model with the same inputs. Beyond the last layer, it runs the network linearised at the
        means, and returns the logits alone.

    Example:
        prediction = predict(fit_posterior(trained, (x, y)), x_new)
    """
    return fit_with_structure(model, data, likelihood, val_data=val_data, include=include)[0]


@torch.inference_mode(False)
def fit_with_structure(
    model: Model,
    data: Data,
    likelihood: LikelihoodLike | None,
    *,
    val_data: Data | None,
    include: Selectors,
) -> tuple[Model, Structure]:
    """`fit_posterior`, and what is needed to rebuild its result."""
    require_convertible(model, "fit_posterior")
    refuse_mixture(model, "fit_posterior", "fit each plain network, and mix the results")
    if isinstance(data, Tensor) and isinstance(likelihood, Tensor):
        raise InputError("data takes the inputs and the targets as one pair; pass (x, y)")
    if any(named_posteriors(model)):
        raise InputError("the model is Bayesian already; give to_deterministic(model)")
    model = _without_mixed_precision(copy_of(model))
    given = own_or_assumed(model) if likelihood is None else as_likelihood(likelihood)
    if has_class_weights(given):
        raise InputError("fit_posterior takes no class_weights; leave them out of its likelihood")
    learnable = [name for name, value in given.named_parameters() if value.requires_grad]
    own = copy.deepcopy(given).requires_grad_(False).to(device_of(model))
    # A Gaussian's noise has a closed form.
    learns_noise = _is_quadratic(own) and learnable == ["log_noise_std"]
    with seeded_generators(0, device_of(model)):
        with evaluating(model):
            batches = _batches(model, own, data)
            val_batches = None if val_data is None else _batches(model, own, val_data)
            candidates = choice.candidates(model, include).values()
            trials = find_trials(model, candidates, batches, next(_sample(batches, 1)))
            inputs = [x for x, _ in trials]
            output = call_model(model, cloned(inputs[0]))
            if likelihood is None:
                _require_classes(output)
            most = _SAMPLE_OUTPUTS * len(trials[0][1]) / output.numel()
            layers = choice.choose_layers(model, inputs, include)
            is_linearized = not all(is_linear_in(model, x, layers.values()) for x in inputs)
            if is_linearized:
                for x in inputs:
                    require_linearizable(model, x, layers)
            last = layers if include is None else choice.last_layers(model, inputs)
            curvature = _empty_curvature(model, own, layers, last, batches, trials)
            with differentiable(model) if is_linearized else nullcontext():
                fit = None
                if learns_noise:
                    _start_from_residuals(model, own, batches)
                elif learnable:
                    fit = _likelihood_fit(model, own, learnable, batches, most)
                    fit.to_means()
            count, residuals = _add_up(curvature, model, own, batches, is_linearized)
        structure = Structure(tuple(layers), curvature.rank, is_linearized)
        posteriors = add_posteriors(model, structure)
        errors = residuals if learns_noise else None
        search = PriorSearch(model, own, posteriors, curvature.decompose(posteriors), errors)
        sample = list(_sample(batches, min(_TRAINING_SAMPLE, count / 8, most)))
        val_count = min(_VALIDATION_SAMPLE, most)
        val_sample = None if val_batches is None else list(_sample(val_batches, val_count))
        if fit is not None:
            scale = search.with_likelihood(fit, sample, val_sample, count)
        else:
            scale = search.by_evidence()
            if not _is_quadratic(own):
                scale = search.narrowed(scale, sample, count)
            if val_sample is not None:
                scale = search.by_validation(scale, val_sample)
    search.apply(scale)
    if learns_noise:
        _log_noise(own).add_(math.log(scale.noise))
    for name in learnable:
        given.get_parameter(name).data.copy_(own.get_parameter(name))
    remember(model, given)
    warn_if_degenerate(model, given, sample[0], count, stacklevel=5)
    return model, structure


def _without_mixed_precision(model: Model) -> Model:
    """Take off the `forward` that accelerate leaves, which autocasts and cannot be pickled."""
    for module in model.modules():
        if (original := vars(module).pop("_original_forward", None)) is not None:
            del module.forward
            if module.forward != original:
                module.forward = original
    return model


def _batches(model: nn.Module, likelihood: Likelihood, data: Data) -> Batches:
    data = without_resampling(data)
    inputs, target = next(iter(Batches(data, 2, device_of(model), dtype=dtype_of(model))))
    values = sum(tensor.numel() for tensor in tensors_in(inputs)) / max(len(target), 1)
    size = min(max(int(_INPUT_VALUES_AT_ONCE / max(values, 1)), 2), DEFAULT_BATCH_SIZE)
    return scoring_batches(model, likelihood, data, size)


def _require_classes(output: Tensor) -> None:
    if output.shape[-1:] == (1,) or output.ndim == 1:
        raise InputError(
            "the model has one output, so it needs a likelihood; pass GaussianLikelihood() for "
            "regression, or BernoulliLikelihood() for a logit"
        )


def _empty_curvature(
    model: nn.Module,
    likelihood: Likelihood,
    layers: choice.Layers,
    last: choice.Layers,
    batches: Batches,
    trials: Sequence[Batch],
) -> Curvature:
    usages = []
    with frozen(model), torch.enable_grad():
        for inputs, target in trials:
            output, calls = tapped_call(model, inputs, layers.values())
            likelihood.log_prob(output, target)  # It checks the shapes, and for a final softmax.
            values = whitened(likelihood, output, target)
            usages.append(Usage.of(values, calls, last.values()))
    count = batches.num_examples
    rows = len(values) if batches.is_whole else min(count or 0, batches.batch_size)
    cost = rows * sum(parameter.numel() for parameter in model.parameters())
    return curvature_for(list(layers.values()), usages, count, cost)


def _likelihood_fit(
    model: nn.Module, likelihood: Likelihood, names: list[str], batches: Batches, count: float
) -> LikelihoodFit:
    outputs = [(call_model(model, cloned(x)), y) for x, y in _sample(batches, count)]
    for output, target in outputs:
        likelihood.check_target(output, target)
    num_examples = batches.num_examples if value_per_example(model, likelihood, batches) else None
    parameters = [likelihood.get_parameter(name) for name in names]
    return LikelihoodFit(likelihood, parameters, outputs, num_examples)


def _add_up(
    curvature: Curvature,
    model: nn.Module,
    likelihood: Likelihood,
    batches: Batches,
    is_linearized: bool,
) -> tuple[int, Residuals]:
    """Add every batch, and return the number of examples and any regression's residuals."""
    count, squares, values = 0, 0.0, 0
    with frozen(model), torch.enable_grad():
        for inputs, target in batches:
            # With the kernels that the result will predict with.
            output, calls = tapped_call(
                model, inputs, curvature.layouts, keeps_kernels=not is_linearized
            )
            likelihood.check_target(output, target)
            with torch.autocast(output.device.type, enabled=False):
                curvature.add(whitened(likelihood, output, target), calls)
            count += len(target)
            if _is_quadratic(likelihood):
                errors = _errors(likelihood, output.detach(), target)
                squares, values = squares + errors.square().sum().item(), values + errors.numel()
    return count, Residuals(squares, values)


def _is_quadratic(likelihood: Likelihood) -> bool:
    """Whether the Laplace approximation of the linearised model is exact."""
    methods = "distribution", "forward", "log_prob", "noise_std"
    is_own = overrides(type(likelihood), GaussianLikelihood, *methods)
    return isinstance(likelihood, GaussianLikelihood) and not is_own


def _log_noise(likelihood: Any) -> Tensor:
    return likelihood.log_noise_std


def _errors(likelihood: Likelihood, output: Tensor, target: Tensor) -> Tensor:
    """In units of the noise."""
    normal: Normal = likelihood(output)
    return (matched_target(target, output.shape) - normal.loc) / normal.scale


def _start_from_residuals(model: nn.Module, likelihood: Likelihood, batches: Batches) -> None:
    """The search scales every output's noise alike, so each must first fit its own errors."""
    log_std = _log_noise(likelihood)
    if log_std.ndim != 1 or len(log_std) == 1 or len(log_std) == batches.num_examples:
        return
    errors = (_errors(likelihood, call_model(model, cloned(x)), y) for x, y in batches)
    squares = torch.stack([e.reshape(-1, len(log_std)).square().sum(0) for e in errors]).sum(0)
    log_std += (squares / squares.max()).nan_to_num(1).clamp_min(1e-30).log() / 2


def _sample(batches: Batches, count: float) -> Iterator[Batch]:
    """Batches in a random order where that is possible, until they hold `count` examples."""
    taken, shuffled = 0, copy.copy(batches)
    shuffled.shuffle = batches.loader is None
    for inputs, target in shuffled:
        yield inputs, target
        if (taken := taken + len(target)) >= count:
            return
