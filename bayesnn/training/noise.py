"""Settling a likelihood's own parameters, such as a noise's std.

Adam moves a log std by about `lr` in a step, and the right std may be 100 times its start. So now
and then these few parameters go straight to their best values for the network as it is. That is
coordinate ascent on the same objective, as the KL does not depend on them.

In the first half of training a noise may only shrink. If it grew then, it would explain the targets
before the network has learnt to, and the KL would pull the weights back to their prior.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from bayesnn import environment as env
from bayesnn.elbo import ELBOLoss, NLLLoss
from bayesnn.errors import overrides
from bayesnn.likelihoods import Likelihood
from bayesnn.likelihoods.targets import Target, values_of
from bayesnn.predicting.batches import Batch, aligned_after_prompt
from bayesnn.sampling.calls import call_model, cloned, tensors_in
from bayesnn.sampling.evaluating import uncompiled
from bayesnn.sampling.one_draw import OneDrawPerStep
from bayesnn.sampling.state import SavedState, stateful_modules
from bayesnn.training.step import Step

Scored = list[tuple[Tensor, Target]]

_CHECKS = 10
_SHARE_BEFORE_GROWTH = 0.5
# The least gain, in nats per example, that is worth a move. For a Gaussian they stand for a std
# that is about 100%, 25% and 10% off. Anything less is left to the optimiser.
_EARLY_GAIN, _LATE_GAIN, _FINAL_GAIN = 0.3, 0.05, 0.01
# If a move leaves the gradients this much smaller, Adam's memory of them would freeze the weights.
_PULL_FOR_RESTART = 0.1
# The batches and the rows that a check wants, and the most numbers that are kept for it.
_SAMPLE, _FINAL_SAMPLE, _MAX_KEPT = (4, 512), (32, 2048), 2**25
# Each pass has its own draw of the weights, so a few batches are used more than once.
_FINAL_PASSES = 8
# With fewer, the parameters would fit single targets.
_TARGETS_PER_PARAMETER = 4
_FIRST_STRIDE, _MAX_ITERATIONS, _TOLERANCE = 0.25, 60, 5e-4


class NoiseSettler:
    """Keeps batches from all over the current epoch, and fits the likelihood to them.

    It carries nothing from one epoch to the next, so a resumed run takes the same steps.

    Args:
        step: the step that trains the model.
        num_steps: the steps in an epoch.
        seed: the run's.
        is_active: if not, only `excess_nll` does anything.
    """

    def __init__(self, step: Step, num_steps: int, seed: int, is_active: bool) -> None:
        self._step, self._num_steps, self._seed = step, num_steps, seed
        self._likelihood, self._epochs = step.objective.likelihood, step.options.epochs
        # Another objective may want other values, and a matrix belongs to a layer.
        dims = {parameter.ndim for parameter in self._likelihood.parameters()}
        self._applies = _scores_by_nll(type(step.objective)) and max(dims, default=2) < 2
        self._is_active = is_active and self._applies
        self._batches: deque[Batch] = deque()
        self._keep_every = 1

    def before_step(self, batch: Batch, epoch: int, index: int) -> None:
        """Take note of a step's batch. A run of few epochs also settles within them."""
        if not self._applies:
            return
        if index == 0:
            size = sum(tensor.numel() for tensor in tensors_in(batch))
            count = max(min(_num_batches(batch, *_FINAL_SAMPLE), _MAX_KEPT // max(size, 1)), 1)
            self._batches = deque(maxlen=count)
            self._keep_every = math.ceil(self._num_steps / count)
        part = math.ceil(self._num_steps / math.ceil(_CHECKS / self._epochs))
        if 0 < index < self._num_steps and index % part == 0:
            self.settle((epoch + index / self._num_steps) / self._epochs)
        if index % self._keep_every == 0:
            self._batches.append((cloned(batch[0]), batch[1]))  # The model may write into them.

    def after_epoch(self, epochs_done: int) -> None:
        """Settle after each tenth of the epochs, and after epochs 1, 2, 4, 8 and so on."""
        if epochs_done * _CHECKS % self._epochs < _CHECKS or epochs_done.bit_count() == 1:
            self.settle(epochs_done / self._epochs)

    def settle(self, share_done: float) -> bool:
        """Move the parameters to their best values, if those are far off. Says whether it did."""
        if not self._is_active or not (scored := self._scored(share_done)):
            return False
        parameters, is_early = self._parameters(), share_done < _SHARE_BEFORE_GROWTH
        start, old_pull = _values(parameters), _pull(self._likelihood, scored)
        least_gain = _EARLY_GAIN if is_early else _LATE_GAIN if share_done < 1 else _FINAL_GAIN
        is_far = self._fit(scored) > least_gain
        pull = (_pull(self._likelihood, scored) / old_pull).item() if is_far else 1
        is_far, pull, best = env.from_first_rank((is_far, pull, _values(parameters).cpu()))
        moves = is_far and not (is_early and pull < 1)
        _assign(parameters, best if moves else start)
        if moves and pull < _PULL_FOR_RESTART and share_done < 1:
            self._step.optimizer.state.clear()
        return moves

    def excess_nll(self) -> float:
        """How much lower the NLL would be at the parameters' best values. They are left alone."""
        if not (scored := self._scored(1)):
            return 0
        start = _values(self._parameters())
        gain = self._fit(scored)
        _assign(self._parameters(), start)
        return gain

    def _parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._likelihood.parameters() if parameter.requires_grad]

    def _fit(self, scored: Scored) -> float:
        """Minimise the NLL, and return its fall, less what chance alone would give."""
        parameters, targets = self._parameters(), [values_of(target) for _, target in scored]
        count = sum(parameter.numel() for parameter in parameters)
        distinct = targets[: len(self._batches)]
        if count * _TARGETS_PER_PARAMETER > sum(target.numel() for target in distinct):
            return 0
        gain = minimize(lambda: _mean_nll(self._likelihood, scored), parameters)
        return gain - count / sum(map(len, targets))

    def _scored(self, share_done: float) -> Scored:
        """Outputs as a step would make them, with their targets. The model is left as it was."""
        if not self._batches or not self._parameters():
            return []
        batches = list(self._batches)
        if share_done < 1:
            batches = batches[:: max(len(batches) // _num_batches(batches[0], *_SAMPLE), 1)]
        else:
            batches *= math.ceil(_FINAL_PASSES / len(batches))
        step, model = self._step, self._step.objective.model
        is_batched = step.stack is not None and step.stack.is_batched
        one_draw = contextlib.nullcontext if is_batched else OneDrawPerStep(model)
        seed = env.derive_seed(self._seed, round(share_done * 1e9), env.rank(), 0)
        scored, state = [], SavedState(stateful_modules(model))
        try:
            with torch.no_grad(), env.seeded(seed, step.device), step.autocast(), uncompiled():
                for batch in batches:
                    inputs, target = batch if step.stack is None else step.stack.arranged(*batch)
                    with one_draw():
                        output = call_model(model, cloned(inputs)).clone()
                    scored.append(aligned_after_prompt(model, self._likelihood, output, target))
        finally:
            state.restore()
        return scored


def minimize(loss_of: Callable[[], Tensor], parameters: Sequence[Tensor]) -> float:
    """Minimise a loss of a few parameters in place, and return by how much it fell.

    This is Rprop with backtracking. It reads only the gradient's signs, as the size of a log std's
    gradient spans many orders of magnitude.
    """

    def evaluate() -> tuple[float, Tensor]:
        with torch.enable_grad():
            loss = loss_of()
        if not loss.requires_grad:
            return loss.item(), torch.zeros_like(point)
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return loss.item(), _values(grads)

    point = _values(parameters)
    strides = torch.full_like(point, _FIRST_STRIDE)
    first, grad = least, _ = evaluate()
    for _ in range(_MAX_ITERATIONS):
        if not (grad.abs() * strides).sum() > _TOLERANCE:
            break
        trial = point - grad.sign() * strides
        _assign(parameters, trial)
        try:
            loss, new_grad = evaluate()
        except (ValueError, RuntimeError):  # A user's distribution refuses a negative scale.
            loss, new_grad = math.nan, grad
        if -math.inf < loss < least and new_grad.isfinite().all():
            strides = torch.where(new_grad.sign() == grad.sign(), 2 * strides, strides / 2)
            point, least, grad = trial, loss, new_grad
        else:
            strides = strides / 2
    _assign(parameters, point)
    return first - least


def _scores_by_nll(objective: type) -> bool:
    methods = "forward", "terms", "terms_from", "nll"
    return any(not overrides(objective, base, *methods) for base in (ELBOLoss, NLLLoss))


def _num_batches(batch: Batch, batches: int, rows: int) -> int:
    """How many batches like this one make at least so many batches and rows."""
    return max(batches, math.ceil(rows / max(len(values_of(batch[1])), 1)))


def _mean_nll(likelihood: Likelihood, scored: Scored) -> Tensor:
    sums = [likelihood.mean_nll(output, target) * len(output) for output, target in scored]
    return torch.stack(sums).sum() / sum(len(output) for output, _ in scored)


def _pull(likelihood: Likelihood, scored: Scored) -> Tensor:
    """The size of the NLL's gradient in the outputs. A wider noise makes it smaller."""
    output, target = scored[0]
    with torch.enable_grad():
        output = output.detach().requires_grad_()
        return torch.autograd.grad(likelihood.mean_nll(output, target), output)[0].float().norm()


def _values(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@torch.no_grad()
def _assign(parameters: Sequence[Tensor], values: Tensor) -> None:
    parts = values.split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.copy_(part.view_as(parameter))
