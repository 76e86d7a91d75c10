"""What each fast path of bayesnn/kernels gains: a job's cost without it, over its cost with it.

A path that shows no gain here should be deleted. Those for devices are judged by their launches,
which tests/test_gpu_path.py counts.
"""

import contextlib
import functools
import importlib
from unittest import mock

import contenders
import measure
import torch
from training_step import BATCH_SIZE, CONTENDERS

import bayesnn as bnn
from bayesnn import kernels
from bayesnn.kernels import divergence, native, reference
from bayesnn.optimizers import base
from bayesnn.predicting.moments.rules import activations
from bayesnn.training.ahead import DrawsAhead

CPU = torch.device("cpu")
linear = importlib.import_module("bayesnn.kernels.linear")


def draw_by_formula(mean, log_std, given=None):
    values = kernels.standard_normal(log_std) if given is None else kernels.noise_values(given)
    return reference.draw(mean, log_std, values)


def step(contender, build, shape):
    x, y = torch.randn(BATCH_SIZE, *shape), torch.randint(10, (BATCH_SIZE,))
    update = CONTENDERS[contender](build, CPU)

    def job():
        update(x, y)
        if hasattr(update, "optimizer"):  # The peak then counts the gradients, as in the loop.
            update.optimizer.zero_grad()

    return job


def one_row(build, shape):
    return functools.partial(bnn.Predictor(contenders.ours(build)[0]), torch.randn(1, *shape))


def by_moments(build, shape):
    predictor = bnn.Predictor(contenders.ours(build)[0], method="moments")
    return functools.partial(predictor, torch.randn(BATCH_SIZE, *shape))


LOOP, TRAINER = (functools.partial(step, name) for name in ("Adam on ELBOLoss", "Trainer, adam"))
NO_KERNEL = native, "available", False
NOT_FUSED = base, "_as_fusable", lambda _: None
NOT_KEPT = DrawsAhead, "if_safe", lambda *_: None
NO_ONEDNN = linear, "_PREFERS_ONEDNN", False
# Each path's job, what turns the path off, and what is off on both sides.
PATHS = {
    "The C kernel": (TRAINER, NO_KERNEL, NO_ONEDNN),
    "The update with the KL, in C": (TRAINER, NOT_FUSED, NOT_KEPT),
    "The draw kept for the update": (TRAINER, NOT_KEPT, NO_ONEDNN),
    "Products by oneDNN, on AMD CPUs": (TRAINER, NO_ONEDNN),
    "Held noise as a key": (TRAINER, (kernels, "lazy_normal", kernels.standard_normal), NOT_KEPT),
    "One row under stacked draws, in C": (one_row, (linear, "_MAX_ROWS", 0)),
    "A ReLU's moments, in C": (by_moments, (activations, "suits_native", lambda _: False)),
    "No kernel: the update with the KL, in slices": (TRAINER, NOT_FUSED, NO_KERNEL),
    "No kernel: the draw's own backward": (LOOP, (kernels, "draw", draw_by_formula), NO_KERNEL),
    "No kernel: the KL's own backward": (
        LOOP,
        (divergence, "_in_torch", divergence._by_formula),
        NO_KERNEL,
    ),
}


def patched(job, patches):
    def run():
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            job()

    return run


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--network", choices=contenders.NETWORKS, default="784-400-400-10")
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    if not native.available or arguments.device != CPU:
        parser.error("this needs the C kernel, and runs on the CPU")
    print(measure.describe(CPU))
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        rows = []
        for name in arguments.paths:
            make_job, turn_off, *common = PATHS[name]
            network = contenders.NETWORKS[arguments.network]
            unchanged = *turn_off[:2], getattr(*turn_off[:2])  # Patching costs both sides alike.
            sides = {"with": [unchanged, *common], "without": [turn_off, *common]}
            # A `Trainer` step chooses its path once, so each side has its own.
            jobs = {side: patched(make_job(*network), patches) for side, patches in sides.items()}
            seconds = measure.interleaved(jobs, CPU, arguments.rounds, calls=3)
            peaks = " → ".join(f"{measure.peak_megabytes(run, CPU):.1f}" for run in jobs.values())
            rows.append([name, measure.ratio(seconds["without"], seconds["with"]), peaks])
        title = f"{arguments.network}, {threads} thread(s)"
        measure.print_table(rows, [title, "Cost without it [quartiles]", "Peak MiB"])


if __name__ == "__main__":
    main()
