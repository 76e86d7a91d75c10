"""`Predictor`: a fitted model, with all that turns its outputs into the user's answer."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError, require_samples
from bayesnn.likelihoods import (
    ClassPrediction,
    Likelihood,
    LikelihoodLike,
    NumericPrediction,
    Prediction,
)
from bayesnn.likelihoods.pairing import resolve_likelihood
from bayesnn.posteriors import Mixture, named_posteriors, require_posteriors
from bayesnn.predicting.batches import InputBatches
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.cutting import DEFAULT_BATCH_SIZE, BatchSize
from bayesnn.predicting.input_form import InputForm
from bayesnn.predicting.known_groups import KnownGroups
from bayesnn.predicting.learnt import load_parts, saved_parts
from bayesnn.predicting.moments import NUM_SAMPLES
from bayesnn.predicting.novelty import THRESHOLD, Novelty, widened_logits
from bayesnn.predicting.novelty.widening import widening_factors
from bayesnn.predicting.passes import Member, Outputs, Passes
from bayesnn.predicting.runner import PredictionMethod, Runner, require_method
from bayesnn.predicting.targets import TargetTransform
from bayesnn.predicting.width import warn_if_never_fitted
from bayesnn.sampling.calls import (
    Arguments,
    Inputs,
    as_inputs,
    common_length,
    device_of,
    logits_of,
    tensors_in,
    to_device,
)
from bayesnn.sampling.draws import draw_weights, samples_each, turns_of

if TYPE_CHECKING:
    from bayesnn.evaluation.conformal import Conformal


class Ensemble(nn.ModuleList):
    """Plain networks. Its output stacks theirs along a new first dimension."""

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([logits_of(network(inputs)) for network in self])


class Predictor(nn.Module):
    """A snapshot of a fitted model: the same input gives the same prediction.

    Call it as you would the model. It can be saved, moved and exported like any module. With draws,
    it holds `num_samples` copies of the Bayesian weights as buffers. A run's predictor, or a very
    large one from `calibrate`, saves that memory, and draws from a fixed seed in each call.

    Args:
        model: a Bayesian model, which is copied; or a `Predictor`, to be copied with new draws.
        likelihood: categorical by default, unless the model was trained with another.
        num_samples: draws of the weights; 32 by default.
        method: "draws", or "moments" for one pass. By default a `Predictor` keeps its own, unless
            `num_samples` is given.

    Attributes:
        model: the network, or a `Mixture` or an ensemble of them. Its outputs are not calibrated,
            and are on the scale that it learnt.
        likelihood: a `Likelihood`, or a `ModuleList` with one for each network.
        method: how it predicts.
        variance_scale: a factor on the outputs' variance by moments, which draws chose.
        training_notes, calibration_notes: sentences on how it was made; see `notes`.
        novelty: what familiar inputs look like, if it has learnt that.
        widens: whether a prediction gets wider with its novelty.
        input_form: what orders or encodes a data frame's columns, and refuses a run's raw inputs.
        calibration: the temperature or the noise that held-out rows chose.
        target: the way back to a regression's own units.
        known: the predictor for rows of groups that training saw, if they have their own.
        known_groups: the filter that tells which rows go to `known`.
        conformal: the scores of held-out rows, for `conformal_bounds`.
    """

    model: nn.Module
    likelihood: Likelihood | nn.ModuleList
    method: PredictionMethod
    training_notes: list[str]
    calibration_notes: list[str]
    novelty: Novelty | None
    novelty_method: PredictionMethod
    input_form: InputForm | None
    calibration: Calibration
    target: TargetTransform | None
    known: "Predictor | None"
    known_groups: KnownGroups | None
    conformal: "Conformal | None"

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike | None = None,
        *,
        num_samples: int | None = None,
        method: PredictionMethod | None = None,
    ) -> None:
        require_method(method, num_samples)
        if isinstance(model, Predictor):
            refuse_second_likelihood(likelihood)
            vars(self).update(vars(copy_of(model)))
        else:
            warn_if_never_fitted(model, stacklevel=3)
            require_posteriors(model)
            both: Any = nn.ModuleList([model, resolve_likelihood(model, likelihood)])
            self._take_over(*copy_of(both))
        self.fix(num_samples, method)

    @classmethod
    def of(cls, model: nn.Module, likelihood: Likelihood | nn.ModuleList) -> "Predictor":
        """Wrap a fitted model, Bayesian or not. It is not copied, frozen or drawn from."""
        predictor = cls.__new__(cls)
        predictor._take_over(model, likelihood)
        return predictor

    def _take_over(self, model: nn.Module, likelihood: Likelihood | nn.ModuleList) -> None:
        super().__init__()
        self.model, self.likelihood, self.num_samples = model, likelihood, NUM_SAMPLES
        self.input_form, self.calibration = None, Calibration()
        self.target = self.known = self.known_groups = self.conformal = None
        # Whether two passes differ. A run sets this for MC dropout, which has no posteriors.
        self.is_stochastic = any(named_posteriors(model))
        self.method = self.novelty_method = "draws"
        self.variance_scale = 1.0
        self.training_notes, self.calibration_notes = [], []
        self.novelty, self.widens, self.holds_draws = None, False, False
        self._passes = Passes(model, self.members)
        # The error waits for the first call, as a state dict may yet set the noise.
        self._fault = next(filter(None, (m.likelihood.why_unset() for m in self.members)), None)
        self.eval()

    @property
    def members(self) -> list[Member]:
        """Each network that has a likelihood of its own, or else the whole model."""
        if isinstance(self.likelihood, nn.ModuleList):
            return [Member(*pair) for pair in zip(self.model, self.likelihood, strict=True)]  # type: ignore[call-overload]
        return [Member(self.model, self.likelihood)]

    @property
    def notes(self) -> list[str]:
        """Sentences on how it was made. Printing it shows them."""
        return self.training_notes + self.calibration_notes

    @property
    def is_fixed(self) -> bool:
        """Whether a call draws nothing, as exporting needs."""
        return self.holds_draws or self.method == "moments"

    def fix(self, num_samples: int | None = None, method: PredictionMethod | None = None) -> None:
        """Freeze the weights, and make any draws that every call will use."""
        self._require_posteriors_if_stochastic()
        if self.known is not None:
            self.known.fix(num_samples, method)
        method = self._method_for(method, num_samples)
        if method != self.method and (notes := self.calibration_notes):
            self.calibration_notes = [*notes, f"It has been set to predict by {method} since."]
        self.requires_grad_(False)
        self.method, self.num_samples = method, num_samples or self.num_samples
        self.drop_draws()
        if method == "draws":
            count = samples_each(
                self.passes(self.num_samples), len(turns_of(self.members[0].model))
            )
            for posterior, name in self._passes.buffer_names.items():
                self.register_buffer(name, draw_weights(posterior, count))
            self.holds_draws = True

    def drop_draws(self) -> None:
        for name, _ in list(self.named_buffers(recurse=False)):
            delattr(self, name)
        self.holds_draws = False

    def passes(self, num_samples: int) -> int:
        """How often each member runs, for a prediction from `num_samples` draws."""
        require_samples(num_samples)
        return samples_each(num_samples, len(self.members)) if self.is_stochastic else 1

    def num_components(self, num_samples: int, method: PredictionMethod) -> int:
        """How many draws or samples a prediction of numbers holds."""
        turns = len(turns_of(self.members[0].model))
        by_moments = self._passes.samples_by_moments if self.is_stochastic else 1
        by_draws = samples_each(self.passes(num_samples), turns)
        return len(self.members) * turns * (by_moments if method == "moments" else by_draws)

    def train(self, mode: bool = True) -> "Predictor":
        """Stay in eval mode, because dropout would make the predictions vary."""
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        """The prediction for the model's own arguments, with a row per example."""
        self.require_ready()
        is_alone, is_compiling = len(args) == 1 and not kwargs, torch.compiler.is_compiling()
        if self.input_form is not None and not is_compiling:
            if is_alone:  # It may be a dict or a tuple of the model's arguments.
                args = (self._prepared(args[0]),)
            else:
                args, kwargs = self._prepared(Arguments(args, kwargs))
        inputs = Arguments(args, kwargs)
        if is_compiling and not self.is_fixed:
            raise InputError("this predictor holds no draws; export Predictor(predictor)")
        given = args[0] if is_alone else inputs
        has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(given))
        if not is_compiling and not (self.is_fixed and (has_gradient or self._is_batch(given))):
            return self.predict(given)
        if isinstance(given, Mapping):
            inputs = Arguments((), dict(given))
        if not is_compiling:
            inputs = to_device(as_inputs(self.model, inputs), device_of(self.model))
        with nullcontext() if is_compiling or has_gradient else torch.no_grad():
            prediction = self.runner.of_batch(self._combined, self.method, inputs)
        if self.known is None:
            return prediction
        return self._by_group(tensors_in(inputs)[0], self.known(*args, **kwargs), prediction)

    def _is_batch(self, inputs: Inputs) -> bool:
        """Whether to run the inputs whole. Moments take several times a plain pass's memory."""
        if isinstance(inputs, Dataset | DataLoader):
            return False
        return self.method == "draws" or (common_length(inputs) or 0) <= DEFAULT_BATCH_SIZE

    def predict(
        self,
        inputs: Inputs,
        num_samples: int | None = None,
        *,
        method: PredictionMethod | None = None,
        seed: int | None = None,
        batch_size: BatchSize = "auto",
        has_targets: bool | None = None,
    ) -> Prediction:
        """The prediction for any number of inputs, with the arguments of `bayesnn.predict`.

        By default it is what a call gives. `num_samples` or `seed` asks for other draws.
        """
        self.require_ready()
        require_method(method, num_samples, seed)
        inputs = self._prepared(inputs)
        if isinstance(inputs, Iterator) and (len(self.members) > 1 or self.novelty is not None):
            inputs = DataLoader(list(inputs), batch_size=None)  # type: ignore[arg-type]
        if self.known is not None:  # `is_known` needs the table's rows as one tensor.
            batches = InputBatches(self.model, inputs, batch_size, has_targets)
            inputs = torch.cat([tensors_in(batch)[0] for batch in batches])
        chosen, given = (
            self._method_for(method, num_samples, seed),
            (inputs, batch_size, has_targets),
        )
        is_default = num_samples is None and seed is None
        if chosen == "moments":
            self._require_posteriors_if_stochastic()
        if chosen == "moments" or (self.holds_draws and is_default):
            prediction = Prediction.cat(self.runner.of_batches(self._combined, chosen, *given))
        else:
            draws = self.passes(num_samples or self.num_samples), 0 if is_default else seed
            parts, scores = self.runner.of_new_draws(self._of_member, *draws, *given)
            prediction = self._finished(map(Prediction.cat, parts), scores)
        if self.known is None:
            return prediction
        of_known = self.known.predict(
            inputs, num_samples, method=method, seed=seed, batch_size=batch_size
        )
        return self._by_group(inputs, of_known, prediction)

    def outputs(
        self,
        inputs: Inputs,
        num_samples: int | None = None,
        batch_size: BatchSize = "auto",
        *,
        keep: Callable[[Tensor], Tensor] = lambda chunk: chunk,
    ) -> Tensor:
        """What a temperature is fitted to: outputs of shape (draws, examples, ...), on the CPU.

        They come by its own method, and logits are widened. `num_samples` asks for fresh draws.
        `keep` picks some of each example's outputs from a chunk of draws, to save memory.
        """

        def stacked(chunks: Iterable[Tensor]) -> Tensor:
            return torch.cat([keep(chunk).cpu() for chunk in chunks])

        def wider(outputs: Tensor, scores: Tensor | None) -> Tensor:
            if scores is None or not self.widens or not self.members[0].likelihood.takes_logits:
                return outputs
            assert self.novelty is not None
            return next(widened_logits([outputs], scores, self.novelty.widens_from))

        def finish(parts: Outputs, scores: Tensor | None) -> Tensor:
            return wider(stacked(itertools.chain(*parts)), scores)

        inputs = self._prepared(inputs)
        if self.method == "moments" or (self.holds_draws and num_samples is None):
            return torch.cat(self.runner.of_batches(finish, self.method, inputs, batch_size), 1)
        draws = self.passes(num_samples or self.num_samples), 0 if num_samples is None else None
        parts, scores = self.runner.of_new_draws(
            lambda _, c: stacked(c), *draws, inputs, batch_size
        )
        return wider(torch.cat([torch.cat(blocks, 1) for blocks in parts]), scores)

    @property
    def runner(self) -> Runner:
        return Runner(self._passes, self, self.novelty, self.novelty_method, self.variance_scale)

    def _method_for(self, method: PredictionMethod | None, *of_draws: object) -> PredictionMethod:
        """An option that only draws have asks for them."""
        return method or (self.method if set(of_draws) <= {None} else "draws")

    def _require_posteriors_if_stochastic(self) -> None:
        if self.is_stochastic and not self._passes.buffer_names:
            raise InputError(
                "MC dropout has no draws to fix, and no moments; use a model of another method"
            )

    def _of_member(self, likelihood: Likelihood, outputs: Iterable[Tensor]) -> Prediction:
        return likelihood.combine(self.calibration.on_logits(outputs))

    def _combined(self, outputs: Outputs, scores: Tensor | None) -> Prediction:
        likelihoods = (member.likelihood for member in self.members)
        return self._finished(map(self._of_member, likelihoods, outputs), scores)

    def _prepared(self, inputs: Inputs) -> Inputs:
        return inputs if self.input_form is None else self.input_form.prepared(inputs, self.model)

    def _by_group(self, inputs: Tensor, of_known: Prediction, of_new: Prediction) -> Prediction:
        return of_known.where(self.is_known(inputs).to(of_new.tensors()[0].device), of_new)

    def _finished(self, parts: Iterable[Prediction], scores: Tensor | None) -> Prediction:
        """The members' predictions as one, in the user's units and with the calibrated noise."""
        prediction = Prediction.pool(parts) if len(self.members) > 1 else next(iter(parts))
        if isinstance(prediction, NumericPrediction):
            if self.target is not None:
                prediction = self.target.decode(prediction)
            prediction = self.calibration.on_numbers(prediction, len(self.members))
            if self.target is not None:
                prediction = self.target.bounded(prediction)
        if self.novelty is None or scores is None or not isinstance(prediction, Prediction):
            return prediction
        if not torch.compiler.is_compiling() and len(scores) == 1:
            prediction = _as_one_row(prediction)
        if self.widens:
            factors = widening_factors(scores, self.novelty.widens_from)
            if self.target is not None and isinstance(prediction, NumericPrediction):
                prediction = self.target.reverted(prediction, factors)
            prediction = prediction.widened(factors)
        return prediction.with_novelty(scores, scores > THRESHOLD)

    def extra_repr(self) -> str:
        return "\n".join([f"method={self.method!r}", *self.notes])

    def require_ready(self) -> None:
        if self._fault:
            raise InputError(self._fault)

    def is_known(self, inputs: Tensor) -> Tensor:
        """Whether each row is of a group that training saw, and that has a predictor of its own."""
        if self.known_groups is None:
            return torch.zeros(len(inputs), dtype=torch.bool, device="cpu")
        return self.known_groups(torch.as_tensor(self._prepared(inputs)).cpu())

    def for_new_groups(self, members: slice = slice(None)) -> "Predictor":
        """A view of these members that ignores `known`, as if every row were of a new group."""
        view = Predictor.of(*join_members(self.members[members]))
        view.calibration, view.target = self.calibration, self.target
        view.is_stochastic, view.input_form = self.is_stochastic, self.input_form
        view.method, view.num_samples, view.widens = self.method, self.num_samples, self.widens
        view.variance_scale = self.variance_scale
        if len(view.members) == len(self.members):  # Novelty reads every member's layers.
            view.novelty, view.novelty_method = self.novelty, self.novelty_method
        return view

    def conformal_bounds(self, inputs: Tensor, prediction: Prediction, level: float) -> Tensor:
        """For its prediction: sets as booleans, or the lower and upper bounds stacked last."""
        if self.conformal is None:
            raise InputError("this predictor has scored no held-out rows; use evaluation.Conformal")
        of_known = self.known.conformal if self.known is not None else None
        if of_known is None:
            return _bounds(self.conformal, prediction, level)
        is_known, parts = self.is_known(inputs), []
        if not is_known.all():
            of_new = self.conformal if self.conformal.supports(level) else None
            parts.append(_bounds(of_new, prediction.take(~is_known), level))
        if is_known.any():
            parts.append(_bounds(of_known, prediction.take(is_known), level))
        return torch.cat(parts)[is_known.argsort(stable=True).argsort()]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(saved_parts(self, prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *errors: list[str],
    ) -> None:
        if any(key.endswith("temperature.temperature") for key in state_dict):
            from bayesnn.saving.legacy.runs import upgrade_state_dict

            upgrade_state_dict(self, state_dict, prefix)
        missing_keys += load_parts(self, state_dict, prefix)
        self._fault = None
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *errors
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_passes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "calibration" not in state:
            from bayesnn.saving.legacy.runs import upgrade_predictor

            upgrade_predictor(self)
        self._passes = Passes(self.model, self.members)


def join_members(members: Sequence[Member]) -> tuple[nn.Module, Likelihood | nn.ModuleList]:
    """The model and the likelihood of a predictor with these members."""
    if len(members) == 1:
        return members[0]
    networks, likelihoods = zip(*members, strict=True)
    kind = Mixture if any(named_posteriors(networks[0])) else Ensemble
    return kind(networks), nn.ModuleList(likelihoods)


def refuse_second_likelihood(likelihood: LikelihoodLike | None) -> None:
    if likelihood is not None:
        raise InputError("a Predictor has its own likelihood; leave that out")


def _as_one_row(prediction: Prediction) -> Prediction:
    """With the examples' dimension, which a model's `squeeze()` drops from a batch of one."""
    dim, whole = prediction.example_dim, prediction.broadcast()
    if all(field.shape[dim : dim + 1] == (1,) for field in whole.tensors()):
        return prediction
    return whole.map(lambda field: field.unsqueeze(dim))


def _bounds(conformal: "Conformal | None", prediction: Any, level: float) -> Tensor:
    """With no scores, the interval is unbounded, and the set holds every class."""
    is_classes = isinstance(prediction, ClassPrediction)
    if conformal is not None:
        if is_classes:
            return conformal.sets(prediction, level)
        return torch.stack(conformal.interval(prediction, level), -1)
    warnings.warn(
        "too few groups were held out for this level, so rows of new groups get no bounds",
        stacklevel=3,
    )
    if is_classes:
        return torch.ones_like(prediction.probs, dtype=torch.bool)
    return prediction.mean[..., None] + prediction.mean.new_tensor([-math.inf, math.inf])
