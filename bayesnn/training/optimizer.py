"""Which optimiser trains an objective."""

import warnings

import torch
from torch import nn

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.inference.objectives import ELBOLoss, Objective
from bayesnn.optimizers import ELBOAdam, NaturalGradient
from bayesnn.optimizers.natural import DEFAULT_LR
from bayesnn.posteriors import require_posteriors
from bayesnn.training.options import TrainerOptions

_LEAST_NATURAL_LR = 0.01


def build_optimizer(
    objective: Objective, parameters: list[nn.Parameter], options: TrainerOptions
) -> torch.optim.Optimizer:
    """One that holds the KL wherever that gives the steps which the objective asks for."""
    model, num_data, beta = objective.model, objective.num_data, objective.beta
    if options.optimizer == "natural":
        _check_natural(objective, options)
        likelihood = objective.likelihood
        return NaturalGradient(model, num_data, beta=beta, lr=options.lr, likelihood=likelihood)
    if _can_leave_kl_to_adam(objective, parameters, options):
        return ELBOAdam(model, num_data, beta=beta, lr=options.lr, params=parameters)
    is_fusable = all(parameter.is_floating_point() for parameter in parameters)
    return torch.optim.Adam(parameters, options.lr, fused=is_fusable)


def _can_leave_kl_to_adam(
    objective: Objective, parameters: list[nn.Parameter], options: TrainerOptions
) -> bool:
    """A clip or a hook must see the whole gradient, and a sampled KL shares the step's draw."""
    return (
        type(objective) is ELBOLoss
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
