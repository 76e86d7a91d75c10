"""The values of `method` and of `prior`, each with its own options."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn import posteriors
from bayesnn.convert import bayesianize
from bayesnn.convert.selection import matching, slots
from bayesnn.convert.trained import trained_matrices
from bayesnn.data.splits import Splits
from bayesnn.elbo import ELBOLoss, NLLLoss
from bayesnn.errors import InputError
from bayesnn.laplace.fit import fit_with_structure
from bayesnn.layers.affine import AffineLayer
from bayesnn.pipeline.config import Estimator
from bayesnn.posteriors import named_posteriors, require_posteriors
from bayesnn.predicting.batches import Data
from bayesnn.predicting.predictor import Member
from bayesnn.saving.legacy import modules as old_modules
from bayesnn.training import recipe

log = logging.getLogger(__name__)
__getattr__ = old_modules.names_of(__name__)

_DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


@dataclass(frozen=True)
class PriorSpec:
    def build(self, for_table: bool) -> posteriors.Prior | None:
        """None leaves each layer the prior that `fit` would give it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Layerwise(PriorSpec):
    def build(self, for_table: bool) -> None:
        return None


@dataclass(frozen=True)
class Gaussian(PriorSpec):
    prior_std: float

    def build(self, for_table: bool) -> posteriors.Prior:
        return posteriors.GaussianPrior(std=self.prior_std)


@dataclass(frozen=True)
class Centered(PriorSpec):
    prior_std: float

    def build(self, for_table: bool) -> posteriors.Prior:
        return posteriors.CenteredPrior(self.prior_std)


@dataclass(frozen=True)
class ScaleMixture(PriorSpec):
    prior_std: float
    prior_std2: float
    prior_pi: float

    def build(self, for_table: bool) -> posteriors.Prior:
        return posteriors.ScaleMixturePrior(self.prior_pi, self.prior_std, self.prior_std2)


@dataclass(frozen=True)
class Learned(PriorSpec):
    def build(self, for_table: bool) -> posteriors.Prior:
        # A table needs no floor: its networks are small, and held-out rows choose beta.
        return posteriors.LearnedPrior(min_std=0) if for_table else posteriors.LearnedPrior()


PRIORS: dict[str, type[PriorSpec]] = {
    "gaussian": Gaussian,
    "centered": Centered,
    "mixture": ScaleMixture,
    "learned": Learned,
    "layerwise": Layerwise,
}


@dataclass(frozen=True)
class Method:
    """One plain network, fitted by maximum likelihood. Each other method overrides a part.

    A subclass's fields are the config's keys that it reads.
    """

    # Whether it ends with posteriors, and so with an evidence.
    is_bayesian: ClassVar[bool] = False
    # Whether it trains them by the ELBO, and so has a beta, a prior to set and weights to prune.
    is_variational: ClassVar[bool] = False
    # Whether a prediction averages several passes through each network.
    is_stochastic: ClassVar[bool] = False

    @property
    def title(self) -> str:
        """Its name in a report."""
        return "plain network"

    @property
    def num_members(self) -> int:
        """How many networks are trained."""
        return 1

    @property
    def betas(self) -> Sequence[float]:
        """The weights of the KL to try."""
        return [1.0]

    def objective(self, beta: float) -> dict[str, Any]:
        """The arguments that tell `Trainer` what to minimise."""
        return {"objective": NLLLoss}

    def before_dense(self) -> dict[str, nn.Module]:
        """Named layers for a built-in network to put before each dense layer but the input's."""
        return {}

    def prepare(self, network: nn.Module) -> nn.Module:
        """The plain network as this method runs it."""
        return network

    def convert(self, network: nn.Module, splits: Splits | None) -> nn.Module:
        """The network to train, given the prepared one. Stored weights need no `splits`."""
        return network

    def check(self, model: nn.Module, is_random: bool, is_users: bool) -> None:
        """Refuse a converted model that would not be of this kind.

        `is_random` tells whether a pass in eval mode draws any number, and `is_users` whether the
        network is from the user's factory.
        """
        if not self.is_variational and any(named_posteriors(model)):
            name = next(name for name, kind in METHODS.items() if kind is type(self))
            raise InputError(
                f"the model has Bayesian layers, which method: {name} would train without their "
                "KL; use method: bayesian, or a plain model"
            )

    def finish(self, member: Member, data: Data) -> Member:
        """The member to keep after training on `data`."""
        return member


@dataclass(frozen=True)
class _WithPosteriors(Method):
    """One Bayesian network, or a mixture of `components` of them."""

    is_bayesian = is_stochastic = True
    components: int

    @property
    def title(self) -> str:
        name = type(self).__name__
        return name if self.components == 1 else f"{name} mixture of {self.components}"

    @property
    def num_members(self) -> int:
        return self.components


