"""The Gibbs classifier, which draws fresh weights for every example."""

import copy
import functools
import math
from collections import Counter, defaultdict

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn import kernels
from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError
from bayesnn.layers import BayesianLinear
from bayesnn.posteriors import Posterior, require_posteriors
from bayesnn.sampling.calls import Inputs, call_model, cloned, device_of, take
from bayesnn.sampling.draws import try_vmap
from bayesnn.sampling.modes import Hold, fixed_sample, holding

# How many per-example weights exist at once.
_MAX_WEIGHTS = 2**22
# An output is drawn only where its std is this many times the rounding error of computing it.
_ABOVE_ROUNDING = 512


def is_wrong(logits: Tensor, target: Tensor) -> Tensor:
    """The 0-1 loss of class logits, or of one logit per example. NaN counts as an error."""
    if target.numel() != len(logits) or logits.ndim > 2:
        raise InputError(
            "the 0-1 risk needs one row of logits and one label, not a soft one, per example; got "
            f"logits of shape {tuple(logits.shape)} and labels of shape {tuple(target.shape)}"
        )
    logits = logits.reshape(len(logits), -1)
    guess = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
    return (guess != target.flatten()) | logits.isnan().any(1)


class GibbsClassifier:
    """Runs a copy of a model on each example alone, with weights independent of all the others'.

    The copy's means and stds are NaN, so it can use nothing but the draws that it is given. A dense
    layer that is called once, on one row, draws its output instead of its weights, as in the local
    reparameterisation. That has the same distribution except where rounding decides the answer, as
    in a tie, so such examples get real weights.
    """

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model = copy_of(model).eval()
        example = take(inputs, slice(0, 1))
        self._sources = {q: copy.deepcopy(q) for q in require_posteriors(self.model)}
        self._output_draws = {
            layer: _OutputDraw(layer) for layer in _dense_layers_used_once(self.model, example)
        }
        self._fill_parameters_with_nan(example)
        self._can_vectorise = True

    @torch.no_grad()
    def __call__(self, inputs: Inputs, count: int, num_passes: int = 1) -> Tensor:
        """The logits for `count` examples in each pass, with the passes end to end."""
        rows = torch.arange(count, device=device_of(self.model))
        # A discarded pass picks each example's method. Choosing from a scored pass would be biased.
        needs_weights = torch.ones_like(rows, dtype=torch.bool)
        if self._output_draws and (trial := self._by_outputs(inputs, rows)) is not None:
            needs_weights = trial.isnan().flatten(1).any(1)
        by_outputs, by_weights = rows[~needs_weights], rows[needs_weights]
        order, passes = torch.cat([by_outputs, by_weights]).argsort(), []
        for _ in range(num_passes):
            parts = [self._by_outputs(inputs, by_outputs)] if len(by_outputs) else []
            parts += [self._by_weights(inputs, by_weights)] if len(by_weights) else []
            passes.append(torch.cat(parts)[order])  # type: ignore[arg-type]
        return torch.cat(passes)

    def _by_outputs(self, inputs: Inputs, rows: Tensor) -> Tensor | None:
        """Logits from drawn outputs. They are NaN, which is an error, where rounding may matter."""
        for layer, output_draw in self._output_draws.items():
            vars(layer)["forward"] = output_draw
        try:
            return self._vectorised(inputs, rows, list(self._output_draws.values()))
        finally:
            for layer in self._output_draws:
                del vars(layer)["forward"]

    def _by_weights(self, inputs: Inputs, rows: Tensor) -> Tensor:
        logits = self._vectorised(inputs, rows, [])
        if logits is not None:
            return logits
        outputs = []
        for row in rows[:, None]:
            weights = {q: source.draw() for q, source in self._sources.items()}
            outputs.append(self._logits(inputs, row, weights))
        return torch.stack(outputs)

    def _vectorised(
        self, inputs: Inputs, rows: Tensor, output_draws: "list[_OutputDraw]"
    ) -> Tensor | None:
        replaced = {q for output_draw in output_draws for q in output_draw.posteriors}
        drawn = {q: source for q, source in self._sources.items() if q not in replaced}

        def run_one(row: Tensor, weights: list[Tensor]) -> Tensor:
            logits = self._logits(inputs, row, dict(zip(drawn, weights, strict=True)))
            for output_draw in output_draws:
                logits = logits.where(output_draw.is_accurate, math.nan)
            return logits

        parts = []
        size = _MAX_WEIGHTS // max(1, sum(q.mean.numel() for q in drawn))
        for chunk in rows[:, None].split(max(size, 1)):
            weights = [source.draws(len(chunk)) for source in drawn.values()]
            try:
                logits = try_vmap(run_one, chunk, weights) if self._can_vectorise else None
            except torch.OutOfMemoryError:  # One example at a time may fit.
                logits = None
            if logits is None:
                # Control flow may depend on the data, so other examples may use layers otherwise.
                self._can_vectorise = False
                return None
            parts.append(logits)
        return torch.cat(parts)

    def _logits(self, inputs: Inputs, row: Tensor, weights: dict[Posterior, Tensor]) -> Tensor:
        with holding([(q, Hold("weights", draw)) for q, draw in weights.items()]):
            # The model may itself have squeezed the batch of one away.
            return torch.atleast_1d(call_model(self.model, take(inputs, row)).squeeze())

    @torch.no_grad()
    def _fill_parameters_with_nan(self, example: Inputs) -> None:
        """Refuse a model whose output changes by that, although its draws are fixed."""
        with holding([(q, Hold("weights", source.draw())) for q, source in self._sources.items()]):
            before = call_model(self.model, cloned(example)).clone()
            state = torch.get_rng_state()
            torch.rand((), device="cpu")
            for posterior in self._sources:
                for parameter in posterior.parameters():
                    parameter.fill_(math.nan)
            after = call_model(self.model, cloned(example))
        if torch.equal(state, torch.get_rng_state()):
            raise InputError(
                "cannot certify: the model seeds torch, so that its draws would repeat"
            )
        if not torch.allclose(before, after, equal_nan=True):
            raise InputError(
                "cannot certify: the output depends on more than one draw of the weights; the "
                "model must not read a posterior's mean or std directly, set a sampling mode, or "
                "add noise of its own"
            )


