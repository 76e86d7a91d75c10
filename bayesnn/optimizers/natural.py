"""The natural gradient of the ELBO, by the variational online Newton update."""

import math
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from bayesnn._torch import foreach
from bayesnn.errors import InputError, require_decay_rate, require_positive
from bayesnn.kernels.reference import AdamRates, NaturalRates
from bayesnn.kernels.updates import (
    NaturalState,
    foreach_natural_means,
    foreach_natural_stds,
    fused_natural,
)
from bayesnn.likelihoods import LikelihoodLike
from bayesnn.optimizers.base import (
    ELBOOptimizer,
    FusedJob,
    Group,
    Params,
    kl_weight,
    whole_gradients,
)
from bayesnn.posteriors import GaussianPosterior

# A number, or a tensor on the device, which no step reads back.
Rate: TypeAlias = Any

_AVERAGE = ("average_grad",)
# An initial std that is too narrow stands for a high curvature, which would hold its mean still.
# So in the first steps, a curvature above the usual one adapts at a far higher rate.
_USUAL_CURVATURE, _WARMUP_RATE, _WARMUP_STEPS = 0.1, 0.1, 200


class NaturalGradient(ELBOOptimizer):
    """Natural-gradient descent on the ELBO (Shen et al. 2024). The loss is the mean NLL alone.

    Each weight's 1 / std² follows the loss's curvature, and its mean takes a Newton step by that
    curvature. It starts from the stds that the model has. Any other parameter is trained by Adam.
    Decay `lr` towards zero, as a cosine schedule does: `rho` and `adam_lr` follow in proportion.

    Args:
        model: a Bayesian model.
        num_data: the size of the whole training set.
        beta: the weight of the KL, above zero. Anything but 1 gives a tempered posterior.
        lr: the share of its Newton step that a mean takes. It is far larger than Adam's rate.
        rho: the rate at which the curvature follows its estimates.
        momentum: the decay rate of the average gradient.
        clip: the longest Newton step of any one weight.
        adam_lr: Adam's rate, for parameters that are not a mean-field Gaussian's.
        weight_decay: decoupled, as in AdamW, and for plain parameters only.
        likelihood: one whose parameters are to be trained too, such as a Gaussian's noise. They
            get a group of their own, with an `adam_lr` of 0.03.
        params: parameters or groups, as torch's optimisers take them, in place of all of the
            model's. A group may set any of the numbers above. In one that holds only Adam's
            parameters, `lr` stands for `adam_lr`.

    Example:
        optimizer = NaturalGradient(model, num_data=len(train_set))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, num_steps)
    """

    _distinctive_option = "rho"
    # A likelihood's log noise std starts far from its optimum, and has a steady gradient.
    _likelihood_options: ClassVar[Group] = {"adam_lr": 0.03}

    def __init__(
        self,
        model: nn.Module,
        num_data: int,
        *,
        beta: float | Tensor = 1.0,
        lr: float | Tensor = 0.05,
        rho: float = 0.003,
        momentum: float = 0.9,
        clip: float = 0.2,
        adam_lr: float = 0.003,
        weight_decay: float = 0.0,
        likelihood: LikelihoodLike | None = None,
        params: Params = None,
    ) -> None:
        defaults = {"num_data": num_data, "beta": beta, "lr": lr, "rho": rho, "clip": clip}
        defaults |= {"momentum": momentum, "adam_lr": adam_lr, "weight_decay": weight_decay}
        defaults["nominal_beta"] = beta.clone() if isinstance(beta, Tensor) else beta
        super().__init__(model, likelihood, params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        group = self.defaults | param_group
        self._check(group)
        nominal_beta = param_group.get("beta", self.defaults["nominal_beta"])
        if not nominal_beta:
            raise InputError(
                "the natural gradient has no scale at beta 0; give it the final beta, and warm up "
                "by setting optimizer.beta, or with Trainer's kl_warmup"
            )
        has_only_lr = "lr" in param_group and "adam_lr" not in param_group
        super().add_param_group(param_group)
        # Schedules move `lr` and `beta`. The other rates are scaled relative to these two.
        param_group |= {"peak_lr": float(group["lr"]), "nominal_beta": float(nominal_beta)}
        if has_only_lr and self._owners().keys().isdisjoint(param_group["params"]):
            param_group["adam_lr"] = float(group["lr"])

    def _check(self, group: Group) -> None:
        super()._check(group)
        for name in "rho", "clip", "adam_lr":
            require_positive(name, group[name])
        require_decay_rate("momentum", group["momentum"])

    def _can_fuse(self, mean_group: Group, log_std_group: Group) -> bool:
        return mean_group is log_std_group

    def _step_fused(self, jobs: list[FusedJob]) -> float:
        fused, rates = [], {}
        states = [
            (self._state_of(q.mean, _AVERAGE), self._state_of(q.log_std, ())) for q, *_ in jobs
        ]
        fewest_steps = min(of_log_std["step"].item() for _, of_log_std in states)
        for (posterior, group, _), (of_mean, of_log_std) in zip(jobs, states, strict=True):
            if id(group) not in rates:
                rates[id(group)] = _rates(group, fewest_steps)
            steps = of_mean["step"], of_log_std["step"]
            state = NaturalState(steps, of_mean["average_grad"], kl_weight(group), rates[id(group)])
            fused.append((posterior, state))
        return fused_natural(fused)

    def _step_group(
        self, group: Group, params: list[Tensor], kl_grads: dict[Tensor, Tensor]
    ) -> None:
        owners = self._owners()
        log_stds: list[Tensor] = [p for p in params if p in owners and p is owners[p].log_std]
        means: list[Tensor] = [p for p in params if p in owners and p is owners[p].mean]
        # A prior of the user's own may leave a mean or a std out of the KL.
        kl_grads |= {p: torch.zeros_like(p) for p in log_stds + means if p not in kl_grads}
        if log_stds:
            steps = [self._state_of(log_std, ())["step"] for log_std in log_stds]
            rates = _rates(group, torch.stack(steps).min())
            foreach_natural_stds(log_stds, whole_gradients(log_stds, kl_grads), rates)
            foreach.add_(steps, 1)
        if means:
            directions = [kl_grads[p] for p in means]
            stds: list[Tensor] = [owners[p].log_std for p in means]
            foreach.add_(directions, self._updated_averages(means, group["momentum"]))
            foreach_natural_means(means, stds, directions, _rates(group, math.inf))
        if others := [parameter for parameter in params if parameter not in owners]:
            lr = group["adam_lr"] * _share_of_peak(group)
            adam_rates = AdamRates(lr, group["momentum"], beta2=0.999, eps=1e-8)
            self._adam(others, kl_grads, adam_rates, group["weight_decay"])

    def _updated_averages(self, means: list[Tensor], momentum: float) -> list[Tensor]:
        states = [self._state_of(mean, _AVERAGE) for mean in means]
        averages = [state["average_grad"] for state in states]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in means]
        foreach.add_([state["step"] for state in states], 1)
        foreach.lerp_(averages, grads, 1 - momentum)
        return averages

    def _owners(self) -> dict[Tensor, GaussianPosterior]:
        """The mean-field posterior that each mean and log std belongs to."""
        gaussians = (q for q in self._posteriors if isinstance(q, GaussianPosterior))
        return {p: q for q in gaussians if q.is_diagonal_gaussian for p in (q.mean, q.log_std)}