@dataclass(frozen=True)
class Bayesian(_WithPosteriors):
    """A mean-field network, fitted by the ELBO."""

    is_variational = True
    beta: float
    beta_grid: Sequence[float]
    kl_warmup: float
    exclude: Sequence[str]
    prior: PriorSpec
    init_std: float | None
    estimator: Estimator
    conv_estimator: Estimator

    @property
    def betas(self) -> Sequence[float]:
        return self.beta_grid or [self.beta]

    def objective(self, beta: float) -> dict[str, Any]:
        return {"objective": ELBOLoss, "beta": beta, "kl_warmup": self.kl_warmup}

    def convert(self, network: nn.Module, splits: Splits | None) -> nn.Module:
        if any(named_posteriors(network)):
            return network
        prior = self.prior.build(splits is None or splits.schema.kind == "table")
        exclude = list(self.exclude) or None
        if prior is not None and self.init_std is not None:
            bayesianize(
                network,
                prior=prior,
                init_std=self.init_std,
                estimator=self.conv_estimator,
                exclude=exclude,
                inplace=True,
            )
        else:
            assert splits is not None
            recipe.convert(network, trained_matrices(network), len(splits.train[1]), exclude)
            self._override_layerwise(network, prior)
        for layer in network.modules():
            if isinstance(layer, nn.Linear) and hasattr(layer, "estimator"):
                layer.estimator = self.estimator  # type: ignore[assignment]
        return network

    def _override_layerwise(self, network: nn.Module, prior: posteriors.Prior | None) -> None:
        for _, posterior in named_posteriors(network):
            assert isinstance(posterior, posteriors.GaussianPosterior)
            if prior is not None:
                posterior.prior = prior
            if self.init_std is not None:
                posterior.init_std = self.init_std
                posterior.reset_std()
        for layer in network.modules():
            if isinstance(layer, AffineLayer):
                layer.estimator = self.conv_estimator


@dataclass(frozen=True)
class Laplace(_WithPosteriors):
    """A plain network, which `fit_posterior` makes Bayesian after training."""

    include: Sequence[str]

    def check(self, model: nn.Module, is_random: bool, is_users: bool) -> None:
        super().check(model, is_random, is_users)
        if names := self._layer_names():
            matching(list(slots(model.get_submodule("network"))), names, "include")

    def finish(self, member: Member, data: Data) -> Member:
        include = [f"network.{name}" for name in self._layer_names()] or None
        model, structure = fit_with_structure(
            member.model, data, member.likelihood, val_data=None, include=include
        )
        names = ", ".join(name.removeprefix("network.") for name in structure.layers)
        prior_std = require_posteriors(model)[0].prior.get_buffer("std").item()
        log.info("Fitted a posterior over %s, with a prior std of %.3g.", names, prior_std)
        return Member(model, member.likelihood)

    def _layer_names(self) -> list[str]:
        """The user names the layers of their network, which is one stage of a member's model."""
        return [name.removeprefix("network.") for name in self.include]


@dataclass(frozen=True)
class Dropout(Method):
    """A plain network whose dropout stays on when it predicts."""

    is_stochastic = True
    dropout: float

    @property
    def title(self) -> str:
        return "MC dropout"

    def before_dense(self) -> dict[str, nn.Module]:
        return {"dropout": MonteCarloDropout(self.dropout)}

    def prepare(self, network: nn.Module) -> nn.Module:
        for layer in network.modules():
            if isinstance(layer, _DROPOUTS) and not isinstance(layer, MonteCarloDropout):
                layer.register_forward_pre_hook(_stay_on)
        return network

    def check(self, model: nn.Module, is_random: bool, is_users: bool) -> None:
        super().check(model, is_random, is_users)
        if not is_random:
            fix = "an nn.Dropout layer" if is_users else "a hidden layer"
            raise InputError(
                f"method: dropout needs a model that uses dropout, and this one has none; give it "
                f"{fix}, or use method: plain"
            )


@dataclass(frozen=True)
class DeepEnsemble(Method):
    """Several plain networks, whose predictions are averaged."""

    members: int

    @property
    def title(self) -> str:
        return f"ensemble of {self.members}"

    @property
    def num_members(self) -> int:
        return self.members


METHODS: dict[str, type[Method]] = {
    "bayesian": Bayesian,
    "laplace": Laplace,
    "plain": Method,
    "dropout": Dropout,
    "ensemble": DeepEnsemble,
}


class MonteCarloDropout(nn.Dropout):
    """Dropout that stays on in eval mode (Gal and Ghahramani 2016)."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, training=True)


def _stay_on(dropout: nn.Module, _: object) -> None:
    """As a hook, it leaves the user's layer its class, its name and its rate."""
    dropout.training = True
