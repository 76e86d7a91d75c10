"""Each posterior's stds and signal-to-noise ratios, and whether training has set those stds."""

import math
import numbers

import numpy as np
import torch
from torch import nn

from bayesnn.convert.surgery import signal_to_noise
from bayesnn.evaluation.inputs import as_array
from bayesnn.layers.correlated import layers_of
from bayesnn.posteriors import Posterior, named_posteriors
from bayesnn.posteriors.priors import RelevancePrior
from bayesnn.reports import Metrics

PERCENTILES = (5, 25, 50, 75, 95)
_STUCK_WITHIN = math.log(1.1)
# At its prior's width, a weight has this KL when its mean is 0.045 stds from the prior's.
_COLLAPSED_KL_PER_WEIGHT = 1e-3


@torch.no_grad()
def posterior_diagnostics(model: nn.Module, may_collapse: bool = False) -> Metrics:
    """`layers`, with the percentiles of each tensor's std and |mean| / std, and `warnings`.

    With `may_collapse`, a tensor that stays at its prior is no fault.
    """
    layers, stuck, collapsed = [], [], []
    for full_name, posterior in named_posteriors(model):
        name, kl = full_name.removesuffix("posterior").rstrip("._"), posterior.kl().item()
        name = " + ".join(layers_of(posterior, model)) or name
        spreads = {"std": posterior.std, "signal_to_noise": signal_to_noise(posterior)}
        layers.append(
            {"name": name, "weights": posterior.num_weights, "kl": kl}
            | {k: np.percentile(as_array(k, v), PERCENTILES).tolist() for k, v in spreads.items()}
        )
        # A bias may rightly stay at its prior.
        if posterior.mean.ndim > 1 and posterior.is_diagonal_gaussian:
            if _is_stuck(posterior):
                stuck.append(name)
            # A relevance prior is meant to switch off the inputs that say nothing.
            if may_collapse or isinstance(posterior.prior, RelevancePrior):
                continue
            if posterior.has_exact_kl and kl < _COLLAPSED_KL_PER_WEIGHT * posterior.num_weights:
                collapsed.append(name)
    warnings = []
    if stuck:
        warnings.append(
            f"The std never left its initial value in {', '.join(stuck)}, so the uncertainty "
            "there is init_std's, not the data's. Train longer, or raise lr."
        )
    if collapsed:
        warnings.append(
            f"The posterior has collapsed to the prior in {', '.join(collapsed)}. Use kl_warmup, "
            "a lower beta, or a smaller network."
        )
    return {"layers": layers, "warnings": warnings}


def _is_stuck(posterior: Posterior) -> bool:
    init_std = getattr(posterior, "init_std", None)
    if not isinstance(init_std, numbers.Real):
        return False  # A relative init_std depended on the initial means, which are not kept.
    has_moved = (posterior.std.log() - math.log(init_std)).abs() > _STUCK_WITHIN
    return bool(has_moved.float().mean() < 0.05)
