"""What `certify` refuses because the bound would not hold, and what it leaves to the user."""

import bisect
from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.layers.correlated import CorrelatedLayer
from bayesnn.posteriors import LearnedPrior, named_posteriors, require_posteriors
from bayesnn.posteriors.mixture import refuse_mixture
from bayesnn.predicting import loaders
from bayesnn.predicting.batches import Data, is_in_memory
from bayesnn.sampling.calls import Inputs, tensors_in
from bayesnn.sampling.evaluating import call_with_gradients, evaluating

# Enough to expose a transform that changes even a fifth of the examples.
_EXAMPLES_READ_TWICE = 64


def _refusal(reason: str) -> InputError:
    return InputError(f"cannot certify: {reason}")


def require_certifiable_model(model: nn.Module) -> None:
    """Refuse a model with anything that depends on the data and that the KL does not pay for."""
    posteriors = require_posteriors(model)
    refuse_mixture(model, "certify", "certify one of its components")
    if any(isinstance(module, CorrelatedLayer) for module in model.modules()):
        raise _refusal(
            "fit_posterior chooses the prior from the data, which the bound does not pay for; "
            "train a model from bayesianize instead"
        )
    # The Gibbs classifier lets a posterior's parameters act only through its draws.
    paid_for = {id(p) for q in posteriors for p in q.parameters()}
    paid_for -= {id(p) for q in posteriors for p in q.prior.parameters()}
    for name, posterior in named_posteriors(model):
        if posterior.hold is not None and posterior.hold.kind == "mean":
            raise _refusal(
                "the bound is for the stochastic classifier, not its mean; call certify outside "
                "posterior_mean"
            )
        if isinstance(posterior.prior, LearnedPrior):
            raise _refusal(
                f"{name} has a LearnedPrior, which depends on the data; use GaussianPrior"
            )
        if not posterior.has_exact_kl:
            raise _refusal(
                f"the KL of {name}, a {type(posterior).__name__}, to its "
                f"{type(posterior.prior).__name__} is only sampled, or not known to be exact; use "
                "a GaussianPrior, or give the pair a closed form with register_kl"
            )
        row = posterior.fixed_row
        if row is not None and posterior.mean[row].any():
            raise _refusal(f"the padding row of {name} is outside the KL and not zero; zero it")
    for name, module in model.named_modules():
        if isinstance(module, _torch.BatchNorm) or getattr(module, "track_running_stats", False):
            raise _refusal(
                f"{name} uses BatchNorm statistics, which come from the data and which the KL "
                "does not pay for; use GroupNorm, LayerNorm or none"
            )
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in paid_for:
            raise _refusal(
                f"{name} is trainable and deterministic, so the KL does not pay for it; make it "
                "Bayesian, or freeze it before it meets the certification data"
            )


def require_data_free_prior(model: nn.Module) -> None:
    for name, posterior in named_posteriors(model):
        if posterior.prior.is_from_data:
            raise _refusal(
                f"the prior of {name} was made from trained weights; pass the examples that those "
                "were trained on as prior_data, and certify on others"
            )


def require_nothing_else_trainable(model: nn.Module, example: Inputs) -> None:
    """Refuse a trainable tensor that `parameters()` does not list, but that reaches the output."""
    with evaluating(model):
        output = call_with_gradients(model, example)
    if output is not None and output.requires_grad:
        raise _refusal(
            "the output depends on a trainable tensor that is not among the model's parameters, "
            "such as a layer in a plain list, and the KL does not pay for it; make it Bayesian, or "
            "freeze it before it meets the certification data"
        )


def require_certifiable_data(data: Data) -> None:
    """Refuse data in which an example may come twice, or differs each time that it is read."""
    if is_in_memory(data):
        return
    is_loader = isinstance(data, DataLoader)
    if not is_loader and loaders.is_loader(data):
        raise _refusal("this loader may repeat examples; give tensors, a Dataset or a DataLoader")
    dataset: Any = data.dataset if is_loader else data
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise _refusal("a stream may repeat examples; give tensors, or a Dataset with a length")
    indices = _indices_of(data) if is_loader else list(range(len(dataset)))
    if len({_origin(dataset, index) for index in indices}) < len(indices):
        raise _refusal("the data holds an example more than once; give each one once")
    collate = data.collate_fn if is_loader else default_collate
    for index in indices[:_EXAMPLES_READ_TWICE]:
        first, second = (tensors_in(collate([dataset[index]])) for _ in range(2))  # type: ignore[index]
        if not all(map(_are_same, first, second)):
            raise _refusal(
                "an example differs each time it is read; remove the augmentation from the "
                "certification data"
            )


def fixed_tensor_assumption(model: nn.Module) -> tuple[str, ...]:
    """The assumption about the model's tensors outside the posteriors, if it has any."""
    inside = tuple(f"{name}." for name, _ in named_posteriors(model))
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    for prefix, module in model.named_modules():
        attributes = (name for name, value in vars(module).items() if isinstance(value, Tensor))
        names += [f"{prefix}.{name}".removeprefix(".") for name in attributes]
    names = [name for name in names if not name.startswith(inside)]
    if not names:
        return ()
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return (f"These were not fitted on the certification data: {', '.join(names[:4])}{more}.",)


def _are_same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())


def _indices_of(loader: DataLoader) -> list[int]:
    is_plain = type(loader.batch_sampler) is BatchSampler
    sampler = loaders.sampler_of(loader) if is_plain else None
    if type(sampler) is SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    if type(sampler) in (SequentialSampler, list, range):
        return [int(index) for index in sampler]  # type: ignore[union-attr]
    if type(sampler) is RandomSampler and not sampler.replacement:
        size = len(sampler.data_source)
        return [index % size for index in range(max(size, len(sampler)))]
    raise _refusal("the DataLoader's sampler may repeat or favour examples; pass its dataset")


def _origin(dataset: Any, index: int) -> tuple[int, int]:
    """Which example of which underlying data set an index leads to."""
    index = int(index) % len(dataset)
    if isinstance(dataset, Subset):
        return _origin(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _origin(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return id(dataset), index
