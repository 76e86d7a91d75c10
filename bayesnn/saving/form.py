"""The stored form of a model: a description in plain values, and named tensors.

`save`, a run, `Trainer` and `save_pretrained` all store this form. The description says where the
posteriors are and what the likelihood is, so the plain model is enough to open it, and no stored
code runs. The tensors are named `model.*` and `likelihood.*`, as in a `Predictor`'s state dict.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError
from bayesnn.files import checksum, under
from bayesnn.likelihoods import Likelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.pairing import BUILT_IN, attach
from bayesnn.posteriors import named_posteriors
from bayesnn.predicting.input_form import InputForm
from bayesnn.predicting.novelty import Novelty
from bayesnn.predicting.predictor import Predictor
from bayesnn.sampling.calls import device_of
from bayesnn.sampling.evaluating import seeded_generators
from bayesnn.saving.blueprint import blueprint_of, built_from

Description = dict[str, Any]
# Before the tensors' names, in a file that holds other tensors too.
PREFIX = "objective."
# The checksum of each parameter that a file leaves out, by its name.
LeftOut = dict[str, str]
# The attributes of a predictor that are stored as they are.
_SETTINGS = (
    "num_samples",
    "is_stochastic",
    "method",
    "novelty_method",
    "variance_scale",
    "widens",
    "training_notes",
    "calibration_notes",
)


def stored_form(
    thing: nn.Module, likelihood: Likelihood | None = None, leave_out: Iterable[Tensor] = ()
) -> tuple[Description, dict[str, Tensor]]:
    """Of a `Predictor`, or of a model and its likelihood, less the parameters in `leave_out`."""
    if isinstance(thing, Predictor):
        thing.require_ready()
        return _predictor_description(thing), thing.state_dict()
    holder = holder_of(thing, likelihood)
    left_out = checksums_of(holder, leave_out)
    state = {name: tensor for name, tensor in holder.state_dict().items() if name not in left_out}
    return notes_on(thing, getattr(holder, "likelihood", None), left_out), state


def restored(
    description: Description,
    state: Mapping[str, Tensor],
    model: nn.Module,
    likelihood: LikelihoodLike | None,
    path: Path,
) -> nn.Module:
    """What was stored, built from a copy of `model`, which may be plain or Bayesian already.

    `likelihood` is needed if the stored one is not built in. `path` is for the errors.
    """
    if "predictor" in description:
        return restored_predictor(description, state, model, likelihood, path)
    with seeded_generators(0, None):  # Building draws numbers, which the caller should not notice.
        model = built_from(model, description.get("blueprint"))
    rebuilt = _likelihood(description.get("likelihood"), under("likelihood.", state), likelihood)
    if rebuilt is not None:
        attach(model, rebuilt.eval())
    holder = holder_of(model, rebuilt)
    state = {name: t for name, t in state.items() if name.partition(".")[0] in holder}
    load_into(holder, completed(holder, state, description.get("left_out", {}), path), path)
    if "frozen" in description:
        frozen = set(description["frozen"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in frozen)
    for _, posterior in named_posteriors(model):
        posterior.trained_with = posterior.trained_with or description.get("trained_with")
    return model.eval()


def restored_predictor(
    description: Description,
    state: Mapping[str, Tensor],
    model: nn.Module,
    likelihood: LikelihoodLike | None,
    path: Path,
) -> Predictor:
    """As `restored`. `model` may also be a predictor, whose networks and likelihood then serve."""
    with seeded_generators(0, None):
        predictor = _new_predictor(description, state, model, likelihood)
    load_into(predictor, state, path)
    return predictor


def notes_on(model: nn.Module, likelihood: nn.Module | None, left_out: LeftOut) -> Description:
    """The description of a model and its likelihood."""
    return {
        "blueprint": blueprint_of(model),
        "likelihood": None if likelihood is None else _likelihood_description(likelihood),
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "left_out": left_out,
    }


def holder_of(model: nn.Module, likelihood: Likelihood | None = None) -> nn.ModuleDict:
    """The module whose state dict has the stored names. The default likelihood is the model's."""
    likelihood = likelihood or vars(model).get("likelihood")
    holder = nn.ModuleDict({"model": model})
    if isinstance(likelihood, Likelihood):
        holder["likelihood"] = likelihood
    return holder


def checksums_of(holder: nn.Module, parameters: Iterable[Tensor]) -> LeftOut:
    """Under every name that they have in `holder`."""
    sums = {parameter: checksum(None, parameter.detach()) for parameter in parameters}
    named = holder.named_parameters(remove_duplicate=False)
    return {name: sums[parameter] for name, parameter in named if parameter in sums}


def plain_parameters(model: nn.Module) -> set[Tensor]:
    random = {p for _, posterior in named_posteriors(model) for p in posterior.parameters()}
    return {parameter for parameter in model.parameters() if parameter not in random}


