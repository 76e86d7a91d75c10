"""The Gibbs classifier, which draws fresh weights for every example."""

import copy
import functools
import math
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.layers import BayesianLinear
from bayesnn.posteriors import Posterior, require_posteriors
from bayesnn.sampling.calls import call_model, take
from bayesnn.sampling.draws import try_vmap
from bayesnn.sampling.holds import Hold, holding
from bayesnn.sampling.modes import fixed_sample

# How many per-example weights exist at once.
_MAX_WEIGHTS = 2**22


def is_wrong(logits: Tensor, target: Tensor) -> Tensor:
    """The 0-1 loss of class logits, or of one logit per example. NaN counts as an error."""
    if target.numel() != len(logits) or logits.ndim > 2:
        raise InputError(
            "the 0-1 risk needs one label and one row of logits per example, got logits of shape "
            f"{tuple(logits.shape)} and labels of shape {tuple(target.shape)}"
        )
    logits = logits.reshape(len(logits), -1)
    guess = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
    return (guess != target.flatten()) | logits.isnan().any(1)


class GibbsClassifier:
    """Runs a copy of a model on each example alone, with weights independent of all the others'.

    A dense layer that meets one row, once, draws its output instead of its weights, which has
    exactly the same distribution. Every other posterior gets real weights for each example.
    """

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self.model = copy.deepcopy(model).eval()
        example = take(inputs, slice(0, 1))
        self._require_only_draws_matter(example)
        local = set()
        for layer in self._dense_layers_used_once(example):
            layer.estimator = "local"
            local |= set(layer.own_posteriors().values())
        self.drawn = [q for q in require_posteriors(self.model) if q not in local]
        self._vectorises = True

    @torch.no_grad()
    def __call__(self, inputs: Any, count: int) -> Tensor:
        """The logits for `count` examples."""
        size = max(1, _MAX_WEIGHTS // max(1, sum(q.mean.numel() for q in self.drawn)))
        starts = range(0, count, size)
        return torch.cat(
            [self._run(take(inputs, slice(i, i + size)), min(size, count - i)) for i in starts]
        )

    def _run(self, inputs: Any, count: int) -> Tensor:
        def run_one(row: Tensor, noises: list[Tensor]) -> Tensor:
            example = take(inputs, row)
            with holding([(q, Hold("noise", n)) for q, n in zip(self.drawn, noises, strict=True)]):
                return self._logits(example)

        if self._vectorises:
            rows = torch.arange(count, device=require_posteriors(self.model)[0].mean.device)
            noises = [q.noise(count) for q in self.drawn]
            if (logits := try_vmap(run_one, rows.unsqueeze(1), noises)) is not None:
                return logits
            self._vectorises = False
        # Control flow may depend on the data here, so what one example showed proves nothing.
        outputs = []
        for row in range(count):
            with fixed_sample(self.model):
                outputs.append(self._logits(take(inputs, slice(row, row + 1))))
        return torch.stack(outputs)

    def _logits(self, example: Any) -> Tensor:
        # The model may itself have squeezed the batch of one away.
        return torch.atleast_1d(call_model(self.model, example).squeeze())

    def _dense_layers_used_once(self, example: Any) -> list[BayesianLinear]:
        rows_met: defaultdict[nn.Module, list[int]] = defaultdict(list)
        probe = copy.deepcopy(self.model)
        reads: Counter[Posterior] = Counter()

        def counted_rsample(posterior: Posterior) -> Tensor:
            reads[posterior] += 1
            return type(posterior).rsample(posterior)

        for posterior in require_posteriors(probe):
            vars(posterior)["rsample"] = functools.partial(counted_rsample, posterior)
        pairs = zip(self.model.modules(), probe.modules(), strict=True)
        dense: list[Any] = [(layer, twin) for layer, twin in pairs if type(layer) is BayesianLinear]
        for _, twin in dense:
            twin.register_forward_hook(
                lambda m, _, out: rows_met[m].append(out.shape[:-1].numel()), prepend=True
            )
        with torch.no_grad(), fixed_sample(probe):
            call_model(probe, example)
        return [
            layer
            for layer, twin in dense
            if rows_met[twin] == [1]
            and all(q.is_mean_field and reads[q] == 1 for q in twin.own_posteriors().values())
        ]

    def _require_only_draws_matter(self, example: Any) -> None:
        """With the draws fixed, spoiling the posteriors' parameters must change nothing."""
        probe = copy.deepcopy(self.model)
        posteriors = require_posteriors(probe)
        with torch.no_grad(), holding([(q, Hold("weights", q.draw())) for q in posteriors]):
            before = call_model(probe, example).clone()
            for posterior in posteriors:
                for parameter in posterior.parameters():
                    parameter.fill_(math.nan)
            after = call_model(probe, example)
        if not torch.allclose(before, after, equal_nan=True):
            raise InputError(
                "cannot certify: the output depends on more than one draw of the weights; the "
                "model must not read a posterior's mean or std directly, set a sampling mode, or "
                "add noise of its own"
            )
