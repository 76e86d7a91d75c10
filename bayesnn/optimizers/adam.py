"""Adam on the ELBO, with the KL's gradient added in its own pass."""

from torch import Tensor, nn

from bayesnn.errors import require_adam_betas, require_non_negative
from bayesnn.kernels.reference import AdamRates
from bayesnn.kernels.updates import AdamState, fused_adam
from bayesnn.likelihoods import LikelihoodLike
from bayesnn.optimizers.base import ADAM_MOMENTS, ELBOOptimizer, FusedJob, Group, Params, kl_weight


class ELBOAdam(ELBOOptimizer):
    """Adam on `ELBOLoss`, at less cost: the loss is the mean NLL alone, and the step adds the KL.

    It takes the same steps as `torch.optim.Adam` on `ELBOLoss`, to rounding, and loads its state.

    Args:
        model: a Bayesian model. Its plain parameters are trained too.
        num_data: the size of the whole training set.
        beta: the weight of the KL. Anything but 1 gives a tempered posterior.
        lr: the learning rate.
        betas: the decay rates of Adam's two averages.
        eps: what Adam adds to its denominator.
        weight_decay: decoupled, as in AdamW, and for plain parameters only.
        likelihood: one whose parameters are to be trained too, such as a Gaussian's noise.
        params: parameters or groups, as torch's optimisers take them, in place of all of the
            model's. A group may set any of the numbers above.

    Example:
        optimizer = ELBOAdam(model, num_data=len(train_set))
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """

    _distinctive_option = "betas"

    def __init__(
        self,
        model: nn.Module,
        num_data: int,
        *,
        beta: float | Tensor = 1.0,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        likelihood: LikelihoodLike | None = None,
        params: Params = None,
    ) -> None:
        defaults = {"num_data": num_data, "beta": beta, "lr": lr, "betas": betas, "eps": eps}
        super().__init__(model, likelihood, params, defaults | {"weight_decay": weight_decay})

    def _check(self, group: Group) -> None:
        super()._check(group)
        require_non_negative("eps", group["eps"])
        require_adam_betas("betas", group["betas"])

    def _step_fused(self, jobs: list[FusedJob]) -> float:
        def state_of(parameter: Tensor, group: Group) -> AdamState:
            state = self._state_of(parameter, ADAM_MOMENTS)
            tensors = state["step"], state["exp_avg"], state["exp_avg_sq"]
            return AdamState(*tensors, kl_weight(group), _rates(group))

        return fused_adam([(q, state_of(q.mean, a), state_of(q.log_std, b)) for q, a, b in jobs])

    def _step_group(
        self, group: Group, params: list[Tensor], kl_grads: dict[Tensor, Tensor]
    ) -> None:
        self._adam(params, kl_grads, _rates(group), group["weight_decay"])


def _rates(group: Group) -> AdamRates:
    beta1, beta2 = group["betas"]
    return AdamRates(group["lr"], beta1, beta2, group["eps"])
