"""One optimisation step. It never waits for a GPU: the loss is read only on a CPU."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn import kernels
from bayesnn.elbo import ELBOLoss, LossTerms, Objective
from bayesnn.environment import world_size
from bayesnn.errors import overrides
from bayesnn.likelihoods.targets import Target, values_of
from bayesnn.optimizers.base import ELBOOptimizer
from bayesnn.posteriors import require_posteriors
from bayesnn.predicting.batches import Batch, aligned_after_prompt
from bayesnn.sampling.calls import Inputs, call_model, cloned
from bayesnn.sampling.one_draw import OneDrawPerStep
from bayesnn.training.ahead import DrawsAhead
from bayesnn.training.guards import Snapshot
from bayesnn.training.optimizer import OptimizerFactory, build_optimizer
from bayesnn.training.options import TrainerOptions
from bayesnn.training.stack import Stack


class Step:
    """Minimises an objective, one call at a time.

    The objective holds beta and `num_data`, so a warm-up or a callback changes them there. Where
    the optimiser adds the KL's gradient itself, backward runs on the objective's NLL alone.
    """

    def __init__(
        self,
        objective: Objective,
        options: TrainerOptions,
        device: torch.device,
        factory: OptimizerFactory | None = None,
    ) -> None:
        self.objective, self.options, self.device = objective, options, device
        self.stack = objective.model if isinstance(objective.model, Stack) else None
        self.parameters = [p for p in objective.parameters() if p.requires_grad]
        self.optimizer = build_optimizer(objective, self.parameters, options, factory)
        self._optimizer_adds_kl = isinstance(self.optimizer, ELBOOptimizer)
        self._one_draw: Callable[[], contextlib.AbstractContextManager[None]]
        if self.stack is not None and self.stack.is_batched:
            self._one_draw = contextlib.nullcontext  # It has no tied weights, and no loops.
        else:
            self._one_draw = OneDrawPerStep(objective.model, static=options.compile)
        self._ahead: DrawsAhead | None = None
        self._is_new_epoch = True
        # An optimiser that adds the KL has a reserve of its own.
        needs_reserve = device.type == "cpu" and not self._optimizer_adds_kl
        self._heap = kernels.HeapReserve() if needs_reserve else None
        # On a device, reading the loss would wait; under DDP, one rank could leave the others.
        self._can_read_loss = device.type == "cpu" and world_size() == 1
        self._statistics = Snapshot.of_statistics(objective) if self._can_read_loss else Snapshot()

        self._loss: Any = _Loss(objective, is_nll_alone=self._optimizer_adds_kl)
        if world_size() > 1:
            # DDP averages gradients, so the KL, which every rank has whole, counts once.
            self._loss = nn.parallel.DistributedDataParallel(
                self._loss, find_unused_parameters=options.find_unused_parameters
            )
        if options.compile:
            # A CUDA graph reuses its gradient buffers, so it cannot add up several passes.
            uses_graphs = device.type == "cuda" and options.train_samples == options.accumulate == 1
            self._loss = torch.compile(self._loss, mode="reduce-overhead" if uses_graphs else None)

    def __call__(
        self, inputs: Inputs, target: Target, *more: Batch, ends_epoch: bool = False
    ) -> Tensor:
        """Update the parameters, and return (loss, nll, kl) as one tensor.

        `more` batches add their gradients first, as if all were one. If the loss can be read and
        is not finite, the step changes nothing. Only a step that `ends_epoch` is sure to leave
        every gradient in `.grad`, where a callback may read it.
        """
        objective, optimizer = self.objective, self.optimizer
        self._choose_shortcuts(ends_epoch)
        if self._heap is not None:
            self._heap.renew()  # Freed memory is then reused, without page faults.
        optimizer.zero_grad()
        self._statistics.save()
        try:
            terms = self._backward([(inputs, target), *more])
        except Exception:
            self._statistics.restore()
            raise
        if self.has_failed(terms):
            self._statistics.restore()
            return terms
        if self.options.max_grad_norm is not None:
            self._clip(self.options.max_grad_norm)
        if not isinstance(optimizer, ELBOOptimizer):
            optimizer.step()
            return terms.clone()  # A CUDA graph's next replay overwrites its outputs.

        assert isinstance(objective, ELBOLoss)
        if optimizer.beta is not objective.beta or optimizer.num_data is not objective.num_data:
            optimizer.beta, optimizer.num_data = objective.beta, objective.num_data
        if self._ahead is None:
            optimizer.step()
        else:
            self._ahead.update()
        return torch.stack(objective.terms_from(terms[1], optimizer.kl.to(terms)))

    def _choose_shortcuts(self, ends_epoch: bool) -> None:
        """Choose again in each epoch, as a callback may have changed the model."""
        if ends_epoch:
            self._ahead = None
        elif self._is_new_epoch and isinstance(self._one_draw, OneDrawPerStep):
            self._ahead = DrawsAhead.if_safe(self.objective, self.optimizer, self.options)
        self._is_new_epoch = ends_epoch

    def _backward(self, batches: list[tuple[Inputs, Target]]) -> Tensor:
        """Forward and backward for each draw on each batch. Returns the mean of `_Loss`'s terms."""
        sizes, draws = [len(values_of(target)) for _, target in batches], self.options.train_samples
        weighted_terms, ahead = [], self._ahead
        one_draw = self._one_draw if ahead is None else ahead.one_draw
        backward = Tensor.backward if ahead is None else ahead.backward
        for (inputs, target), size in zip(batches, sizes, strict=True):
            share = (size / sum(sizes) if len(sizes) > 1 else 1) / draws
            if self.stack is not None:
                inputs, target = self.stack.arranged(inputs, target)
            # The model may write into its inputs, which the next draw needs too.
            for copy in itertools.chain((cloned(inputs) for _ in range(draws - 1)), [inputs]):
                # The draw is held through backward, where checkpointing repeats the forward pass.
                with one_draw():
                    with self.autocast():
                        loss, terms = self._loss(copy, target)
                    # A batch may reach only frozen weights, while the KL still trains the rest.
                    if loss.requires_grad or not self._optimizer_adds_kl:
                        backward(loss if share == 1 else loss * share)
                weighted_terms.append(terms if share == 1 else terms * share)
        return weighted_terms[0] if len(weighted_terms) == 1 else torch.stack(weighted_terms).sum(0)

    def _clip(self, max_norm: float) -> None:
        if self.stack is None:
            nn.utils.clip_grad_norm_(self.parameters, max_norm)
        else:
            self.stack.clip_each(max_norm)
            nn.utils.clip_grad_norm_(list(self.objective.likelihood.parameters()), max_norm)

    def has_failed(self, terms: Tensor) -> bool:
        """Whether the loss in (loss, nll, kl) can be read and is not finite."""
        return self._can_read_loss and not math.isfinite(terms.tolist()[0])

    def set_beta(self, beta: float) -> None:
        """Set the objective's beta, in a way that makes no compiled loss compile again."""
        objective = self.objective
        if self._optimizer_adds_kl or not self.options.compile:
            objective.beta = beta
        elif isinstance(objective.beta, Tensor) and objective.beta.device == self.device:
            objective.beta.fill_(beta)  # A CUDA graph reads it from a fixed address.
        else:
            objective.beta = torch.full((), float(beta), device=self.device)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.options.precision == "bf16":
            return torch.autocast(self.device.type, torch.bfloat16)
        return contextlib.nullcontext()


