"""One optimisation step. Nothing in it reads a value back from the device."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.elbo import Objective
from bayesnn.environment import world_size
from bayesnn.errors import overrides
from bayesnn.likelihoods.weights import Target, values_of
from bayesnn.optimizers.base import ELBOOptimizer
from bayesnn.posteriors import require_posteriors
from bayesnn.predicting.prompts import aligned_after_prompt
from bayesnn.sampling.calls import call_model, cloned
from bayesnn.sampling.holds import holding, is_free
from bayesnn.sampling.one_draw import per_step_posteriors
from bayesnn.sampling.pass_noise import StaticNoise, holds_for_pass
from bayesnn.training.optimizer import OptimizerFactory, build_optimizer, own_optimizer
from bayesnn.training.options import TrainerOptions
from bayesnn.training.snapshots import Snapshot


class _Reaching(torch.autograd.Function):
    """The loss, with some parameters in its graph that it adds no gradient to."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Loss(nn.Module):
    """The model and the objective in one `forward`, for DDP and the compiler to wrap.

    It gives what to differentiate, and that or all three of the objective's terms, detached.
    """

    def __init__(self, objective: Objective, is_nll_alone: bool) -> None:
        super().__init__()
        self.objective, self.is_nll_alone = objective, is_nll_alone
        # The KL reaches these in every step, so DDP must not find one that a pass skips unused.
        held = require_posteriors(objective.model) if is_nll_alone and world_size() > 1 else []
        self.reached = [p for posterior in held for p in posterior.parameters() if p.requires_grad]
        self.has_own_forward = overrides(type(objective), Objective, "forward")

    def forward(self, inputs: Any, target: Target) -> tuple[Tensor, Tensor]:
        objective = self.objective
        output = call_model(objective.model, inputs)
        output, target = aligned_after_prompt(objective.model, objective.likelihood, output, target)
        if self.is_nll_alone:
            nll = objective.likelihood.mean_nll(output, target)
            loss = _Reaching.apply(nll, *self.reached) if self.reached else nll
            return loss, nll.detach().float()
        terms = objective.terms(output, target)
        if self.has_own_forward:
            terms = terms._replace(loss=objective(output, target))
        return terms.loss, torch.stack([term.detach().float() for term in terms])


class Step:
    def __init__(
        self,
        objective: Objective,
        options: TrainerOptions,
        device: torch.device,
        factory: OptimizerFactory | None = None,
    ) -> None:
        self.objective, self.options, self.device = objective, options, device
        self.parameters = [p for p in objective.parameters() if p.requires_grad]
        if factory is None:
            self.optimizer = build_optimizer(objective, self.parameters, options)
        else:
            self.optimizer = own_optimizer(objective, self.parameters, factory)
        self.posteriors = per_step_posteriors(objective.model)
        self._holds = StaticNoise().holds if options.compile else holds_for_pass
        self._beta = torch.zeros((), device=device)
        # Only here does a look at the loss cost no wait, and leave no other rank waiting.
        self.can_look = device.type == "cpu" and world_size() == 1
        self._statistics = Snapshot.of_statistics(objective) if self.can_look else Snapshot([])
        self.loss: Callable[..., tuple[Tensor, Tensor]]
        self.loss = _Loss(objective, is_nll_alone=isinstance(self.optimizer, ELBOOptimizer))
        if world_size() > 1:
            # DDP averages gradients, so the KL, which every rank has whole, counts once.
            self.loss = nn.parallel.DistributedDataParallel(
                self.loss, find_unused_parameters=options.find_unused_parameters
            )
        if options.compile:
            # A CUDA graph reuses its gradient buffers, so it cannot add up several passes.
            uses_graphs = device.type == "cuda" and options.train_samples == options.accumulate == 1
            self.loss = torch.compile(self.loss, mode="reduce-overhead" if uses_graphs else None)

    def __call__(self, inputs: Any, target: Target, *more: tuple[Any, Target]) -> Tensor:
        """Update the parameters, and return (loss, nll, kl) as one tensor.

        `more` batches add their gradients first, as if all were one. Where it can see that the
        loss is not finite, it changes nothing.
        """
        optimizer = self.optimizer
        optimizer.zero_grad()
        self._statistics.save()
        try:
            terms = self._accumulate([(inputs, target), *more])
        except Exception:
            self._statistics.restore()
            raise
        if self.has_failed(terms):
            self._statistics.restore()
            return terms.expand(3)
        if self.options.max_grad_norm is not None:
            self.clip(self.options.max_grad_norm)
        if isinstance(optimizer, ELBOOptimizer):
            return self._step_with_kl(optimizer, terms)
        optimizer.step()
        return terms.clone()  # A CUDA graph's next replay overwrites its outputs.

    def arranged(self, inputs: Any, target: Target) -> tuple[Any, Target]:
        """A batch as the objective takes it."""
        return inputs, target

    def clip(self, max_norm: float) -> None:
        nn.utils.clip_grad_norm_(self.parameters, max_norm)

    def set_beta(self, beta: float) -> None:
        if isinstance(self.optimizer, ELBOOptimizer):
            self.objective.beta = beta
        else:  # In one tensor, which a compiled step or a CUDA graph reads anew each time.
            self.objective.beta = self._beta.fill_(beta)

    def running(self) -> contextlib.AbstractContextManager[None]:
        """The context in which steps are taken."""
        return contextlib.nullcontext()

    def has_failed(self, terms: Tensor) -> bool:
        """Whether the loss, alone or first among the terms, is seen not to be finite."""
        if not self.can_look:
            return False
        return not math.isfinite(terms.tolist()[0] if terms.ndim else terms.item())

    def autocast(self) -> contextlib.AbstractContextManager:
        if self.options.precision == "bf16":
            return torch.autocast(self.device.type, torch.bfloat16)
        return contextlib.nullcontext()

    def _step_with_kl(self, optimizer: ELBOOptimizer, nll: Tensor) -> Tensor:
        # The objective has the last word, as a warm-up or a callback may have changed it.
        beta, num_data = self.objective.beta, self.objective.num_data
        if optimizer.beta is not beta or optimizer.num_data is not num_data:
            optimizer.beta, optimizer.num_data = beta, num_data
        optimizer.step()
        kl = optimizer.kl.to(nll)
        return torch.stack([nll.add(kl, alpha=float(beta) / num_data), nll, kl])

    def _accumulate(self, batches: list[tuple[Any, Target]]) -> Tensor:
        """Backward for each draw on each batch, and the terms' mean over all of the examples."""
        sizes, draws = [len(values_of(target)) for _, target in batches], self.options.train_samples
        rows = []
        for batch, size in zip(batches, sizes, strict=True):
            share = (size / sum(sizes) if len(sizes) > 1 else 1) / draws
            inputs, target = self.arranged(*batch)
            # The model may write into its inputs, which the next draw needs too.
            for own in itertools.chain((cloned(inputs) for _ in range(draws - 1)), [inputs]):
                terms = self._backward(own, target, share)
                rows.append(terms if share == 1 else terms * share)
        return rows[0] if len(rows) == 1 else torch.stack(rows).sum(0)

    def _backward(self, inputs: Any, target: Target, share: float) -> Tensor:
        # The hold spans backward too, where activation checkpointing repeats the forward pass.
        with holding(self._holds([q for q in self.posteriors if is_free(q)])):
            with self.autocast():
                loss, terms = self.loss(inputs, target)
            # A batch may reach only frozen weights, and the optimiser's KL still trains the rest.
            if loss.requires_grad or not isinstance(self.optimizer, ELBOOptimizer):
                (loss if share == 1 else loss * share).backward()
        return terms
