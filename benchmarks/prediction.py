"""The cost of prediction: in bulk, with a Bayesian head, and one input at a time."""

import functools

import contenders
import measure
import numpy as np
import torch
from torchvision.models import resnet18

import bayesnn as bnn

INPUTS, SAMPLES = 10_000, 32
BUILD, SHAPE = contenders.NETWORKS["784-400-400-10"]


def looped(model, x):
    """Averaged probabilities, in the batches that `predict` uses."""
    return [sum(model(batch).softmax(-1) for _ in range(SAMPLES)) for batch in x.split(512)]


def bulk(device, rounds):
    plain, model = (make(BUILD)[0].to(device) for make in (contenders.plain, contenders.ours))
    many = torch.randn(10 * INPUTS, *SHAPE, device=device)
    x = many[:INPUTS]
    jobs = {"plain": lambda: looped(plain, x), "bayesnn": lambda: bnn.predict(model, x)}
    for name, (peer, _) in contenders.installed({"torchbnn": contenders.torchbnn}, BUILD):
        jobs[name] = functools.partial(looped, peer.to(device), x)
    seconds = measure.interleaved(jobs, device, rounds)
    baseline = seconds.pop("plain")
    for name, times in seconds.items():
        yield f"Bulk, {name}", times, baseline, "32 plain passes", jobs[name]
    larger = {
        "10× the inputs": lambda: bnn.predict(model, many),
        "10× the samples": lambda: bnn.predict(model, x, num_samples=10 * SAMPLES),
    }
    for name, times in measure.interleaved(larger, device, rounds=1).items():
        yield f"Bulk, {name}", times, np.median(seconds["bayesnn"]), "bulk, bayesnn", larger[name]


def head(device, rounds):
    plain, x = resnet18().eval().to(device), torch.randn(8, 3, 224, 224, device=device)
    model = bnn.bayesianize(plain, include="fc")
    jobs = {"plain": lambda: plain(x), "bayesnn": lambda: bnn.predict(model, x)}
    seconds = measure.interleaved(jobs, device, 3 * rounds, calls=2)
    title = "ResNet-18 with a Bayesian head, 8 images"
    yield title, seconds["bayesnn"], seconds["plain"], "one plain pass", jobs["bayesnn"]


def single(device, rounds):
    x = torch.randn(1, *SHAPE, device=device)
    ours = functools.partial(bnn.Predictor(contenders.ours(BUILD)[0].to(device)), x)
    jobs = {
        name: functools.partial(looped, peer.to(device), x)
        for name, (peer, _) in contenders.installed(contenders.PEERS, BUILD)
    }
    if jobs:
        seconds = measure.interleaved(jobs, device, rounds, calls=2)
        best = min(seconds, key=lambda name: np.median(seconds[name]))
        seconds = measure.interleaved({best: jobs[best], "ours": ours}, device, 5 * rounds, calls=3)
        yield (
            f"One input, the best peer ({best})",
            seconds[best],
            seconds["ours"],
            "Predictor",
            jobs[best],
        )


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the quick parts take more")
    parser.add_argument("--parts", nargs="+", default=["bulk", "head", "single"])
    parser.add_argument("--no-memory", action="store_true", help="skip the second, profiled run")
    arguments = parser.parse_args()
    device, parts = arguments.device, {"bulk": bulk, "head": head, "single": single}
    print(measure.describe(device))
    torch.set_grad_enabled(False)
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        rows = [
            [
                title,
                f"{1000 * np.median(times):,.0f}",
                f"{measure.ratio(times, baseline)} × {against}",
                "" if arguments.no_memory else f"{measure.peak_megabytes(job, device):.0f}",
            ]
            for part in arguments.parts
            for title, times, baseline, against, job in parts[part](device, arguments.rounds)
        ]
        headers = f"32 samples, {threads} thread(s)", "ms", "Cost [quartiles]", "Peak MiB"
        measure.print_table(rows, headers)


if __name__ == "__main__":
    main()
