"""`closed_form_outputs`: one pass at the means, and fixed samples of the outputs' Gaussian."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from bayesnn import _torch
from bayesnn.kernels.reference import at_least_float32
from bayesnn.layers.correlated import CorrelatedLayer
from bayesnn.layers.derivatives import outside_inference_mode
from bayesnn.layers.linearized import Linearized
from bayesnn.layers.recording import Call, frozen
from bayesnn.posteriors import Posterior
from bayesnn.posteriors.correlated import FullPosterior, KroneckerPosterior
from bayesnn.posteriors.slot import Hold
from bayesnn.predicting.closed_form.backward import covariance_by_autograd
from bayesnn.predicting.closed_form.covariance import (
    MAX_OUTPUTS,
    MAX_OUTPUTS_OVER_POSITIONS,
    Jacobian,
    covariance_of,
    require_few_outputs,
)
from bayesnn.predicting.closed_form.last_layer import LastLayer
from bayesnn.predicting.closed_form.rules import Map, precise
from bayesnn.predicting.closed_form.tape import Node, Tape
from bayesnn.predicting.moments.noise import (
    NUM_SAMPLES,
    antithetic_samples,
    samples_by_moments,
    square_root,
)
from bayesnn.predicting.moments.values import NoRuleError
from bayesnn.sampling.calls import Inputs, call_model, cloned, logits_of
from bayesnn.sampling.draws import Turn, turns_of
from bayesnn.sampling.evaluating import evaluating, uncompiled
from bayesnn.sampling.modes import holding
from bayesnn.sampling.one_draw import OneDrawPerCall


class _Gaussian(NamedTuple):
    """The outputs' distribution.

    Attributes:
        mean: the output at the posterior's mean.
        size: how many standard normals a sample takes.
        offsets: from such noise, of shape (draws, size), to changes of the mean. None for a point.
        max_spanned: up to this size, there are enough samples for the covariance to be exact.
    """

    mean: Tensor
    size: int = 0
    offsets: Map | None = None
    max_spanned: int = MAX_OUTPUTS


class _Pass(NamedTuple):
    """The output at the means, its node, and the sizes that a backward pass would need."""

    output: Tensor
    node: Node | None
    num_graph_bytes: int
    num_layer_values: int


def closed_form_outputs(
    model: nn.Module, inputs: Inputs, num_samples: int = NUM_SAMPLES, variance_scale: float = 1.0
) -> Iterator[Tensor]:
    """Samples of N(f(x), J Σ Jᵀ) for one batch, in chunks of shape (draws, examples, ...).

    Call it in eval mode, under `no_grad`. The pass, which hooks see, runs before this returns. A
    model that needs autograd runs again when the result is read.

    The noise is fixed, and the same for every example. Up to 128 outputs get at least two samples
    each, so that the samples have exactly that covariance. Where only the last layer is random,
    that holds for up to 32 outputs at each of its positions, such as a token, and not between them.

    Args:
        model: what `fit_posterior` returns, or a mixture, whose components come one after another.
        inputs: one batch, on the model's device.
        num_samples: the least number of samples, which a mixture's components share.
        variance_scale: a factor on the covariance.
    """
    gaussians = [_eager(_gaussian_of)(model, inputs, turn) for turn in turns_of(model)]
    count = samples_by_moments(len(gaussians), num_samples)
    return (
        chunk for each in gaussians for chunk in _sampled(_eager(each)(), count, variance_scale)
    )


def _eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` cannot follow the tape's hooks. Importing it takes seconds."""
    may_compile = "torch._dynamo" in sys.modules and not torch.compiler.is_exporting()
    return torch.compiler.disable(function) if may_compile else function


def _sampled(gaussian: _Gaussian, count: int, variance_scale: float) -> Iterator[Tensor]:
    mean, size, offsets, max_spanned = gaussian
    if offsets is None:
        return iter([mean[None]])
    count = max(count, 2 * size) if size <= max_spanned else count
    scale = math.sqrt(variance_scale)
    return antithetic_samples(precise(mean), size, lambda noise: offsets(noise * scale), count)


def _gaussian_of(model: nn.Module, inputs: Inputs, turn: Turn) -> Callable[[], _Gaussian]:
    """Run the pass. Any further one is left to the result, so that the caller's hooks see one."""
    layers = _random_layers(turn)
    with _at_means(turn):
        if not layers:
            return functools.partial(_Gaussian, call_model(model, cloned(inputs)))
        result = _taped_pass(model, inputs, turn.network, layers)
        output, node = result.output, result.node
        size = math.prod(output.shape[1:])
        if node is None:  # This batch took a branch without them.
            return lambda: _Gaussian(output, size, lambda e: e.new_zeros(len(e), *output.shape))
        with torch.autocast(output.device.type, enabled=False):
            if (last := LastLayer.behind(node)) is not None:
                most = MAX_OUTPUTS_OVER_POSITIONS if last.has_positions else MAX_OUTPUTS
                return functools.partial(_Gaussian, output, last.width, last.offsets(), most)
            require_few_outputs(size)
            if (missing := node.why_no_gradients()) is None:
                return functools.partial(_with_covariance, output, _by_rules(output, node))
    if torch.compiler.is_exporting():
        raise NoRuleError(f"exporting {missing} after a Laplace layer")
    return lambda: _with_covariance(output, _by_autograd(model, inputs, turn, layers, result))


