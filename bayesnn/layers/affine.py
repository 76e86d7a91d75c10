"""Bayesian linear and convolutional layers."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn import kernels
from bayesnn.layers.base import BayesianModule
from bayesnn.layers.estimators import (
    Affine,
    Estimator,
    flipout,
    flipout_in_one_pass,
    local_reparameterization,
    require_estimator,
    suits_one_pass,
)
from bayesnn.posteriors import GaussianPosterior, Posterior
from bayesnn.posteriors.gaussian import DEFAULT_INIT_STD, InitStd
from bayesnn.posteriors.priors import PriorLike
from bayesnn.sampling.modes import posterior_mean


class AffineLayer(BayesianModule):
    """A torch layer that is linear in its `weight` and `bias`, with a posterior for each.

    Its inputs and outputs have the torch layer's shapes. It takes the torch layer's arguments, and
    then these by keyword.

    Args:
        prior: the prior of the weight and the bias; N(0, 1) by default.
        bias_prior: a different prior for the bias.
        init_std: the initial std.
        estimator: `"weight"` draws one set of weights per call. `"local"` and `"flipout"` give
            each example its own noise, which lowers the gradient's variance at a higher cost.
    """

    weight_posterior: Posterior
    bias_posterior: Posterior | None

    def __init__(
        self,
        *args: Any,
        prior: PriorLike = None,
        bias_prior: PriorLike = None,
        init_std: InitStd = DEFAULT_INIT_STD,
        estimator: Estimator = "weight",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.estimator = estimator
        priors = {"weight": prior, "bias": prior if bias_prior is None else bias_prior}
        for name, parameter in list(self.named_parameters(recurse=False)):
            posterior = GaussianPosterior(parameter, prior=priors[name], init_std=init_std)
            self.replace_parameter(name, posterior)

    def forward(self, input: Tensor) -> Tensor:
        if self._draws_on_outputs():
            return self._sample_outputs(self._affine, input)
        return self._affine(input, *self._sample_weights())

    def _affine(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The torch layer's computation with the given tensors."""
        return self._conv_forward(x, weight, bias)

    def _sample_weights(self) -> tuple[Tensor, Tensor | None]:
        children: dict[str, Any] = self._modules  # A module's attribute lookup is slow.
        weight, bias = children["weight_posterior"], children.get("bias_posterior")
        return weight.rsample(), self.bias if bias is None else bias.rsample()

    def _draws_on_outputs(self) -> bool:
        """Whether this call adds noise to the outputs, in place of drawing the weights."""
        return self.estimator != "weight" and all(
            q.is_diagonal_gaussian and q.current_hold() is None
            for q in self.own_posteriors().values()
        )

    def _sample_outputs(self, affine: Affine, x: Tensor) -> Tensor:
        weight, bias = self.weight_posterior, self.bias_posterior
        bias_mean = self.bias if bias is None else bias.mean
        # Exact types only: a subclass's computation may not survive `vmap`.
        is_convolution = type(self) in (BayesianConv1d, BayesianConv2d, BayesianConv3d)
        if self.estimator == "flipout" and is_convolution and suits_one_pass(self, x, weight):  # type: ignore[arg-type]
            return flipout_in_one_pass(affine, x, bias_mean, weight, bias)
        estimate = local_reparameterization if self.estimator == "local" else flipout
        return estimate(affine, x, affine(x, weight.mean, bias_mean), weight, bias)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "estimator":
            require_estimator(value)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        # Printing a model should not advance the random generator.
        with torch.no_grad(), posterior_mean(self):
            return f"{super().extra_repr()}, estimator={self.estimator!r}"

    def __init_subclass__(cls) -> None:
        # This lets help(), notebooks and `nn.utils.skip_init` see all of a layer's arguments.
        torch_layer = cls.__bases__[-1]
        if cls.__module__ != __name__ or issubclass(torch_layer, BayesianModule):
            return
        inherited = inspect.signature(torch_layer).parameters.values()
        added = inspect.signature(AffineLayer.__init__).parameters.values()
        keywords = [parameter for parameter in added if parameter.kind is parameter.KEYWORD_ONLY]

        def init(self: AffineLayer, *args: Any, **kwargs: Any) -> None:
            AffineLayer.__init__(self, *args, **kwargs)

        init.__signature__ = inspect.Signature([next(iter(added)), *inherited, *keywords])  # type: ignore[attr-defined]
        cls.__init__ = init  # type: ignore[method-assign]
        if cls.__doc__ and AffineLayer.__doc__:
            cls.__doc__ += "\n" + AffineLayer.__doc__.partition("\n")[2]


class _TransposedLayer(AffineLayer):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        geometry = self.stride, self.padding, self.kernel_size, len(self.stride), self.dilation
        padding = self._output_padding(input, output_size, *geometry)
        affine = functools.partial(self._affine, padding=padding)
        if self._draws_on_outputs():
            return self._sample_outputs(affine, input)
        return affine(input, *self._sample_weights())

    def _affine(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int | list[int] = 0
    ) -> Tensor:
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.ndim - 3]
        return convolve(
            x, weight, bias, self.stride, self.padding, padding, self.groups, self.dilation
        )


class BayesianLinear(AffineLayer, nn.Linear):
    """`nn.Linear` with a mean-field Gaussian posterior over its weight and its bias."""

    def _affine(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return kernels.linear(x, weight, bias)


class BayesianConv1d(AffineLayer, nn.Conv1d):
    """`nn.Conv1d` with a mean-field Gaussian posterior over its weight and its bias."""


class BayesianConv2d(AffineLayer, nn.Conv2d):
    """`nn.Conv2d` with a mean-field Gaussian posterior over its weight and its bias."""


class BayesianConv3d(AffineLayer, nn.Conv3d):
    """`nn.Conv3d` with a mean-field Gaussian posterior over its weight and its bias."""


class BayesianConvTranspose1d(_TransposedLayer, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` with a mean-field Gaussian posterior over its weight and its bias."""


class BayesianConvTranspose2d(_TransposedLayer, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with a mean-field Gaussian posterior over its weight and its bias."""


class BayesianConvTranspose3d(_TransposedLayer, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` with a mean-field Gaussian posterior over its weight and its bias."""
