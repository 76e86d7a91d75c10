"""The likelihood that a model's output and its targets call for, where the user names none."""

from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.classes import BernoulliLikelihood, CategoricalLikelihood
from bayesnn.likelihoods.gaussian import GaussianLikelihood
from bayesnn.likelihoods.pairing import last_likelihood, resolve_likelihood
from bayesnn.likelihoods.targets import IGNORE_INDEX, Target, Weighted, aligned_weight
from bayesnn.posteriors import named_posteriors
from bayesnn.sampling.calls import Inputs, call_model, cloned
from bayesnn.sampling.evaluating import evaluating, same_random_state, uncompiled

_SUM_TOLERANCE = 1e-3
_ROWS_FOR_TWO_VALUES = 6  # With fewer, numbers may take two values by chance.


def implied_likelihood(model: nn.Module, inputs: Inputs, target: Target) -> Likelihood:
    """The likelihood that trained the model, or else the one that the targets imply.

    Args:
        model: any model. It is left as it was.
        inputs: a batch on the model's device.
        target: the targets of this batch, or of any number of examples. The more there are, the
            surer it is that they are all 0 or 1.
    """
    if (known := _known_likelihood(model)) is not None:
        return known
    with evaluating(model), same_random_state(model), uncompiled():
        output = call_model(model, cloned(inputs))
    task = getattr(getattr(model, "config", None), "problem_type", None)
    if task == "regression":
        return GaussianLikelihood()
    if task == "multi_label_classification":
        return BernoulliLikelihood()

    values = _scored_values(target)
    of_output, of_target = _example_shape(output), _example_shape(values)
    if of_output == of_target:
        return _for_each_output(values, of_output)
    are_labels = bool((values == values.round()).all()) if values.is_floating_point() else True
    if are_labels and of_output[:-1] == of_target:
        if values.min() == 1 and values.max() == of_output[-1]:
            raise InputError(
                f"the labels run from 1 to {of_output[-1]}, but classes count from 0; subtract 1"
            )
        return CategoricalLikelihood(next_token=_is_causal(model, values))
    if are_labels and of_output[1:] == of_target:
        return CategoricalLikelihood(class_dim=1)
    raise InputError(
        f"outputs of shape {tuple(output.shape)} and {'whole' if are_labels else 'real'} targets "
        f"of shape {tuple(values.shape)} imply no likelihood; give the model an output for each "
        "class or each number, or pass one, such as HeteroscedasticGaussianLikelihood() for a mean "
        "and a std"
    )


def _known_likelihood(model: nn.Module) -> Likelihood | None:
    if isinstance(attached := vars(model).get("likelihood"), Likelihood):
        return attached
    if not any(posterior.trained_with for _, posterior in named_posteriors(model)):
        return None
    return last_likelihood(model) or resolve_likelihood(model, None)


def _scored_values(target: Target) -> Tensor:
    """The targets, with the ignored label wherever a weight masks them."""
    if not isinstance(target, Weighted):
        return target
    values = target.target
    if not values.is_floating_point() and values.dtype.itemsize == 1:
        return values * (aligned_weight(target.weight, values.shape) != 0)
    return values.masked_fill(aligned_weight(target.weight, values.shape) == 0, IGNORE_INDEX)


def _example_shape(batch: Tensor) -> list[int]:
    return [size for size in batch.shape[1:] if size != 1]


def _is_causal(model: nn.Module, labels: Tensor) -> bool:
    """Whether it is a transformers language model, whose labels are its input tokens."""
    is_decoder = not getattr(getattr(model, "config", None), "is_encoder_decoder", True)
    return labels.ndim > 1 and is_decoder and getattr(model, "can_generate", bool)()


def _for_each_output(values: Tensor, shape: list[int]) -> Likelihood:
    """For targets in the shape of the output: yes or no, soft labels, or numbers."""
    scored = values[values != IGNORE_INDEX] if values.dtype.is_signed else values
    is_binary = bool(((scored == 0) | (scored == 1)).all())
    if shape and bool((values >= 0).all()) and _rows_sum_to_one(values):
        if is_binary:
            return CategoricalLikelihood()
        raise InputError(
            "each row of the targets sums to 1, so they may be soft labels or numbers; pass "
            "CategoricalLikelihood() or GaussianLikelihood()"
        )
    if is_binary:
        return BernoulliLikelihood()
    if len(scored) >= _ROWS_FOR_TWO_VALUES and len(distinct := scored.cpu().unique()) == 2:
        raise InputError(
            f"the targets are all {distinct[0].item():g} or {distinct[1].item():g}; for two "
            "classes use 0 and 1, and for numbers pass GaussianLikelihood()"
        )
    if values.is_floating_point():
        return GaussianLikelihood()
    raise InputError(
        "the targets are integers, and the model has one output for each, so they may be numbers "
        "or counts; pass GaussianLikelihood() or PoissonLikelihood(), or for class labels give the "
        "model an output for each class"
    )


def _rows_sum_to_one(values: Tensor) -> bool:
    sums = values.float().sum(-1)
    return values.shape[-1] > 1 and bool(((sums - 1).abs() < _SUM_TOLERANCE).all())
