"""The trainer's options.

Configs and command-line flags are made from the same fields, so this module imports no torch.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import model_validator

from bayesnn.records import Options, option

_MAX_DRAWS = 10_000
NATURAL_LR = 0.05  # The default of `NaturalGradient`.
LR_HELP = f"the peak learning rate; {NATURAL_LR:g} by default with the natural gradient"


class TrainerOptions(Options):
    epochs: int = option(10, "passes over the training data", gt=0)
    batch_size: int = option(128, "examples per batch, in each process", gt=0, lt=2**63)
    accumulate: int = option(1, "batches whose gradients make one step", gt=0, lt=2**63)
    optimizer: Literal["adam", "natural"] = option("adam", "Adam, or the natural gradient")
    lr: float = option(1e-3, LR_HELP, gt=0)
    schedule: Literal["cosine", "constant"] = option("cosine", "how the learning rate decays")
    beta: float = option(1.0, "weight of the KL; anything but 1 is tempered", ge=0)
    kl_warmup: float = option(0.0, "epochs over which the KL's weight rises to beta", ge=0)
    train_samples: int = option(1, "draws per step; their losses are averaged", gt=0, le=_MAX_DRAWS)
    val_samples: int = option(4, "draws per validation", gt=0, le=_MAX_DRAWS)
    check_every: int = option(1, "epochs between validations and between checkpoints", gt=0)
    patience: int | None = option(
        None, "stop after this many epochs with no better validation NLL, and keep the best", gt=0
    )
    weight_decay: float = option(0.0, "as in AdamW, on weight matrices that have no prior", ge=0)
    max_grad_norm: float | None = option(None, "clip the gradient to this norm", gt=0)
    seed: int | None = option(None, "seed of the data order and the noise", ge=0, lt=2**63)
    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps; auto tries CUDA, MPS, CPU")
    precision: Literal["fp32", "bf16"] = option("fp32", "bf16 autocasts; the KL stays in fp32")
    compile: bool = option(False, "run the step through torch.compile")
    find_unused_parameters: bool = option(False, "let DDP accept parameters with no gradient")
    progress: bool = option(True, "show a progress bar")

    def beta_at(self, epochs_done: float) -> float:
        """The KL's weight, which rises linearly over the warm-up."""
        return self.beta * (min(epochs_done / self.kl_warmup, 1) if self.kl_warmup else 1)

    @model_validator(mode="before")
    @classmethod
    def _default_natural_lr(cls, values: Any) -> Any:
        is_natural = isinstance(values, Mapping) and values.get("optimizer") == "natural"
        return {"lr": NATURAL_LR, **values} if is_natural else values