def _random_layers(turn: Turn) -> list[CorrelatedLayer]:
    free = turn.free_posteriors
    for posterior in free:
        if type(posterior) not in (FullPosterior, KroneckerPosterior):
            raise NoRuleError(f"a {type(posterior).__name__} beside a Laplace posterior")
    modules = _torch.modules_of(turn.network)
    layers = [m for m in modules if isinstance(m, CorrelatedLayer) and m.posterior in free]
    if set(free) - {layer.posterior for layer in layers}:
        raise NoRuleError("a correlated posterior that fit_posterior did not make")
    if layers and not all(q in free or _is_at_mean(q) for q in turn.posteriors):
        raise NoRuleError("a model in which fixed_sample holds only some layers")
    return layers


def _is_at_mean(posterior: Posterior) -> bool:
    return posterior.hold is not None and posterior.hold.kind == "mean"


@contextmanager
def _at_means(turn: Turn) -> Iterator[None]:
    with turn.taken(), holding([(q, Hold("mean")) for q in turn.free_posteriors]):
        yield


def _taped_pass(model: nn.Module, inputs: Inputs, network: nn.Module, layers: list[Any]) -> _Pass:
    """Gradients are on only to guard the tape. What autograd would keep is counted and dropped."""
    is_exporting = torch.compiler.is_exporting()
    tape = Tape(is_guarded=not is_exporting and not layers[0].posterior.mean.is_inference())
    fitted = next(filter(_is_fitted_whole, network.modules()))
    fitted_outputs, num_graph_bytes = [], 0

    def note_output(module: nn.Module, args: object, output: object) -> None:
        logits = logits_of(output)
        fitted_outputs.append((logits, _torch.write_count(logits)))

    def count_and_drop(saved: Tensor) -> None:
        nonlocal num_graph_bytes
        num_graph_bytes += saved.nbytes if saved.requires_grad else 0

    with ExitStack() as stack:
        if not is_exporting:
            stack.enter_context(uncompiled())
            stack.enter_context(outside_inference_mode())
        copies = cloned(inputs)
        if tape.is_guarded:
            stack.enter_context(frozen(model))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(saved_tensors_hooks(count_and_drop, _never_read))
        stack.enter_context(fitted.register_forward_hook(note_output))
        with tape.following(layers):
            output = call_model(model, copies)
    if not any(each is output and n == _torch.write_count(output) for each, n in fitted_outputs):
        raise NoRuleError("code that changes the output of the model that fit_posterior returned")
    return _Pass(output.detach(), tape.node_of(output), num_graph_bytes, tape.num_layer_values)


def _never_read(packed: None) -> Tensor:
    raise NoRuleError("a model that takes gradients in its own forward")


def _is_fitted_whole(module: nn.Module) -> bool:
    """Whether `fit_posterior` may have returned it. Its output, at least, is Gaussian."""
    has_one_draw = any(map(OneDrawPerCall.owns, _torch.hooks_of(module)))
    return has_one_draw or isinstance(module, Linearized | CorrelatedLayer)


def _by_rules(output: Tensor, node: Node) -> Tensor:
    size, dtype = math.prod(output.shape[1:]), at_least_float32(output.dtype)
    directions = torch.eye(size, dtype=dtype, device=output.device).view(size, 1, *output.shape[1:])
    calls: dict[nn.Module, list[tuple[Call, Tensor]]] = {}
    for call, grad in node.gradients(directions):
        calls.setdefault(call.layer, []).append((call, grad))
    return covariance_of(map(Jacobian.of, calls.values()))


def _by_autograd(
    model: nn.Module, inputs: Inputs, turn: Turn, layers: list[Any], result: _Pass
) -> Tensor:
    output = result.output
    if layers[0].posterior.mean.is_inference():
        raise NoRuleError("this Laplace model if it is made or loaded under inference_mode")
    num_grads = (math.prod(output.shape[1:]) + 1) * result.num_layer_values
    num_bytes = result.num_graph_bytes + num_grads * output.element_size()
    with evaluating(model), _at_means(turn), uncompiled():
        return covariance_by_autograd(model, inputs, layers, output, num_bytes)


def _with_covariance(output: Tensor, covariance: Tensor) -> _Gaussian:
    root = square_root(covariance, precise(output))

    def offsets(noise: Tensor) -> Tensor:
        changes = (noise @ root).transpose(0, 1)
        return changes if output.ndim == 2 else changes.reshape(noise.shape[0], *output.shape)

    return _Gaussian(output, root.shape[-1], offsets)
