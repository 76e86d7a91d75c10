"""The errors that a spec and its data show before any work is done or lost."""

import torch

from bayesnn import environment as env
from bayesnn.data.splits import Splits
from bayesnn.errors import InputError
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.methods import Bayesian
from bayesnn.pipeline.networks import Factory
from bayesnn.pipeline.spec import RunSpec, options_of
from bayesnn.posteriors import named_posteriors
from bayesnn.records import warn_ignored
from bayesnn.sampling.calls import call_model
from bayesnn.sampling.evaluating import evaluating

_TRAINING_OPTIONS = "components", "beta", "beta_grid", "kl_warmup"


def check_recipe(spec: RunSpec, splits: Splits) -> None:
    spec.output.check(splits)
    if spec.is_table_recipe:
        _check_table_recipe(spec.config, splits)
    _check_options(spec, splits)
    _try_network(spec, splits)


def _check_table_recipe(config: RunConfig, splits: Splits) -> None:
    faults = {
        "needs a table": splits.schema.kind != "table",
        "needs method: bayesian": config.method != "bayesian",
        "needs at least 2 components": config.components < 2,
        f"takes no prior: {config.prior}": config.prior in ("centered", "layerwise"),
        "has one init_std and one lr for all layers": config.init_std is None
        or config.layerwise_lr,
        "takes no estimator: flipout": config.estimator == "flipout",
        "has no layers to exclude": bool(config.exclude),
    }
    for fault, applies in faults.items():
        if applies:
            raise InputError(f"the recipe for tables {fault}; change that, or pass --model mlp")


def _check_options(spec: RunSpec, splits: Splits) -> None:
    config, method = spec.config, spec.method
    if not len(splits.val[1]) and not spec.is_table_recipe:  # Its folds serve instead.
        needs = {name: getattr(config, name) for name in ("calibrate", "beta_grid", "patience")}
        for name, is_set in (needs | {"noise: auto": config.noise == "auto"}).items():
            if is_set:
                raise InputError(f"{name} needs validation data; raise val_fraction")
    if (config.augment or config.overlay) and splits.schema.kind != "images":
        raise InputError(
            "augment and overlay are for pixels; leave them out for a table or a backbone"
        )
    if splits.weights is not None and config.method == "laplace":
        raise InputError("method: laplace takes no sample_weight; use method: bayesian")
    if config.beta_grid and not method.is_variational:
        raise InputError(f"beta_grid has no effect with method: {config.method}; leave it out")
    if spec.training.optimizer == "natural" and not method.is_variational:
        raise InputError(
            f"method: {config.method} has no posterior; use optimizer: adam, or set plain_lr"
        )
    if spec.training.optimizer == "natural" and 0 in method.betas:
        raise InputError("optimizer: natural needs a beta above 0; raise it, or use adam")


def _try_network(spec: RunSpec, splits: Splits) -> None:
    """Build one, and run it on two rows."""
    schema = splits.schema
    with env.seeded(spec.seed):
        model, likelihood = spec.plain_member(schema, spec.output.noises(schema)[0])
        if any(named_posteriors(model)):
            unread = [name for name in options_of(Bayesian) if name not in _TRAINING_OPTIONS]
            warn_ignored(spec.config, " ".join(unread), "on a model that is already Bayesian")
        model.network = spec.method.convert(model.get_submodule("network"), splits)
    x, y = (tensor[:2] for tensor in splits.train)
    y = spec.output.for_network(schema, y, spec.output.transform(schema))
    random_state = torch.get_rng_state()
    with evaluating(model):
        try:
            output = call_model(model, x)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise InputError(
                f"the model fails on inputs of shape {tuple(x.shape)}: {cause}"
            ) from None
        if likelihood.takes_logits:
            require_suitable_output(model, x, output, likelihood)
        likelihood.log_prob(output, y)
    is_random = not torch.equal(random_state, torch.get_rng_state())
    spec.method.check(model, is_random, isinstance(spec.network, Factory))
    if schema.classes and output.shape[-1] != len(schema.classes):
        raise InputError(
            f"the model has {output.shape[-1]} outputs for {len(schema.classes)} classes; "
            "let its factory take num_outputs"
        )
