"""A model's outputs under many weight draws, with each draw made once."""

import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bayesnn import _torch, kernels
from bayesnn.errors import InputError
from bayesnn.posteriors import Posterior, named_posteriors
from bayesnn.posteriors.mixture import Mixture, mixture_in, posteriors_by_component
from bayesnn.posteriors.slot import Hold
from bayesnn.sampling.calls import Inputs, call_model, cloned, common_length
from bayesnn.sampling.evaluating import seeded_generators
from bayesnn.sampling.memory import estimate_activations, free_bytes, is_out_of_memory
from bayesnn.sampling.modes import holding, is_free
from bayesnn.sampling.state import SavedState

# Bounds on the draws that run together, which keep memory from growing with their number.
_MAX_STACKED_DRAWS = 32
_MAX_STACKED_VALUES = 2**26
# On a GPU they may fill its free memory, at this many bytes a value: 4, and as much for each of
# the norms and activations that follow, which are not counted.
_BYTES_PER_VALUE = 32
# This many values fit on any GPU, and asking the driver would cost more than the work.
_FEW_VALUES = 2**20
# Up to this batch size, a pass costs more in overhead than in arithmetic.
_FEW_ROWS = 8

_cannot_vectorise: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Turn(NamedTuple):
    """A mixture's component, or any other model whole, with the posteriors that it draws from."""

    network: nn.Module
    posteriors: list[Posterior]
    mixture: Mixture | None = None
    component: int | None = None

    @property
    def free_posteriors(self) -> list[Posterior]:
        """The posteriors whose draw no enclosing mode has decided."""
        return list(filter(is_free, self.posteriors))

    def taken(self) -> AbstractContextManager[None]:
        """A context in which the model runs this component."""
        if self.mixture is None:
            return nullcontext()
        return self.mixture.choosing(self.component)


def turns_of(model: nn.Module) -> list[Turn]:
    """A turn for each component, or only for the one that `fixed_sample` holds."""
    mixture, posteriors = mixture_in(model), posteriors_by_component(model)
    if mixture is None:
        return [Turn(model, posteriors[0])]
    turns = [Turn(mixture[index], part, mixture, index) for index, part in enumerate(posteriors)]
    return turns if mixture.slot.component is None else [turns[mixture.slot.component]]


def samples_each(num_samples: int, num_turns: int) -> int:
    """Each component's number of draws. It is rounded up, so that all weigh the same."""
    return math.ceil(num_samples / num_turns)


@torch.no_grad()
def draw_weights(posterior: Posterior, count: int) -> Tensor:
    """`count` fresh draws, stacked, with no gradient. If `is_drawn_on_outputs`, their noise."""
    return posterior.noise(count) if posterior.is_drawn_on_outputs else posterior.draws(count)


class DrawGuard:
    """Keeps one draw's pass from changing the next one's inputs, or the model's state.

    The model gets copies of its inputs, until one call shows that it does not write to them.
    """

    def __init__(self, state: SavedState) -> None:
        self.state, self._only_reads = state, False

    def end_draw(self) -> None:
        self.state.restore_between_draws()

    def call(self, model: nn.Module, inputs: Inputs) -> Tensor:
        output = call_model(model, inputs) if self._only_reads else self._on_copies(model, inputs)
        # The output may be a hidden state that is about to be restored.
        return output.clone() if self.state.may_change else output

    def _on_copies(self, model: nn.Module, inputs: Inputs) -> Tensor:
        copies = cloned(inputs)
        output = call_model(model, copies)
        # An object such as a graph may have had a field replaced, which no count shows.
        leaves = [leaf for leaf in _torch.tree_leaves(copies) if hasattr(type(leaf), "clone")]
        self._only_reads = all(isinstance(t, Tensor) and _torch.write_count(t) == 0 for t in leaves)
        return output


def call_with_draws(
    model: nn.Module,
    inputs: Inputs,
    posteriors: Sequence[Posterior],
    draws: Sequence[Tensor],
    guard: DrawGuard | None = None,
) -> Tensor:
    """The outputs under each of the stacked `draws`, stacked.

    It vectorises over the draws, so work that no random weight feeds, such as a deterministic
    backbone, is done once.
    """

    def call(*weights: Tensor) -> Tensor:
        pairs = zip(posteriors, weights, strict=True)
        with holding(
            [(q, Hold("noise" if q.is_drawn_on_outputs else "weights", w)) for q, w in pairs]
        ):
            return guard.call(model, inputs) if guard else call_model(model, cloned(inputs))

    def looped() -> Tensor:
        outputs = []
        for weights in zip(*draws, strict=True):
            outputs.append(call(*weights))
            if guard:
                guard.end_draw()
        return torch.stack(outputs)

    if not draws or len(draws[0]) == 1:
        return call(*(draw[0] for draw in draws)).unsqueeze(0)
    is_exporting = torch.compiler.is_exporting()
    if torch.compiler.is_dynamo_compiling() or (is_exporting and not _exports_stacked(model)):
        return looped()
    if model not in _cannot_vectorise:
        if (outputs := _vectorised(call, draws)) is not None:
            return outputs
        if guard:
            guard.state.restore()
    outputs = looped()  # An error in the model itself is raised here.
    _cannot_vectorise.add(model)
    return outputs


def _vectorised(call: Callable[..., Tensor], draws: Sequence[Tensor]) -> Tensor | None:
    """`try_vmap`, on half of the draws at a time for as long as memory runs out."""
    try:
        return try_vmap(call, *draws)
    except torch.OutOfMemoryError:
        if len(draws[0]) == 1:
            raise
    # This is outside the handler, whose traceback holds the failed attempt's tensors.
    outputs = []
    for half in zip(*(draw.chunk(2) for draw in draws), strict=True):
        if (output := _vectorised(call, half)) is None:
            return None
        outputs.append(output)
    return torch.cat(outputs)


