"""Saying so when an option that the user set can have no effect."""

from collections.abc import Iterator

from bayesnn.data import mnist
from bayesnn.data.schema import Schema
from bayesnn.pipeline.config import InferenceOptions, RunConfig
from bayesnn.pipeline.fitted import FittedModel
from bayesnn.pipeline.methods import METHODS, method_of
from bayesnn.records import warn_ignored


def warn_ignored_in_training(given: RunConfig, config: RunConfig, schema: Schema) -> None:
    """`given` is what the user asked for, and `config` what that was resolved to."""
    for names, reason in _idle_options(config, schema):
        warn_ignored(given, names, reason)


def warn_ignored_in_inference(options: InferenceOptions, fitted: FittedModel) -> None:
    if not fitted.is_stochastic:
        warn_ignored(options, "num_samples", f"with method: {fitted.config.method}")
    if fitted.schema.kind != "table":
        warn_ignored(options, "decimal date_order time_zone encoding keep", "on images")
    if fitted.info.source is None:
        warn_ignored(options, "data", "on a run that reads no file of yours")
    if fitted.schema.backbone is None:
        warn_ignored(options, "backbone", "on a run that has none")
    other_task = "level" if fitted.schema.task == "classification" else "target_error"
    if other_task != "level" or not getattr(options, "conformal", False):
        warn_ignored(options, other_task, f"in {fitted.schema.task}")


def _idle_options(config: RunConfig, schema: Schema) -> Iterator[tuple[str, str]]:
    method = method_of(config)
    own = method.own_options.split()
    others = dict.fromkeys(name for kind in METHODS.values() for name in kind.own_options.split())
    yield " ".join(name for name in others if name not in own), f"with method: {config.method}"
    if "dropout" in own and config.has_own_model:
        yield "dropout", "on your own model, whose layers keep their rates"
    if method.is_variational and config.prior != "mixture":
        unused = "prior_std prior_std2" if config.prior == "learned" else "prior_std2"
        yield f"{unused} prior_pi", f"with prior: {config.prior}"
    if config.beta_grid:
        yield "beta", "with a beta_grid"

    if config.has_own_model:
        yield "hidden channels kernel_sizes pool_sizes norm", "on your own model"
    elif config.model != "cnn":
        yield "channels kernel_sizes pool_sizes norm conv_estimator", f"with model: {config.model}"
    if config.model == "linear":
        yield "hidden", "with model: linear"

    if schema.task == "classification":
        yield "noise", "in classification"
    if schema.kind != "table":
        of_columns = "categorical numeric drop keep missing split_by"
        yield f"{of_columns} decimal date_order time_zone encoding", "on images"
    else:
        yield "image_size backbone", "on a table"
    if schema.backbone:
        yield "image_size", "with a backbone, which has its own"
    if config.data in mnist.NAMES:
        yield "image_size test_fraction", f"on {config.data}"

    if not getattr(config, "prior_fraction", 0):
        yield "prior_epochs prior_lr", "without prior_fraction"
    if getattr(config, "objective", None) == "elbo":
        yield "sharpness", "with objective: elbo"
