"""The cost of a full training step, with the KL and the update, over that of plain torch."""

import functools
import importlib
from unittest import mock

import contenders
import measure
import numpy as np
import torch
from torch.nn.functional import cross_entropy

import bayesnn as bnn
from bayesnn.kernels import native

BATCH_SIZE, NUM_DATA = 128, 60_000
# A tiny rate keeps every model near its start, away from overflow and denormal numbers.
RATE = 1e-7
HAS_KERNEL = native.available


def loop(model, optimizer, kl=None):
    def update(x, y):
        loss = cross_entropy(model(x), y)
        (loss if kl is None else loss + kl(model) / NUM_DATA).backward()
        optimizer.step()
        optimizer.zero_grad()

    return update


def with_adam(make):
    """Torch's fused Adam, with any KL in the loss."""

    def contender(build, device):
        model, kl = make(build)
        return loop(model, torch.optim.Adam(model.to(device).parameters(), RATE, fused=True), kl)

    return contender


def holding_kl(name, estimator="weight"):
    def contender(build, device):
        model = contenders.ours(build, estimator)[0].to(device)
        return loop(model, slowed(getattr(bnn, name)(model, NUM_DATA)))

    return contender


def in_trainer(**options):
    def contender(build, device):
        from bayesnn.training.options import TrainerOptions
        from bayesnn.training.step import Step

        model = contenders.ours(build)[0].to(device)
        objective = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), NUM_DATA)
        step = Step(objective, TrainerOptions(**options), device)
        slowed(step.optimizer)
        return step

    return contender


def without_onednn(contender):
    """With the matrix products of plain torch, which on AMD CPUs are the slower ones."""

    def patched(build, device):
        linear = importlib.import_module("bayesnn.kernels.linear")
        return mock.patch.object(linear, "_PREFERS_ONEDNN", False)(
            contender(build, device).__call__
        )

    return patched


def slowed(optimizer):
    optimizer.param_groups[0]["lr"] = RATE
    return optimizer


def ivon(build, device):
    from ivon import IVON

    model = contenders.plain(build)[0].to(device)
    optimizer = IVON(model.parameters(), lr=RATE, ess=NUM_DATA)

    def update(x, y):
        with optimizer.sampled_params(train=True):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
        optimizer.step()

    return update


PLAIN, PURE = "plain torch", ", pure torch"
PEERS = {name: with_adam(make) for name, make in contenders.PEERS.items()} | {"ivon-opt": ivon}
OURS = {
    "ELBOAdam": holding_kl("ELBOAdam"),
    "NaturalGradient": holding_kl("NaturalGradient"),
    "Adam on ELBOLoss": with_adam(contenders.ours),
}
CONTENDERS = {
    PLAIN: with_adam(contenders.plain),
    **OURS,
    "Trainer, adam": in_trainer(),
    "Trainer, adam, torch's products": without_onednn(in_trainer()),
    "Trainer, natural": in_trainer(optimizer="natural"),
    **{name + PURE: contender for name, contender in OURS.items()},
    **PEERS,
    "ELBOAdam, local": holding_kl("ELBOAdam", "local"),
    "ELBOAdam, Flipout": holding_kl("ELBOAdam", "flipout"),
    "bayesian-torch, Flipout": with_adam(
        functools.partial(contenders.bayesian_torch, estimator="Flipout")
    ),
}
# What each is timed against, besides plain torch. BEST_PEER is whichever is fastest in the run.
BEST_PEER = object()
BASELINES = {
    "ELBOAdam": [BEST_PEER, "ivon-opt"],
    "NaturalGradient": [BEST_PEER, "ivon-opt"],
    "Trainer, adam": ["ELBOAdam"],
    "Trainer, adam, torch's products": ["ELBOAdam"],
    "Trainer, natural": ["NaturalGradient"],
    "ELBOAdam" + PURE: ["Adam on ELBOLoss" + PURE],
    "NaturalGradient" + PURE: ["Adam on ELBOLoss" + PURE],
    "ELBOAdam, Flipout": ["bayesian-torch, Flipout"],
}


def make_step(name, update, x, y):
    def step():
        native.available = HAS_KERNEL and not name.endswith(PURE)
        update(x, y)

    step()
    return step


def compare(network, names, device, rounds):
    build, shape = contenders.NETWORKS[network]
    x = torch.randn(BATCH_SIZE, *shape, device=device)
    y = torch.randint(10, (BATCH_SIZE,), device=device)
    has_two_paths = HAS_KERNEL and device.type == "cpu"
    chosen = {n: CONTENDERS[n] for n in [PLAIN, *names] if has_two_paths or not n.endswith(PURE)}
    updates = contenders.installed(chosen, build, device)
    steps = {name: make_step(name, update, x, y) for name, update in updates}
    seconds = measure.interleaved(steps, device, rounds, calls=3)
    best = min(PEERS.keys() & seconds, key=lambda name: np.median(seconds[name]), default=None)
    for name, times in seconds.items():
        baselines = dict.fromkeys(best if r is BEST_PEER else r for r in BASELINES.get(name, []))
        yield [
            name,
            f"{1000 * np.median(times):.1f}",
            measure.ratio(times, seconds[PLAIN]),
            "; ".join(
                f"{measure.ratio(seconds[r], times)} × {r}" for r in baselines if r in seconds
            ),
            f"{measure.peak_megabytes(steps[name], device):.1f}",
        ]


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=contenders.NETWORKS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    device = arguments.device
    print(measure.describe(device))
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        for network in arguments.networks or contenders.networks_for(device):
            rows = list(compare(network, arguments.contenders, device, arguments.rounds))
            title = f"{network}, {threads} thread(s)"
            headers = title, "ms", "Cost over plain [quartiles]", "Speed", "Peak MiB"
            measure.print_table(rows, headers)


if __name__ == "__main__":
    main()
