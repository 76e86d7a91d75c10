"""Several networks that train as one, with a weight for each network and row.

The networks share their batches and their likelihood, and each follows its own ELBO. A `Mixture`
weighs every row by 1, and cross-validation gives each network a weight of 0 on its own fold.

Small networks of one design run batched, as one network whose parameters have a leading dimension.
Any others run in turn. That changes the speed and the order of the random draws, and nothing else.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from bayesnn import _torch, kernels
from bayesnn.convert.model import copy_of
from bayesnn.elbo import ELBOLoss, Objective
from bayesnn.errors import InputError
from bayesnn.layers import BayesianLinear
from bayesnn.layers.base import BayesianModule
from bayesnn.likelihoods.pairing import record_kind
from bayesnn.likelihoods.targets import Target, Weighted, values_of
from bayesnn.posteriors import (
    GaussianPosterior,
    LearnedPrior,
    Mixture,
    named_posteriors,
    register_kl,
    require_posteriors,
)
from bayesnn.predicting.batches import Batches
from bayesnn.sampling.calls import Inputs, arguments_of, call_model, cloned, device_of, logits_of
from bayesnn.sampling.one_draw import OneDrawPerCall
from bayesnn.sampling.state import has_own_code

# Above this many weights, a network's arithmetic outweighs the overhead that batching saves.
MAX_BATCHED_WEIGHTS = 2**18
# Torch's modules that accept an extra leading dimension. Others need `vmap`, which costs more.
_BROADCASTING = frozenset(
    {nn.Sequential, nn.Identity, nn.Flatten, nn.Dropout, nn.LayerNorm}
    | {nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish}
    | {nn.Softplus, nn.Softsign, nn.Tanh, nn.Sigmoid, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid}
)


class Stack(nn.Module):
    """Networks for `Trainer` to train in place, on inputs `(x, weights)`.

    `weights` has shape (rows, networks), and a weight of 2 is a second copy of that row.
    Validation scores each row by the first network that weighs it least.

    Args:
        networks: Bayesian networks with the same inputs and outputs.
        shared_prior: whether a `LearnedPrior` has one variance for all the networks' copies of a
            tensor. That needs dense networks of one design.
        may_batch: whether to run them batched if they can.
    """

    def __init__(
        self, networks: Sequence[nn.Module], *, shared_prior: bool = False, may_batch: bool = True
    ) -> None:
        super().__init__()
        self.networks = list(networks)
        self.is_batched = may_batch and can_batch(networks)
        self._broadcasts = self.is_batched and all(map(_broadcasts, networks[0].modules()))
        if shared_prior and not self._broadcasts:
            raise InputError("only dense networks of one design can share a learned prior")
        self.body = _batched(networks, shared_prior) if self.is_batched else nn.ModuleList(networks)
        if self._broadcasts:
            _add_leading_dimension(self.body)
        # The networks' own parameters, under the batched parameter that holds them.
        self.parts: dict[Tensor, tuple[nn.Parameter, ...]] = {}
        if self.is_batched:
            parts = zip(*(network.parameters() for network in networks), strict=True)
            self.parts = dict(zip(self.body.parameters(), parts, strict=True))
        self._has_dropout = any(isinstance(module, nn.Dropout) for module in self.body.modules())
        self.set_weights(None)

    def set_weights(self, weights: Tensor | None) -> None:
        """Prepare for these weights of all the training rows. Without any, every weight is 1."""
        self._has_weights = weights is not None
        weights = torch.ones(1, len(self.networks)) if weights is None else weights.float()
        # The mean of a row's total weight, and the most networks that any row trains.
        self.weight_per_row = weights.sum().item() / len(weights)
        self._scores_per_row = int(weights.count_nonzero(1).max())
        # Equal weights, such as those of folds, cancel, and plain targets are faster to score.
        largest = weights.topk(self._scores_per_row).values
        self._are_weights_equal = bool(largest.min() == largest.max())

    def forward(self, inputs: Inputs, weights: Tensor | None = None) -> Tensor:
        """The outputs that `arranged` gives targets for; in eval mode, one for each row."""
        if self._broadcasts:
            # The networks share the work before the first dense layer, unless it may be random.
            copies = len(self.networks) if self._has_dropout else 1
            inputs = _torch.tree_map_only(Tensor, lambda x: x.expand(copies, *x.shape), inputs)
            outputs = call_model(self.body, inputs)
        elif self.is_batched:
            outputs = _call_under_vmap(self.body, inputs)
        else:
            outputs = torch.stack([call_model(each, cloned(inputs)) for each in self.networks])
        if weights is None:
            return outputs.flatten(0, 1)
        if self.training:
            networks = weights.float().topk(self._scores_per_row).indices.T
        else:
            networks = weights.float().argmin(1)
        rows = torch.arange(len(weights), device=weights.device)
        return outputs.flatten(0, 1).index_select(0, rows.add(networks, alpha=len(rows)).flatten())

    def arranged(self, inputs: Inputs, target: Target) -> tuple[Inputs, Target]:
        """A training batch as `forward`'s arguments, and a target for each of its outputs."""
        count = self._scores_per_row
        if isinstance(target, Weighted):
            target = Weighted(*(torch.cat([part] * count) for part in target))
        else:
            target = torch.cat([target] * count)
        if not self._are_weights_equal:
            # Over an epoch, their mean is 1.
            weights = inputs[1].float().topk(count).values.T.flatten() * (
                count / self.weight_per_row
            )
            if isinstance(target, Weighted):
                weights = target.weight * weights.view(-1, *[1] * (target.weight.ndim - 1))
            target = Weighted(values_of(target), weights)
        return inputs if self._has_weights else (inputs,), target

    def clip_each(self, max_norm: float) -> None:
        """Clip each network's gradient as if it trained alone."""
        max_norm /= len(self.networks)  # The loss is the mean of the networks' losses.
        if not self.is_batched:
            for network in self.networks:
                nn.utils.clip_grad_norm_(network.parameters(), max_norm)
        elif grads := [p.grad for p in self.parts if p.grad is not None]:
            norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)
            factors = (max_norm / (norms + 1e-6)).clamp_max(1)  # As in `clip_grad_norm_`.
            for grad in grads:
                grad.mul_(factors.view(-1, *[1] * (grad.ndim - 1)))

    def follow_freezing(self) -> None:
        """Freeze what a callback has frozen in the networks."""
        for batched, parts in self.parts.items():
            if len({part.requires_grad for part in parts}) > 1:
                raise InputError("the components train together; freeze the same layers in each")
            batched.requires_grad_(parts[0].requires_grad)

    @contextlib.contextmanager
    def updating_networks(self) -> Iterator[None]:
        """Make the networks' parameters views of the batched ones, so that they see each step."""
        for network in self.networks:
            network.to(device_of(self))
        try:
            for batched, parts in self.parts.items():
                for row, part in zip(batched.detach(), parts, strict=True):
                    part.data = row
            yield
        finally:
            for parts in self.parts.values():
                for part in parts:
                    part.data = part.data.clone()


