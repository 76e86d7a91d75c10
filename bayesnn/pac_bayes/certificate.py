"""`certify`: a high-probability bound on a stochastic classifier's true error."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from bayesnn.errors import InputError, require_count
from bayesnn.likelihoods import BernoulliLikelihood
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.likelihoods.targets import IGNORE_INDEX, is_ignored, require_labels
from bayesnn.pac_bayes.bounds import DELTA, DELTA_MC, MIN_EXAMPLES, require_confidence, risk_bound
from bayesnn.pac_bayes.examples import examples, shapes_of
from bayesnn.pac_bayes.gibbs import GibbsClassifier, is_wrong
from bayesnn.pac_bayes.repeats import RepeatFinder, Repeats
from bayesnn.pac_bayes.soundness import (
    fixed_tensor_assumption,
    require_certifiable_data,
    require_certifiable_model,
    require_data_free_prior,
    require_nothing_else_trainable,
)
from bayesnn.posteriors import require_posteriors
from bayesnn.predicting.batches import Batches, Data
from bayesnn.predicting.evidence import in_float64
from bayesnn.sampling.calls import take
from bayesnn.sampling.evaluating import same_random_state

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

DEFAULT_NUM_DRAWS = 150_000
MAX_PASSES = 1_000_000
_PASSES_AT_ONCE = 16
# Discounting more than this share of the examples draws a warning.
_NOTABLE_SHARE = 0.01
_REPEATS_HINT = ", or pass allow_repeats=True if they are independent draws"
FIXED_IN_ADVANCE = (
    "These were fixed before any result on the certification data was seen: the prior's means and "
    "std, the seed and any training behind those means, the architecture, the preprocessing, the "
    "split and both deltas. Every other choice that was tried on this data counts in num_priors"
)
ASSUMPTIONS = (
    "The certification examples are independent draws from the distribution that the classifier "
    "will meet, and the prior was not trained on them or on copies of them. Exact and near copies "
    "count once, and so do a table's rows that agree in many columns. A crop, or another photo of "
    "one patient, cannot be detected; name such groups.",
    "The model is in eval mode, so dropout is off, and it sees one example at a time. It answers "
    "the first class with the largest logit, or 1 if its only logit is above 0.",
    "Each prediction uses one fresh draw of all the weights, as under fixed_sample. The bound is "
    "not for the posterior mean, nor for an average over draws.",
)


@dataclass(frozen=True)
class Certificate:
    """A bound on a stochastic classifier's true error, with all that it is computed from.

    Attributes:
        risk_bound: the true error is at most this, with probability `confidence`.
        empirical_risk: the error over `num_draws` draws, on `num_data` examples or groups.
        kl: KL(posterior ‖ prior), in nats.
        delta: the chance that the bound fails through the data.
        delta_mc: the chance that it fails through the draws.
        num_priors: how many priors the bound has paid for.
        assumptions: what only the user can vouch for.
    """

    risk_bound: float
    confidence: float
    empirical_risk: float
    kl: float
    num_data: int
    num_draws: int
    delta: float
    delta_mc: float
    num_priors: int
    assumptions: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"With probability {self.confidence * 100:.10g}%, this stochastic classifier's true "
            f"error is at most {percent_above(self.risk_bound)}.\n"
            f"Empirical risk {self.empirical_risk:.5f} over {self.num_draws:,} draws on "
            f"{self.num_data:,} examples; KL {self.kl:,.1f} nats.\nThis assumes:\n"
        ) + "\n".join(f"- {assumption}" for assumption in self.assumptions)


def percent_above(bound: float) -> str:
    """The bound as a percentage, rounded up."""
    return f"{math.ceil(bound * 10_000) / 100:.2f}%"


def certify(
    model: nn.Module,
    data: Data,
    *,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    num_passes: int | None = None,
    num_priors: int = 1,
    allow_repeats: bool = False,
    prior_data: Data | None = None,
    ignore_index: int = IGNORE_INDEX,
    groups: "ArrayLike | None" = None,
) -> Certificate:
    """Bound the 0-1 risk of the Gibbs classifier, with probability 1 - delta - delta_mc.

    The bound is for eval mode. It is true only if the prior, the architecture, the preprocessing
    and the deltas were fixed before you saw any result on `data`, or else counted in `num_priors`.
    A prior that is centred on weights trained on `data` makes it false.

    Args:
        model: a Bayesian classifier, with logits of shape (examples, classes) or (examples, 1).
        data: examples that the prior never saw. The posterior may have been trained on them.
        delta: the chance that the bound fails through the data.
        delta_mc: the chance that it fails through the draws.
        num_passes: independent draws per example; by default, enough for 150,000 in all.
        num_priors: how many priors you have tried on this data, this one included. Another std,
            seed or architecture is another prior. The bound pays for each.
        allow_repeats: vouch that examples which are alike are independent draws, not copies.
        prior_data: the examples or inputs that the prior was trained on, to find copies of them.
            It is required after `posterior_as_prior`.
        ignore_index: the label of examples to leave out.
        groups: a label for each example, if some belong together, as a patient's do. The bound is
            then for an example of a new group. Without it, groups are sought in the inputs.

    Returns:
        The bound, with all that it was computed from and all that it assumes.
    """
    require_confidence(delta, delta_mc, num_priors)
    require_certifiable_model(model)
    if prior_data is None:
        require_data_free_prior(model)
    if groups is not None and isinstance(data, DataLoader):
        raise InputError("a loader may reorder the examples; with groups, give its dataset")
    with same_random_state(model):
        require_certifiable_data(data)
    with torch.no_grad():
        kl = math.fsum(in_float64(q).kl().item() for q in require_posteriors(model))
    if not math.isfinite(kl):
        raise InputError(f"cannot certify: the KL is {kl}; the model's training has diverged")
    kl = max(kl, 0.0)

    finder = RepeatFinder(model, prior_data)
    errors, num_passes, ignored = count_errors(model, data, num_passes, ignore_index, finder)
    group_ids = None
    if groups is not None:
        from bayesnn.groups.ids import read_groups  # A late import, as it needs more than torch.

        group_ids = read_groups(groups, len(ignored))[~ignored.numpy()]
    repeats = finder.repeats(group_ids, allow_repeats)
    num_data = int(repeats.firsts.sum())
    if num_data < min(MIN_EXAMPLES, len(errors)):
        raise InputError(
            f"cannot certify: all but {num_data} examples are there more than once, in another's "
            f"group, or in the prior's data; give new ones{'' if allow_repeats else _REPEATS_HINT}"
        )
    num_draws, risk = num_data * num_passes, repeats.risk(errors.double() / num_passes)
    bound = risk_bound(
        risk, kl, num_data, num_draws, delta=delta, delta_mc=delta_mc, num_priors=num_priors
    )

    repeat_notes = list(_repeat_notes(repeats))
    # Groups that the user named are no surprise.
    counted = repeats.firsts if groups is None else ~repeats.suspect
    num_discounted = int((~counted).sum() + repeats.by_chance.sum())
    if not allow_repeats and num_discounted > _NOTABLE_SHARE * len(errors):
        advice = "If all the examples are independent draws, pass allow_repeats=True."
        warnings.warn(" ".join([*repeat_notes, advice]), stacklevel=2)
    assumptions = (
        f"{FIXED_IN_ADVANCE}, which is {num_priors}.",
        *ASSUMPTIONS,
        *fixed_tensor_assumption(model),
        *repeat_notes,
    )
    if num_ignored := int(ignored.sum()):
        assumptions += (f"Inputs like the {num_ignored:,} with an ignored label do not count.",)
    confidence = 1 - delta - delta_mc
    return Certificate(
        bound, confidence, risk, kl, num_data, num_draws, delta, delta_mc, num_priors, assumptions
    )


def count_errors(
    model: nn.Module,
    data: Data,
    num_passes: int | None,
    ignore_index: int = IGNORE_INDEX,
    finder: RepeatFinder | None = None,
) -> tuple[Tensor, int, Tensor]:
    """Each labelled example's errors, the number of passes, and which examples were ignored."""
    if num_passes is None:
        with same_random_state(model):
            size = Batches(data, 1, torch.device("cpu")).num_examples
        num_passes = math.ceil(DEFAULT_NUM_DRAWS / (size or DEFAULT_NUM_DRAWS))
    require_count("num_passes", num_passes)
    if num_passes > MAX_PASSES:
        raise InputError(f"num_passes is over the limit of {MAX_PASSES:,}; leave it out")
    classifier, shapes = None, None
    errors: list[Tensor] = []
    masks: list[Tensor] = []
    for inputs, target in examples(model, data):
        if target.numel() == len(target):
            ignored = is_ignored(target.flatten(), ignore_index)
            inputs, target = take((inputs, target), ~ignored)
            masks.append(ignored.cpu())
        if not len(target):
            continue
        # An example's shape decides which layers get a single row.
        if classifier is None or shapes != shapes_of(inputs):
            classifier, shapes = GibbsClassifier(model, inputs), shapes_of(inputs)
        wrong = torch.zeros(len(target), dtype=torch.long, device=target.device)
        for done in range(0, num_passes, _PASSES_AT_ONCE):
            passes = classifier(inputs, len(target), min(_PASSES_AT_ONCE, num_passes - done))
            for logits in passes.split(len(target)):
                wrong += is_wrong(logits, target)
        if target.is_floating_point() and (target.frac().abs() > 0).any():
            raise InputError("cannot certify: the targets must be a classifier's whole labels")
        require_labels(target, max(passes.shape[-1], 2), ignore_index)
        if not errors:
            require_nothing_else_trainable(model, take(inputs, slice(0, 1)))
            # A final sigmoid would change the answer; a softmax would not.
            if passes.shape[-1] == 1:
                require_suitable_output(model, inputs, passes, BernoulliLikelihood())
        errors.append(wrong.cpu())
        if finder is not None:
            finder.add(inputs, target)
    if not errors:
        raise InputError("cannot certify: the data holds no example with a label")
    return torch.cat(errors), num_passes, torch.cat(masks)


def _repeat_notes(repeats: Repeats) -> Iterator[str]:
    num_repeats, by_chance = int(repeats.suspect.sum()), int(repeats.by_chance.sum())
    num_grouped, num_groups = len(repeats.suspect) - num_repeats, int(repeats.firsts.sum())
    if num_repeats:
        yield (
            f"The {num_repeats:,} further examples that repeat another's input, or nearly, may be "
            "copies. Their errors count and their successes do not, which raises the empirical "
            "risk."
        )
    if by_chance:
        yield (
            f"The {by_chance:,} examples that equal another are taken for independent draws. If "
            "they are copies, the bound is false."
        )
    if num_grouped > num_groups:
        yield (
            f"{num_grouped:,} examples fall into {num_groups:,} groups, and each group counts "
            "once. The bound is for an example of a new group."
        )
