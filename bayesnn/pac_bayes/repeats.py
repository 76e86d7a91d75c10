"""Finding the examples that repeat an earlier one's input. A copy is no further evidence."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError
from bayesnn.inference.batches import Data
from bayesnn.layers.base import BayesianModule
from bayesnn.pac_bayes.bounds import MIN_EXAMPLES
from bayesnn.pac_bayes.examples import examples
from bayesnn.posteriors import require_posteriors
from bayesnn.sampling.calls import call_model, cloned, tensors_in
from bayesnn.sampling.evaluating import same_random_state
from bayesnn.sampling.holds import Hold, holding

# Inputs with this many different values between them are unlikely to come twice by chance.
_DETAILED_VALUES = 5


class Repeats(NamedTuple):
    """Two masks over the examples that repeat an earlier input."""

    suspect: Tensor
    by_chance: Tensor


class RepeatFinder:
    """Compares inputs as they are given, and as the first Bayesian layers get them.

    So it also finds copies that the model itself makes equal, by binarising or cropping.
    """

    def __init__(self, model: nn.Module, prior_data: Data | None) -> None:
        self._model = copy_of(model).eval()
        with same_random_state(model), torch.no_grad():
            posteriors = require_posteriors(self._model)
            self._draws = [[(q, Hold("weights", q.draw())) for q in posteriors] for _ in range(2)]
        self._layer_inputs: list[Tensor] = []
        for module in self._model.modules():
            if isinstance(module, BayesianModule):
                module.register_forward_pre_hook(self._note, with_kwargs=True)
        self._given, self._seen = _Rows(), _Rows()
        self._outputs: list[Tensor] = []
        self._labels: list[Tensor] = []
        self._before_draws: list[int] | None = None
        if hasattr(prior_data, "__array__"):  # Its labels play no part.
            prior_data = prior_data, torch.zeros(len(prior_data))  # type: ignore[arg-type]
        for inputs, _ in [] if prior_data is None else examples(model, prior_data):
            self.add(inputs)

    @torch.no_grad()
    def add(self, inputs: Any, labels: Tensor | None = None) -> None:
        """Take in a batch. Only the prior's come without labels."""
        count = len(tensors_in(inputs)[0])
        self._given.add(tensors_in(inputs))
        (first, seen), (second, seen_again) = (self._run(inputs, draw) for draw in self._draws)
        if self._before_draws is None:
            pairs = enumerate(zip(seen, seen_again, strict=False))
            self._before_draws = [index for index, pair in pairs if torch.equal(*pair)]
        fixed = [seen[i] for i in self._before_draws if i < len(seen) and len(seen[i]) == count]
        self._seen.add(fixed or tensors_in(inputs))
        if first.numel() % count:
            raise InputError("cannot certify: the model must put out a row for each example")
        outputs = first.reshape(count, -1), second.reshape(count, -1)
        self._outputs.append(torch.cat(outputs, dim=1).cpu().double())
        if labels is not None:
            self._labels.append(labels.flatten().long().cpu())

    def repeats(self) -> Repeats:
        """Judge the examples that came with labels."""
        labels = torch.cat(self._labels)
        given = _judge(torch.tensor(self._given.groups, device="cpu"), labels, self._given)
        seen = _judge(self._alike_in_output(self._seen.groups), labels, self._seen)
        suspect = given.suspect | seen.suspect
        return Repeats(suspect, given.by_chance & ~suspect)

    def _run(self, inputs: Any, draw: Any) -> tuple[Tensor, list[Tensor]]:
        self._layer_inputs = []
        with holding(draw), same_random_state(self._model):
            return call_model(self._model, cloned(inputs)), self._layer_inputs

    def _note(self, module: nn.Module, *arguments: Any) -> None:
        self._layer_inputs += [tensor.clone() for tensor in tensors_in(arguments) if tensor.ndim]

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
        # Whether there are only a few simple inputs, which independent examples must repeat.
        self.are_few = True
        self._numbers: dict[bytes, int] = {}
        self._values: set[float] = set()

    def add(self, tensors: list[Tensor]) -> None:
        # Adding zero makes -0 and 0 one value.
        arrays = [(t.detach().reshape(len(t), -1).cpu().double() + 0.0).numpy() for t in tensors]
        for parts in zip(*arrays, strict=True):
            # Zeros at the end may be padding.
            content = b"|".join(part.tobytes().rstrip(b"\0") for part in parts)
            digest = hashlib.blake2b(content, digest_size=16).digest()
            if self.are_few and digest not in self._numbers:
                self._values.update(*parts)
                is_simple = len(self._values) < _DETAILED_VALUES
                self.are_few = is_simple and len(self._numbers) + 1 < MIN_EXAMPLES
            self.groups.append(self._numbers.setdefault(digest, len(self._numbers)))


def _judge(groups: Tensor, labels: Tensor, rows: _Rows) -> Repeats:
    """Copies have one label, so an input that comes with several does repeat by chance."""
    num_prior, positions = len(groups) - len(labels), torch.arange(len(groups), device="cpu")
    firsts = _least_in_group(groups, positions)[num_prior:]
    groups, is_repeat = groups[num_prior:], firsts < positions[num_prior:]
    is_mixed = _least_in_group(groups, labels) != -_least_in_group(groups, -labels)
    by_chance = is_repeat & (firsts >= num_prior) & (is_mixed | rows.are_few)
    return Repeats(is_repeat & ~by_chance, by_chance)


def _least_in_group(groups: Tensor, values: Tensor) -> Tensor:
    least = values.new_zeros(int(groups.max()) + 1)
    return least.scatter_reduce(0, groups, values, "amin", include_self=False)[groups]
