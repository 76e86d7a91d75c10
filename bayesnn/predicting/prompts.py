"""Scoring a peft model whose learnt prompt puts more positions before its logits."""

from typing import Any

import torch.nn.functional as F  # noqa: N812

from bayesnn.likelihoods.weights import Target, Weighted, values_of
from bayesnn.sampling.calls import logits_of


def aligned_after_prompt(
    model: Any, likelihood: Any, output: Any, target: Target
) -> tuple[Any, Target]:
    """The output and the target at one length, if the target is only for the real tokens."""
    is_peft = hasattr(type(model), "active_peft_config")
    if not is_peft or not (count := getattr(model.active_peft_config, "num_virtual_tokens", 0)):
        return output, target
    logits, labels = logits_of(output), values_of(target)
    if logits.ndim < 3 or labels.ndim < 2 or logits.shape[1] != labels.shape[1] + count:
        return output, target
    if not getattr(likelihood, "next_token", False):
        return logits[:, count:], target
    # The last virtual token predicts the first label, as in transformers' own loss.
    labels = F.pad(labels, (count, 0), value=likelihood.ignore_index)
    if not isinstance(target, Weighted):
        return logits, labels
    weight = target.weight
    return logits, Weighted(labels, F.pad(weight, (count, 0)) if weight.ndim > 1 else weight)
