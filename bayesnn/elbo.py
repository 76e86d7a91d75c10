"""Training objectives."""

from typing import NamedTuple

from torch import Tensor, nn

from bayesnn.errors import require_non_negative, require_positive
from bayesnn.likelihoods import LikelihoodLike, as_likelihood
from bayesnn.likelihoods.heads import require_classes_last_in_loop
from bayesnn.likelihoods.pairing import pair
from bayesnn.likelihoods.targets import Target
from bayesnn.posteriors import kl_divergence, require_posteriors
from bayesnn.sampling.calls import logits_of


class LossTerms(NamedTuple):
    """A loss and its parts, each a scalar.

    Attributes:
        loss: what is minimised.
        nll: the negative log likelihood, averaged over the batch.
        kl: the whole model's KL, neither scaled nor tempered.
    """

    loss: Tensor
    nll: Tensor
    kl: Tensor


class Objective(nn.Module):
    """The base of the losses that `Trainer` minimises. A subclass defines `terms`.

    Its parameters are the model's and the likelihood's. Calling it on a batch's output and target
    gives the scalar loss.

    Args:
        model: the model whose outputs are scored.
        likelihood: what an output says about the target.
        num_data: the size of the whole training set.
        beta: the weight of the KL.
    """

    def __init__(
        self, model: nn.Module, likelihood: LikelihoodLike, num_data: int, *, beta: float = 1.0
    ) -> None:
        super().__init__()
        likelihood = as_likelihood(likelihood)
        require_positive("num_data", num_data)
        require_non_negative("beta", beta)
        pair(model, likelihood)
        self.model, self.likelihood = model, likelihood
        self.num_data = num_data
        # A warm-up sets this in each step. A compiled step reads a tensor without recompiling.
        self.beta: float | Tensor = beta

    def terms(self, output: object, target: Target) -> LossTerms:
        """The loss and its parts, for an output and a target of shape (examples, ...)."""
        raise NotImplementedError

    def nll(self, output: object, target: Target) -> Tensor:
        """The negative log likelihood, averaged over the batch."""
        if (
            getattr(self.likelihood, "is_class_dim_assumed", False)
            and self.likelihood.class_dim == -1
        ):
            require_classes_last_in_loop(self.model, logits_of(output).shape)
        return self.likelihood.mean_nll(output, target)

    def forward(self, output: object, target: Target) -> Tensor:
        return self.terms(output, target).loss


class ELBOLoss(Objective):
    """The negative evidence lower bound per example (Blundell et al. 2015):

        loss = mean over the batch of -log p(y | x, w)  +  beta * KL(q ‖ p) / num_data

    Args:
        model: a Bayesian model.
        likelihood: what its output says about the target.
        num_data: the size of the whole training set.
        beta: at 1, `-num_data * loss` is an unbiased estimate of the ELBO in nats. Any other value
            gives a tempered posterior.

    Example:
        criterion = ELBOLoss(model, CategoricalLikelihood(), num_data=len(train_set))
        optimizer = torch.optim.Adam(criterion.parameters())
        criterion(model(x), y).backward()
    """

    def __init__(
        self, model: nn.Module, likelihood: LikelihoodLike, num_data: int, *, beta: float = 1.0
    ) -> None:
        require_posteriors(model)
        super().__init__(model, likelihood, num_data, beta=beta)

    def terms(self, output: object, target: Target) -> LossTerms:
        return self.terms_from(self.nll(output, target), kl_divergence(self.model))

    def terms_from(self, nll: Tensor, kl: Tensor) -> LossTerms:
        """The loss and its parts, given the batch's mean NLL and the model's whole KL."""
        return LossTerms(nll + kl.to(nll.device) * (self.beta / self.num_data), nll, kl)


class NLLLoss(Objective):
    """The mean negative log likelihood, with no KL: the objective of a plain network.

    Args:
        model: any model.
        likelihood: what its output says about the target.
        num_data: the size of the training set, which only the history uses.
        beta: unused.
    """

    def terms(self, output: object, target: Target) -> LossTerms:
        nll = self.nll(output, target)
        return LossTerms(nll, nll, nll.new_zeros(()))
