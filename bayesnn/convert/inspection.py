"""`summary`: what is Bayesian in a model, what is not, and why."""

from typing import NamedTuple

import torch
from torch import nn

from bayesnn.convert.selection import Slot, slots, why_never, why_not_by_default
from bayesnn.convert.surgery import precise_std
from bayesnn.layers.correlated import layers_of
from bayesnn.posteriors import Posterior, kl_divergence
from bayesnn.posteriors.correlated import CorrelatedPosterior
from bayesnn.posteriors.mixture import mixture_in


class SummaryRow(NamedTuple):
    name: str
    layer: str
    weights: int
    status: str
    kl: float | None = None
    mean_std: float | None = None


class Summary(str):
    """A table that prints as itself, with its cells in `rows`."""

    rows: list[SummaryRow]

    def __repr__(self) -> str:
        return str(self)


@torch.no_grad()
def summary(model: nn.Module) -> Summary:
    """Describe what is Bayesian in a model.

    Args:
        model: any module.

    Returns:
        A printable table with a row for each weight tensor: its KL and mean std, or why it is
        deterministic. The cells are in `.rows`.
    """
    from tabulate import tabulate  # Kept out of `import bayesnn`, which needs torch alone.

    first_names: dict[int, str] = {}
    rows = [
        _row(model, slot, first_names.setdefault(id(slot.value), slot.name))
        for slot in slots(model)
    ]
    bayesian = sum(row.weights for row in rows if row.status.startswith("Bayesian"))
    total = sum(row.weights for row in rows)
    kl = sum(row.kl or 0 for row in rows)
    if mixture_in(model) is not None and kl:
        kl = kl_divergence(model).item()
    headers = "name", "layer", "weights", "status", "KL", "mean std"
    table = tabulate(rows, headers, floatfmt=".4g", intfmt=",")
    result = Summary(f"{table}\n{bayesian:,} of {total:,} weights are Bayesian; KL {kl:,.1f} nats")
    result.rows = rows
    return result


def _row(model: nn.Module, slot: Slot, first_name: str) -> SummaryRow:
    place, value = (slot.name, type(slot.module).__name__), slot.value
    if first_name != slot.name:
        return SummaryRow(*place, 0, f"tied to {first_name}")
    if not isinstance(value, Posterior):
        reason = why_never(slot) or why_not_by_default(slot) or "not selected"
        return SummaryRow(*place, value.numel(), f"deterministic: {reason}")
    estimator = getattr(slot.module, "estimator", "weight")
    status = f"Bayesian ({estimator if value.is_diagonal_gaussian else 'weight'})"
    if isinstance(value, CorrelatedPosterior):
        status = f"Bayesian ({type(value).__name__.removesuffix('Posterior')} covariance)"
        if len(layers := layers_of(value, model)) > 1:
            status += f", over {', '.join(layers)}"
    if value.mean.is_meta or not value.num_weights:
        return SummaryRow(*place, value.num_weights, status)
    mean_std = value.sum(precise_std(value)).item() / value.num_weights
    return SummaryRow(*place, value.num_weights, status, value.kl().item(), mean_std)
