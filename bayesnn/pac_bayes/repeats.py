"""Finding the examples that are not independent: copies, and further rows of one group."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError
from bayesnn.layers.base import BayesianModule
from bayesnn.pac_bayes.bounds import MIN_EXAMPLES
from bayesnn.pac_bayes.examples import examples
from bayesnn.posteriors import require_posteriors
from bayesnn.predicting.batches import Data
from bayesnn.sampling.calls import Inputs, call_model, cloned, tensors_in
from bayesnn.sampling.evaluating import same_random_state
from bayesnn.sampling.modes import Hold, Holds, holding

# Inputs with this many different values between them are unlikely to come twice by chance.
_DETAILED_VALUES = 5
# A share of repeated inputs that is too small to suggest discrete data.
_RARE = 0.02


class Repeats(NamedTuple):
    """What is known of each labelled example. Each field has a value for each.

    Attributes:
        suspect: it copies an earlier one, or is of a group that the prior saw.
        by_chance: it equals an earlier one, and is still taken for an independent draw.
        groups: its group.
    """

    suspect: Tensor
    by_chance: Tensor
    groups: Tensor

    @property
    def firsts(self) -> Tensor:
        """A mask of one example, which is not suspect, from each group that has one."""
        rows = (~self.suspect).nonzero()[:, 0].numpy()
        mask = torch.zeros_like(self.suspect)
        mask[rows[np.unique(self.groups.numpy()[rows], return_index=True)[1]]] = True
        return mask

    def risk(self, errors: Tensor) -> float:
        """The empirical risk, from each example's error rate.

        A repeat's errors count and its successes do not. That is sound for a copy, which adds no
        evidence, and for a repeat by chance, whose removal would favour rare inputs. The result is
        at least the mean of the groups' error rates, since only groups may be independent.
        """
        of_rows = errors.sum() / ((~self.suspect).sum() + errors[self.suspect].sum())
        groups, clean = self.groups[~self.suspect], errors[~self.suspect]
        sizes = groups.bincount()
        of_groups = (groups.bincount(clean)[sizes > 0] / sizes[sizes > 0]).mean()
        return min(max(of_rows.item(), of_groups.item()), 1.0)


class RepeatFinder:
    """Compares inputs as they are given, and as the first Bayesian layers get them.

    The second comparison finds copies that the model itself makes equal, by binarising or cropping.
    """

    def __init__(self, model: nn.Module, prior_data: Data | None) -> None:
        self._model = copy_of(model).eval()
        with same_random_state(model), torch.no_grad():
            posteriors = require_posteriors(self._model)
            self._draws = [[(q, Hold("weights", q.draw())) for q in posteriors] for _ in range(2)]
        self._layer_inputs: list[Tensor] = []
        for module in self._model.modules():
            if isinstance(module, BayesianModule):
                module.register_forward_pre_hook(self._record_inputs, with_kwargs=True)
        self._given, self._seen = _DistinctRows(), _DistinctRows()
        self._outputs: list[Tensor] = []
        self._labels: list[Tensor] = []
        self._sketches: list[np.ndarray] = []
        self._columns: list[np.ndarray] = []
        self._is_table, self._is_wide = True, False
        # The positions of the layer inputs that no draw affects.
        self._deterministic: list[int] | None = None
        if hasattr(prior_data, "__array__"):  # Its labels play no part.
            prior_data = prior_data, torch.zeros(len(prior_data))  # type: ignore[arg-type]
        for inputs, _ in [] if prior_data is None else examples(model, prior_data):
            self.add(inputs)

    @torch.no_grad()
    def add(self, inputs: Inputs, labels: Tensor | None = None) -> None:
        """Take in a batch. The prior's examples come first, and without labels."""
        count = len(tensors_in(inputs)[0])
        self._given.add(tensors_in(inputs))
        self._add_sketch(tensors_in(inputs))
        (first, seen), (second, seen_again) = (self._run(inputs, draw) for draw in self._draws)
        if self._deterministic is None:
            pairs = enumerate(zip(seen, seen_again, strict=False))
            self._deterministic = [index for index, pair in pairs if torch.equal(*pair)]
        fixed = [seen[i] for i in self._deterministic if i < len(seen) and len(seen[i]) == count]
        self._seen.add(fixed or tensors_in(inputs))
        if first.numel() % count:
            raise InputError("cannot certify: the model must put out a row for each example")
        outputs = first.reshape(count, -1), second.reshape(count, -1)
        self._outputs.append(torch.cat(outputs, dim=1).cpu().double())
        if labels is not None:
            self._labels.append(labels.flatten().long().cpu())

    def repeats(self, named: np.ndarray | None = None, allow_repeats: bool = False) -> Repeats:
        """Judge the labelled examples. `named` holds their groups, if the user gave any."""
        labels = torch.cat(self._labels).numpy()
        num_prior = len(self._given.groups) - len(labels)
        given = np.array(self._given.groups)
        seen = self._split_by_output(self._seen.groups).numpy()
        is_chance = _repeats_earlier(given)[num_prior:]
        groups = np.arange(len(labels))
        suspect = np.zeros(len(labels), bool)
        if allow_repeats:
            # If inputs rarely repeat within either set, many matches between them are copies.
            if all(
                _repeats_earlier(ids).sum() <= _RARE * len(ids)
                for ids in np.split(given, [num_prior])
            ):
                is_in_prior = np.isin(given[num_prior:], given[:num_prior])
                suspect |= is_in_prior & (is_in_prior.mean() > 2 * _RARE)
        else:
            seeks_key = named is None or num_prior > 0
            copies, all_groups = self._near_groups(labels, num_prior, seeks_key)
            for ids, rows in (given, self._given), (seen, self._seen):
                suspect |= np.isin(ids[num_prior:], ids[:num_prior])
                if not rows.are_few:
                    suspect |= _repeats_earlier(ids)[num_prior:]
            groups = all_groups[num_prior:]
            suspect |= _repeats_earlier(copies)[num_prior:] | np.isin(
                groups, all_groups[:num_prior]
            )
        fields = suspect, is_chance & ~suspect, groups if named is None else named
        return Repeats(*map(torch.from_numpy, fields))

    def _near_groups(
        self, labels: np.ndarray, num_prior: int, seeks_key: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each row, an id that its near copies share, and the id of its group."""
        import pandas as pd  # Late imports, as these need more than torch.

        from bayesnn.groups.finding import image_groups, table_groups
        from bayesnn.groups.ids import merged

        num_classes, copies = len(np.unique(labels)), np.arange(num_prior + len(labels))
        if self._given.are_few:
            return copies, copies
        if self._is_wide or not self._is_table:
            copies = image_groups(_padded_and_joined(self._sketches), num_classes).copies
        if not self._is_table or (self._is_wide and not seeks_key):
            return copies, copies
        targets = np.concatenate([np.full(num_prior, np.nan), labels])[:, None]
        together = None if seeks_key else np.zeros(len(copies), int)
        values = pd.DataFrame(_padded_and_joined(self._columns), dtype=float)
        grouping = table_groups(values, targets, num_classes, together)
        copies = copies if self._is_wide else grouping.copies
        return copies, merged(copies, grouping.ids) if seeks_key else copies

    def _add_sketch(self, tensors: list[Tensor]) -> None:
        from bayesnn.groups.copies import SKETCH_WIDTH, sketch

        flat = [tensor.detach().reshape(len(tensor), -1).cpu().float() for tensor in tensors]
        rows = torch.cat(flat, 1).nan_to_num(0, 0, 0).numpy()
        self._is_table &= all(tensor.ndim <= 2 for tensor in tensors)
        self._is_wide |= rows.shape[1] > SKETCH_WIDTH
        self._sketches.append(sketch(rows))
        if self._is_table:  # A wide table gives an evenly spaced sample of its columns.
            chosen = np.linspace(0, rows.shape[1] - 1, min(rows.shape[1], SKETCH_WIDTH))
            self._columns.append(rows[:, chosen.round().astype(int)])

    def _run(self, inputs: Inputs, draw: Holds) -> tuple[Tensor, list[Tensor]]:
        self._layer_inputs = []
        with holding(draw), same_random_state(self._model):
            return call_model(self._model, cloned(inputs)), self._layer_inputs

    def _record_inputs(self, module: nn.Module, *arguments: object) -> None:
        self._layer_inputs += [tensor.clone() for tensor in tensors_in(arguments) if tensor.ndim]

    def _split_by_output(self, groups: list[int]) -> Tensor:
        """Split the groups by output, since other inputs may join the model further on."""
        outputs, group = torch.cat(self._outputs), torch.tensor(groups, device="cpu")
        order = outputs[:, 0].argsort(stable=True)
        order = order[group[order].argsort(stable=True)]
        outputs, group = outputs[order], group[order]
        tolerance = 1e-5 * outputs.abs().amax(1, keepdim=True)[1:]
        starts = (group.diff() != 0) | (outputs.diff(dim=0).abs() > tolerance).any(1)
        return torch.cat([starts.new_zeros(1), starts]).cumsum(0)[order.argsort()]


class _DistinctRows:
    """Numbers the distinct rows of some tensors, in memory that does not depend on their width."""

    def __init__(self) -> None:
        self.groups: list[int] = []
        # Whether there are so few distinct inputs that independent examples must repeat them.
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


def _padded_and_joined(batches: list[np.ndarray]) -> np.ndarray:
    width = max(batch.shape[1] for batch in batches)
    return np.concatenate([np.pad(rows, [(0, 0), (0, width - rows.shape[1])]) for rows in batches])


def _repeats_earlier(ids: np.ndarray) -> np.ndarray:
    _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return firsts[inverse] < np.arange(len(ids))
