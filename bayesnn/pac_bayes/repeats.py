"""Finding the examples that repeat an earlier one's input. A copy is no further evidence."""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError
from bayesnn.layers.base import BayesianModule
from bayesnn.posteriors import require_posteriors
from bayesnn.sampling.calls import call_model, cloned, tensors_in
from bayesnn.sampling.evaluating import same_random_state
from bayesnn.sampling.holds import Hold, holding

_VALUES_KEPT = 2**22
# Inputs repeat by chance if no column has more values than this, and the distinct inputs fill
# this share of all that the columns could spell. One-hot rows fill 1/e.
_COARSE_VALUES, _FILLED_SHARE = 16, 0.25


class RepeatFinder:
    """Compares inputs as they are given, and as the first Bayesian layers get them.

    So it also finds copies that the model itself makes equal, by binarising or cropping.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = copy_of(model).eval()
        with same_random_state(model), torch.no_grad():
            posteriors = require_posteriors(self._model)
            self._draws = [[(q, Hold("weights", q.draw())) for q in posteriors] for _ in range(2)]
        self._layer_inputs: list[Tensor] = []
        for module in self._model.modules():
            if isinstance(module, BayesianModule):
                module.register_forward_pre_hook(self._note)
        self._given, self._seen = _Rows(), _Rows()
        self._outputs: list[Tensor] = []
        self._before_draws: list[int] | None = None

    @torch.no_grad()
    def add(self, inputs: Any, count: int) -> None:
        """Take in a batch of `count` examples."""
        self._given.add(tensors_in(inputs), count)
        (first, seen), (second, seen_again) = (self._run(inputs, draw) for draw in self._draws)
        if self._before_draws is None:
            pairs = enumerate(zip(seen, seen_again, strict=False))
            self._before_draws = [index for index, pair in pairs if torch.equal(*pair)]
        fixed = [seen[i] for i in self._before_draws if i < len(seen) and len(seen[i]) == count]
        self._seen.add(fixed or tensors_in(inputs), count)
        if first.numel() % count:
            raise InputError("cannot certify: the model must put out a row for each example")
        outputs = first.reshape(count, -1), second.reshape(count, -1)
        self._outputs.append(torch.cat(outputs, dim=1).cpu().double())

    def repeats(self) -> tuple[Tensor, int]:
        """Which examples may be copies of an earlier one, and how many more repeat by chance."""
        found = {
            self._given: _is_later(torch.tensor(self._given.groups, device="cpu")),
            self._seen: _is_later(self._alike_in_output(self._seen.groups)),
        }
        suspect = torch.zeros_like(found[self._given])
        for rows, is_repeat in found.items():
            if is_repeat.any() and not rows.are_coarse():
                suspect |= is_repeat
        return suspect, int((found[self._given] & ~suspect).sum())

    def _run(self, inputs: Any, draw: Any) -> tuple[Tensor, list[Tensor]]:
        self._layer_inputs = []
        with holding(draw), same_random_state(self._model):
            return call_model(self._model, cloned(inputs)), self._layer_inputs

    def _note(self, module: nn.Module, args: Any) -> None:
        self._layer_inputs += [tensor.clone() for tensor in tensors_in(args) if tensor.ndim]

    def _alike_in_output(self, groups: list[int]) -> Tensor:
        """Split the groups by output, since other inputs may join the model further on."""
        outputs, group = torch.cat(self._outputs), torch.tensor(groups, device="cpu")
        order = outputs[:, 0].argsort(stable=True)
        order = order[group[order].argsort(stable=True)]
        outputs, group = outputs[order], group[order]
        tolerance = 1e-5 * outputs.abs().amax(1, keepdim=True)[1:]
        starts = (group.diff() != 0) | (outputs.diff(dim=0).abs() > tolerance).any(1)
        return torch.cat([starts.new_zeros(1), starts]).cumsum(0)[order.argsort()]


class _Rows:
    """Numbers the distinct rows of some tensors, in memory that does not depend on their width."""

    def __init__(self) -> None:
        self.groups: list[int] = []
        self._numbers: dict[bytes, int] = {}
        self._sample: list[Tensor] = []

    def add(self, tensors: list[Tensor], count: int) -> None:
        # Adding zero makes -0 and 0 one value.
        rows = torch.cat([t.reshape(count, -1).cpu().double() for t in tensors], dim=1) + 0.0
        for row in rows.detach():
            digest = hashlib.blake2b(row.numpy().tobytes(), digest_size=16).digest()
            if digest not in self._numbers and len(self._sample) * len(row) < _VALUES_KEPT:
                self._sample.append(row.clone())
            self.groups.append(self._numbers.setdefault(digest, len(self._numbers)))

    def are_coarse(self) -> bool:
        """Whether there are so few possible inputs that independent examples must repeat."""
        entropy = 0.0
        for column in nn.utils.rnn.pad_sequence(self._sample).unique(dim=0):
            shares = column.unique(return_counts=True)[1] / len(column)
            entropy += torch.special.entr(shares).sum().item()
            if len(shares) > _COARSE_VALUES:
                return False
        return entropy <= math.log(len(self._numbers) / _FILLED_SHARE)


def _is_later(groups: Tensor) -> Tensor:
    """Whether an earlier position has the same group."""
    positions = torch.arange(len(groups), device="cpu")
    firsts = torch.full_like(positions, len(groups)).scatter_reduce(0, groups, positions, "amin")
    return firsts[groups] < positions
