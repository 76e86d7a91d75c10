"""Whether a model's output is what a likelihood takes it for: logits, with the classes in place.

Small logits can look like probabilities, and a shape does not say which dimension is which. If the
output is ambiguous, the model runs again with every layer giving extreme values, to show both.
"""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.likelihoods.targets import can_read
from bayesnn.posteriors import named_posteriors
from bayesnn.sampling.calls import call_model, cloned
from bayesnn.sampling.evaluating import evaluating, seeded_generators, uncompiled
from bayesnn.sampling.modes import posterior_mean

_SLACK = 0.01  # For rounding in half precision, and for an epsilon that guards a logarithm.
_EXTREME_LOGIT = 30.0
# Logits that sum to 1 in so many rows are no coincidence.
_ROWS_FOR_PROOF = 8
# Autograd's nodes that give probabilities, and those that make new logits of their inputs.
_SQUASHING = re.compile(r"(Softmax|LogSoftmax|Sigmoid|Hardsigmoid)Backward")
_LAYERS = re.compile(r"(?i)(\w*(mm|mv|dot|linear|convolution|norm)|sum)Backward|.*AccumulateGrad")


def require_suitable_output(
    model: nn.Module,
    inputs: object,
    output: Tensor,
    likelihood: nn.Module,
    *,
    has_targets: bool = False,
) -> None:
    """Check one draw's output for `inputs`."""
    if not getattr(likelihood, "takes_logits", False) or not can_read(output):
        return
    class_dim = getattr(likelihood, "class_dim", -1)
    if _could_be_probabilities(output) and _gives_probabilities(model, inputs, output, class_dim):
        raise _applied_twice()
    if output.ndim < 3 or not getattr(likelihood, "is_class_dim_assumed", False):
        return
    if _may_be_misplaced(model, output.shape, assumed := class_dim % output.ndim):
        high, low = (_output_with(model, inputs, output, hook) for hook in (_first_high, _all_low))
        dim = _dim_of_units(high - low)
        # If the probe is inconclusive, trust that the shape of any targets confirmed it.
        has_targets = has_targets or any(q.trained_with for _, q in named_posteriors(model))
        if dim != assumed and (dim is not None or not has_targets):
            raise _unknown_class_dim(output.shape)


def require_logits_in_loop(output: Tensor, class_dim: int) -> None:
    """The same check of logits in a training step, from the output and its graph alone."""
    values, name = output.detach(), output.grad_fn.name() if output.grad_fn else ""
    if name.startswith("LogSigmoid") or (
        _could_be_probabilities(values)
        and (is_squashed(output) or _sum_to_one([values], class_dim))
    ):
        raise _applied_twice()


def require_classes_last_in_loop(model: nn.Module, shape: torch.Size) -> None:
    """Targets show a wrong dimension by their shape, except where the sizes are equal."""
    if len(shape) > 2 and shape[1] == shape[-1]:
        dense, channels = _widths_in(model)
        if shape[1] in channels - dense:
            raise _unknown_class_dim(shape)


def is_squashed(output: Tensor) -> bool:
    """Whether all of the output comes from a softmax or a sigmoid, with no layer after it."""
    nodes = nodes_behind(output, stops=lambda node: bool(_SQUASHING.match(node.name())))
    return output.grad_fn is not None and not any(_LAYERS.match(node.name()) for node in nodes)


def nodes_behind(
    output: Tensor, stops: Callable[[Node], bool] = lambda node: False
) -> Iterator[Node]:
    """The nodes of an output's graph, nearest first, as far as one that `stops`."""
    nodes: deque[Node | None] = deque([output.grad_fn])
    seen: set[Node] = set()
    while nodes:
        if (node := nodes.popleft()) is not None and node not in seen and not stops(node):
            yield node
            seen.add(node)
            nodes.extend(source for source, _ in node.next_functions)


def _could_be_probabilities(values: Tensor) -> bool:
    """Test the mean and not the maximum, as dropout scales some probabilities above 1."""
    if not values.numel():
        return False
    low, mean = torch.stack([values.min().float(), values.float().mean()]).tolist()
    return low >= -_SLACK and mean <= 1 + _SLACK


def _gives_probabilities(model: nn.Module, inputs: object, output: Tensor, class_dim: int) -> bool:
    """Whether its output stays within [0, 1], or sums to 1, when its layers give extreme values."""
    hooks = _first_high, _first_low, _random_signs
    extremes = [_output_with(model, inputs, output, hook) for hook in hooks]
    low, high = torch.stack(torch.cat([each.flatten() for each in extremes]).aminmax()).tolist()
    if low >= -_SLACK and high <= 1 + _SLACK:
        if high - low > 0.5 or high == 1:
            return True
        # A sigmoid of a bounded score, such as a cosine, crosses too little of [0, 1] to show.
        if is_squashed(_output_with(model, inputs, output, _as_leaf, with_graph=True)):
            return True
    return _sum_to_one([output, *extremes], class_dim)


