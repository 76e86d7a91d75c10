"""`fit`: from a plain model and data to a calibrated `Predictor`, in one call."""

import logging
import math
import sys
import warnings
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from bayesnn import environment as env
from bayesnn.convert.model import copy_of, require_convertible
from bayesnn.convert.standardize import standardize_inputs
from bayesnn.convert.trained import matrices, trained_matrices
from bayesnn.errors import ConvergenceWarning, InputError
from bayesnn.likelihoods import Likelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.implied import implied_likelihood
from bayesnn.likelihoods.pairing import last_likelihood
from bayesnn.posteriors import named_posteriors
from bayesnn.predicting.batches import Batches, Data, value_per_example
from bayesnn.predicting.calibrate import calibrate_
from bayesnn.predicting.input_form import InputForm
from bayesnn.predicting.predictor import Predictor
from bayesnn.predicting.sample import Preview
from bayesnn.predicting.targets import TargetTransform
from bayesnn.sampling.calls import device_of, dtype_of
from bayesnn.training import fit_scales, recipe
from bayesnn.training.convergence import why_unconverged
from bayesnn.training.fit_checks import Attempt, attempt
from bayesnn.training.fit_data import hold_out, with_targets, without_sampling_weights
from bayesnn.training.options import TrainerOptions

log = logging.getLogger(__name__)

_FEW_ROWS = 30  # With fewer, a noise is uncertain by over 13%.


def fit(
    model: nn.Module,
    data: Data,
    likelihood: LikelihoodLike | None = None,
    *,
    val_data: Data | None = None,
    **trainer_options: Any,
) -> Predictor:
    """Make a model Bayesian, train it and calibrate it, with nothing to tune.

    The priors, the learning rates and the number of epochs follow the model and the data. Weights
    that were trained before get a prior around their values, and a low rate. Raw inputs and a
    regression's targets are standardised. The posterior is tempered, unless you pass `beta=1`.
    If the network overfits, it is trained once more with a higher `beta`, unless you pass one.
    Print the result to see what was chosen.

    Args:
        model: any module. It is copied, and never changed. A Bayesian one keeps its posteriors
            and its priors.
        data: an (x, y) pair of tensors or arrays, a dict of them, a `Dataset` or a loader.
        likelihood: by default the one that the targets and the output imply: for class labels,
            yes or no, or numbers. It is copied too. A noise that it is given is in your units.
        val_data: examples to calibrate on, in the same form. By default 10 to 20% of `data`, and
            at most 5,000 examples, are held out at random. Give your own if rows come in groups
            or in time order, or if the model was trained on `data`.
        **trainer_options: any of `Trainer`'s, such as `epochs`, `lr`, `beta`, `seed` or `device`,
            or the `resume` and `num_data` of its `fit`. `lr` is the rate of a typical weight, and
            the other weights' rates move with it.

    Returns:
        A `Predictor` that takes the same inputs as the model, and predicts in the targets' units.
        It is on the model's device, unless you name another.

    Example:
        predictor = fit(model, (x, y))
        prediction = predictor(new_x)
    """
    if isinstance(model, Predictor):
        raise InputError("fit takes a network, and not a Predictor; give your own model")
    require_convertible(model, "fit")
    given = _given_options(trainer_options)
    if form := InputForm.of(data, model):
        val_data = form.prepared_data(val_data, model)
    device = env.pick_device(given.device)
    env.start_on(device)
    seed = int(torch.randint(2**62, (), device="cpu")) if given.seed is None else given.seed
    seed = env.from_first_rank(seed)
    with torch.inference_mode(False), torch.enable_grad(), env.seeded(seed, device):
        if likelihood is None and any(named_posteriors(model)):
            likelihood = last_likelihood(model)  # A copy would not know it.
        given_data, data = data, without_sampling_weights(data)
        job = _Fit(copy_of(model).to(device), data, likelihood, given)
        if data is not given_data:
            job.notes.append("It took each row once an epoch, and not by the sampler's weights.")
        if likelihood is None:
            job.refuse_outlying_targets(data, val_data)
        if val_data is None:
            data, val_data = job.hold_out(data)
        job.adapt_to_scales(data, val_data)
        job.train(data, val_data, trainer_options | {"seed": seed})
    predictor = Predictor.of(job.model, job.likelihood)
    predictor.target, predictor.input_form, predictor.training_notes = job.target, form, job.notes
    for note in job.notes:
        log.info(note)
    calibrate_(predictor, val_data, data)
    if given.progress and env.rank() == 0:
        tqdm.write("\n".join(predictor.notes), sys.stderr)
    return predictor if "device" in trainer_options else predictor.to(device_of(model))


