"""`fit_posterior`: the steps of the Laplace approximation, in order."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from bayesnn.convert.correlated import Structure, add_posteriors
from bayesnn.convert.model import Model, copy_of, require_convertible
from bayesnn.convert.selection import Selectors
from bayesnn.errors import InputError
from bayesnn.laplace.curvature import Curvature, Usage, curvature_for, whitened
from bayesnn.laplace.hyperparameters import LikelihoodFit, NoiseFit, PriorSearch, start_fit
from bayesnn.laplace.layers import Layers, choose_layers, find_trials, last_layers
from bayesnn.laplace.linearity import needs_linearizing
from bayesnn.layers.derivatives import differentiable
from bayesnn.layers.recording import frozen, recorded_call
from bayesnn.likelihoods import Likelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.pairing import default_likelihood, record_kind
from bayesnn.likelihoods.targets import has_class_weights
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.mixture import refuse_mixture
from bayesnn.predicting.batches import Batch, Batches, Data, scoring_batches
from bayesnn.predicting.cutting import DEFAULT_BATCH_SIZE
from bayesnn.predicting.loaders import without_resampling
from bayesnn.predicting.width import warn_if_degenerate
from bayesnn.sampling.calls import call_model, cloned, device_of, dtype_of, tensors_in
from bayesnn.sampling.evaluating import evaluating, seeded_generators

# Activations grow with the inputs, so large images go in small batches.
_INPUT_VALUES_AT_ONCE = 2**21
# Priors are compared on this many examples, or fewer if they would have more outputs than this.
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
    is_likelihood_assumed = likelihood is None
    likelihood = default_likelihood(model) if likelihood is None else as_likelihood(likelihood)
    if has_class_weights(likelihood):
        raise InputError("fit_posterior takes no class_weights; leave them out of its likelihood")
    # A frozen copy is fitted, so that a failure leaves the user's likelihood as it was.
    learnable = [name for name, value in likelihood.named_parameters() if value.requires_grad]
    fitted = copy.deepcopy(likelihood).requires_grad_(False).to(device_of(model))

    with seeded_generators(0, device_of(model)):
        with evaluating(model):
            batches = _batches(model, fitted, data)
            val_batches = None if val_data is None else _batches(model, fitted, val_data)
            trials = find_trials(model, include, batches, next(_sample(batches, 1)))
            inputs = [x for x, _ in trials]
            output = call_model(model, cloned(inputs[0]))
            if is_likelihood_assumed:
                _require_classes(output)
            max_examples = _SAMPLE_OUTPUTS * len(trials[0][1]) / output.numel()

            layers = choose_layers(model, inputs, include)
            is_linearized = needs_linearizing(model, inputs, layers)
            last = layers if include is None else last_layers(model, inputs)
            curvature = _empty_curvature(model, fitted, layers, last, batches, trials)
            with differentiable(model) if is_linearized else nullcontext():
                fit = start_fit(model, fitted, learnable, batches, _sample(batches, max_examples))
            count = _add_batches(curvature, fit, model, fitted, batches, is_linearized)

        structure = Structure(tuple(layers), curvature.rank, is_linearized)
        posteriors = add_posteriors(model, structure)
        search = PriorSearch(model, fitted, posteriors, curvature.decompose(posteriors), fit)
        sample = list(_sample(batches, min(_TRAINING_SAMPLE, count / 8, max_examples)))
        val_count = min(_VALIDATION_SAMPLE, max_examples)
        val_sample = None if val_batches is None else list(_sample(val_batches, val_count))
        search.run(sample, val_sample, count)

    for name in learnable:
        likelihood.get_parameter(name).data.copy_(fitted.get_parameter(name))
    record_kind(model, likelihood)
    warn_if_degenerate(model, likelihood, sample[0], count, stacklevel=5)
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
    layers: Layers,
    last: Layers,
    batches: Batches,
    trials: Sequence[Batch],
) -> Curvature:
    usages = []
    with frozen(model), torch.enable_grad():
        for inputs, target in trials:
            output, calls = recorded_call(model, inputs, layers.values())
            likelihood.log_prob(output, target)  # It checks the shapes, and for a final softmax.
            values = whitened(likelihood, output, target)
            usages.append(Usage.of(values, calls, last.values()))
    count = batches.num_examples
    rows = len(values) if batches.is_whole else min(count or 0, batches.batch_size)
    cost = rows * sum(parameter.numel() for parameter in model.parameters())
    return curvature_for(list(layers.values()), usages, count, cost)


def _add_batches(
    curvature: Curvature,
    fit: NoiseFit | LikelihoodFit | None,
    model: nn.Module,
    likelihood: Likelihood,
    batches: Batches,
    is_linearized: bool,
) -> int:
    """The one pass over all the data. It returns the number of examples."""
    count = 0
    with frozen(model), torch.enable_grad():
        for inputs, target in batches:
            # Use the kernels that the result will predict with.
            output, calls = recorded_call(
                model, inputs, curvature.layouts, keeps_kernels=not is_linearized
            )
            likelihood.check_target(output, target)
            with torch.autocast(output.device.type, enabled=False):
                curvature.add(whitened(likelihood, output, target), calls)
            if isinstance(fit, NoiseFit):
                fit.add(output, target)
            count += len(target)
    return count


def _sample(batches: Batches, count: float) -> Iterator[Batch]:
    """Batches in a random order where that is possible, until they hold `count` examples."""
    taken, shuffled = 0, copy.copy(batches)
    shuffled.shuffle = batches.loader is None
    for inputs, target in shuffled:
        yield inputs, target
        if (taken := taken + len(target)) >= count:
            return
