"""The values of `method`: what each builds, how it is fitted and how it predicts."""

from typing import Any, Literal

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn.convert import bayesianize
from bayesnn.errors import InputError
from bayesnn.inference.objectives import ELBOLoss, NLLLoss, Objective
from bayesnn.pipeline.limits import MAX_MEMBERS
from bayesnn.pipeline.options import ModelOptions
from bayesnn.posteriors import (
    CenteredPrior,
    GaussianPrior,
    LearnedPrior,
    Prior,
    ScaleMixturePrior,
    named_posteriors,
)
from bayesnn.training.options import option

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
    # Whether it has posteriors, and so a beta, an evidence and weights to prune.
    is_bayesian = False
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
        if not self.is_bayesian and any(named_posteriors(network)):
            raise InputError(
                f"the model has Bayesian layers, which method: {self.config.method} would train "
                "without their KL; use method: bayesian, or a plain model"
            )

    def join(self, models: list[nn.Module]) -> nn.Module:
        """The members' models as the one module that `load` returns."""
        return models[0]


class BayesianMethod(Method):
    """A mean-field network, fitted by the ELBO."""

    objective = ELBOLoss
    is_bayesian = is_stochastic = True
    title = "Bayesian"

    def convert(self, network: nn.Module) -> nn.Module:
        return network if any(named_posteriors(network)) else make_bayesian(network, self.config)


class DropoutMethod(Method):
    """A plain network whose dropout stays on when it predicts."""

    is_stochastic = True
    title = "MC dropout"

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
    "plain": Method,
    "dropout": DropoutMethod,
    "ensemble": EnsembleMethod,
}


class MethodOptions(ModelOptions):
    method: Literal[tuple(METHODS)] = option(  # type: ignore[valid-type]
        "bayesian", "a Bayesian network, or a baseline: plain, MC dropout or a deep ensemble"
    )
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
    network = bayesianize(network, estimator=config.conv_estimator, inplace=True, **options)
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
