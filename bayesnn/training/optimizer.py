"""Which optimiser trains an objective."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bayesnn import _torch
from bayesnn.elbo import ELBOLoss, Objective
from bayesnn.errors import InputError
from bayesnn.optimizers import ELBOAdam, NaturalGradient
from bayesnn.optimizers.base import ELBOOptimizer
from bayesnn.optimizers.natural import DEFAULT_LR
from bayesnn.posteriors import named_posteriors, require_posteriors
from bayesnn.posteriors.mixture import mixture_in
from bayesnn.training.options import TrainerOptions

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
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


def own_optimizer(
    objective: Objective, parameters: list[nn.Parameter], factory: OptimizerFactory
) -> torch.optim.Optimizer:
    """What the user's factory builds, if it can minimise this objective."""
    found = factory(list(parameters))
    if not isinstance(found, torch.optim.Optimizer):
        raise InputError(
            f"optimizer must return an optimiser, got a {type(found).__name__}; pass a function "
            "such as lambda params: torch.optim.SGD(params, lr=0.1)"
        )
    closure = inspect.signature(found.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"{type(found).__name__} needs a closure; use it in a loop of your own")
    group_of = {p: group for group in found.param_groups for p in group["params"]}
    if missing := [
        n for n, p in objective.named_parameters() if p.requires_grad and p not in group_of
    ]:
        raise InputError(
            f"the optimiser lacks {missing[0]}; build it from all the parameters that it is given, "
            "or freeze that one"
        )
    if isinstance(found, ELBOOptimizer):
        _check_own_kl(objective, found)
    elif any(group_of.get(p, {}).get("weight_decay") for p in _with_prior(objective.model)):
        warnings.warn(
            "the optimiser's weight_decay acts on means and log stds beside their prior, so it "
            "does not maximise the ELBO; set weight_decay=0 for them",
            stacklevel=5,
        )
    return found


def _check_own_kl(objective: Objective, optimizer: ELBOOptimizer) -> None:
    name = type(optimizer).__name__
    if type(objective) is not ELBOLoss:
        raise InputError(f"{name} follows the ELBO; use one of torch's optimisers")
    if (optimizer.beta, optimizer.num_data) != (objective.beta, objective.num_data):
        raise InputError(
            f"{name} has beta {optimizer.beta:g} and num_data {optimizer.num_data:g}, and the "
            f"trainer {objective.beta:g} and {objective.num_data:g}; give both the same"
        )


def _with_prior(model: nn.Module) -> set[nn.Parameter]:
    return {p for _, posterior in named_posteriors(model) for p in posterior.parameters()}


def _groups(model: nn.Module, parameters: list[nn.Parameter], weight_decay: float) -> list[Any]:
    """Only plain matrices decay: not biases, norms' gains, or weights that have a prior."""
    random = _with_prior(model)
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
