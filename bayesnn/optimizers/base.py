"""What the optimisers that add the KL share: the step, the KL's gradient, groups and state."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bayesnn import _torch, kernels
from bayesnn._torch import foreach
from bayesnn.errors import InputError, require_non_negative, require_positive
from bayesnn.kernels.dispatch import are_float_arrays, are_plain, takes_fast_path
from bayesnn.kernels.kept import KeptDraw
from bayesnn.kernels.reference import AdamRates
from bayesnn.kernels.updates import Fusable, foreach_adam
from bayesnn.likelihoods import LikelihoodLike, as_likelihood
from bayesnn.likelihoods.pairing import mark_kind_unknown, pair, record_kind
from bayesnn.posteriors import GaussianPosterior, Posterior, require_posteriors
from bayesnn.posteriors.kl import summed_kl
from bayesnn.posteriors.mixture import refuse_mixture
from bayesnn.posteriors.priors import (
    DistributionPrior,
    GaussianPrior,
    LearnedPrior,
    RelevancePrior,
    ScaleMixturePrior,
)
from bayesnn.posteriors.slot import KLWatch
from bayesnn.sampling.evaluating import seeded_generators
from bayesnn.sampling.modes import holding

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group] | None
# A posterior that a fused update steps, with its mean's group and its log std's.
FusedJob = tuple[Fusable, Group, Group]
# Draws that hold their own gradients, each with the key of the next draw, if that is to be made.
KeptDraws = dict[Posterior, tuple[KeptDraw, int | None]]
_Loss = TypeVar("_Loss")

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
_BUILT_IN_PRIORS = GaussianPrior, LearnedPrior, RelevancePrior, ScaleMixturePrior, DistributionPrior
# Autograd makes the KL's gradients for about this many weights at once, which bounds their memory.
_WEIGHTS_PER_BATCH = 2**25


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

    A fused update steps the posteriors that it can, and adds the KL's gradient in the same pass.
    For the others, autograd gives that gradient and foreach operations take the step. A subclass
    defines these two updates, as `_step_fused` and `_step_group`.
    """

    beta = _in_every_group("beta")
    num_data = _in_every_group("num_data")
    _likelihood_options: ClassVar[Group] = {}
    # An option that only this kind of optimiser has, which tells its saved groups from others'.
    _distinctive_option: ClassVar[str]
    # `training/ahead.py` sets this, for one step.
    kept_draws: KeptDraws | None = None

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
        self._modules: list[nn.Module] = []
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
            mark_kind_unknown(model)
        else:
            likelihood = as_likelihood(likelihood)
            pair(model, likelihood)
            record_kind(model, likelihood)  # The loss may be torch's, which records nothing.
            if added := [(name, p) for name, p in likelihood.named_parameters() if p not in known]:
                is_named = "param_names" in self.param_groups[0]
                group = {"params": added if is_named else [parameter for _, parameter in added]}
                self.add_param_group(group | self._likelihood_options)
        require_trainable(parameter for group in self.param_groups for parameter in group["params"])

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
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:  # type: ignore[override]
        """Update the parameters. Each `.grad` is read, and keeps the data's gradient alone."""
        draws, self.kept_draws = self.kept_draws or {}, None
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._refuse_kl_in_loss()
        self._find_posteriors()
        # Each stage below takes the parameters that it steps out of this table.
        group_of = {p: g for g in self.param_groups for p in g["params"] if p.requires_grad}
        is_separable = _are_separable(self._posteriors)
        fused = self._take_fusable(group_of) if is_separable else {}
        _hand_over(draws, fused)
        kl: float | Tensor = self._step_fused(list(fused.values())) if fused else 0.0
        if others := [q for q in self._posteriors if q not in fused]:
            kl = kl + self._step_by_autograd(others, group_of, is_separable)
        self._step_in_torch(group_of, kl_grads={})
        self._kl = kl
        if self._heap is not None and not torch.compiler.is_compiling():
            self._heap.renew()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:  # Torch's own goes through wrappers that slow a small model's step.
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            super().zero_grad(set_to_none)
        self._watch.reset()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            if self._distinctive_option not in group:
                raise InputError(
                    f"this state was not saved by {type(self).__name__}; load it into the kind "
                    "of optimiser that saved it, or start without it"
                )
            self._check(self.defaults | group)
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": self._model, "_kl": self._kl}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # A group from torch's Adam has no beta or num_data.
            group.update(self.defaults | group)
        for parameter, saved in self.state.items():
            saved.update({key: laid_out_for(parameter, key, value) for key, value in saved.items()})
        vars(self).setdefault("_modules", [])  # A copy has yet to find its posteriors.
        self._find_posteriors()

    # What a subclass defines.

    def _step_fused(self, jobs: list[FusedJob]) -> float:
        """Step with the KL in one pass, and return the KL from before the step."""
        raise NotImplementedError

    def _step_group(
        self, group: Group, params: list[Tensor], kl_grads: dict[Tensor, Tensor]
    ) -> None:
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
        stride = parameter.stride()
        for name in names:
            if state[name].stride() != stride:  # `model.to` may change the layout.
                state[name] = _in_layout_of(parameter, state[name])
        return state

    def _adam(
        self,
        params: list[Tensor],
        kl_grads: dict[Tensor, Tensor],
        rates: AdamRates,
        weight_decay: float,
    ) -> None:
        """Adam. Only parameters outside the KL decay, as the others have a prior."""
        kinds = defaultdict(list)
        for parameter in params:
            kinds[parameter in kl_grads, parameter.is_complex()].append(parameter)
        for (has_kl, _), alike in kinds.items():
            states = [self._state_of(parameter, ADAM_MOMENTS) for parameter in alike]
            lists = [[state[name] for state in states] for name in ("step", *ADAM_MOMENTS)]
            grads: list[Any] = [parameter.grad for parameter in alike]
            if has_kl:
                foreach_adam(alike, whole_gradients(alike, kl_grads), lists, rates)
            elif any(grad.is_sparse for grad in grads):
                raise InputError("a plain parameter's gradient is sparse; set sparse=False on it")
            else:
                foreach_adam(
                    alike, list(map(_in_layout_of, alike, grads)), lists, rates, weight_decay
                )

    # The stages of a step.

    def _refuse_kl_in_loss(self) -> None:
        if self._watch.has_seen_kl():
            self._watch.reset()
            raise InputError(
                f"the loss holds the KL, and {type(self).__name__} would add it again; call "
                "backward() on the mean NLL alone, such as F.cross_entropy or NLLLoss, or use "
                "ELBOLoss with an optimiser of torch's"
            )

    def _find_posteriors(self) -> None:
        """Follow the model, which may have gained or lost a layer."""
        modules = _torch.modules_of(self._model)
        if modules != self._modules:
            posteriors = require_posteriors(self._model)
            self._modules, self._posteriors = modules, posteriors
            device = posteriors[0].mean.device
            self._watch = KLWatch([q.slot for q in posteriors], device)
            self._heap = kernels.HeapReserve() if device.type == "cpu" else None

    def _take_fusable(self, group_of: dict[Tensor, Group]) -> dict[Posterior, FusedJob]:
        jobs = {}
        for posterior in self._posteriors if takes_fast_path() else ():
            if (q := _as_fusable(cast(GaussianPosterior, posterior))) is not None:
                mean_group, log_std_group = group_of.get(q.mean), group_of.get(q.log_std)
                if mean_group and log_std_group and self._can_fuse(mean_group, log_std_group):
                    jobs[posterior] = q, group_of.pop(q.mean), group_of.pop(q.log_std)
        return jobs

    def _step_by_autograd(
        self, posteriors: list[Posterior], group_of: dict[Tensor, Group], is_separable: bool
    ) -> Tensor:
        """Step the parameters that these posteriors' KL may depend on, and return the KL."""
        kls = []
        with self._same_noise_on_every_rank(posteriors):
            for batch in _in_batches(posteriors) if is_separable else [posteriors]:
                params = [p for q in batch for p in q.parameters()] if is_separable else [*group_of]
                groups = {p: group_of.pop(p) for p in params if p in group_of}
                kls.append(self._step_with_kl(batch, groups))
        return kernels.total(kls)

    def _step_with_kl(self, posteriors: list[Posterior], group_of: dict[Tensor, Group]) -> Tensor:
        """One batch's step. Its gradients are freed before the next batch's are made."""
        kl, kl_grads = _kl_and_gradients(posteriors, group_of)
        self._step_in_torch(group_of, kl_grads)
        return kl

    def _step_in_torch(self, group_of: dict[Tensor, Group], kl_grads: dict[Tensor, Tensor]) -> None:
        stepped = defaultdict(list)
        for parameter, group in group_of.items():
            if parameter in kl_grads or parameter.grad is not None:
                stepped[id(group)].append(parameter)
        for params in stepped.values():
            self._step_group(group_of[params[0]], params, kl_grads)

    @contextlib.contextmanager
    def _same_noise_on_every_rank(self, posteriors: list[Posterior]) -> Iterator[None]:
        """DDP averages no gradient made in the step, so a sampled KL must be the same on all."""
        is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if not is_distributed or all(q.has_exact_kl for q in posteriors):
            yield
            return
        counts = (self.state.get(p, {}).get("step") for q in posteriors for p in q.parameters())
        steps = next((count for count in counts if count is not None), 0)
        unheld = holding([(posterior, None) for posterior in posteriors])
        with unheld, seeded_generators(int(steps), posteriors[0].mean.device):
            yield