def try_vmap(function: Callable[..., Tensor], *arguments: object) -> Tensor | None:
    """The function under `vmap`, or None if that fails, as where it branches on data.

    Running out of memory says nothing about the function, and raises `torch.OutOfMemoryError`.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(function, randomness="different")(*arguments)
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(*error.args) from error
        return None


def _exports_stacked(model: nn.Module) -> bool:
    """Whether the draws share a backbone, and then meet only layers that export under `vmap`.

    For many others, such as BatchNorm, `vmap` fixes the batch size.
    """
    layers = [m for m in model.modules() if next(m.parameters(recurse=False), None) is not None]
    leaves = [m for m in model.modules() if isinstance(m, Posterior) or not list(m.children())]
    tail = list(itertools.dropwhile(lambda m: not isinstance(m, Posterior), leaves))
    is_dense_head = all(m.mean.ndim <= 2 for m in tail if isinstance(m, Posterior))
    has_norm = any("Norm" in type(module).__name__ for module in tail)
    return not isinstance(layers[0], Posterior) and is_dense_head and not has_norm


def sample_outputs(
    model: nn.Module,
    batches: Sequence[Inputs],
    num_samples: int,
    state: SavedState,
    seed: int | None = None,
) -> Iterator[Tensor]:
    """Run the model under `num_samples` draws, and yield outputs of shape (draws, examples, ...).

    Call it inside `evaluating`, which gives the `state` that each draw starts from. An enclosing
    `posterior_mean` or `fixed_sample` is respected. A mixture's components take turns, and each
    gets as many draws. A `seed` gives the same draws whatever the batches are.
    """
    turns, guard = turns_of(model), DrawGuard(state)
    count = samples_each(num_samples, len(turns))
    size = min(draws_at_once(t.network, t.free_posteriors, b) for t in turns for b in batches)
    shapes, heap = set(), kernels.HeapReserve()
    seeds = None if seed is None else _seeds_from(seed, count, len(turns))
    for start, (index, turn) in itertools.product(range(0, count, size), enumerate(turns)):
        posteriors = turn.free_posteriors
        if seeds is None:
            draws = [draw_weights(q, min(size, count - start)) for q in posteriors]
        else:
            draws = _seeded_draws(posteriors, seeds[start : start + size, index].tolist())
        with turn.taken():
            outputs = [call_with_draws(model, batch, posteriors, draws, guard) for batch in batches]
        guard.end_draw()
        if outputs[0].is_cpu:
            heap.renew()
        if len(turns) > 1:
            shapes.add(tuple(outputs[0].shape[1:]))
        if len(shapes) > 1:
            raise InputError(f"the components' outputs have shapes {shapes}; give them one shape")
        if len(outputs) > 1:
            require_joinable([output.shape[1:] for output in outputs])
        yield outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _seeds_from(seed: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(int(seed))
    return torch.randint(2**62, shape, generator=generator, device="cpu")


def _seeded_draws(posteriors: Sequence[Posterior], seeds: Sequence[int]) -> list[Tensor]:
    """A draw for each seed, so that none depends on how many are made at once."""
    each = []
    for seed in seeds if posteriors else ():
        with seeded_generators(seed, posteriors[0].mean.device):
            each.append([draw_weights(posterior, 1) for posterior in posteriors])
    return each[0] if len(each) == 1 else [torch.cat(all_) for all_ in zip(*each, strict=True)]


def require_joinable(shapes: Sequence[torch.Size]) -> None:
    """Refuse batches' outputs that cannot be joined along their first dimension."""
    for shape in shapes:
        if not shape or shape[1:] != shapes[0][1:]:
            raise InputError(
                f"the batches' outputs have shapes {tuple(shapes[0])} and {tuple(shape)}, which "
                "do not join; make the model put out a row for each example, pad the batches to "
                "one length, or predict each batch by itself with batch_size=None"
            )


def free_posteriors(model: nn.Module) -> list[Posterior]:
    """The posteriors whose draw no enclosing mode has decided."""
    return [posterior for _, posterior in named_posteriors(model) if is_free(posterior)]


def draws_at_once(
    model: nn.Module, posteriors: Sequence[Posterior], batch: Inputs, *, held: bool = False
) -> int:
    """How many draws to run together on a batch. Held draws take no further memory."""
    if not posteriors:
        return 1
    num_random = sum(posterior.mean.numel() for posterior in posteriors)
    is_small = held and (common_length(batch) or 1) <= _FEW_ROWS
    if not is_small and not _gains_from_stacking(model, posteriors, num_random):
        return 1
    activations = estimate_activations([q.mean for q in posteriors], batch)
    if activations is None:
        return 1
    values = max(activations + (0 if held else num_random), 1)
    surely_fits = _MAX_STACKED_DRAWS * values <= _FEW_VALUES
    free = None if surely_fits else free_bytes(posteriors[0].mean.device)
    room = _MAX_STACKED_VALUES if free is None else free // _BYTES_PER_VALUE
    return max(1, min(_MAX_STACKED_DRAWS, room // values))


def _gains_from_stacking(
    model: nn.Module, posteriors: Sequence[Posterior], num_random: int
) -> bool:
    matrices = [p for p in model.parameters() if p.ndim > 1]
    random = {id(p) for q in posteriors for p in q.parameters()}
    backbone = list(itertools.takewhile(lambda p: id(p) not in random, matrices))
    if any(id(p) not in random for p in matrices[len(backbone) :]):
        return False  # Deterministic layers of unknown cost would run on every draw's activations.
    # One draw fills a CPU, so there the draws must share most of the work.
    return not posteriors[0].mean.is_cpu or sum(p.numel() for p in backbone) >= num_random
