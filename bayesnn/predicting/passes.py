"""Running a `Predictor`'s networks on one batch, with no new draws and leaving no trace on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.likelihoods import Likelihood
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.slot import Hold
from bayesnn.predicting.moments import moment_outputs, samples_by_moments
from bayesnn.predicting.moments.reuse import Reuse
from bayesnn.sampling.calls import Inputs, call_model, cloned, device_of
from bayesnn.sampling.draws import DrawGuard, Turn, call_with_draws, draws_at_once, turns_of
from bayesnn.sampling.evaluating import lock_of, random_state, repeatable_noise
from bayesnn.sampling.modes import holding
from bayesnn.sampling.state import SavedState, has_own_code, stateful_modules

# For each member, its outputs in chunks of shape (draws, examples, ...).
Outputs = list[Iterator[Tensor]]


class Member(NamedTuple):
    """A network and its likelihood."""

    model: nn.Module
    likelihood: Likelihood


class Passes:
    """The members of one model. Call its other methods inside `isolated`."""

    def __init__(self, model: nn.Module, members: Sequence[Member]) -> None:
        self.model, self.members = model, members
        self._turns = [(member, turns_of(member.model)) for member in members]
        # The predictor's buffer that holds each posterior's draws.
        self.buffer_names = {q: f"draws_{i}" for i, (_, q) in enumerate(named_posteriors(model))}
        # A prediction of numbers keeps its samples, so the networks share them.
        has_classes = members[0].likelihood.takes_logits
        num_networks = sum(len(turns) for _, turns in self._turns)
        self.samples_by_moments = samples_by_moments(1 if has_classes else num_networks)
        self._reuse = Reuse()
        self._checked: set[nn.Module] = set()
        # Undoing noise or a state has a cost, so the first call shows where that is needed.
        self._may_draw_noise = True
        self._stateful: Sequence[nn.Module] | None = None

    @contextmanager
    def isolated(self) -> Iterator[SavedState | None]:
        """Every such block starts from the same state and noise. A trace needs neither."""
        if torch.compiler.is_compiling():
            yield None
            return
        with lock_of(self.model), self._same_noise(), self._same_state() as state:
            yield state

    def by_moments(self, inputs: Inputs, variance_scale: float = 1.0) -> Outputs:
        """The passes are over when this returns. Only the sampling of the outputs is left."""

        def outputs(index: int, member: Member, turns: list[Turn]) -> Iterator[Tensor]:
            if not any(turn.posteriors for turn in turns):
                return iter([call_model(member.model, cloned(inputs))[None]])
            count = self.samples_by_moments * len(turns)
            chunks = moment_outputs(member.model, cloned(inputs), count, variance_scale)
            # Otherwise every member's first sample, which gets the narrowest noise, is on one side.
            is_mirrored = index % 2 and not member.likelihood.takes_logits
            return map(_with_pairs_swapped, chunks) if is_mirrored else chunks

        with self._reuse.in_pass():
            return [
                self._checking(member, inputs, outputs(index, member, turns))
                for index, (member, turns) in enumerate(self._turns)
            ]

    def by_held_draws(self, inputs: Inputs, holder: nn.Module, state: SavedState | None) -> Outputs:
        """`holder` has the buffers."""

        def outputs(model: nn.Module, turns: list[Turn]) -> Iterator[Tensor]:
            guard = None if state is None else DrawGuard(state)
            for turn in turns:
                stacks = [getattr(holder, self.buffer_names[q]) for q in turn.posteriors]
                chunks: list[Sequence[Tensor]] = [stacks]
                if guard and stacks:
                    size = draws_at_once(turn.network, turn.posteriors, inputs, held=True)
                    chunks = list(zip(*(stack.split(size) for stack in stacks), strict=True))
                for chunk in chunks:
                    with turn.taken():
                        output = call_with_draws(model, inputs, turn.posteriors, chunk, guard)
                    if guard:
                        guard.end_draw()
                    yield output

        return [self._checking(m, inputs, outputs(m.model, turns)) for m, turns in self._turns]

    def at_means(self, inputs: Inputs) -> None:
        """Run each network with its mean weights, for whatever watches its layers."""
        for member, turns in self._turns:
            for turn in turns:
                with turn.taken(), holding([(q, Hold("mean")) for q in turn.posteriors]):
                    call_model(member.model, cloned(inputs))

    def _checking(
        self, member: Member, inputs: Inputs, outputs: Iterator[Tensor]
    ) -> Iterator[Tensor]:
        for chunk in outputs:
            if member.model not in self._checked and not torch.compiler.is_compiling():
                average = chunk.mean(0) if chunk.is_floating_point() else chunk[0]
                require_suitable_output(member.model, inputs, average, member.likelihood)
                self._checked.add(member.model)
            yield chunk

    @contextmanager
    def _same_state(self) -> Iterator[SavedState]:
        modules = stateful_modules(self.model) if self._stateful is None else self._stateful
        state = SavedState(modules)
        try:
            yield state
            if self._stateful is None:  # A user's code may change only for some inputs.
                state.restore_between_draws()
                self._stateful = [m for m in modules if state.may_change or has_own_code(m)]
        finally:
            state.restore()

    @contextmanager
    def _same_noise(self) -> Iterator[None]:
        if not self._may_draw_noise:
            yield
            return
        device = device_of(self.model)
        with repeatable_noise(0, device):
            before = random_state(device)
            yield
            self._may_draw_noise = not torch.equal(before, random_state(device))


def _with_pairs_swapped(samples: Tensor) -> Tensor:
    return samples if len(samples) % 2 else samples.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