class _OutputDraw:
    """Replaces a dense layer's `forward`, and records whether its noise was well above rounding."""

    is_accurate: Tensor

    @torch.no_grad()
    def __init__(self, layer: BayesianLinear) -> None:
        weight, bias = layer.weight_posterior, layer.bias_posterior
        self.posteriors = list(layer.own_posteriors().values())
        self.weight, dtype = weight.mean.clone(), weight.mean.dtype
        self.weight_variance, self.weight_norms = weight.variance(dtype), self.weight.norm(dim=1)
        self.bias_variance = None if bias is None else bias.variance(dtype)
        self.bias = layer.bias if bias is None else bias.mean.clone()

    def __call__(self, input: Tensor) -> Tensor:
        limits = torch.finfo(self.weight.dtype)
        std = F.linear(input.square(), self.weight_variance, self.bias_variance).sqrt()
        size = input.norm() * self.weight_norms + (0 if self.bias is None else self.bias.abs())
        rounding = (limits.eps * size).clamp_min(math.sqrt(limits.tiny))
        self.is_accurate = ((std > _ABOVE_ROUNDING * rounding) & std.isfinite()).all()
        if self.bias_variance is None:  # A zero input has no noise by either method.
            self.is_accurate = self.is_accurate | (input == 0).all()
        return F.linear(input, self.weight, self.bias) + std * kernels.standard_normal(std)


def _dense_layers_used_once(model: nn.Module, example: Inputs) -> list[BayesianLinear]:
    """The dense layers that one example calls once, on one row, and reads in no other way."""
    if torch.is_autocast_enabled(device_of(model).type):
        return []
    rows_per_call: defaultdict[nn.Module, list[int]] = defaultdict(list)
    probe = copy_of(model)
    reads: Counter[Posterior] = Counter()

    def counted_rsample(posterior: Posterior) -> Tensor:
        reads[posterior] += 1
        return type(posterior).rsample(posterior)

    for posterior in require_posteriors(probe):
        vars(posterior)["rsample"] = functools.partial(counted_rsample, posterior)
    pairs = zip(model.modules(), probe.modules(), strict=True)
    dense = [
        (layer, probed)
        for layer, probed in pairs
        if type(layer) is type(probed) is BayesianLinear and "forward" not in vars(layer)
    ]
    for _, probed in dense:
        probed.register_forward_hook(
            lambda m, _, out: rows_per_call[m].append(out.shape[:-1].numel()), prepend=True
        )
    with torch.no_grad(), fixed_sample(probe):
        call_model(probe, cloned(example))
    return [
        layer
        for layer, probed in dense
        if rows_per_call[probed] == [1]
        and all(q.is_diagonal_gaussian and reads[q] == 1 for q in probed.own_posteriors().values())
    ]
