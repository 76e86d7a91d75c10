"""The trainer's optimiser, and the schedule of its learning rate."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from bayesnn import _torch
from bayesnn.elbo import ELBOLoss, Objective
from bayesnn.errors import InputError
from bayesnn.optimizers import ELBOAdam, NaturalGradient
from bayesnn.optimizers.base import ELBOOptimizer, require_trainable
from bayesnn.posteriors import named_posteriors, require_posteriors
from bayesnn.posteriors.mixture import mixture_in
from bayesnn.training.options import NATURAL_LR, TrainerOptions

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]
SchedulerFactory = Callable[[Optimizer], LRScheduler]
_MIN_NATURAL_LR = 0.01


def build_optimizer(
    objective: Objective,
    parameters: list[nn.Parameter],
    options: TrainerOptions,
    factory: OptimizerFactory | None,
) -> Optimizer:
    """The user's; or else one that adds the KL itself, wherever that gives the same steps."""
    require_trainable(parameters)
    if factory is not None:
        return _checked(factory(list(parameters)), objective)
    model, num_data, beta, lr = objective.model, objective.num_data, objective.beta, options.lr
    if options.optimizer == "natural":
        _check_natural(objective, options)
        groups = _groups(model, list(model.parameters()), options.weight_decay)
        return NaturalGradient(
            model, num_data, beta=beta, lr=lr, likelihood=objective.likelihood, params=groups
        )
    groups = _groups(model, parameters, options.weight_decay)
    if _can_leave_kl_to_adam(objective, parameters, options):
        return ELBOAdam(model, num_data, beta=beta, lr=lr, params=groups)
    is_fusable = all(parameter.is_floating_point() for parameter in parameters)
    adam = torch.optim.AdamW if options.weight_decay else torch.optim.Adam
    return adam(groups, lr, weight_decay=0, fused=is_fusable)


def _can_leave_kl_to_adam(
    objective: Objective, parameters: list[nn.Parameter], options: TrainerOptions
) -> bool:
    """A clip or a hook must see the whole gradient, and a sampled KL shares the step's draw."""
    return (
        type(objective) is ELBOLoss
        and mixture_in(objective.model) is None
        and options.max_grad_norm is None
        and not any(map(_torch.has_gradient_hooks, parameters))
        and all(posterior.has_exact_kl for posterior in require_posteriors(objective.model))
    )


def _groups(
    model: nn.Module, parameters: list[nn.Parameter], weight_decay: float
) -> list[dict[str, Any]]:
    """Only plain matrices decay: not biases, norms' gains, or weights that have a prior."""
    bayesian = _posterior_parameters(model)
    decaying = {p for p in model.parameters() if weight_decay and p not in bayesian and p.ndim > 1}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p not in decaying]},
        {"params": [p for p in parameters if p in decaying], "weight_decay": weight_decay},
    ]
    return [group for group in groups if group["params"]]


def scale_rates(optimizer: Optimizer, scales: Mapping[Tensor, float]) -> None:
    """Move parameters to new groups, whose rates are their old groups' times these factors."""
    for group in list(optimizer.param_groups):
        by_scale: dict[float, list[Tensor]] = {}
        for parameter in group["params"]:
            by_scale.setdefault(scales.get(parameter, 1), []).append(parameter)
        group["params"] = by_scale.pop(1, [])
        for scale, parameters in by_scale.items():
            optimizer.add_param_group(group | {"params": parameters, "lr": group["lr"] * scale})


def _posterior_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {p for _, posterior in named_posteriors(model) for p in posterior.parameters()}


def _check_natural(objective: Objective, options: TrainerOptions) -> None:
    if type(objective) is not ELBOLoss:
        raise InputError(
            f"the natural gradient follows the ELBO, and cannot minimise {type(objective).__name__}"
            "; use optimizer='adam'"
        )
    if options.lr < _MIN_NATURAL_LR:
        warnings.warn(
            f"lr {options.lr:g} suits Adam, and the natural gradient would hardly move the means; "
            f"its default is {NATURAL_LR:g}",
            stacklevel=5,
        )


def _checked(optimizer: object, objective: Objective) -> Optimizer:
    """What the user's factory built, if it can minimise this objective."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"optimizer must return an optimiser, got a {name}; pass a function "
            "such as lambda params: torch.optim.SGD(params, lr=0.1)"
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"{name} needs a closure; use it in a loop of your own")
    group_of = {p: group for group in optimizer.param_groups for p in group["params"]}
    for parameter_name, parameter in objective.named_parameters():
        if parameter.requires_grad and parameter not in group_of:
            raise InputError(
                f"the optimiser lacks {parameter_name}; build it from all the parameters that it "
                "is given, or freeze that one"
            )
    if not isinstance(optimizer, ELBOOptimizer):
        bayesian = _posterior_parameters(objective.model)
        if any(group_of.get(p, {}).get("weight_decay") for p in bayesian):
            warnings.warn(
                "the optimiser's weight_decay acts on means and log stds beside their prior, so it "
                "does not maximise the ELBO; set weight_decay=0 for them",
                stacklevel=5,
            )
    elif type(objective) is not ELBOLoss:
        raise InputError(f"{name} follows the ELBO; use one of torch's optimisers")
    elif (optimizer.beta, optimizer.num_data) != (objective.beta, objective.num_data):
        raise InputError(
            f"{name} has beta {optimizer.beta:g} and num_data {optimizer.num_data:g}, and the "
            f"trainer {objective.beta:g} and {objective.num_data:g}; give both the same"
        )
    return optimizer


class Schedule:
    """The learning rate over time: the user's scheduler, or else a cosine decay or a constant.

    Either of the last two may start with a linear rise, over `warmup` epochs.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        options: TrainerOptions,
        factory: SchedulerFactory | None,
        every: str,
        has_validation: bool,
        warmup: float = 0,
    ) -> None:
        self.optimizer, self._epochs, self._warmup = optimizer, options.epochs, warmup
        self._is_cosine = factory is None and options.schedule == "cosine"
        self.sets_rates = self._is_cosine or warmup > 0
        self._peaks = [float(g["lr"]) for g in optimizer.param_groups] if self.sets_rates else []
        self.scheduler: Any = None
        self._every = None
        self.last_lr: float | torch.Tensor | None = None  # Of the first group, in the last step.
        if factory is None:
            return
        self.scheduler = factory(optimizer)
        if getattr(self.scheduler, "optimizer", None) is not optimizer:
            raise InputError(
                "scheduler must return a scheduler of the optimiser that it is given, as "
                "lambda optimizer: StepLR(optimizer, 100) does"
            )
        self._every = "validation" if isinstance(self.scheduler, ReduceLROnPlateau) else every
        if self._every == "validation" and not has_validation:
            raise InputError("ReduceLROnPlateau watches the validation NLL; pass val_data")

    def before_step(self, epochs_done: float, steps_per_epoch: int) -> None:
        if self.sets_rates:
            factor, share_done = 1.0, epochs_done / self._epochs
            if self._is_cosine:
                factor = (1 + math.cos(math.pi * share_done)) / 2
            if self._warmup:
                factor *= min((epochs_done + 1 / steps_per_epoch) / self._warmup, 1)
            for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
                group["lr"] = peak * factor
        self.last_lr = self.optimizer.param_groups[0]["lr"]

    def after_step(self) -> None:
        if self._every == "step":
            self.scheduler.step()

    def after_epoch(self, val_nll: float | None) -> None:
        if self._every == "epoch":
            self.scheduler.step()
        elif self._every == "validation" and val_nll is not None:
            self.scheduler.step(val_nll)
