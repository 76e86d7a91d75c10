"""The values of `method`: what each builds, how it is fitted and how it predicts."""

import logging
from typing import Any, Literal

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn.convert import bayesianize
from bayesnn.convert.correlated import Structure
from bayesnn.convert.selection import matching, slots
from bayesnn.elbo import ELBOLoss, NLLLoss, Objective
from bayesnn.errors import InputError, require_samples
from bayesnn.laplace.fit import fit_with_structure
from bayesnn.likelihoods import Likelihood
from bayesnn.limits import MAX_MEMBERS
from bayesnn.pipeline.options import ModelOptions
from bayesnn.posteriors import (
    CenteredPrior,
    GaussianPrior,
    LearnedPrior,
    Mixture,
    Prior,
    ScaleMixturePrior,
    named_posteriors,
    require_posteriors,
)
from bayesnn.predicting.batches import Data
from bayesnn.records import Names, option
from bayesnn.sampling.turns import samples_each

log = logging.getLogger(__name__)

INCLUDE_HELP = "layers that get a posterior, as names or a quoted '*'; by default the last"
CONVERSION_OPTIONS = "exclude prior prior_std prior_std2 prior_pi init_std estimator conv_estimator"
_DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


class Method:
    """One plain network, fitted by maximum likelihood. Each other method overrides a part."""

    objective: type[Objective] = NLLLoss
    # Whether it ends with posteriors, and so with an evidence.
    is_bayesian = False
    # Whether it trains them by the ELBO, and so has a beta, a prior to set and weights to prune.
    is_variational = False
    # The options that it reads and that some other method ignores.
    own_options = ""
    # Whether a prediction averages several passes through each network.
    is_stochastic = False

    def __init__(self, config: "MethodOptions") -> None:
        self.config = config

    @property
    def title(self) -> str:
        """Its name in a report."""
        return "plain network"

    @property
    def num_members(self) -> int:
        """How many networks are trained, each from its own seed."""
        return 1

    def on_hidden_features(self) -> dict[str, nn.Module]:
        """Named layers for a reference network to put before each dense layer but the input's."""
        return {}

    def convert(self, network: nn.Module) -> nn.Module:
        """The network to train, given the plain one."""
        return network

    def check(self, network: nn.Module, is_random: bool) -> None:
        """Refuse a converted network that would not be of this kind.

        `is_random` tells whether a pass in eval mode draws any number.
        """
        if not self.is_variational and any(named_posteriors(network)):
            raise InputError(
                f"the model has Bayesian layers, which method: {self.config.method} would train "
                "without their KL; use method: bayesian, or a plain model"
            )

    def finish(
        self, model: nn.Module, likelihood: Likelihood, data: Data
    ) -> tuple[nn.Module, Structure | None]:
        """The model to keep after training on `data`, and how it differs from the one built."""
        return model, None

    def passes(self, num_samples: int) -> int:
        """How often each network runs, for a prediction from `num_samples`."""
        if not self.is_stochastic:
            return 1
        require_samples(num_samples)
        return num_samples

    def join(self, models: list[nn.Module]) -> nn.Module:
        """The members' models as the one module that `load` returns."""
        return models[0]


class _WithPosteriors(Method):
    """One Bayesian network, or a mixture of `components` of them."""

    is_bayesian = is_stochastic = True
    name: str

    @property
    def title(self) -> str:
        return self.name if self.num_members == 1 else f"{self.name} mixture of {self.num_members}"

    @property
    def num_members(self) -> int:
        return self.config.components

    def passes(self, num_samples: int) -> int:
        return samples_each(super().passes(num_samples), self.num_members)

    def join(self, models: list[nn.Module]) -> nn.Module:
        return Mixture(models) if len(models) > 1 else models[0]


class BayesianMethod(_WithPosteriors):
    """A mean-field network, fitted by the ELBO."""

    objective = ELBOLoss
    is_variational = True
    name, own_options = "Bayesian", f"components beta kl_warmup {CONVERSION_OPTIONS}"

    def convert(self, network: nn.Module) -> nn.Module:
        return network if any(named_posteriors(network)) else make_bayesian(network, self.config)


