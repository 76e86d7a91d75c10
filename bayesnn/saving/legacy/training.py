"""Opens the trainer's checkpoints of format 1."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from bayesnn.posteriors import Mixture

# For checkpoints that name no optimiser or scheduler.
DEFAULT_NOTES = {"optimizer": "adam", "scheduler": None}
_IN_TURN, _BATCHED = "optimizer.model.components.", "optimizer.model.network."


def renamed_checkpoint(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The tensors of a table's stack or of a mixture, under today's names."""
    if "objective.model.learners" in tensors and "learners" not in model.state_dict():
        return {
            name.replace(".model.stack.", ".model.body.", 1): tensor
            for name, tensor in tensors.items()
            if not name.endswith(".model.learners")
        }
    if not isinstance(model, Mixture):
        return tensors
    # The optimiser's state showed whether the components ran batched or in turn.
    renamed = {}
    for name, tensor in tensors.items():
        if not name.startswith(_BATCHED):
            renamed[name.replace(_IN_TURN, "optimizer.model.", 1)] = tensor
            continue
        for index, part in enumerate(tensor if tensor.ndim else [tensor] * len(model)):
            renamed[f"optimizer.model.{index}.{name.removeprefix(_BATCHED)}"] = part
    return renamed


def state_by_name(
    optimizer: dict[str, Any], names: Iterable[list[str]], trained: nn.Module
) -> dict[str, Tensor]:
    """Beside a custom scheduler, a built-in optimiser's state was saved by position.

    `names` holds, for each of today's positions, the parameters of `trained` that it stands for.
    """
    if not optimizer.get("state"):
        return {}
    names = list(names)
    ordered = [f"optimizer.{name}" for each in names for name in each]
    if len(ordered) > len(names):  # Batched today; in turn, each component's came together.
        wanted = set(ordered)
        ordered = [f"optimizer.{name}" for name, _ in trained.named_parameters()]
        ordered = [name for name in ordered if name in wanted]
    if len(ordered) > sum(len(group["params"]) for group in optimizer["param_groups"]):
        ordered = [name.replace("optimizer.model.0.", _BATCHED) for name in ordered]
        ordered = [name for name in ordered if name.startswith((_BATCHED, "optimizer.likelihood."))]
    tensors = {
        f"{ordered[position]}/{key}": value
        for position, state in optimizer["state"].items()
        for key, value in state.items()
    }
    return renamed_checkpoint(tensors, trained.get_submodule("model"))