@contextlib.contextmanager
def training_together(
    objective: Objective, batches: Batches, may_batch: bool
) -> Iterator[nn.Module]:
    """If the objective's model is several networks, make it a `Stack` of them for the block.

    To the objective, a stack is one model with as many examples as its weights add up to.

    Yields:
        A module that holds the caller's `model` and `likelihood`, which each step updates.
    """
    model, num_data = objective.model, objective.num_data
    if isinstance(model, Stack):
        stack, (_, weights) = model, batches.tensors[0]
        stack.set_weights(weights)
    elif type(objective) is ELBOLoss and isinstance(model, Mixture) and _are_apart(model):
        size = sum(parameter.numel() for parameter in model[0].parameters()) // 2
        stack = Stack(model.components, may_batch=may_batch and size <= MAX_BATCHED_WEIGHTS)
    else:
        yield objective
        return
    objective.model = stack
    objective.num_data = num_data * stack.weight_per_row  # type: ignore[assignment]
    try:
        with stack.updating_networks():
            yield nn.ModuleDict({"model": model, "likelihood": objective.likelihood})
    finally:
        objective.model, objective.num_data = model, num_data
    if stack is model:  # The trainer has recorded the kind of likelihood on the stack alone.
        for network in stack.networks:
            record_kind(network, objective.likelihood)


def _are_apart(mixture: Mixture) -> bool:
    """Whether no two components share a posterior."""
    count = sum(len(require_posteriors(component)) for component in mixture)
    return count == len(require_posteriors(mixture))


# Running batched.


