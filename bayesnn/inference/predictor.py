"""`Predictor`: a fixed set of draws, for serving."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bayesnn.errors import InputError, require_count
from bayesnn.likelihoods import CategoricalLikelihood, Likelihood, Prediction, require_likelihood
from bayesnn.posteriors import require_posteriors
from bayesnn.sampling.calls import Arguments, tensors_in
from bayesnn.sampling.draws import call_with_draws, draw_weights, draws_at_once
from bayesnn.sampling.evaluating import lock_of


class Predictor(nn.Module):
    """A snapshot of a model with `num_samples` draws: the same input gives the same prediction.

    Call it as you would the model. It holds `num_samples` copies of the Bayesian weights, as
    buffers, so it can be saved, moved and exported like any module.

    Args:
        model: a Bayesian model, which is copied.
        likelihood: categorical by default.
        num_samples: draws of the weights.
    """

    def __init__(
        self, model: nn.Module, likelihood: Likelihood | None = None, *, num_samples: int = 32
    ) -> None:
        super().__init__()
        likelihood = CategoricalLikelihood() if likelihood is None else likelihood
        require_likelihood(likelihood)
        require_count("num_samples", num_samples)
        self.model, self.likelihood = copy.deepcopy((model, likelihood))
        self.num_samples = num_samples
        self.requires_grad_(False).eval()
        self._posteriors = require_posteriors(self.model)
        for index, posterior in enumerate(self._posteriors):
            self.register_buffer(f"draws_{index}", draw_weights(posterior, num_samples))

    def train(self, mode: bool = True) -> "Predictor":
        """Stay in eval mode, because dropout would make the predictions vary."""
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        """The likelihood's prediction for the model's own arguments, with a row per example."""
        is_dict = len(args) == 1 and not kwargs and isinstance(args[0], Mapping)
        inputs = Arguments((), dict(args[0])) if is_dict else Arguments(args, kwargs)
        draws = [getattr(self, f"draws_{index}") for index in range(len(self._posteriors))]
        is_traced = torch.compiler.is_compiling()
        size = self.num_samples
        if not is_traced:
            if not tensors_in(inputs):
                raise InputError("a Predictor takes tensors; convert an array with torch.as_tensor")
            size = draws_at_once(self.model, self._posteriors, inputs, held=True)
        with contextlib.nullcontext() if is_traced else lock_of(self.model):
            chunks = ([d[i : i + size] for d in draws] for i in range(0, self.num_samples, size))
            return self.likelihood.combine(
                call_with_draws(self.model, inputs, self._posteriors, chunk) for chunk in chunks
            )
