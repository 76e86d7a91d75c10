"""Precautions against training that would go wrong without a clear sign.

Before the first step, `Guards` checks the data and the model's output. During training, snapshots
undo a step or an epoch that fails, so that it does not ruin the caller's model.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.elbo import Objective
from bayesnn.environment import seeded
from bayesnn.errors import InputError, overrides
from bayesnn.likelihoods import CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.base import FunctionLikelihood
from bayesnn.likelihoods.checks import TargetCheck
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.likelihoods.targets import IGNORE_INDEX, Target, values_of
from bayesnn.predicting.batches import Batches, keep_values_with_examples
from bayesnn.predicting.cutting import can_shuffle
from bayesnn.sampling.calls import Inputs, call_model, cloned, is_dense
from bayesnn.sampling.evaluating import evaluating, uncompiled
from bayesnn.sampling.state import SavedState, stateful_modules

# Larger buffers, such as masks, are constants as a rule, and too costly to copy in every step.
_MAX_STATISTICS = 2**14


@dataclass
class Guards:
    """Trial calls of the model. None changes the model or the random generators."""

    model: nn.Module
    objective: Objective
    augment: Callable[[Inputs], Inputs] | None
    device: torch.device
    autocast: Callable[[], AbstractContextManager[object]]

    def keep_examples_intact(self, batches: Batches, num_data: int) -> None:
        """Train on the tensors whole and in order, where shuffled batches would be other data."""
        keep_values_with_examples(self.model, self.objective.likelihood, batches)
        if batches.tensors is None:
            return
        inputs, target = batches.tensors
        is_one_batch = batches.world_size == batches.count(num_data) == 1
        if is_one_batch and not batches.is_whole and self._has_custom_loss():
            batches.is_whole = True  # The loss may hold a value per example.
            return
        if not batches.is_whole and self.augment is None:
            with seeded(0, self.device), self.autocast():
                batches.is_whole = not can_shuffle(self.model, inputs, batches.batch_size)
        if batches.is_whole and len(values_of(target)) > batches.batch_size:
            warnings.warn(
                "the rows of this data cannot be shuffled and cut, so each epoch is one step on "
                "all of them; to take smaller steps, give a DataLoader that makes whole batches",
                stacklevel=4,
            )

    def check_targets(self, check: TargetCheck, data: Sequence[Batches], is_compiled: bool) -> None:
        """Pass every target to `check`, as a step on a device or a compiled one cannot read them.

        Missing targets are looked for on a CPU too, so that they are refused before the model has
        changed. A custom loss may mask them.
        """
        may_mask = self._has_custom_loss()
        is_complete = all(b.tensors is None or _is_plain_and_finite(b.tensors[1]) for b in data)
        if self.device.type == "cpu" and not is_compiled and (is_complete or may_mask):
            return
        with seeded(0, self.device), evaluating(self.model), self.autocast():
            inputs = next(iter(data[0]), (None,))[0]
            if inputs is None:
                return
            inputs = self.augment(inputs) if self.augment else inputs
            output = call_model(self.model, cloned(inputs))
        for batches in data:
            batches.guard_targets(lambda target: check(output, target, may_mask))
        check.flush()

    def check_output(self, inputs: Inputs) -> None:
        """Look at an output in eval mode, where no dropout hides a final softmax."""
        model, likelihood = self.model, self.objective.likelihood
        if not likelihood.takes_logits:
            return
        with seeded(0, self.device), evaluating(model), self.autocast(), uncompiled():
            try:
                output = call_model(model, cloned(inputs))
            except Exception:  # The step will raise it, unless it is a fault of eval mode alone.
                return
            require_suitable_output(model, inputs, output, likelihood, has_targets=True)

    def _has_custom_loss(self) -> bool:
        is_built_in = type(self.objective).__module__.startswith("bayesnn.")
        return not is_built_in or overrides(type(self.objective.likelihood), Likelihood, "log_prob")


def _is_plain_and_finite(target: Target) -> bool:
    return isinstance(target, Tensor) and bool(target.isfinite().all())


def refuse_copying(objective: Objective, inputs: Inputs, target: Tensor) -> None:
    """Refuse labels that equal the input tokens, unless the likelihood shifts them."""
    likelihood = objective.likelihood
    is_known = isinstance(likelihood, CategoricalLikelihood | FunctionLikelihood)
    if not is_known or getattr(likelihood, "next_token", False):
        return
    if labels_are_tokens(inputs, target, getattr(likelihood, "ignore_index", IGNORE_INDEX)):
        raise InputError(
            "the labels are the input tokens, so the model would learn to copy them; use "
            "CategoricalLikelihood(next_token=True)"
        )


def labels_are_tokens(
    inputs: Inputs, target: Tensor, ignore_index: int = IGNORE_INDEX
) -> bool | None:
    """Whether the labels that count are the `input_ids`. None if there are none to compare."""
    tokens = inputs.get("input_ids") if isinstance(inputs, dict) else None
    is_scored = target != ignore_index
    if tokens is None or tokens.shape != target.shape or not is_scored.any():
        return None
    return torch.equal(tokens[is_scored], target[is_scored])


# Undoing what fails.


class Snapshot:
    """Saves tensors' values in one call, and puts them back."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self._tensors = [t.detach() for t in tensors if _has_values(t)]
        self._values = [tensor.clone() for tensor in self._tensors]

    @classmethod
    def of_statistics(cls, module: nn.Module) -> "Snapshot":
        """A snapshot of the small buffers, which a forward pass may update."""
        buffers = [b for part in stateful_modules(module) for b in part.buffers(recurse=False)]
        return cls([b for b in buffers if _is_statistic(b)])

    def save(self) -> None:
        _torch.copy_each(self._values, self._tensors)

    def restore(self) -> None:
        _torch.copy_each(self._tensors, self._values)


@contextmanager
def undone_if_ruined(module: nn.Module, parameters: Sequence[Tensor]) -> Iterator[None]:
    """If the block fails and leaves values that are not finite, go back to those before it.

    A step cannot cheaply foresee this on a device, or where only a gradient is NaN.
    """
    weights, state = Snapshot(parameters), SavedState(stateful_modules(module))
    try:
        yield
    except Exception:
        module.zero_grad()
        has_nan = any(is_dense(b) and b.isnan().any() for b in module.buffers() if _has_values(b))
        if has_nan or not are_finite(parameters):
            weights.restore()
            state.restore()
        raise


def are_finite(parameters: Sequence[Tensor]) -> bool:
    return bool(torch.stack([p.isfinite().all() for p in parameters if _has_values(p)]).all())


def _has_values(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor)  # type: ignore[attr-defined]


def _is_statistic(buffer: Tensor) -> bool:
    is_small = _has_values(buffer) and is_dense(buffer) and buffer.numel() <= _MAX_STATISTICS
    return is_small and buffer.is_contiguous() and not buffer.is_inference()
