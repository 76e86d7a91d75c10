"""What the optimisers that hold the KL share: groups, state, and counting the KL once."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bayesnn import _torch, kernels
from bayesnn._torch import each
from bayesnn.errors import InputError, require_non_negative, require_positive
from bayesnn.kernels.dispatch import takes_fast_path
from bayesnn.kernels.reference import AdamRates
from bayesnn.kernels.updates.foreach import adam_step
from bayesnn.kernels.updates.jobs import Fusable
from bayesnn.likelihoods import LikelihoodLike, as_likelihood
from bayesnn.likelihoods.pairing import pair, pair_with_any_loss, remember
from bayesnn.optimizers.kl_gradient import (
    Group,
    are_separable,
    as_fusable,
    in_batches,
    kl_and_gradients,
    same_noise_on_every_rank,
)
from bayesnn.optimizers.second_kl import SecondKLWatch
from bayesnn.posteriors import Posterior, require_posteriors
from bayesnn.posteriors.mixture import refuse_mixture

Params = Iterable[Any] | None
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def _in_every_group(name: str) -> Any:
    def read(self: "ELBOOptimizer") -> Any:
        return self.param_groups[0][name]

    def write(self: "ELBOOptimizer", value: Any) -> None:
        self._check(self.defaults | {name: value})
        for options in self.defaults, *self.param_groups:
            options[name] = value

    return property(read, write, doc=f"The first group's {name}. Setting it sets every group's.")


class ELBOOptimizer(torch.optim.Optimizer):
    """An optimiser whose step adds the gradient of beta * KL / num_data to that of the loss.

    A subclass defines `_step_fused` and `_step_group`.
    """

    beta = _in_every_group("beta")
    num_data = _in_every_group("num_data")
    _likelihood_options: ClassVar[Group] = {}
    # An option that only this kind of optimiser has, which tells its saved groups from others'.
    _own_option: ClassVar[str]

    def __init__(
        self, model: nn.Module, likelihood: LikelihoodLike | None, params: Params, defaults: Group
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(
                f"{type(self).__name__} needs the model for its KL, and got a "
                f"{type(model).__name__}; pass the model first, and any groups as params="
            )
        refuse_mixture(model, type(self).__name__, "use one for each of its components")
        self._model = model
        self._posteriors: list[Posterior] = []
        self._kl: float | Tensor = math.nan
        self._find_posteriors()
        super().__init__(model.parameters() if params is None else params, defaults)
        known = {parameter for group in self.param_groups for parameter in group["params"]}
        if known.isdisjoint(model.parameters()):
            raise InputError(
                "none of params is the model's; take them from the model that bayesianize returned"
            )
        if likelihood is None:
            pair_with_any_loss(model)
        else:
            likelihood = as_likelihood(likelihood)
            pair(model, likelihood)
            remember(model, likelihood)  # Its loss may be torch's, which records nothing.
            if own := [(name, p) for name, p in likelihood.named_parameters() if p not in known]:
                is_named = "param_names" in self.param_groups[0]
                group = {"params": own if is_named else [parameter for _, parameter in own]}
                self.add_param_group(group | self._likelihood_options)

    @property
    def kl(self) -> Tensor:
        """The model's KL in nats, as a scalar, from just before the last step; NaN until one."""
        kl = self._kl
        return kl if isinstance(kl, Tensor) else torch.scalar_tensor(kl, device="cpu")

    def add_param_group(self, param_group: Group) -> None:
        self._find_posteriors()
        self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. Each `.grad` is read, and keeps the data's gradient alone."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._refuse_second_kl()
        self._find_posteriors()
        group_of = {p: g for g in self.param_groups for p in g["params"] if p.requires_grad}
        if are_separable(self._posteriors):
            self._kl = self._step_separately(group_of)
        else:
            with same_noise_on_every_rank(self._posteriors, self.state):
                self._kl = self._step_by_autograd(self._posteriors, group_of)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._watch.forget()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            if self._own_option not in group:
                raise InputError(
                    f"this state was not saved by {type(self).__name__}; load it into the kind "
                    "of optimiser that saved it, or start without it"
                )
            self._check(self.defaults | group)
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        # With no posteriors yet, a copy finds its own and starts to watch them.
        return super().__getstate__() | {"_model": self._model, "_posteriors": [], "_kl": self._kl}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # Those of torch's Adam have no beta or num_data.
            group.update(self.defaults | group)
        for parameter, own in self.state.items():
            own.update({key: laid_out_for(parameter, key, value) for key, value in own.items()})
        self._find_posteriors()

    # What a subclass defines.

    def _step_fused(self, jobs: list[tuple[Fusable, Group, Group]]) -> float:
        """Step with the KL in one pass, by each mean's and log std's group, and return the KL."""
        raise NotImplementedError

    def _step_group(self, group: Group, params: list[Tensor], kl_grads: dict[Tensor, Any]) -> None:
        """Step some of a group's parameters in torch. It may write into `kl_grads`."""
        raise NotImplementedError

    def _can_fuse(self, mean_group: Group, log_std_group: Group) -> bool:
        return True

    def _check(self, group: Group) -> None:
        require_positive("num_data", group["num_data"])
        if group["num_data"] < 1:
            raise InputError(
                f"num_data is the size of the training set, got {group['num_data']!r}; give a "
                "learning rate as lr="
            )
        for name in "beta", "lr", "weight_decay":
            require_non_negative(name, group[name])
        for name in "amsgrad", "maximize", "differentiable":
            if group.get(name):
                raise InputError(f"{type(self).__name__} has no {name}; leave it out of the group")

    # What a subclass uses.

    def _state_of(self, parameter: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """The parameter's step count and named arrays, which start at zero."""
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state.update({name: torch.zeros_like(parameter) for name in names})
        for name in names:
            state[name] = in_layout_of(parameter, state[name])  # `model.to` may have changed it.
        return state

    def _adam(
        self,
        params: list[Tensor],
        kl_grads: dict[Tensor, Any],
        rates: AdamRates,
        weight_decay: float,
    ) -> None:
        """Adam. Only parameters outside the KL decay, as the others have a prior."""
        kinds = collections.defaultdict(list)
        for parameter in params:
            kinds[parameter in kl_grads, parameter.is_complex()].append(parameter)
        for (has_kl, _), alike in kinds.items():
            states = [self._state_of(parameter, ADAM_MOMENTS) for parameter in alike]
            lists = [[state[name] for state in states] for name in ("step", *ADAM_MOMENTS)]
            grads: list[Any] = [parameter.grad for parameter in alike]
            if has_kl:
                adam_step(alike, whole_gradients(alike, kl_grads), lists, rates)
            elif any(grad.is_sparse for grad in grads):
                raise InputError("a plain parameter's gradient is sparse; set sparse=False on it")
            else:
                adam_step(alike, list(map(in_layout_of, alike, grads)), lists, rates, weight_decay)

    # The rest.

    def _step_separately(self, group_of: dict[Tensor, Group]) -> float | Tensor:
        """Step what can be fused, the other posteriors in batches, then the plain parameters."""
        fused = self._fusable(group_of)
        jobs = [(q, group_of.pop(q.mean), group_of.pop(q.log_std)) for q in fused.values()]
        kl: Any = self._step_fused(jobs) if jobs else 0.0
        if others := [posterior for posterior in self._posteriors if posterior not in fused]:
            with same_noise_on_every_rank(others, self.state):
                for batch in in_batches(others):
                    trained = [p for q in batch for p in q.parameters() if p in group_of]
                    own = self._step_by_autograd(batch, {p: group_of.pop(p) for p in trained})
                    kl = kl + own.to(others[0].mean.device)
        self._step_in_torch(group_of, {})
        return kl

    def _step_by_autograd(
        self, posteriors: Sequence[Posterior], group_of: dict[Tensor, Group]
    ) -> Tensor:
        kl, kl_grads = kl_and_gradients(posteriors, group_of)
        self._step_in_torch(group_of, kl_grads)
        return kl

    def _fusable(self, group_of: dict[Tensor, Group]) -> dict[Posterior, Fusable]:
        """The posteriors that a fused step can take."""
        if not takes_fast_path() or _torch.has_dispatch_mode():
            return {}
        found = {}
        for posterior in self._posteriors:
            if (fusable := as_fusable(posterior)) is not None:
                groups = group_of.get(fusable.mean), group_of.get(fusable.log_std)
                if groups[0] and groups[1] and self._can_fuse(groups[0], groups[1]):
                    found[posterior] = fusable
        return found

    def _step_in_torch(self, group_of: dict[Tensor, Group], kl_grads: dict[Tensor, Tensor]) -> None:
        stepped = collections.defaultdict(list)
        for parameter, group in group_of.items():
            if parameter in kl_grads or parameter.grad is not None:
                stepped[id(group)].append(parameter)
        for params in stepped.values():
            self._step_group(group_of[params[0]], params, kl_grads)

    def _find_posteriors(self) -> None:
        """The model may have gained or lost a layer."""
        found = require_posteriors(self._model)
        if found != self._posteriors:
            self._posteriors, self._watch = found, SecondKLWatch(found)
            self._heap = kernels.reserve_heap() if found[0].mean.is_cpu else None

    def _refuse_second_kl(self) -> None:
        if self._watch.has_seen_one():
            self._watch.forget()
            raise InputError(
                f"the loss holds the KL, and {type(self).__name__} would add it again; call "
                "backward() on the mean NLL alone, such as F.cross_entropy or NLLLoss, or use "
                "ELBOLoss with an optimiser of torch's"
            )


def in_layout_of(parameter: Tensor, values: Tensor) -> Tensor:
    """A fused step pairs values by their place in memory, so all need the same strides."""
    is_alike = values.stride() == parameter.stride()
    return values if is_alike else torch.empty_like(parameter).copy_(values)


def whole_gradients(params: Sequence[Tensor], kl_grads: dict[Tensor, Tensor]) -> list[Tensor]:
    """Add the data's gradients into the KL's, and return those."""
    if reached := [parameter for parameter in params if parameter.grad is not None]:
        each.add_([kl_grads[p] for p in reached], [p.grad for p in reached])
    return [kl_grads[parameter] for parameter in params]


def laid_out_for(parameter: Tensor, key: str, saved: Any) -> Tensor:
    """Saved state as a fused step needs it: on the parameter's device, and with its strides."""
    if key == "step":
        return torch.as_tensor(saved, dtype=torch.float32).to(parameter.device, copy=True)
    if saved.shape != parameter.shape:
        raise InputError(
            f"the optimiser's state has shape {tuple(saved.shape)} for a parameter of shape "
            f"{tuple(parameter.shape)}; load it for the model that it was saved with"
        )
    return torch.empty_like(parameter).copy_(saved)
