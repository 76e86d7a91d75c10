"""Half-trained mixtures. Run with release 595e897, this wrote `format_1/`; never run it again."""

import contextlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import bayesnn as bnn

FOLDER = Path(__file__).with_name("format_1")
SCHEDULED = {"scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)}
# Each is named for how the release ran it. A clip now runs batched.
CASES = {
    "in_turn": (nn.Tanh, {"max_grad_norm": 0.1}),
    "in_turn_scheduled": (nn.Tanh, {"max_grad_norm": 0.1, **SCHEDULED}),
    "batched_scheduled": (lambda: nn.Softmax(1), SCHEDULED),
}


def fit(case, out, callback=None):
    """The parameters after four epochs. With next to no noise, the draws do not show."""
    activation, options = CASES[case]
    plain = (nn.Sequential(nn.Linear(2, 2, False), activation(), nn.Linear(2, 1)) for _ in range(2))
    mixture = bnn.Mixture(bnn.bayesianize(network.double(), init_std=1e-12) for network in plain)
    parts = nn.ModuleList([mixture, bnn.GaussianLikelihood().double()])
    x = torch.arange(32.0).double().sin().view(16, 2)
    options = options | {"epochs": 4, "lr": 0.01, "seed": 0, "device": "cpu", "progress": False}
    bnn.Trainer(*parts, out=out, callback=callback, **options).fit((x, x[:, :1]), resume=True)
    return {name: parameter.detach() for name, parameter in parts.named_parameters()}


def stop_after_two(record):
    if record["epoch"] == 2:
        raise KeyboardInterrupt


if __name__ == "__main__":
    for case in CASES:
        torch.manual_seed(0)
        with contextlib.suppress(KeyboardInterrupt):
            fit(case, FOLDER / case, stop_after_two)
        (FOLDER / case / "history.csv").unlink()
        torch.manual_seed(0)
        save_file(fit(case, Path("whole", case)), FOLDER / case / "expected.safetensors")
