"""`Predictor`: a fixed set of draws, for serving."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError, require_samples
from bayesnn.likelihoods import Likelihood, LikelihoodLike, Prediction
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.likelihoods.pairing import given_or_default
from bayesnn.posteriors import require_posteriors
from bayesnn.predicting.width import warn_if_never_fitted
from bayesnn.sampling.calls import Arguments, as_inputs, device_of, has_tensors, to_device
from bayesnn.sampling.draws import DrawGuard, call_with_draws, draw_weights, draws_at_once
from bayesnn.sampling.evaluating import lock_of, random_state, seeded_generators
from bayesnn.sampling.state import SavedState, has_own_code, stateful_modules
from bayesnn.sampling.turns import Turn, samples_each, turns_of


class Predictor(nn.Module):
    """A snapshot of a model with `num_samples` draws: the same input gives the same prediction.

    Call it as you would the model. It holds `num_samples` copies of the Bayesian weights, as
    buffers, so it can be saved, moved and exported like any module.

    Args:
        model: a Bayesian model, which is copied.
        likelihood: categorical by default, unless the model was trained with another.
        num_samples: draws of the weights.
    """

    model: nn.Module
    likelihood: Likelihood
    _is_head_checked = False
    _fault: str | None = None  # It waits for the first call, as a state dict may yet mend it.
    # Undoing noise or a state has a cost, so the first call shows where that is needed.
    _may_draw_noise = True
    _stateful: Sequence[nn.Module] | None = None
    _turns: Sequence[Turn] = ()  # Only a mixture has any.

    def __init__(
        self, model: nn.Module, likelihood: LikelihoodLike | None = None, *, num_samples: int = 32
    ) -> None:
        super().__init__()
        require_samples(num_samples)
        warn_if_never_fitted(model, stacklevel=3)
        both: Any = nn.ModuleList([model, given_or_default(model, likelihood)])
        self.model, self.likelihood = copy_of(both)
        self.num_samples, self._fault = num_samples, self.likelihood.why_unset()
        self.requires_grad_(False).eval()
        self._posteriors = require_posteriors(self.model)
        if len(turns := turns_of(self.model)) > 1:
            self._turns = turns
        count = samples_each(num_samples, len(turns))
        for index, posterior in enumerate(self._posteriors):
            self.register_buffer(f"draws_{index}", draw_weights(posterior, count))

    def train(self, mode: bool = True) -> "Predictor":
        """Stay in eval mode, because dropout would make the predictions vary."""
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        """The likelihood's prediction for the model's own arguments, with a row per example."""
        if self._fault:
            raise InputError(self._fault)
        is_dict = len(args) == 1 and not kwargs and isinstance(args[0], Mapping)
        inputs = Arguments((), dict(args[0])) if is_dict else Arguments(args, kwargs)
        if torch.compiler.is_compiling():
            return self.likelihood.combine([self._call(inputs, *each) for each in self._draws()])
        if not has_tensors(inputs):  # Arrays have no device. Tensors stay where they were put.
            inputs = to_device(as_inputs(self.model, inputs), device_of(self.model))
        with lock_of(self.model), self._same_noise(), self._same_state() as state:
            return self.likelihood.combine(self._outputs(inputs, state))

    def _load_from_state_dict(self, *args: Any) -> None:
        self._fault = None
        super()._load_from_state_dict(*args)

    @contextmanager
    def _same_state(self) -> Iterator[SavedState]:
        modules = stateful_modules(self.model) if self._stateful is None else self._stateful
        state = SavedState(modules)
        try:
            yield state
            if self._stateful is None:  # A user's code may change only for some inputs.
                self._stateful = [m for m in modules if state.may_change or has_own_code(m)]
        finally:
            state.restore()

    @contextmanager
    def _same_noise(self) -> Iterator[None]:
        if not self._may_draw_noise:
            yield
            return
        device = device_of(self.model)
        with seeded_generators(0, device):
            before = random_state(device)
            yield
            self._may_draw_noise = not torch.equal(before, random_state(device))

    def _draws(self) -> list[tuple[Turn, list[Tensor]]]:
        """Each turn, with the draws of its posteriors."""
        draws = [getattr(self, f"draws_{index}") for index in range(len(self._posteriors))]
        if not self._turns:
            return [(Turn(self.model, self._posteriors), draws)]
        by_posterior = dict(zip(self._posteriors, draws, strict=True))
        return [(turn, [by_posterior[q] for q in turn.posteriors]) for turn in self._turns]

    def _call(
        self, inputs: Any, turn: Turn, draws: Sequence[Tensor], guard: DrawGuard | None = None
    ) -> Tensor:
        with turn.taken():
            return call_with_draws(self.model, inputs, turn.posteriors, draws, guard)

    def _outputs(self, inputs: Any, state: SavedState) -> Iterator[Tensor]:
        guard = DrawGuard(state)
        for turn, draws in self._draws():
            size = draws_at_once(turn.network, turn.posteriors, inputs, held=True)
            for chunk in zip(*(stack.split(size) for stack in draws), strict=True):
                outputs = self._call(inputs, turn, chunk, guard)
                guard.end_draw()
                if not self._is_head_checked:
                    require_suitable_output(self.model, inputs, outputs[0], self.likelihood)
                    self._is_head_checked = True
                yield outputs