class _Loss(nn.Module):
    """The model and the objective in one `forward`, for DDP and the compiler to wrap."""

    def __init__(self, objective: Objective, is_nll_alone: bool) -> None:
        super().__init__()
        self.objective, self.is_nll_alone = objective, is_nll_alone
        self.overrides_forward = overrides(type(objective), Objective, "forward")
        # The KL trains these in every step, so DDP must not find them unused by a pass.
        self.in_kl: list[nn.Parameter] = []
        if is_nll_alone and world_size() > 1:
            posteriors = require_posteriors(objective.model)
            self.in_kl = [p for q in posteriors for p in q.parameters() if p.requires_grad]

    def forward(self, inputs: Inputs, target: Target) -> tuple[Tensor, Tensor]:
        """The loss; and (loss, nll, kl), detached. A KL that the optimiser adds counts as zero."""
        objective = self.objective
        output = call_model(objective.model, inputs)
        output, target = aligned_after_prompt(objective.model, objective.likelihood, output, target)
        if self.is_nll_alone:
            nll = objective.nll(output, target)
            loss = _MarkUsed.apply(nll, *self.in_kl) if self.in_kl else nll
            terms = LossTerms(loss, nll, nll.new_zeros(()))
        else:
            terms = objective.terms(output, target)
            if self.overrides_forward:
                terms = terms._replace(loss=objective(output, target))
        return terms.loss, torch.stack([term.detach().float() for term in terms])


class _MarkUsed(torch.autograd.Function):
    """Puts parameters in a loss's graph, and adds no gradient to them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