def require_trainable(parameters: Iterable[Tensor]) -> None:
    if not any(parameter.requires_grad for parameter in parameters):
        raise InputError(
            "no parameter requires a gradient, so nothing would train; call .requires_grad_() on "
            "the model, which for a Predictor or a loaded run is predictor.model"
        )


def kl_weight(group: Group) -> float:
    return group["beta"] / group["num_data"]


def _as_fusable(posterior: GaussianPosterior) -> Fusable | None:
    """The posterior as a fused update takes it, or None if that cannot step it."""
    if posterior.fixed_row is not None:
        return None
    mean, log_std, prior = posterior.mean, posterior.log_std, posterior.prior
    if not are_plain(mean, log_std) or not are_float_arrays(mean, log_std, mean.grad, log_std.grad):
        return None
    if _torch.has_gradient_hooks(mean) or _torch.has_gradient_hooks(log_std):
        return None
    if type(prior) is LearnedPrior:  # At its optimum, the KL has no slope in the prior's std.
        centre, std = mean.new_zeros(()), prior.variance(posterior).sqrt()
    elif type(prior) is GaussianPrior:
        centre, std = prior.mean, prior.std
    else:
        return None
    # The update computes the variance and its inverse in float32.
    if std.ndim or not 1e-18 < (prior_std := std.item()) < 1e18:
        return None
    if not centre.ndim:
        return Fusable(mean, log_std, None, centre.item(), prior_std)
    is_whole = centre.shape == mean.shape and are_float_arrays(centre)
    return Fusable(mean, log_std, centre, 0, prior_std) if is_whole else None