def can_batch(networks: Sequence[nn.Module]) -> bool:
    """Whether they are of one design, and every weight is mean-field and untied.

    Convolutions are left out, as they are no faster batched.
    """
    first, together = networks[0], nn.ModuleList(networks)
    posteriors = [posterior for _, posterior in named_posteriors(together)]
    # With duplicates, so that a tied parameter shows in the count.
    parameters = [parameter for _, parameter in together.named_parameters(remove_duplicate=False)]
    return (
        len(networks) > 1
        and all(type(q) is GaussianPosterior and q.fixed_row is None for q in posteriors)
        and len(parameters) == 2 * len(posteriors)
        and all(p.ndim in (1, 2) and not _torch.has_gradient_hooks(p) for p in parameters)
        and all(map(_suits_vmap, together.modules()))
        and len(set(map(_design, networks))) == 1
        and all(all(map(torch.equal, first.buffers(), other.buffers())) for other in networks[1:])
    )


def _suits_vmap(module: nn.Module) -> bool:
    """Whether it is known to run under `vmap`, and to write to nothing."""
    has_hooks = not all(map(OneDrawPerCall.owns, _torch.hooks_of(module)))
    writes = getattr(module, "inplace", False) or getattr(module, "track_running_stats", False)
    fails = isinstance(module, nn.RNNBase | nn.RReLU)
    return not (has_own_code(module) or has_hooks or writes or fails)


def _broadcasts(module: nn.Module) -> bool:
    """Whether it can take an extra leading dimension, as bayesnn's own input stages do."""
    if isinstance(module, BayesianModule):  # Flipout would take that dimension for the examples.
        return type(module) is BayesianLinear and module.estimator != "flipout"
    return type(module) in _BROADCASTING or type(module).__module__.startswith("bayesnn.")


def _design(network: nn.Module) -> tuple[object, ...]:
    parameters = [(name, p.requires_grad, p.dtype) for name, p in network.named_parameters()]
    return repr(network), *parameters


def _batched(networks: Sequence[nn.Module], shared_prior: bool) -> nn.Module:
    """A copy of the first network, in which each parameter holds all the networks' values."""
    batched = copy_of(networks[0]).train()
    each = (network.parameters() for network in networks)
    for parameter, *parts in zip(batched.parameters(), *each, strict=True):
        parameter.data = torch.stack([part.detach() for part in parts])
    for module in batched.modules():
        if type(module) is LearnedPrior and not shared_prior:
            module.__class__ = _LearnedPriorOfEach
    return batched


def _call_under_vmap(batched: nn.Module, inputs: Inputs) -> Tensor:
    def call(parameters: dict[str, Tensor]) -> Tensor:
        return logits_of(torch.func.functional_call(batched, parameters, *arguments_of(inputs)))

    return torch.vmap(call, randomness="different")(dict(batched.named_parameters()))


def _add_leading_dimension(batched: nn.Module) -> None:
    """Make its modules expect inputs with a first dimension for the networks."""
    OneDrawPerCall.remove_from(batched)  # A pass uses each weight once.
    for module in batched.modules():
        if isinstance(module, BayesianLinear):
            module.__class__ = _BatchedLinear
        elif isinstance(module, nn.Flatten):
            module.start_dim += module.start_dim >= 0
            module.end_dim += module.end_dim >= 0


class _BatchedLinear(BayesianLinear):
    """Maps (networks or 1, rows, ..., inputs) to (networks, rows, ..., outputs)."""

    def _affine(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim > 3:
            return self._affine(x.flatten(1, -2), weight, bias).unflatten(1, x.shape[1:-1])
        if len(x) == 1:  # Shared inputs need only one product.
            flat = weight.flatten(0, 1), None if bias is None else bias.flatten()
            outputs = kernels.linear(x[0], *flat, in_trainer=True)
            return outputs.unflatten(1, weight.shape[:2]).transpose(0, 1)
        return x.bmm(weight.mT) if bias is None else bias[:, None].baddbmm(x, weight.mT)


class _LearnedPriorOfEach(LearnedPrior):
    """A variance for each network."""

    def second_moment(self, posterior: GaussianPosterior) -> Tensor:  # type: ignore[override]
        mean, log_std = posterior.precise_parameters()
        second_moments = mean.square() + (2 * log_std).exp()
        return second_moments.mean(list(range(1, mean.ndim)), keepdim=True)


@register_kl(GaussianPosterior, _LearnedPriorOfEach)
def _kl_of_each(posterior: GaussianPosterior, prior: _LearnedPriorOfEach) -> Tensor:
    return (prior.effective_log_std(prior.second_moment(posterior)) - posterior.log_std).sum()
