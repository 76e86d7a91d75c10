"""`predict`: the predictive distribution for any number of inputs."""

from collections.abc import Callable
from typing import Any, overload

from torch import Tensor, nn
from torch.distributions import Distribution

from bayesnn.likelihoods import ClassPrediction, Likelihood, LikelihoodLike, Prediction
from bayesnn.likelihoods.base import PredictionT
from bayesnn.likelihoods.pairing import resolve_likelihood
from bayesnn.posteriors import require_posteriors
from bayesnn.predicting.bulk import output_blocks
from bayesnn.predicting.cutting import BatchSize
from bayesnn.predicting.moments import NUM_SAMPLES
from bayesnn.predicting.predictor import (
    Predictor,
    refuse_second_likelihood,
)
from bayesnn.predicting.runner import PredictionMethod, require_method
from bayesnn.predicting.width import warn_if_never_fitted
from bayesnn.sampling.calls import Inputs
from bayesnn.sampling.evaluating import evaluating


@overload
def predict(
    model: nn.Module,
    inputs: Inputs,
    likelihood: None = None,
    *,
    num_samples: int | None = ...,
    method: PredictionMethod | None = ...,
    seed: int | None = ...,
    batch_size: BatchSize = ...,
    has_targets: bool | None = ...,
) -> ClassPrediction: ...


@overload
def predict(
    model: nn.Module,
    inputs: Inputs,
    likelihood: Likelihood[PredictionT],
    *,
    num_samples: int | None = ...,
    method: PredictionMethod | None = ...,
    seed: int | None = ...,
    batch_size: BatchSize = ...,
    has_targets: bool | None = ...,
) -> PredictionT: ...


@overload
def predict(
    model: nn.Module,
    inputs: Inputs,
    likelihood: Callable[[Tensor], Distribution],
    *,
    num_samples: int | None = ...,
    method: PredictionMethod | None = ...,
    seed: int | None = ...,
    batch_size: BatchSize = ...,
    has_targets: bool | None = ...,
) -> Any: ...


def predict(
    model: nn.Module,
    inputs: Inputs,
    likelihood: Likelihood[PredictionT] | LikelihoodLike | None = None,
    *,
    num_samples: int | None = None,
    method: PredictionMethod | None = None,
    seed: int | None = None,
    batch_size: BatchSize = "auto",
    has_targets: bool | None = None,
) -> PredictionT | Prediction:
    """Average the model's predictions over its posterior.

    The model runs in eval mode without gradients, and is left as it was found.

    Args:
        model: a Bayesian model, or a `Predictor`, which adds its calibration and units.
        inputs: a tensor, an array, a graph, a tuple of arguments, a dict of keywords, a `Dataset`
            or a loader of batches.
        likelihood: a `Likelihood`, or a function from an output to a distribution. By default it
            is the one that `load` restored, or else categorical.
        num_samples: draws of the weights; 32 by default. For a `Mixture` it is rounded up to a
            multiple of the components.
        method: "draws", the default; or "moments", which carries a mean and a variance through the
            model in one pass. A `Predictor` keeps its own, unless `num_samples` or `seed` is given.
        seed: fixes the draws, however the inputs are batched, and leaves torch's generators alone.
        batch_size: how many rows run at once. By default, all if they fit in memory. With `None`,
            or where a cut would change the outputs, as for a graph's nodes, the inputs run whole.
        has_targets: whether a data set's items end with a target, to be ignored. It is needed
            only if the model could take that item as an optional argument.

    Returns:
        The likelihood's prediction, such as a `ClassPrediction` or a `RegressionPrediction`, with a
        row for each example, on the model's device.
    """
    batching: dict[str, Any] = {"batch_size": batch_size, "has_targets": has_targets}
    if isinstance(model, Predictor):
        refuse_second_likelihood(likelihood)
        return model.predict(inputs, num_samples, method=method, seed=seed, **batching)
    require_method(method, num_samples, seed)
    require_posteriors(model)
    warn_if_never_fitted(model, stacklevel=3)
    likelihood = resolve_likelihood(model, likelihood)
    likelihood.require_set()
    if method == "moments":
        with evaluating(model), evaluating(likelihood):
            return Predictor.of(model, likelihood).predict(inputs, method=method, **batching)
    count = num_samples or NUM_SAMPLES
    parts: list[Any] = output_blocks(
        model, inputs, likelihood, count, **batching, combine=likelihood.combine, seed=seed
    )
    return Prediction.cat(parts)
