"""Which optimiser trains an objective."""

import warnings
from typing import Any

import torch
from torch import nn

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.inference.objectives import ELBOLoss, Objective
from bayesnn.optimizers import ELBOAdam, NaturalGradient
from bayesnn.optimizers.natural import DEFAULT_LR
from bayesnn.posteriors import named_posteriors, require_posteriors
from bayesnn.posteriors.mixture import mixture_in
from bayesnn.training.options import TrainerOptions

_LEAST_NATURAL_LR = 0.01


def build_optimizer(
    objective: Objective, parameters: list[nn.Parameter], options: TrainerOptions
) -> torch.optim.Optimizer:
    """One that holds the KL wherever that gives the steps which the objective asks for."""
    model, num_data, beta = objective.model, objective.num_data, objective.beta
    if options.optimizer == "natural":
        _check_natural(objective, options)
        own: dict[str, Any] = {"likelihood": objective.likelihood, "beta": beta, "lr": options.lr}
        params = _groups(model, list(model.parameters()), options.weight_decay)
        return NaturalGradient(model, num_data, params=params, **own)
    params = _groups(model, parameters, options.weight_decay)
    if _can_leave_kl_to_adam(objective, parameters, options):
        return ELBOAdam(model, num_data, beta=beta, lr=options.lr, params=params)
    is_fusable = all(parameter.is_floating_point() for parameter in parameters)
    adam = torch.optim.AdamW if options.weight_decay else torch.optim.Adam
    return adam(params, options.lr, weight_decay=0, fused=is_fusable)


def _groups(model: nn.Module, parameters: list[nn.Parameter], weight_decay: float) -> list[Any]:
    """Only plain matrices decay: not biases, norms' gains, or weights that have a prior."""
    random = {p for _, posterior in named_posteriors(model) for p in posterior.parameters()}
    decaying = {p for p in model.parameters() if weight_decay and p not in random and p.ndim > 1}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p not in decaying]},
        {"params": [p for p in parameters if p in decaying], "weight_decay": weight_decay},
    ]
    return [group for group in groups if group["params"]]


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


def _check_natural(objective: Objective, options: TrainerOptions) -> None:
    if type(objective) is not ELBOLoss:
        raise InputError(
            f"the natural gradient follows the ELBO, and cannot minimise {type(objective).__name__}"
            "; use optimizer='adam'"
        )
    if options.lr < _LEAST_NATURAL_LR:
        warnings.warn(
            f"lr {options.lr:g} suits Adam, and the natural gradient would hardly move the means; "
            f"its default is {DEFAULT_LR:g}",
            stacklevel=5,
        )
