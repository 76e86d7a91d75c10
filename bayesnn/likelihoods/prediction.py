"""The base of every prediction, and the mixtures over draws that predict numbers.

A family, such as `RegressionPrediction`, is a named tuple of tensors that adds only its formulas.
Programs unpack those tuples, so `novelty` and `unusual` are no fields, but extras kept beside them.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor
from torch.distributions import Distribution

from bayesnn import _torch
from bayesnn.devices import cpu_fallback
from bayesnn.errors import InputError, require_count, require_fraction
from bayesnn.likelihoods.crps import sampled_crps
from bayesnn.likelihoods.special import bisect
from bayesnn.likelihoods.targets import (
    as_target,
    can_read,
    matched_target,
    require_present,
    require_real_targets,
)
from bayesnn.sampling.draws import require_joinable
from bayesnn.sampling.evaluating import seeded_generators

P = TypeVar("P", bound="Prediction")
N = TypeVar("N", bound="NumericPrediction")

# The family that predicts each kind of distribution. Any other gives a `DistributionPrediction`.
FAMILIES: dict[type[Distribution], type[Prediction]] = {}
# For each family, the subclass that stands for it while `torch.export` traces one with extras.
_FOR_EXPORT: dict[type, type] = {}

_VALUES_AT_ONCE = 2**20
_QUANTILE_SAMPLES, _SAMPLES_AT_ONCE = 10_000, 2**23
_MIN_TAIL = 1e-10  # One minus a cdf has no digits left below this.
# Widening stops at this std over the mean, for a positive target. Beyond it, a distribution that
# keeps its mean piles up at zero, and its central intervals shrink again.
MAX_RELATIVE_STD = 1.25
# After `widened`, the share of each component's variance that is noise; and after `censored`, a 1
# for each target that is never negative.
_SHARE, _CENSORED = "noise_share", "censored"
# These extras broadcast with `means`, and have a default. The others have a value for each example.
_DEFAULTS = {_SHARE: 1.0, _CENSORED: 0.0}


class NoNoveltyError(InputError, AttributeError):
    """`novelty` or `unusual` was read from a prediction that has none."""


def prediction_for(*distributions: type[Distribution]) -> Callable[[type[P]], type[P]]:
    """Register a family as the prediction for these distributions, and with `torch.export`."""

    def register(family: type[P]) -> type[P]:
        FAMILIES.update(dict.fromkeys(distributions, family))
        _torch.register_for_export(family)
        _FOR_EXPORT[family] = _exported_with_extras(family)
        return family

    return register


def _exported_with_extras(family: Any) -> type:
    """Torch exports only a named tuple's fields, so this subclass hides that it is one."""

    def items(prediction: Any) -> dict[str, Tensor]:
        return {**prediction._asdict(), **prediction._extras}

    def build(tensors: dict[str, Tensor]) -> object:
        extras = {name: tensor for name, tensor in tensors.items() if name not in family._fields}
        return family(*(tensors[name] for name in family._fields))._with_extras(extras)

    subclass = type(f"{family.__name__}WithExtras", (family,), {"_make": None})
    _torch.register_container(subclass, subclass.__name__, items, build)
    return subclass


