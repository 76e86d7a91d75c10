"""Running a network under the draws that a `Predictor` holds, and leaving no trace on it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bayesnn.likelihoods import Likelihood, Prediction
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.posteriors import Posterior, named_posteriors
from bayesnn.sampling.calls import Inputs, device_of
from bayesnn.sampling.draws import DrawGuard, Turn, call_with_draws, draws_at_once, turns_of
from bayesnn.sampling.evaluating import lock_of, random_state, seeded_generators
from bayesnn.sampling.state import SavedState, has_own_code, stateful_modules


class HeldDraws:
    """One network, and the name of the buffer that holds each of its posteriors' draws."""

    def __init__(
        self, model: nn.Module, likelihood: Likelihood, names: dict[Posterior, str]
    ) -> None:
        self.model, self.likelihood = model, likelihood
        self._turns = [(turn, [names[q] for q in turn.posteriors]) for turn in turns_of(model)]
        self._is_head_checked = False
        # Undoing noise or a state has a cost, so the first call shows where that is needed.
        self._may_draw_noise = True
        self._stateful: Sequence[nn.Module] | None = None

    @classmethod
    def of_each(
        cls, whole: nn.Module, members: Iterable[tuple[nn.Module, Likelihood]]
    ) -> list["HeldDraws"]:
        """The buffers are numbered in the order of `whole`'s posteriors."""
        names = {q: f"draws_{index}" for index, (_, q) in enumerate(named_posteriors(whole))}
        return [cls(model, likelihood, names) for model, likelihood in members]

    def predict(
        self,
        inputs: Inputs,
        holder: nn.Module,
        calibrate: Callable[[Iterable[Tensor]], Iterable[Tensor]],
    ) -> Prediction:
        """`holder` has the buffers, and `calibrate` changes the outputs."""
        draws = [(turn, [getattr(holder, name) for name in names]) for turn, names in self._turns]
        if torch.compiler.is_compiling():
            return self.likelihood.combine(calibrate([self._call(inputs, *each) for each in draws]))
        with lock_of(self.model), self._same_noise(), self._same_state() as state:
            return self.likelihood.combine(calibrate(self._outputs(inputs, draws, state)))

    def _outputs(
        self, inputs: Inputs, draws: list[tuple[Turn, list[Tensor]]], state: SavedState
    ) -> Iterator[Tensor]:
        guard = DrawGuard(state)
        for turn, stacks in draws:
            size = draws_at_once(turn.network, turn.posteriors, inputs, held=True)
            # A plain network has no draws, and runs once.
            for chunk in list(zip(*(stack.split(size) for stack in stacks), strict=True)) or [()]:
                outputs = self._call(inputs, turn, chunk, guard)
                guard.end_draw()
                if not self._is_head_checked:
                    require_suitable_output(self.model, inputs, outputs[0], self.likelihood)
                    self._is_head_checked = True
                yield outputs

    def _call(
        self, inputs: Inputs, turn: Turn, draws: Sequence[Tensor], guard: DrawGuard | None = None
    ) -> Tensor:
        with turn.taken():
            return call_with_draws(self.model, inputs, turn.posteriors, draws, guard)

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