def _sum_to_one(outputs: list[Tensor], class_dim: int) -> bool:
    if not outputs[0].ndim or (width := outputs[0].shape[class_dim]) < 2:
        return False
    rows = torch.cat([each.movedim(class_dim, -1).reshape(-1, width) for each in outputs]).float()
    tolerance = max(1e-3, 2 * torch.finfo(outputs[0].dtype).eps)
    is_enough = len(outputs) > 1 or len(rows) >= _ROWS_FOR_PROOF
    if not is_enough or not ((rows.sum(1) - 1).abs() < tolerance).all():
        return False
    # Constant or one-hot rows may be the logits of a layer that was set by hand.
    return bool((rows != rows[0]).any() and (rows != rows.round()).any())


def _may_be_misplaced(model: nn.Module, shape: torch.Size, class_dim: int) -> bool:
    """False if only `class_dim` has a layer's width, and that kind of layer puts units there."""
    dense, channels = _widths_in(model)
    fits = [dim for dim in range(1, len(shape)) if shape[dim] in dense | channels]
    return fits != [class_dim] or shape[class_dim] not in (channels if class_dim == 1 else dense)


def _dim_of_units(change: Tensor) -> int | None:
    """The dimension of a layer's units, inferred from how the output changes with the first."""
    change, dims = change.float().nan_to_num(0, 0, 0).clamp(-100, 100), range(1, change.ndim)
    counts = {dim: change.movedim(dim, 0).flatten(1).any(1).sum().item() for dim in dims}
    if confined := [dim for dim in dims if counts[dim] == 1 < change.shape[dim]]:
        return confined[0] if len(confined) == 1 else None  # A reshaped head spans several.
    spreads = [change.std(dim, correction=0).mean().item() for dim in dims]
    second, most = sorted(spreads)[-2:]
    return 1 + spreads.index(most) if most > 4 * second else None


def _widths_in(model: nn.Module) -> tuple[set[int], set[int]]:
    """The output sizes of the linear layers, and those of the convolutions."""
    layers = list(model.modules())
    dense = {layer.out_features for layer in layers if isinstance(layer, nn.Linear)}
    return dense, {layer.out_channels for layer in layers if isinstance(layer, _torch.Convolution)}


def _all_low(layer: nn.Module, args: object, output: Tensor) -> Tensor:
    return torch.full_like(output, -_EXTREME_LOGIT)


def _first_high(layer: nn.Module, args: object, output: Tensor) -> Tensor:
    extreme = _all_low(layer, args, output)
    extreme.select(-1 - len(getattr(layer, "kernel_size", ())), 0).neg_()
    return extreme


def _first_low(layer: nn.Module, args: object, output: Tensor) -> Tensor:
    return -_first_high(layer, args, output)


def _random_signs(layer: nn.Module, args: object, output: Tensor) -> Tensor:
    """Random signs also move an output that is the difference of two scores."""
    return _EXTREME_LOGIT * torch.randn_like(output).sign()


def _as_leaf(layer: nn.Module, args: object, output: Tensor) -> Tensor:
    """Put the layer into the autograd graph, even if it is frozen."""
    return output.detach().requires_grad_().clone()


def _output_with(
    model: nn.Module,
    inputs: object,
    like: Tensor,
    hook: Callable[[nn.Module, object, Tensor], Tensor],
    *,
    with_graph: bool = False,
) -> Tensor:
    """The model's output when `hook` replaces each layer's, or NaN if that pass fails."""
    with (
        torch.inference_mode(False),
        evaluating(model),
        torch.set_grad_enabled(with_graph),
        seeded_generators(0, like.device),
        uncompiled(),
        posterior_mean(model),
        contextlib.ExitStack() as hooks,
        contextlib.suppress(RuntimeError, ValueError, AssertionError),
    ):
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Bilinear | nn.Embedding | _torch.Convolution):
                hooks.enter_context(layer.register_forward_hook(hook))
        if (output := call_model(model, cloned(inputs))).shape[1:] == like.shape[1:]:
            return output.clone()
    return torch.full_like(like, torch.nan)


def _applied_twice() -> InputError:
    return InputError(
        "the model ends in a softmax or a sigmoid, but its output is read as logits, so that "
        "would be applied twice; remove it from the model"
    )


def _unknown_class_dim(shape: torch.Size) -> InputError:
    return InputError(
        f"logits of shape {tuple(shape)} may not have their classes where assumed; pass "
        "CategoricalLikelihood(class_dim=1) for (N, C, ...), or class_dim=-1 if they are last"
    )