class Prediction:
    """The predictive distribution of some examples, averaged over draws of the weights."""

    # The dimension of every tensor along which the examples lie.
    example_dim: ClassVar[int] = 0
    _extras: Mapping[str, Tensor] = {}

    @property
    def novelty(self) -> Tensor:
        """How far each example lies from the training data. A typical one scores about 1."""
        return self._extra("novelty")

    @property
    def unusual(self) -> Tensor:
        """Whether each example's `novelty` is above that of 95% of familiar examples."""
        return self._extra("unusual")

    def with_novelty(self: P, scores: Tensor, flags: Tensor) -> P:
        """A copy that has `novelty` and `unusual`. Each takes one value for each example."""
        reference = self._reference()
        shape = (reference.shape[self.example_dim],)
        if scores.shape != shape or flags.shape != shape:
            raise InputError(
                f"novelty needs one score and one flag for each of {shape[0]} examples, got shapes "
                f"{tuple(scores.shape)} and {tuple(flags.shape)}"
            )
        scores = scores.to(reference.device).to(torch.promote_types(reference.dtype, torch.float32))
        flags = flags.to(reference.device).bool()
        return self._with_extras({**self._extras, "novelty": scores, "unusual": flags})

    def widened(self: P, factors: Tensor) -> P:
        """A less certain copy, with the same labels or means. What it adds is epistemic.

        Args:
            factors: for each example, 1 or more. It divides the logits, or multiplies the noise's
                std. A `DistributionPrediction` has neither, and stays as it is. Numbers may have a
                factor for each target.
        """
        return self

    @classmethod
    def from_distributions(cls: type[P], draws: Iterable[Any]) -> P:
        """Build the prediction from each draw's `torch.distributions` object."""
        raise NotImplementedError

    def log_prob(self, target: Tensor) -> Tensor:
        """The log probability, or log density, of each target."""
        raise NotImplementedError

    def summary(self, level: float | None = None) -> dict[str, Tensor]:
        """The main results by name, each with a row per example.

        Classes give `probs`, `entropy`, `aleatoric` and `epistemic`. Numbers give `mean`, `std`,
        `aleatoric` and `epistemic`, and with a `level` its interval as `lower` and `upper`. Last
        come `novelty` and `unusual`, if the prediction has them.
        """
        raise NotImplementedError

    def exportable_summary(self, level: float) -> dict[str, Tensor]:
        """`summary`, with the interval only if ONNX can compute it."""
        return self.summary()

    def tensors(self) -> tuple[Tensor, ...]:
        """The prediction's fields, without `novelty` and `unusual`."""
        return tuple(cast(Iterable[Tensor], self))

    def map(self: P, function: Callable[[Tensor], Tensor]) -> P:
        """A copy with `function` applied to each field. `novelty` and `unusual` follow suit."""
        result = self._with_tensors(function(tensor) for tensor in self.tensors())
        return result._with_mapped_extras({k: function(self._as_field(k)) for k in self._extras})

    def to(self: P, *args: Any, **kwargs: Any) -> P:
        """A copy on another device or in another dtype, as by `Tensor.to`."""
        return self.map(lambda tensor: tensor.to(*args, **kwargs))

    def take(self: P, rows: Tensor | slice) -> P:
        """The prediction for some of the examples, given as a slice, indices or a mask."""
        index = (*[slice(None)] * self.example_dim, rows)
        return self.broadcast().map(lambda tensor: tensor[index])

    def where(self: P, condition: Tensor, other: P) -> P:
        """This prediction for the examples where `condition` holds, and `other` for the rest."""

        def choose(pair: Sequence[Tensor]) -> Tensor:
            trailing = [1] * (pair[0].ndim - self.example_dim - 1)
            return torch.where(condition.reshape(-1, *trailing), pair[0], pair[1])

        return _zipped(choose, [self, other])

    def broadcast(self: P) -> P:
        """The same, with any tensor that was given in a smaller shape expanded to its full one."""
        return self

    @staticmethod
    def cat(parts: Iterable[P]) -> P:
        """Join predictions for different examples. They may be a user's own named tuples."""
        parts = list(parts)
        if not parts:
            raise InputError("there are no inputs to predict")
        first: object = parts[0]
        if len(parts) == 1:
            return parts[0]
        if isinstance(first, Prediction):
            return _zipped(functools.partial(_cat_examples, dim=first.example_dim), parts)
        if not isinstance(first, tuple) or not all(isinstance(field, Tensor) for field in first):
            raise InputError(
                f"inputs this large are predicted in parts, and a {type(first).__name__} cannot be "
                "joined; let combine() return a named tuple of tensors, or give fewer inputs"
            )
        fields = zip(*cast(list[tuple[Tensor, ...]], parts), strict=True)
        return type(parts[0])(*(_cat_examples(field, 0) for field in fields))

    @staticmethod
    def pool(parts: Iterable[P], num_draws: Iterable[float] | None = None) -> P:
        """Merge predictions for the same examples from different draws or networks.

        Args:
            parts: for classes they are merged one at a time, so a generator saves memory.
            num_draws: how many draws each part of classes has averaged; by default equally many.
                A prediction of numbers holds its draws, and each of those counts once.

        If every part has `novelty`, the result has its mean. An example is then `unusual` if it is
        in at least half of the parts.
        """
        parts = iter(parts)
        if (first := next(parts, None)) is None:
            raise InputError("there are no predictions to pool")
        novelties: list[dict[str, Tensor]] = []

        def noted(part: P) -> P:
            novelties.append(part._novelty_summary())
            return first._require_same_family(part)

        parts = map(noted, itertools.chain([first], parts))
        counts = itertools.repeat(1) if num_draws is None else num_draws
        pooled = first._pool(zip(parts, counts, strict=num_draws is not None))
        if not all(novelties):
            return pooled
        scores, flags = (torch.stack([each[key] for each in novelties]) for key in novelties[0])
        return pooled.with_novelty(scores.mean(0), 2 * flags.sum(0) >= len(flags))

    @classmethod
    def _pool(cls: type[P], parts: Iterable[tuple[P, float]]) -> P:
        raise NotImplementedError

    def _require_same_family(self: P, other: P) -> P:
        if _family_of(other) is not _family_of(self):
            raise InputError(
                f"a {type(self).__name__} and a {type(other).__name__} cannot be merged; predict "
                "both with one kind of likelihood"
            )
        return other

    def _with_tensors(self: P, tensors: Iterable[Tensor]) -> P:
        """Every operation above builds its result here."""
        return _family_of(self)(*tensors)

    def _with_extras(self: P, extras: Mapping[str, Tensor]) -> P:
        if not extras and not self._extras:
            return self
        for_export = _FOR_EXPORT.get(_family_of(self)) if torch.compiler.is_exporting() else None
        result = copy.copy(self) if for_export is None else for_export(*self.tensors())
        object.__setattr__(result, "_extras", dict(extras))  # A dataclass may be frozen.
        return cast(P, result)

    def _extra(self, name: str) -> Tensor:
        if name not in self._extras:
            raise NoNoveltyError(
                f"this prediction has no `{name}`, as nothing has learnt what is familiar; predict "
                "with the result of fit(model, data) or calibrate(model, val_data, train_data=data)"
            )
        return self._extras[name]

    def _novelty_summary(self) -> dict[str, Tensor]:
        return {name: self._extras[name] for name in ("novelty", "unusual") if name in self._extras}

    def _reference(self) -> Tensor:
        """A field that has the full shape."""
        return self.tensors()[0]

    def _per_example(self, values: Tensor) -> Tensor:
        """One value for each example, shaped to broadcast with `_reference`."""
        trailing = self._reference().ndim - self.example_dim - 1
        return values.reshape(*[1] * self.example_dim, values.shape[0], *[1] * trailing)

    def _as_field(self, name: str) -> Tensor:
        """An extra in a field's shape, so that any function of the fields applies to it too."""
        reference = self._reference()
        if name in _DEFAULTS:
            default = reference.new_full((), _DEFAULTS[name])
            return self._extras.get(name, default).expand_as(reference)
        return self._per_example(self._extras[name].to(self.novelty.dtype)).expand_as(reference)

    def _with_mapped_extras(self: P, fields: Mapping[str, Tensor]) -> P:
        """The way back from `_as_field`."""
        extras, dim = {}, self.example_dim
        for name, field in fields.items():
            if name in _DEFAULTS:
                extras[name] = field
            elif field.ndim > dim:  # Otherwise a single example was picked out.
                index: tuple[Any, ...] = *[0] * dim, slice(None), *[0] * (field.ndim - dim - 1)
                values = field[index].clone()
                extras[name] = values != 0 if name == "unusual" else values
        return self._with_extras(extras)


