"""From a `Predictor`'s inputs to its members' outputs and the novelty, by moments or by draws."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError, require_samples, shown
from bayesnn.likelihoods import Likelihood
from bayesnn.predicting.bulk import for_each_batch, output_blocks
from bayesnn.predicting.novelty import Novelty
from bayesnn.predicting.passes import Member, Outputs, Passes
from bayesnn.sampling.calls import Inputs
from bayesnn.sampling.evaluating import evaluating, lock_of

PredictionMethod = Literal["draws", "moments"]
T = TypeVar("T")

_SEED_STEP = 0x9E3779B1  # Between the seeds of members, so that nearby seeds share no draws.


def require_method(method: object, num_samples: int | None = None, seed: object = None) -> None:
    if method not in (None, *get_args(PredictionMethod)):
        raise InputError(f"method should be 'draws' or 'moments', got {shown(method)}")
    if num_samples is not None:
        require_samples(num_samples)
    if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63):
        raise InputError(f"seed must be a whole number from 0 up, got {shown(seed)}")


class Runner(NamedTuple):
    """`batching` is always `predict`'s `batch_size` and `has_targets`.

    Attributes:
        holder: the module whose buffers hold any draws.
        novelty_method: the method whose pass `novelty` learnt from. The other one gives slightly
            different features, so it takes this pass too.
    """

    passes: Passes
    holder: nn.Module
    novelty: Novelty | None
    novelty_method: PredictionMethod
    variance_scale: float

    def of_batch(
        self,
        finish: Callable[[Outputs, Tensor | None], T],
        method: PredictionMethod,
        inputs: Inputs,
    ) -> T:
        """What `finish` makes of the outputs, by moments or held draws, and of the novelty."""
        passes, novelty = self.passes, self.novelty
        with passes.isolated() as state:
            if novelty is not None and method == self.novelty_method == "moments":
                with novelty.watching(passes.model) as scores:
                    outputs = passes.by_moments(inputs, self.variance_scale)
                return finish(outputs, scores())
            apart = None if novelty is None else self._scores(inputs)
            if method == "moments":
                return finish(passes.by_moments(inputs, self.variance_scale), apart)
            return finish(passes.by_held_draws(inputs, self.holder, state), apart)

    def of_batches(
        self,
        finish: Callable[[Outputs, Tensor | None], T],
        method: PredictionMethod,
        inputs: Inputs,
        *batching: Any,
    ) -> list[T]:
        """`of_batch` for each batch of any number of inputs."""
        return self._each(lambda batch: self.of_batch(finish, method, batch), inputs, *batching)

    def of_new_draws(
        self,
        combine: Callable[[Likelihood, Iterable[Tensor]], T],
        count: int,
        seed: int | None,
        inputs: Inputs,
        *batching: Any,
    ) -> tuple[Iterator[list[T]], Tensor | None]:
        """What `combine` gives for each member and block of examples, and the novelty.

        Each member gets `count` draws, which are made once for all the batches in a block.
        """

        def blocks(index: int, member: Member) -> list[T]:
            with lock_of(self.passes.model):
                return output_blocks(
                    member.model,
                    inputs,
                    member.likelihood,
                    count,
                    *batching,
                    combine=lambda outputs: combine(member.likelihood, outputs),
                    seed=None if seed is None else (seed + index * _SEED_STEP) % 2**63,
                )

        parts = itertools.starmap(blocks, enumerate(self.passes.members))
        if self.novelty is None:
            return parts, None
        return parts, torch.cat(self._each(self._scores, inputs, *batching))

    def run_for_novelty(self, inputs: Inputs) -> None:
        """Make the pass of one batch whose features `novelty` reads."""
        passes = self.passes
        with passes.isolated():
            (passes.by_moments if self.novelty_method == "moments" else passes.at_means)(inputs)

    def _scores(self, inputs: Inputs) -> Tensor:
        assert self.novelty is not None
        with self.novelty.watching(self.passes.model) as scores:
            self.run_for_novelty(inputs)
        return scores()

    def _each(self, compute: Callable[[Inputs], T], inputs: Inputs, *batching: Any) -> list[T]:
        with evaluating(self.passes.model):
            return for_each_batch(compute, self.passes.members[0].model, inputs, *batching)
