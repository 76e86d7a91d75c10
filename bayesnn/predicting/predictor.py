"""`Predictor`: a fitted model, with all that turns its outputs into the user's answer."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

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
from bayesnn.predicting.bulk import output_blocks
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.cutting import BatchSize
from bayesnn.predicting.held import HeldDraws
from bayesnn.predicting.input_form import InputForm
from bayesnn.predicting.known_groups import KnownGroups
from bayesnn.predicting.novelty import UnusualPhotos
from bayesnn.predicting.targets import TargetTransform
from bayesnn.predicting.width import warn_if_never_fitted
from bayesnn.sampling.calls import (
    Arguments,
    Inputs,
    as_inputs,
    device_of,
    has_tensors,
    logits_of,
    tensors_in,
    to_device,
)
from bayesnn.sampling.draws import draw_weights, samples_each, turns_of
from bayesnn.sampling.evaluating import lock_of, seeded_generators

if TYPE_CHECKING:
    from bayesnn.evaluation.conformal import Conformal

# What a predictor learns from data beside its weights. These stay on the CPU and keep their types
# when it is moved or cast, so they are no buffers, but its state dict holds them.
_LEARNT = "calibration", "target", "known_groups", "unusual", "conformal"


class Ensemble(nn.ModuleList):
    """Plain networks. Its output stacks theirs along a new first dimension."""

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([logits_of(network(inputs)) for network in self])


class Member(NamedTuple):
    """A network and its likelihood."""

    model: nn.Module
    likelihood: Likelihood


class Predictor(nn.Module):
    """A snapshot of a fitted model: the same input gives the same prediction.

    Call it as you would the model. It holds `num_samples` copies of the Bayesian weights, as
    buffers, so it can be saved, moved and exported like any module. A run's predictor, from `load`,
    saves that memory, and draws from a fixed seed in each call.

    Args:
        model: a Bayesian model, which is copied; or a `Predictor`, to be copied with new draws.
        likelihood: categorical by default, unless the model was trained with another.
        num_samples: draws of the weights.

    Attributes:
        model: the network, or a `Mixture` or an ensemble of them. Its outputs are not calibrated,
            and are on the scale that it learnt.
        likelihood: a `Likelihood`, or a `ModuleList` with one for each network.
        input_form: in a run's predictor, what encodes a data frame and refuses raw inputs.
        calibration: the temperature or the noise that held-out rows chose.
        target: the way back to a regression's own units.
        known: the predictor for rows of groups that training saw, if they have their own.
        known_groups: the filter that tells which rows go to `known`.
        conformal: the scores of held-out rows, for `conformal_bounds`.
        unusual: what the features of the training photos are like.
    """

    model: nn.Module
    likelihood: Likelihood | nn.ModuleList
    input_form: InputForm | None
    calibration: Calibration
    target: TargetTransform | None
    known: "Predictor | None"
    known_groups: KnownGroups | None
    conformal: "Conformal | None"
    unusual: UnusualPhotos | None

    def __init__(
        self, model: nn.Module, likelihood: LikelihoodLike | None = None, *, num_samples: int = 32
    ) -> None:
        require_samples(num_samples)
        if isinstance(model, Predictor):
            refuse_second_likelihood(likelihood)
            vars(self).update(vars(copy_of(model)))
        else:
            warn_if_never_fitted(model, stacklevel=3)
            require_posteriors(model)
            both: Any = nn.ModuleList([model, resolve_likelihood(model, likelihood)])
            self._take_over(*copy_of(both))
        self.hold_draws(num_samples)

    @classmethod
    def of(cls, model: nn.Module, likelihood: Likelihood | nn.ModuleList) -> "Predictor":
        """Wrap a fitted model, Bayesian or not. It is not copied, frozen or drawn from."""
        predictor = cls.__new__(cls)
        predictor._take_over(model, likelihood)
        return predictor

    def _take_over(self, model: nn.Module, likelihood: Likelihood | nn.ModuleList) -> None:
        super().__init__()
        self.model, self.likelihood, self.num_samples = model, likelihood, 32
        self.input_form, self.calibration = None, Calibration()
        self.target = self.known = self.known_groups = self.conformal = self.unusual = None
        # Whether two passes differ. A run sets this for MC dropout, which has no posteriors.
        self.is_stochastic = any(named_posteriors(model))
        self._held: list[HeldDraws] = []  # For each member.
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
    def holds_draws(self) -> bool:
        """Whether its draws are buffers, as exporting needs."""
        return bool(self._held)

    def hold_draws(self, num_samples: int) -> None:
        """Make the draws that every call will use, and freeze the weights that they came from."""
        if self.is_stochastic and not any(named_posteriors(self.model)):
            raise InputError("MC dropout has no draws to fix; use a model of another method")
        self.requires_grad_(False)
        self.num_samples = num_samples
        count = samples_each(self.passes(num_samples), len(turns_of(self.members[0].model)))
        for index, (_, posterior) in enumerate(named_posteriors(self.model)):
            self.register_buffer(f"draws_{index}", draw_weights(posterior, count))
        self._held = HeldDraws.of_each(self.model, self.members)
        if self.known is not None:
            self.known.hold_draws(num_samples)

    def passes(self, num_samples: int) -> int:
        """How often each member runs, for a prediction from `num_samples` draws."""
        require_samples(num_samples)
        return samples_each(num_samples, len(self.members)) if self.is_stochastic else 1

    def train(self, mode: bool = True) -> "Predictor":
        """Stay in eval mode, because dropout would make the predictions vary."""
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        """The prediction for the model's own arguments, with a row per example."""
        self.require_ready()
        is_alone, is_compiling = len(args) == 1 and not kwargs, torch.compiler.is_compiling()
        if self.input_form is not None and not is_compiling:
            args = tuple(map(self._prepared, args))
            kwargs = {name: self._prepared(value) for name, value in kwargs.items()}
        inputs = Arguments(args, kwargs)
        if not self.holds_draws:
            if is_compiling:
                raise InputError("this predictor holds no draws; export Predictor(predictor)")
            with lock_of(self.model), seeded_generators(0, device_of(self.model)):
                return self.predict(args[0] if is_alone else inputs, self.num_samples)
        if is_alone and isinstance(args[0], Mapping):
            inputs = Arguments((), dict(args[0]))
        if not is_compiling and not has_tensors(inputs):  # Only arrays are moved to the device.
            inputs = to_device(as_inputs(self.model, inputs), device_of(self.model))
        parts = (held.predict(inputs, self, self.calibration.on_logits) for held in self._held)
        prediction = self._finished(parts)
        if self.known is None:
            return prediction
        return self._by_group(tensors_in(inputs)[0], self.known(*args, **kwargs), prediction)

    def predict(
        self,
        inputs: Inputs,
        num_samples: int = 32,
        *,
        batch_size: BatchSize = "auto",
        has_targets: bool | None = None,
    ) -> Prediction:
        """The prediction under fresh draws, for any number of inputs, as `bayesnn.predict` is."""
        self.require_ready()
        inputs = self._prepared(inputs)
        if isinstance(inputs, Iterator) and len(self.members) > 1:  # Each member reads them.
            inputs = DataLoader(list(inputs), batch_size=None)  # type: ignore[arg-type]
        if self.known is not None:  # `is_known` needs the table's rows as one tensor.
            batches = InputBatches(self.model, inputs, batch_size, has_targets)
            inputs = torch.cat([tensors_in(batch)[0] for batch in batches])
        options = self.passes(num_samples), batch_size, has_targets

        def of_member(model: nn.Module, likelihood: Likelihood) -> Prediction:
            def combine(outputs: Iterable[Tensor]) -> Prediction:
                return likelihood.combine(self.calibration.on_logits(outputs))

            return Prediction.cat(
                output_blocks(model, inputs, likelihood, *options, combine=combine)
            )

        prediction = self._finished(of_member(*member) for member in self.members)
        if self.known is None:
            return prediction
        of_known = self.known.predict(inputs, num_samples, batch_size=batch_size)
        return self._by_group(inputs, of_known, prediction)

    def _prepared(self, inputs: Inputs) -> Inputs:
        return inputs if self.input_form is None else self.input_form.prepared(inputs, self.model)

    def _by_group(self, inputs: Tensor, of_known: Prediction, of_new: Prediction) -> Prediction:
        return of_known.where(self.is_known(inputs).to(of_new.tensors()[0].device), of_new)

    def _finished(self, parts: Iterable[Prediction]) -> Prediction:
        """The members' predictions as one, in the user's units and with the calibrated noise."""
        prediction = Prediction.pool(parts) if len(self.members) > 1 else next(iter(parts))
        if not isinstance(prediction, NumericPrediction):
            return prediction
        if self.target is not None:
            prediction = self.target.decode(prediction)
        return self.calibration.on_noise(prediction, len(self.members))

    def outputs(self, inputs: Tensor, num_samples: int) -> Tensor:
        """The networks' raw outputs under fresh draws: (draws, examples, ...), on the CPU."""

        def stacked(chunks: Iterable[Tensor]) -> Tensor:
            return torch.cat([chunk.cpu() for chunk in chunks])

        count = self.passes(num_samples)
        each = (output_blocks(m, inputs, lik, count, combine=stacked) for m, lik in self.members)
        return torch.cat([torch.cat(blocks, 1) for blocks in each])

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
        for name in _LEARNT:
            for key, value in _state_of(getattr(self, name)).items():
                dtype = None if isinstance(value, Tensor | bool) else torch.float64
                tensor = torch.as_tensor(value, dtype=dtype, device="cpu")
                destination[f"{prefix}{name}.{key}"] = tensor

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
        for name in _LEARNT:
            start = f"{prefix}{name}."
            keys = [key for key in state_dict if key.startswith(start)]
            if state := {key.removeprefix(start): state_dict.pop(key).cpu() for key in keys}:
                setattr(self, name, _from_state(name, state))
            elif _state_of(getattr(self, name)):  # It would not suit the new weights.
                missing_keys.append(prefix + name)
        self._fault = None
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *errors
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "calibration" not in state:
            from bayesnn.saving.legacy.runs import upgrade_predictor

            upgrade_predictor(self)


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


def _state_of(part: Any) -> dict[str, Any]:
    """One of `_LEARNT`, by field. An uncalibrated predictor stores only its weights and draws."""
    if part is None or (isinstance(part, Calibration) and part == Calibration()):
        return {}
    return part._asdict() if hasattr(part, "_asdict") else part.state()


def _from_state(name: str, state: dict[str, Tensor]) -> object:
    if name == "conformal":
        from bayesnn.evaluation.conformal import Conformal  # It needs NumPy.

        return Conformal.from_state(state)
    if name in ("calibration", "target"):
        values: dict[str, Any] = {key: tensor.tolist() for key, tensor in state.items()}
        return (Calibration if name == "calibration" else TargetTransform)(**values)
    return (KnownGroups if name == "known_groups" else UnusualPhotos)(**state)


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