def frozen_backbone(model: nn.Module) -> set[Tensor]:
    """The frozen parameters of pretrained models, which the user can load again by name."""
    marks = "save_pretrained", "pretrained_cfg"  # Of transformers and peft, and of timm.
    frozen: set[Tensor] = set()
    added: set[Tensor] = set()
    for module in model.modules():
        if any(hasattr(module, mark) for mark in marks):
            frozen.update(p for p in module.parameters() if not p.requires_grad)
            # An idle adapter is no part of the backbone, nor a new head that peft has set aside.
            parts = {"original_module", *getattr(module, "peft_config", ())}
            added.update(p for name, p in module.named_parameters() if parts & set(name.split(".")))
    return (frozen - added) & plain_parameters(model)


def completed(
    holder: nn.Module, state: Mapping[str, Tensor], left_out: LeftOut, path: Path
) -> dict[str, Tensor]:
    """`state`, with the parameters that it leaves out taken from `holder`, if they are the same."""
    parameters = dict(holder.named_parameters(remove_duplicate=False))
    sums = checksums_of(holder, {parameters[name] for name in left_out if name in parameters})
    for name, expected in left_out.items():
        if sums.get(name) != expected:
            raise InputError(
                f"{path} leaves out the frozen {name.removeprefix('model.')}, and this model's is "
                "another; give the same pretrained weights, in the same dtype, and the same seed "
                "for any new layer that is frozen"
            )
    return {name: parameters[name].detach() for name in left_out} | dict(state)


def load_into(holder: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    try:
        holder.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(
            f"{path} was saved from a different model; use the same one ({cause})"
        ) from None


def _predictor_description(predictor: Predictor) -> Description:
    known, form = predictor.known, predictor.input_form
    return notes_on(predictor.model, predictor.members[0].likelihood, {}) | {
        "frozen": [],  # All of it is.
        "predictor": {
            "holds_draws": predictor.holds_draws,
            **{name: getattr(predictor, name) for name in _SETTINGS},
            "novelty": None if predictor.novelty is None else predictor.novelty.description(),
            "has_likelihood_each": isinstance(predictor.likelihood, nn.ModuleList),
            "inputs": form and form._replace(encode=None)._asdict(),
            "known": None if known is None else _predictor_description(known),
        },
    }


def _new_predictor(
    description: Description,
    state: Mapping[str, Tensor],
    model: nn.Module,
    likelihood: LikelihoodLike | None,
) -> Predictor:
    """A predictor of the described form, ready for its state dict."""
    for_known = model, likelihood
    if isinstance(model, Predictor):
        for_known = model.known or model, likelihood
        likelihood = likelihood or model.members[0].likelihood
        model = model.model

    def likelihood_at(prefix: str) -> Likelihood:
        rebuilt = _likelihood(description["likelihood"], under(prefix, state), likelihood)
        if rebuilt is None:
            raise InputError(
                f"the predictor's likelihood is your own {description['likelihood']['name']}, "
                "whose code is not stored; pass it as likelihood="
            )
        return rebuilt

    settings, networks = description["predictor"], built_from(model, description["blueprint"])
    if settings["has_likelihood_each"]:
        each = (likelihood_at(f"likelihood.{i}.") for i, _ in enumerate(networks.children()))
        predictor = Predictor.of(networks, nn.ModuleList(each))
    else:
        predictor = Predictor.of(networks, likelihood_at("likelihood."))
    for name in _SETTINGS:
        setattr(predictor, name, settings[name])
    if settings["novelty"] is not None:
        predictor.novelty = Novelty.from_description(settings["novelty"]).to(device_of(networks))
    if form := settings["inputs"]:
        predictor.input_form = InputForm(**form | {"encode": None})
    if settings["holds_draws"]:
        predictor.fix()
    if settings["known"]:
        predictor.known = _new_predictor(settings["known"], under("known.", state), *for_known)
    return predictor


def _likelihood_description(likelihood: nn.Module) -> Description:
    kind = type(likelihood)
    settings = {k: v for k, v in vars(likelihood).items() if type(v) in (bool, int, float)}
    return {
        "name": kind.__name__,
        "is_built_in": kind.__module__.startswith("bayesnn."),
        "settings": settings,
        "parameters": [name for name, _ in likelihood.named_parameters()],
    }


def _likelihood(
    description: Description | None, state: Mapping[str, Tensor], given: LikelihoodLike | None
) -> Likelihood | None:
    """A copy of the one given, or else the stored one if it is built in."""
    if given is not None:
        return copy_of(as_likelihood(given))
    kinds = {kind.__name__: kind for kind in BUILT_IN}
    if not description or not description["is_built_in"] or description["name"] not in kinds:
        return None
    likelihood = kinds[description["name"]]()
    for name in description["settings"].keys() & vars(likelihood).keys():
        setattr(likelihood, name, description["settings"][name])
    for name, tensor in state.items():
        delattr(likelihood, name)
        if name in description["parameters"]:
            likelihood.register_parameter(name, nn.Parameter(tensor))
        else:
            likelihood.register_buffer(name, tensor)
    return likelihood