def _given_options(options: dict[str, Any]) -> TrainerOptions:
    """Those that are needed before there is a `Trainer`, which checks the rest."""
    names = options.keys() & TrainerOptions.model_fields.keys() - {"optimizer"}
    values = {name: options[name] for name in names}
    if isinstance(values.get("device"), torch.device):
        values["device"] = str(values["device"])
    return TrainerOptions.parse(values)


class _Fit:
    """The steps before calibration, on a model that they may change. Each notes what it chose."""

    def __init__(
        self, model: nn.Module, data: Data, likelihood: LikelihoodLike | None, given: TrainerOptions
    ) -> None:
        self.model, self.given = model, given
        self.notes: list[str] = []
        self.target: TargetTransform | None = None
        self.preview = Preview.of(model, data)
        fit_scales.refuse_gaps(model, self.preview.batches)
        if likelihood is None:
            inputs, targets = self.preview.batches[0][0], self.preview.targets
            likelihood = implied_likelihood(model, inputs, targets)
            self.notes.append(f"The targets and the output imply a {type(likelihood).__name__}.")
        self.likelihood: Likelihood = copy_of(as_likelihood(likelihood)).to(device_of(model))
        if name := value_per_example(model, self.likelihood, self._batches(data)):
            raise InputError(
                f"the likelihood's {name} has a value for each training example, so it cannot "
                "predict others; give one value for each output, or use Trainer"
            )
        self.has_skill = fit_scales.has_skill(model, self.likelihood, self.preview)
        self.trained: set[Tensor] = trained_matrices(model, self.has_skill)

    def _batches(self, data: Data, batch_size: int = 64) -> Batches:
        options: Any = {"dtype": dtype_of(self.model), "shuffle": True, "takes_weights": True}
        return Batches(data, batch_size, torch.device("cpu"), **options)

    def refuse_outlying_targets(self, data: Data, val_data: Data | None) -> None:
        """All of those in memory are checked, and a sample of others."""
        if not fit_scales.is_scalable(self.likelihood):
            return
        pair = self._batches(data).tensors
        fit_scales.refuse_outlying_targets(pair[1] if pair else self.preview.targets)
        if val_data is not None:
            pair = self._batches(val_data).tensors
            targets = pair[1] if pair else Preview.of(self.model, val_data).targets
            fit_scales.refuse_outlying_targets(targets)

    def hold_out(self, data: Data) -> tuple[Data, Data]:
        # A language model has skill on any text, so that shows nothing.
        if self.has_skill and self.trained and not getattr(self.likelihood, "next_token", False):
            raise InputError(
                "the model predicts these rows well already, and if it was trained on them, they "
                "would make it far too sure of itself; pass val_data= with rows that it has not "
                "seen, or give an untrained model"
            )
        # Without a seed the rows are always the same, so that `resume` finds them again.
        seed, has_classes = self.given.seed or 0, self.likelihood.takes_logits
        train, val = hold_out(self.model, self._batches(data), has_classes, seed)
        count = self._batches(val).num_examples or 0
        self.notes.append(f"{count:,} examples were held out at random.")
        if count < _FEW_ROWS:
            self.notes.append(
                "So few calibrate only roughly. fit_posterior needs none, and suits so little data."
            )
        return train, val

    def adapt_to_scales(self, data: Data, val_data: Data) -> None:
        model, likelihood, preview = self.model, self.likelihood, self.preview
        for name, features in fit_scales.raw_inputs(model, preview.batches).items():
            layer = model.get_submodule(name)
            if self.trained.isdisjoint(layer.parameters()):  # Or else it is used to them.
                standardize_inputs(layer, features)
                self.notes.append(f"Layer {name or '0'!r} standardises its raw inputs.")
        if fit_scales.is_scalable(likelihood):
            self.target = fit_scales.target_transform(model, likelihood, preview)
            fit_scales.rescale_noise(likelihood, self.target, preview.targets)
        if self.target and (pair := self._batches(data).tensors):  # A sample would not show it.
            flags = fit_scales.never_negative(pair[1], Preview.of(model, val_data).targets)
            self.target = self.target._replace(is_never_negative=flags)

    def train(self, data: Data, val_data: Data, options: dict[str, Any]) -> None:
        """Train with the defaults. If that overfits, try a higher beta, and keep the better."""
        resume = options.pop("resume", False)
        num_data = options.pop("num_data", None) or self._batches(data).num_examples
        if num_data is None:
            raise InputError("the data has no length; pass fit(..., num_data=...)")
        if not any(named_posteriors(self.model)):
            recipe.convert(self.model, self.trained, num_data)
            self._note_kept_weights()
        if self.target is not None:
            data, val_data = (
                with_targets(self._batches(each), self.target.encode) for each in (data, val_data)
            )
        may_retry = "beta" not in options and not recipe.is_pretrained(self.model, self.trained)
        options = self._with_defaults(options, data, num_data)
        spare = copy_of(nn.ModuleList([self.model, self.likelihood])) if may_retry else None

        best = attempt(self.model, self.likelihood, data, val_data, num_data, resume, options)
        if spare is not None and best.has_overfitted:
            options = options | {"beta": recipe.strong_beta(spare[0], num_data)}
            if options.get("out") is not None:
                options["out"] = Path(options["out"]) / "stronger"
            second = attempt(
                spare[0], cast(Likelihood, spare[1]), data, val_data, num_data, resume, options
            )
            best = min(best, second, key=lambda result: result.kept.nll)
            self.notes.append(
                "It overfitted, so it was trained again with a higher beta. "
                f"Validation rows chose the {'second' if best is second else 'first'} fit."
            )
        self.model, self.likelihood = best.trainer.model, best.trainer.likelihood
        self._note_training(best, num_data)
        if fit_scales.is_scalable(self.likelihood) and fit_scales.is_worse_than_constant(
            self.model, self.likelihood, self.preview, self.target
        ):
            self._warn("it predicts far worse than the targets' mean; standardise the inputs", 4)

    def _with_defaults(self, given: dict[str, Any], data: Data, num_data: int) -> dict[str, Any]:
        given = {"batch_size": recipe.batch_size(num_data)} | given
        batches = self._batches(data, given["batch_size"])
        ranks = env.world_size() if batches.loader is None else 1
        steps = math.ceil(batches.count(num_data) / self.given.accumulate / ranks)
        has_classes = self.likelihood.takes_logits
        return recipe.trainer_options(
            self.model,
            self.trained,
            max(steps, 1),
            given,
            num_data=num_data,
            has_classes=has_classes,
        )

    def _note_kept_weights(self) -> None:
        tensors = [weights for _, weights in matrices(self.model) if weights.requires_grad]
        if count := len(self.trained.intersection(tensors)):
            self.notes.append(
                f"{count} of its {len(tensors)} weight tensors had been trained before, so their "
                "priors are centred on those weights, and their rates are low."
            )

    def _note_training(self, result: Attempt, num_data: int) -> None:
        options, epochs = result.trainer.options, len(result.history)
        lr = f" and lr={options.lr:g}" if "lr" in options.model_fields_set else ""
        self.notes.append(f"It trained on {num_data:,} examples, with epochs={epochs}{lr}.")
        if (kept := result.kept.epoch) < epochs:
            self.notes.append(f"It kept epoch {kept}, which predicted validation rows better.")
        if (beta := result.history[kept - 1]["beta"]) != 1:
            self.notes.append(f"The posterior is tempered: the KL had a weight of beta={beta:.2g}.")
        if not result.has_overfitted and (problem := why_unconverged(result.history, options)):
            self._warn(problem, 5)

    def _warn(self, problem: str, stacklevel: int) -> None:
        self.notes.append(f"{problem[0].upper()}{problem[1:]}.")
        warnings.warn(problem, ConvergenceWarning, stacklevel=stacklevel)
