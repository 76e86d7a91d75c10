"""One optimisation step. Nothing in it reads a value back from the device."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import overrides
from bayesnn.inference.objectives import Objective
from bayesnn.sampling.calls import call_model, cloned
from bayesnn.sampling.holds import held_noise, holding, is_free
from bayesnn.sampling.one_draw import per_step_posteriors
from bayesnn.training.environment import world_size
from bayesnn.training.options import TrainerOptions
from bayesnn.training.snapshots import Snapshot


class _Loss(nn.Module):
    """The model and the objective in one `forward`, for DDP and the compiler to wrap."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.has_own_forward = overrides(type(objective), Objective, "forward")

    def forward(self, inputs: Any, target: Tensor) -> tuple[Tensor, Tensor]:
        output = call_model(self.objective.model, inputs)
        terms = self.objective.terms(output, target)
        if self.has_own_forward:
            terms = terms._replace(loss=self.objective(output, target))
        return terms.loss, torch.stack([term.detach().float() for term in terms])


class Step:
    def __init__(self, objective: Objective, options: TrainerOptions, device: torch.device) -> None:
        self.options, self.device = options, device
        self.parameters = [p for p in objective.parameters() if p.requires_grad]
        is_fusable = all(p.is_floating_point() for p in self.parameters)
        self.optimizer = torch.optim.Adam(self.parameters, options.lr, fused=is_fusable)
        self.posteriors = per_step_posteriors(objective.model)
        # Only here does a look at the loss cost no wait, and leave no other rank waiting.
        self.can_look = device.type == "cpu" and world_size() == 1
        self._statistics = Snapshot.of_statistics(objective) if self.can_look else Snapshot([])
        self.loss: Callable[..., tuple[Tensor, Tensor]] = _Loss(objective)
        if world_size() > 1:
            # DDP averages gradients, so the KL, which every rank has whole, counts once.
            self.loss = nn.parallel.DistributedDataParallel(
                self.loss, find_unused_parameters=options.find_unused_parameters
            )
        if options.compile:
            # A CUDA graph reuses its gradient buffers, so it cannot add up several draws.
            uses_graphs = device.type == "cuda" and options.train_samples == 1
            self.loss = torch.compile(self.loss, mode="reduce-overhead" if uses_graphs else None)

    def __call__(self, inputs: Any, target: Tensor) -> Tensor:
        """Update the parameters, and return (loss, nll, kl) as one tensor.

        Where it can see that the loss is not finite, it changes nothing.
        """
        self.optimizer.zero_grad()
        self._statistics.save()
        try:
            # The model may write into its inputs, which the next draw needs too.
            copies = (cloned(inputs) for _ in range(self.options.train_samples - 1))
            each = [self._backward(own, target) for own in itertools.chain(copies, [inputs])]
        except Exception:
            self._statistics.restore()
            raise
        terms = torch.stack(each).mean(0)
        if self.has_failed(terms):
            self._statistics.restore()
            return terms
        if self.options.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.options.max_grad_norm)
        self.optimizer.step()
        return terms

    def has_failed(self, terms: Tensor) -> bool:
        return self.can_look and not math.isfinite(terms.tolist()[0])

    def autocast(self) -> contextlib.AbstractContextManager:
        if self.options.precision == "bf16":
            return torch.autocast(self.device.type, torch.bfloat16)
        return contextlib.nullcontext()

    def _backward(self, inputs: Any, target: Tensor) -> Tensor:
        # The hold spans backward too, where activation checkpointing repeats the forward pass.
        with holding([(q, held_noise(q)) for q in self.posteriors if is_free(q)]):
            with self.autocast():
                loss, terms = self.loss(inputs, target)
            (loss / self.options.train_samples).backward()
        return terms