def _hand_over(draws: KeptDraws, fused: dict[Posterior, FusedJob]) -> None:
    """Give each kept draw to its fused update, or else put its gradients in `.grad`."""
    for posterior, (drawn, next_key) in draws.items():
        if job := fused.get(posterior):
            fused[posterior] = job[0]._replace(drawn=drawn, next_key=next_key), job[1], job[2]
        else:
            drawn.store_gradients()


def _are_separable(posteriors: Sequence[Posterior]) -> bool:
    """Whether each posterior's KL is known to depend only on its own, unshared mean and log std."""
    parameters = set()
    for posterior in posteriors:
        prior = posterior.prior
        is_built_in = type(posterior) is GaussianPosterior and type(prior) in _BUILT_IN_PRIORS
        if not is_built_in or _torch.parameter_table(prior):
            return False
        parameters |= {id(posterior.mean), id(posterior.log_std)}
    return len(parameters) == 2 * len(posteriors)


def _in_batches(posteriors: Sequence[Posterior]) -> Iterator[list[Posterior]]:
    batch, size = [], 0
    for posterior in posteriors:
        batch.append(posterior)
        size += posterior.mean.numel()
        if size >= _WEIGHTS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _kl_and_gradients(
    posteriors: Sequence[Posterior], group_of: dict[Tensor, Group]
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """The posteriors' KL, and its weighted gradient in those of `group_of` that it depends on.

    Each gradient is a new tensor, laid out as its parameter is, for the caller to write into.
    """
    by_weight: dict[tuple[float, int], list[Tensor]] = {}
    for tensor, group in group_of.items():
        by_weight.setdefault((group["beta"], group["num_data"]), []).append(tensor)
    with torch.enable_grad():
        kl = summed_kl(posteriors)
        losses = [(kl * (beta / num_data)).requires_grad_() for beta, num_data in by_weight]
    kl_grads: dict[Tensor, Tensor] = {}
    for loss, tensors in zip(losses, by_weight.values(), strict=True):
        keep, taken = loss is not losses[-1], set()
        grads = torch.autograd.grad(loss, tensors, retain_graph=keep, allow_unused=True)
        for tensor, grad in zip(tensors, grads, strict=True):
            if grad is not None:
                is_usable = grad.stride() == tensor.stride() and grad not in taken
                kl_grads[tensor] = grad if is_usable else torch.empty_like(tensor).copy_(grad)
                taken.add(grad)
    return kl.detach(), kl_grads


def _in_layout_of(parameter: Tensor, values: Tensor) -> Tensor:
    """A fused step pairs values by their place in memory, so all need the same strides."""
    is_alike = values.stride() == parameter.stride()
    return values if is_alike else torch.empty_like(parameter).copy_(values)


def whole_gradients(params: Sequence[Tensor], kl_grads: dict[Tensor, Tensor]) -> list[Tensor]:
    """Add the data's gradients into the KL's, and return those."""
    if reached := [parameter for parameter in params if parameter.grad is not None]:
        foreach.add_([kl_grads[p] for p in reached], [p.grad for p in reached])
    return [kl_grads[parameter] for parameter in params]


def laid_out_for(parameter: Tensor, key: str, saved: Tensor) -> Tensor:
    """Saved state as a fused step needs it: on the parameter's device, and with its strides."""
    if key == "step":
        return torch.as_tensor(saved, dtype=torch.float32).to(parameter.device, copy=True)
    if saved.shape != parameter.shape:
        raise InputError(
            f"the optimiser's state has shape {tuple(saved.shape)} for a parameter of shape "
            f"{tuple(parameter.shape)}; load it for the model that it was saved with"
        )
    return torch.empty_like(parameter).copy_(saved)
