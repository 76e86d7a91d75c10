"""A posterior's width, measured by how far its draws move the outputs.

The user is warned at both extremes: a posterior that is a point, and one that is its prior.
"""

import contextlib
import warnings
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.errors import PosteriorWarning
from bayesnn.likelihoods import CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.targets import can_read, values_of
from bayesnn.posteriors import GaussianPosterior, Posterior, RelativeStd, named_posteriors
from bayesnn.posteriors.correlated import CorrelatedPosterior
from bayesnn.posteriors.kl import summed_kl
from bayesnn.predicting.batches import Batch
from bayesnn.sampling.calls import Inputs, call_model, cloned, device_of
from bayesnn.sampling.draws import sample_outputs, turns_of
from bayesnn.sampling.evaluating import evaluating, seeded_generators
from bayesnn.sampling.modes import posterior_mean

_DRAWS = 8
# All the draws' outputs are held at once, so a batch with more than this many is not checked.
_MAX_OUTPUTS = 2**23
# Lower and upper limits on the outputs' variance between draws, over that between examples.
_POINT_SPREAD, _PRIOR_SPREAD = 1e-4, 2.0
# Much data rightly gives a narrow posterior. It counts as a point only if its draws also raise the
# NLL by less than this share of what they would at the ELBO's optimum.
_POINT_SHARE_OF_OPTIMUM = 0.05
_PRIOR_KL_PER_WEIGHT = 0.5
_LOW_BETA = 0.3

_POINT = "the posterior is no wider than a point, so its epistemic uncertainty means nothing"
_PRIOR = "the posterior has fallen back to its prior, so its predictions hardly depend on the input"
_AFTER_TRAINING = {
    _POINT: "call fit on the plain model, or fit_posterior if it is trained (on the command line, "
    "--method laplace), or train for longer from a larger init_std, such as 0.01",
    _PRIOR: "lower beta to 0.1, as fit does for a plain model; or, with little data, train a plain "
    "model and use fit_posterior(..., include='*') (on the command line, --method laplace "
    "--include '*')",
}
_AFTER_LAPLACE = {
    _POINT: "let fit_posterior choose by the evidence, without val_data, or include more layers",
    _PRIOR: "train the plain model on this data until it fits, then call fit_posterior",
}

_checked_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Spread(NamedTuple):
    """A batch's outputs at the mean weights, and how each draw changes them."""

    centre: Tensor
    changes: Tensor
    target: Tensor

    @classmethod
    def of(
        cls, model: nn.Module, inputs: Inputs, target: Tensor, num_samples: int, seed: int = 0
    ) -> "Spread":
        """The noise comes from `seed`, and torch's generators are left as they were."""
        with evaluating(model) as state, seeded_generators(seed, device_of(model)):
            with posterior_mean(model):
                centre = call_model(model, cloned(inputs)).clone()
            state.restore()
            outputs = torch.cat(list(sample_outputs(model, [inputs], num_samples, state)))
        changes = (outputs - centre).masked_fill(outputs == centre, 0)  # A logit may be -inf.
        return cls(centre, changes, target)

    def log_probs(self, likelihood: Likelihood) -> Tensor:
        """Of shape (2 × draws, examples). Each change is used with both signs (antithetic)."""
        outputs = self.centre + torch.cat([self.changes, -self.changes])
        return torch.stack([likelihood.log_prob(output, self.target) for output in outputs])

    @torch.no_grad()
    def excess_nll(self, likelihood: Likelihood) -> Tensor:
        """How much higher each example's NLL is under the draws than at the means."""
        return (likelihood.log_prob(self.centre, self.target) - self.log_probs(likelihood)).mean(0)


def warn_if_degenerate(
    model: nn.Module,
    likelihood: Likelihood,
    batch: Batch,
    num_data: int,
    beta: float = 1.0,
    *,
    stacklevel: int,
) -> None:
    if message := why_degenerate(model, likelihood, batch, num_data, beta):
        warnings.warn(message, PosteriorWarning, stacklevel=stacklevel)


def why_degenerate(
    model: nn.Module, likelihood: Likelihood, batch: Batch, num_data: int, beta: float
) -> str | None:
    """The problem and its remedy, if a training batch shows one. A mixture's first part is used."""
    turn = turns_of(model)[0]
    if len(values_of(batch[1])) < 2 or len(turn.free_posteriors) < len(turn.posteriors):
        return None
    fault = None
    with (
        turn.taken(),
        evaluating(model),
        seeded_generators(0, device_of(model)),
        # In eval mode a model may return something else. The fit must not fail for that.
        contextlib.suppress(RuntimeError, TypeError, ValueError),
    ):
        if call_model(model, cloned(batch[0])).numel() <= _MAX_OUTPUTS:
            spread = Spread.of(model, *batch, _DRAWS)
            fault = _diagnose(spread, turn.posteriors, likelihood, num_data, beta)
    is_laplace = any(isinstance(q, CorrelatedPosterior) for q in turn.posteriors)
    if fault == _PRIOR and beta <= _LOW_BETA and not is_laplace:
        return f"{fault}; check that each row's inputs go with its target, and can predict it"
    return fault and f"{fault}; {(_AFTER_LAPLACE if is_laplace else _AFTER_TRAINING)[fault]}"


def _diagnose(
    spread: Spread, posteriors: list[Posterior], likelihood: Likelihood, num_data: int, beta: float
) -> str | None:
    signal = spread.centre.float().var(0).nan_to_num(0, 0, 0).mean()
    changes = spread.changes.float()
    if isinstance(likelihood, CategoricalLikelihood):  # A shift of all the logits changes nothing.
        changes = changes - changes.mean(likelihood.class_dim % spread.centre.ndim + 1, True)
    noise = changes.square().mean()
    if noise < _POINT_SPREAD * signal:
        excess = num_data * spread.excess_nll(likelihood).mean()
        optimum = beta * sum(map(_num_determined, posteriors)) / 2
        return _POINT if excess < _POINT_SHARE_OF_OPTIMUM * optimum else None
    if noise > _PRIOR_SPREAD * signal:
        limit = _PRIOR_KL_PER_WEIGHT * sum(q.num_weights for q in posteriors)
        return _PRIOR if summed_kl(posteriors) < limit else None
    return None


def warn_if_never_fitted(model: nn.Module, *, stacklevel: int) -> None:
    """Warn, once, of a model whose stds are all still the tiny ones that `bayesianize` gave it."""
    if model in _checked_models:
        return
    _checked_models.add(model)
    posteriors = [posterior for _, posterior in named_posteriors(model)]
    if posteriors and all(map(_has_default_stds, posteriors)):
        warnings.warn(
            "the stds are still those that bayesianize starts from, so the posterior is no wider "
            "than a point; train the model, or use fit or fit_posterior on the plain one",
            PosteriorWarning,
            stacklevel=stacklevel,
        )


def _num_determined(posterior: Posterior) -> Tensor:
    """About how many weights the data determines. At the optimum each adds beta / 2 to the NLL."""
    signal = posterior.sum(posterior.mean.float().square())
    return posterior.num_weights * signal / (signal + posterior.sum(posterior.std.float().square()))


def _has_default_stds(posterior: Posterior) -> bool:
    default = RelativeStd()
    if not isinstance(posterior, GaussianPosterior) or posterior.init_std != default:
        return False
    if posterior.hold is not None or not can_read(posterior.mean):
        return False
    start = (posterior.mean.detach().float().abs() * default.ratio).clamp_min(default.floor)
    return torch.allclose(posterior.std.detach().float(), start, rtol=0.02, atol=0)