def _family_of(prediction: P) -> type[P]:
    kind = type(prediction)
    return kind.__bases__[0] if _FOR_EXPORT.get(kind.__bases__[0]) is kind else kind


def _zipped(function: Callable[[tuple[Tensor, ...]], Tensor], parts: Sequence[P]) -> P:
    """The prediction whose every field is `function` of that field of all the parts."""
    checked = map(parts[0]._require_same_family, parts)
    fields = zip(*(part.broadcast().tensors() for part in checked), strict=True)
    names = dict.fromkeys(name for part in parts for name in part._extras)
    kept = [name for name in names if name in _DEFAULTS or all(name in p._extras for p in parts)]
    extras = {name: function(tuple(part._as_field(name) for part in parts)) for name in kept}
    return parts[0]._with_tensors(map(function, fields))._with_mapped_extras(extras)


def _cat_examples(tensors: Sequence[Tensor], dim: int) -> Tensor:
    require_joinable([tensor.shape[dim:] for tensor in tensors])
    return torch.cat(list(tensors), dim)


class MixturePrediction(Prediction):
    """An equal mixture with a component for each draw. Its tensors are (draws, examples, ...).

    Its properties and methods give one value for each target, in shape (examples, ...).
    """

    __slots__ = ()
    example_dim = 1
    means: Tensor

    @property
    def mean(self) -> Tensor:
        """The average of the draws' means."""
        return self.means.mean(0)

    @property
    def aleatoric(self) -> Tensor:
        """The variance of the noise."""
        raise NotImplementedError

    @property
    def epistemic(self) -> Tensor:
        """The variance of the mean across draws."""
        return self.means.var(0, correction=0)

    @property
    def std(self) -> Tensor:
        """The std of the target, from the noise and the weights together."""
        return (self.aleatoric + self.epistemic).sqrt()

    def quantile(self, level: float) -> Tensor:
        """The mixture's own quantile, not that of a Gaussian with its mean and std."""
        raise NotImplementedError

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The bounds of the central interval that holds `level` of the probability."""
        require_fraction("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def summary(self, level: float | None = None) -> dict[str, Tensor]:
        return self._summary_with(*(() if level is None else self.interval(level)))

    def _summary_with(self, *bounds: Tensor) -> dict[str, Tensor]:
        results = {name: getattr(self, name) for name in ("mean", "std", "aleatoric", "epistemic")}
        return (
            results | dict(zip(("lower", "upper"), bounds, strict=False)) | self._novelty_summary()
        )

    @classmethod
    def _pool(cls: type[P], parts: Iterable[tuple[P, float]]) -> P:
        return _zipped(torch.cat, [part for part, _ in parts])


class NumericPrediction(MixturePrediction):
    """A mixture whose fields are its components' parameters: `means`, the noise, and any more.

    A family defines `quantile`, `_parameters_of` and the four `_component` methods.
    If some values have a probability of their own, as counts do, it defines `_mass` too.
    """

    __slots__ = ()
    # Whether a shifted and scaled target is of the same family, with its noise scaled.
    is_location_scale: ClassVar[bool] = True

    @classmethod
    def from_distributions(cls: type[N], draws: Iterable[Distribution]) -> N:
        fields = zip(*map(cls._parameters_of, draws), strict=True)
        return cls(*map(torch.stack, fields))

    @property
    def aleatoric(self) -> Tensor:
        """The variance of the noise."""
        variances = self._component_variance(*self.tensors())
        if _SHARE in self._extras:
            variances = variances * self._extras[_SHARE]
        return variances.mean(0)

    @property
    def epistemic(self) -> Tensor:
        """The variance of the mean: across draws, and whatever `widened` has added."""
        across_draws = self.means.var(0, correction=0)
        if _SHARE not in self._extras:
            return across_draws
        added = self._component_variance(*self.tensors()) * (1 - self._extras[_SHARE])
        # A noise of infinite variance is all aleatoric.
        return across_draws + added.where(added < math.inf, 0).mean(0)

    @property
    def noise(self) -> Tensor:
        """Each draw's noise parameter: its std, scale or dispersion."""
        return self.tensors()[1]

    def with_noise(self: N, noise: Tensor) -> N:
        """A copy with another `noise`."""
        means, _, *rest = self.tensors()
        return self._with_tensors([means, noise, *rest])._with_extras(self._extras)

    def with_means(self: N, means: Tensor) -> N:
        """A copy with other `means`."""
        return self._with_tensors([means, *self.tensors()[1:]])._with_extras(self._extras)

    def censored(self: N, is_never_negative: Tensor) -> N:
        """A copy in which these targets have no mean, quantile or bound below zero.

        A draw's negative mean is raised to zero, and then the probability of a negative value goes
        to zero itself. `log_prob` and `std` stay those of the uncut noise.
        """
        if not self.is_location_scale:
            return self
        flags = is_never_negative.to(self.means)
        raised = self.with_means(self.means.clamp_min(0).where(flags != 0, self.means))
        return raised._with_extras({**self._extras, _CENSORED: flags})

    def _at_least_zero(self, values: Tensor) -> Tensor:
        if _CENSORED not in self._extras:
            return values
        return values.clamp_min(0).where(self._is_censored(), values)

    def _is_censored(self) -> Tensor:
        return self._as_field(_CENSORED)[0] != 0

    def _uncensored(self: N) -> N:
        return self._with_extras({k: v for k, v in self._extras.items() if k != _CENSORED})

    def widened(self: N, factors: Tensor) -> N:
        # Each draw's mean becomes uncertain. Averaging over that leaves a wider noise around it.
        factors = factors.to(self.means.device)
        by_target = factors.ndim > 1
        noise, kept = self._wider_noise(factors[None] if by_target else self._per_example(factors))
        wider = self.with_noise(noise.to(self.noise.dtype))
        if not hasattr(self, "_component_variance"):  # A user's family defines `aleatoric` itself.
            return wider
        return wider._with_aleatoric_share(kept)

    def _with_aleatoric_share(self: N, kept: Tensor) -> N:
        """A copy in which this share of the aleatoric variance stays so. The rest is epistemic."""
        if _SHARE in self._extras:
            kept = kept * self._extras[_SHARE]
        return self._with_extras({**self._extras, _SHARE: kept.to(self.means.dtype)})

    def _wider_noise(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The noise for a std this many times as large, and the old variance over the new."""
        return self.noise * factors, factors.square().reciprocal()

    def affine(self: N, shift: Tensor | float, scale: Tensor | float) -> N:
        """The prediction of `shift + scale * target`."""
        if not self.is_location_scale:
            raise InputError(f"a {type(self).__name__} cannot be shifted and scaled")
        means, noise, *rest = self.tensors()
        fields = means * scale + shift, (noise * scale).abs(), *rest
        return self._with_tensors(fields)._with_extras(self._extras)._uncensored()

    def broadcast(self: N) -> N:
        fields = (tensor.expand_as(self.means) for tensor in self.tensors())
        return self._with_tensors(fields)._with_extras(self._extras)

    def log_prob(self, target: Tensor) -> Tensor:
        """The log density of each target value, or for a count its log probability."""
        return self._log_density(self._checked(target, require_real_targets))

    def cdf(self, target: Tensor) -> Tensor:
        """The probability of a value up to each target value."""
        point = self._checked(target, require_present)
        return self._cdf(point).where(self._at_least_zero(point) == point, 0)

    # The next five serve `bayesnn.evaluation`, which checks and shapes their arguments.

    def _has_valid_noise(self) -> Tensor:
        """Whether all of `noise` is in range. A NaN reaches the extremes, which need no copy."""
        return (self.noise.amin() > 0) & self.noise.amax().isfinite()

    def _mass(self, point: Tensor) -> Tensor:
        """The probability of exactly this value."""
        if _CENSORED not in self._extras:
            return torch.zeros_like(point)
        return self._cdf(point).where(self._is_censored() & (point == 0), 0)

    def _crps(self, target: Tensor) -> Tensor:
        """The continuous ranked probability score, for fields of shape (draws, values)."""
        return sampled_crps(self._component_sample, self.tensors(), target)

    def _log_tail(self, point: Tensor) -> Tensor:
        """The log probability of the smaller tail from `point`, itself included. Use float64."""
        below = self._cdf(point)
        tail = below.minimum(1 - below + self._mass(point))
        return tail.where(tail > _MIN_TAIL, 0).log()

    def _tail_bounds(self, log_tail: Tensor) -> Tensor:
        """Where `_log_tail` reaches these values, one for each target; lower and upper stacked."""
        by_target = self.broadcast().map(lambda tensor: tensor.reshape(*tensor.shape[:2], -1))
        bounds = []
        # The bounds go slightly further out, so that a count exactly at the tail is inside.
        for index, tail in enumerate((log_tail.flatten().exp() * (1 - 1e-5)).tolist()):
            column = by_target._with_tensors(field[..., index] for field in by_target.tensors())
            if tail := min(tail, 0.5):
                bounds.append(torch.stack([column.quantile(tail), column.quantile(1 - tail)]))
            else:
                bounds.append(torch.stack([column.mean - math.inf, column.mean + math.inf]))
        return self._at_least_zero(torch.stack(bounds, -1).reshape(2, *self.means.shape[1:]))

    @staticmethod
    def _parameters_of(distribution: Any) -> tuple[Tensor, ...]:
        """One draw's fields."""
        raise NotImplementedError

    # These take the fields of a few draws, after the point if there is one.
    _component_cdf: ClassVar[Callable[..., Tensor]]
    _component_log_density: ClassVar[Callable[..., Tensor]]
    _component_sample: ClassVar[Callable[..., Tensor]]
    _component_variance: ClassVar[Callable[..., Tensor]]

    def _checked(self, target: Tensor, check: Callable[[Tensor], None]) -> Tensor:
        target = as_target(target, self.means)
        if can_read(target):
            check(target)
        return matched_target(target, self.means.shape[1:]).to(self.means.device)

    def _cdf(self, point: Tensor) -> Tensor:
        parts = (self._component_cdf(point, *fields).sum(0) for fields in self._draw_chunks())
        return functools.reduce(torch.add, parts) / len(self.means)

    def _log_density(self, point: Tensor) -> Tensor:
        chunks = self._draw_chunks()
        parts = (self._component_log_density(point, *fields).logsumexp(0) for fields in chunks)
        return functools.reduce(torch.logaddexp, parts) - math.log(len(self.means))

    def _draw_chunks(self) -> Iterator[tuple[Tensor, ...]]:
        """Slices for running sums, whose temporaries do not grow with the number of draws."""
        size = len(self.means)
        if not torch.compiler.is_compiling():
            size = max(1, _VALUES_AT_ONCE // max(self.means[0].numel(), 1))
        fields = (field.expand_as(self.means) for field in self.tensors())
        return zip(*(field.split(size) for field in fields), strict=True)


@dataclasses.dataclass(frozen=True)
class DistributionPrediction(MixturePrediction):
    """An equal mixture of any `torch.distributions` objects, one for each draw.

    It has `RegressionPrediction`'s properties and methods, as far as the distribution has its own.

    Args:
        outputs: the model's, of shape (draws, examples, ...).
        likelihood: what turns one draw's output into its distribution.
    """

    outputs: Tensor
    likelihood: Callable[[Tensor], Distribution]

    @property
    def means(self) -> Tensor:  # type: ignore[override]
        """Each draw's mean."""
        return self._per_draw(lambda draw: draw.mean)

    @property
    def aleatoric(self) -> Tensor:
        """The draws' average variance."""
        return self._per_draw(lambda draw: draw.variance).mean(0)

    def log_prob(self, target: Tensor) -> Tensor:
        """The log density of each target, in the distribution's batch shape."""
        target = self._matched(target)
        log_probs = self._per_draw(lambda draw: draw.log_prob(target))
        return log_probs.logsumexp(0) - math.log(len(self.outputs))

    def cdf(self, target: Tensor) -> Tensor:
        """The probability of a value up to each target value."""
        target = self._matched(target)
        return self._per_draw(lambda draw: draw.cdf(target)).mean(0)

    def sample(self, count: int = 1) -> Tensor:
        """Targets of shape (count, examples, ...). The draws take turns."""
        require_count("count", count)
        samples = self._per_draw(lambda draw: draw.sample((math.ceil(count / len(self.outputs)),)))
        return samples.transpose(0, 1).flatten(0, 1)[:count]

    @torch.no_grad()
    def quantile(self, level: float) -> Tensor:
        """Exact if the distribution has `cdf` and `icdf`, and else from 10,000 seeded samples."""
        require_fraction("level", level)
        try:
            quantiles = self._per_draw(lambda draw: draw.icdf(self.outputs.new_tensor(level)))
            return bisect(lambda x: self._extended_cdf(x) < level, *quantiles.aminmax(dim=0))
        except NotImplementedError:
            return torch.cat(list(self._sampled_quantiles(level)))

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.outputs,)

    def _with_tensors(self, tensors: Iterable[Tensor]) -> DistributionPrediction:
        (outputs,) = tensors
        return dataclasses.replace(self, outputs=outputs)

    def _require_same_family(self, other: DistributionPrediction) -> DistributionPrediction:
        """The result keeps one likelihood, which would misread the outputs of another."""
        super()._require_same_family(other)
        first, second = (getattr(p.likelihood, "function", p.likelihood) for p in (self, other))
        if first != second:
            raise InputError(
                "these predictions have different likelihoods, so they cannot be merged; predict "
                "both with the same likelihood object or function"
            )
        return other

    def _per_draw(self, read: Callable[[Distribution], Tensor]) -> Tensor:
        with torch.set_grad_enabled(self.outputs.requires_grad), cpu_fallback(self.outputs.device):
            return torch.stack([read(self.likelihood(output)) for output in self.outputs])

    def _matched(self, target: Tensor) -> Tensor:
        first, target = self.likelihood(self.outputs[0]), as_target(target, self.outputs)
        return matched_target(target, first.batch_shape + first.event_shape).to(self.outputs.device)

    def _extended_cdf(self, point: Tensor) -> Tensor:
        """`cdf`, at points that may lie outside one draw's support, as with a `Uniform`."""

        def cdf(draw: Any) -> Tensor:
            median = draw.icdf(point.new_tensor(0.5))
            is_inside = draw.support.check(point)
            return draw.cdf(point.where(is_inside, median)).where(is_inside, point > median)

        return self._per_draw(cdf).mean(0)

    def _sampled_quantiles(self, level: float) -> Iterator[Tensor]:
        count = math.ceil(_QUANTILE_SAMPLES / len(self.outputs)) * len(self.outputs)
        if min(level, 1 - level) * count < 5:
            raise InputError(
                f"this distribution has no icdf, and {count:,} samples cannot give its {level:g} "
                "quantile; take it from prediction.sample(count)"
            )
        rows = max(1, _SAMPLES_AT_ONCE // (count * self.outputs[0, 0].numel()))
        for index, outputs in enumerate(self.outputs.split(rows, 1)):
            with seeded_generators(index, outputs.device):
                samples = self._with_tensors([outputs]).sample(count)
            with cpu_fallback(samples.device):
                quantiles = samples.kthvalue(math.ceil(level * count), 0).values
            yield quantiles