class LaplaceMethod(_WithPosteriors):
    """A plain network, which `fit_posterior` makes Bayesian after training."""

    name, own_options = "Laplace", "components include"

    def check(self, network: nn.Module, is_random: bool) -> None:
        super().check(network, is_random)
        if names := self._layer_names():
            matching(list(slots(network.get_submodule("network"))), names, "include")

    def finish(
        self, model: nn.Module, likelihood: Likelihood, data: Data
    ) -> tuple[nn.Module, Structure | None]:
        include = [f"network.{name}" for name in self._layer_names()] or None
        model, structure = fit_with_structure(
            model, data, likelihood, val_data=None, include=include
        )
        names = ", ".join(name.removeprefix("network.") for name in structure.layers)
        prior_std = require_posteriors(model)[0].prior.get_buffer("std").item()
        log.info("Fitted a posterior over %s, with a prior std of %.3g.", names, prior_std)
        return model, structure

    def _layer_names(self) -> list[str]:
        """The user names the layers of their network, which is one stage of a member's model."""
        return [name.removeprefix("network.") for name in self.config.include]


class DropoutMethod(Method):
    """A plain network whose dropout stays on when it predicts."""

    is_stochastic = True
    title, own_options = "MC dropout", "dropout"

    def on_hidden_features(self) -> dict[str, nn.Module]:
        return {"dropout": MonteCarloDropout(self.config.dropout)}

    def convert(self, network: nn.Module) -> nn.Module:
        for layer in network.modules():
            if isinstance(layer, _DROPOUTS) and not isinstance(layer, MonteCarloDropout):
                layer.register_forward_pre_hook(_stay_on)
        return network

    def check(self, network: nn.Module, is_random: bool) -> None:
        super().check(network, is_random)
        if not is_random:
            fix = "an nn.Dropout layer" if self.config.has_own_model else "a hidden layer"
            raise InputError(
                f"method: dropout needs a model that uses dropout, and this one has none; give it "
                f"{fix}, or use method: plain"
            )


class EnsembleMethod(Method):
    """Several plain networks, whose predictions are averaged."""

    own_options = "members"

    @property
    def title(self) -> str:
        return f"ensemble of {self.num_members}"

    @property
    def num_members(self) -> int:
        return self.config.members

    def join(self, models: list[nn.Module]) -> nn.Module:
        return Ensemble(models)


METHODS: dict[str, type[Method]] = {
    "bayesian": BayesianMethod,
    "laplace": LaplaceMethod,
    "plain": Method,
    "dropout": DropoutMethod,
    "ensemble": EnsembleMethod,
}


class MethodOptions(ModelOptions):
    method: Literal[tuple(METHODS)] = option(  # type: ignore[valid-type]
        "bayesian",
        "Bayesian by the ELBO; laplace, Bayesian after plain training; or a baseline: plain, "
        "MC dropout or a deep ensemble",
    )
    components: int = option(1, "Bayesian networks in a mixture", gt=0, le=MAX_MEMBERS)
    include: Names = option([], f"with laplace, {INCLUDE_HELP}")
    members: int = option(5, "networks in an ensemble", gt=1, le=MAX_MEMBERS)
    dropout: float = option(0.25, "MC dropout's rate, before each dense layer", gt=0, lt=1)

    @property
    def num_members(self) -> int:
        return method_of(self).num_members


def method_of(config: MethodOptions) -> Method:
    """The method that `config` names, with its options."""
    return METHODS[config.method](config)


class MonteCarloDropout(nn.Dropout):
    """Dropout that stays on in eval mode (Gal and Ghahramani 2016)."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, training=True)


def _stay_on(dropout: nn.Module, _: Any) -> None:
    """As a hook, it leaves the user's layer its class, its name and its rate."""
    dropout.training = True


class Ensemble(nn.ModuleList):
    """Plain networks. Its output stacks theirs along a new first dimension."""

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([member(inputs) for member in self])


def make_bayesian(network: nn.Module, config: ModelOptions) -> nn.Module:
    """Convert `network` in place, with the config's prior and estimators."""
    options: dict[str, Any] = {"prior": _prior(config), "init_std": config.init_std}
    options |= {"estimator": config.conv_estimator, "exclude": config.exclude or None}
    network = bayesianize(network, inplace=True, **options)
    for layer in network.modules():
        if isinstance(layer, nn.Linear) and hasattr(layer, "estimator"):
            layer.estimator = config.estimator  # type: ignore[assignment]
    return network


def _prior(config: ModelOptions) -> Prior:
    if config.prior == "mixture":
        return ScaleMixturePrior(config.prior_pi, config.prior_std, config.prior_std2)
    if config.prior == "centered":
        return CenteredPrior(config.prior_std)
    return LearnedPrior() if config.prior == "learned" else GaussianPrior(std=config.prior_std)