def _share_of_peak(group: Group) -> Rate:
    """`lr` over its highest value so far, which a scheduler may have raised it to."""
    lr = group["lr"]
    if isinstance(lr, Tensor):  # Reading it would wait, so its first value counts as the peak.
        return (lr / (group["peak_lr"] or 1)).clamp_max(1)
    group["peak_lr"] = max(lr, group["peak_lr"])
    return lr and lr / group["peak_lr"]


def _rates(group: Group, steps: float | Tensor) -> NaturalRates:
    """The rates after `steps`. One that depends on a tensor is a tensor, so nothing waits."""
    # A KL warm-up lowers beta. The steps keep their scale, which would be infinite at beta 0.
    beta, nominal = group["beta"], group["nominal_beta"]
    larger = beta.clamp_min(nominal) if isinstance(beta, Tensor) else max(beta, nominal)
    scale = group["num_data"] / larger
    share = _share_of_peak(group)
    rho, warmup_rate = group["rho"] * share, _WARMUP_RATE * share * (steps < _WARMUP_STEPS)
    warmup_below = 0.5 * math.log(nominal / group["num_data"] / _USUAL_CURVATURE)
    return NaturalRates(
        scale, group["lr"], rho, group["momentum"], group["clip"], warmup_rate, warmup_below
    )
