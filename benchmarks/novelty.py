"""What the novelty score costs: time beside a plain pass, and memory for ResNet-50.

The networks are untrained and the inputs random, as neither changes the work.
"""

import argparse
import resource
import sys
import time

import measure
import torch
import torchvision
from zoo_entries import ENTRIES, NUM_TOKENS, NUM_WORDS

import bayesnn as bnn
from bayesnn.cli.process import keep_freed_memory

CPU = torch.device("cpu")


def relative_time(name):
    model, count = ENTRIES[name].build(0).eval(), 1024
    x, y = torch.rand(count, 1, 28, 28), torch.randint(6, (count,))
    if name in ("transformer", "lstm"):
        is_word = torch.arange(NUM_TOKENS) < torch.randint(3, NUM_TOKENS + 1, (count, 1))
        x = torch.randint(1, NUM_WORDS, (count, NUM_TOKENS)) * is_word
    novelty = bnn.calibrate(model, (x[:64], y[:64]), train_data=(x[64:], y[64:])).novelty

    def scored():
        with novelty.watching(model) as scores:
            model(x[:64])
        return scores()

    with torch.no_grad():
        jobs = {"plain": lambda: model(x[:64]), "scored": scored}
        seconds = measure.interleaved(jobs, CPU, rounds=15, calls=5)
    added = seconds["scored"] - seconds["plain"]
    return [name, f"{1e3 * seconds['plain'].min():.2f}", measure.ratio(added, seconds["plain"])]


class RandomPhotos(torch.utils.data.Dataset):
    def __init__(self, count, side):
        self.count, self.side = count, side

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.randn(3, self.side, self.side), index % 1000


def resnet_memory(side):
    """Of `calibrate`, with enough rows to reach every limit."""
    model, started = torchvision.models.resnet50().eval(), time.process_time()
    predictor = bnn.calibrate(model, RandomPhotos(5000, side), train_data=RandomPhotos(10**5, side))
    unit = 2**30 if sys.platform == "darwin" else 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    stored = sum(buffer.nbytes for buffer in predictor.novelty.buffers()) / 2**20
    print(f"\nResNet-50, 1,000 classes, {side} × {side}: the process peaks at {peak:.2f} GiB")
    print(f"in {time.process_time() - started:.0f} s, and the score holds {stored:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--resnet", type=int, metavar="SIDE", help="memory, at this image size")
    arguments = parser.parse_args()
    print(measure.describe(CPU))
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    if arguments.resnet:
        resnet_memory(arguments.resnet)
        return
    keep_freed_memory()
    rows = map(relative_time, ["cnn", "residual", "mlp", "transformer", "lstm"])
    measure.print_table(list(rows), ["Batch 64", "Plain pass, ms", "Novelty, in plain passes"])


if __name__ == "__main__":
    main()
