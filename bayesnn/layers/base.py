"""The mixin that turns a module's parameters into draws from posteriors."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.layers.draw import Draw, writable_draw
from bayesnn.posteriors import Posterior
from bayesnn.sampling.modes import posterior_mean

SUFFIX = "_posterior"
_NO_PARAMETER = (
    "a Bayesian layer's weight is a draw, not a parameter; use this tool on the plain model "
    "before bayesianize, or on to_deterministic(model)"
)


class _ParameterTable(dict):
    """Tells tools such as `weight_norm` why a parameter is not here."""

    def __missing__(self, name: str) -> None:
        raise KeyError(f"{name}: {_NO_PARAMETER}")

    def __delitem__(self, name: str) -> None:
        self[name]  # This raises the explanation.
        super().__delitem__(name)


class BayesianModule(nn.Module):
    """A module in which a parameter `<name>` has moved into a child `<name>_posterior`.

    Reading `<name>` gives a draw, not the mean. Attention reads `.weight` without calling its
    layers, and would otherwise be silently deterministic. Writing into it changes the mean.
    """

    def own_posteriors(self) -> dict[str, Posterior]:
        """This module's posteriors, by the name of the parameter that each replaces."""
        return {
            name.removesuffix(SUFFIX): child
            for name, child in self._modules.items()
            if name.endswith(SUFFIX) and isinstance(child, Posterior)
        }

    def replace_parameter(self, name: str, posterior: Posterior) -> None:
        del self._parameters[name]
        _torch.set_parameter_table(self, _ParameterTable(self._parameters))
        self._modules[name + SUFFIX] = posterior.train(self.training)

    def sample_parameter(self, name: str) -> Tensor:
        """`rsample()` of the posterior that replaces `name`, or else that plain attribute.

        Reading `self.<name>` gives the same values, at the further cost of catching writes.
        """
        posterior = self._modules.get(name + SUFFIX)
        return getattr(self, name) if posterior is None else posterior.rsample()  # type: ignore[operator]

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if isinstance(param, Draw):
            raise InputError(_NO_PARAMETER)
        super().register_parameter(name, param)

    def reset_parameters(self) -> None:
        """Initialise the means as torch initialises the weights, and the stds to `init_std`."""
        parent = super()
        reset = getattr(parent, "reset_parameters", getattr(parent, "_reset_parameters", None))
        if reset is not None:
            with torch.no_grad(), posterior_mean(self):
                reset()
        for posterior in self.own_posteriors().values():
            posterior.reset_std()

    def __getattr__(self, name: str) -> Any:
        modules = self.__dict__.get("_modules", {})
        if name + SUFFIX in modules:
            return writable_draw(modules[name + SUFFIX])
        if name.endswith(SUFFIX) and name[: -len(SUFFIX)] in self.__dict__.get("_parameters", {}):
            return None  # The parameter is absent or deterministic.
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        posterior = self.__dict__.get("_modules", {}).get(name + SUFFIX)
        if posterior is not None:
            if isinstance(value, Draw) and value.posterior is posterior:
                return  # The end of `layer.weight += x`, which has already reached the mean.
            raise AttributeError(
                f"{type(self).__name__}.{name} is a draw and cannot be assigned; copy values into "
                f"{name}{SUFFIX}.mean, or tie two layers by assigning {name}{SUFFIX}"
            )
        if name.endswith(SUFFIX) and isinstance(value, Posterior):
            self._parameters.pop(name.removesuffix(SUFFIX), None)
            replaced = self._modules.get(name)
            row = getattr(replaced, "fixed_row", None)
            if row is not None and value.fixed_row is None:
                value.fixed_row = row
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # A plain layer's tensors load into the means; stds and priors stay as they are.
        for name, posterior in self.own_posteriors().items():
            if prefix + name in state_dict:
                child_prefix = f"{prefix}{name}{SUFFIX}."
                posterior.materialize(state_dict[prefix + name])
                state_dict.update(posterior.state_dict(prefix=child_prefix))
                state_dict[child_prefix + "mean"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)
