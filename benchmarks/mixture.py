"""The cost of training ten small networks as one `Mixture`, beside that of training one."""

import functools

import measure
import torch
from torch import nn

import bayesnn as bnn

COMPONENTS, ROWS, COLUMNS = 10, 4096, 20


def network(width):
    layers = nn.Linear(COLUMNS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return bnn.bayesianize(nn.Sequential(*layers, nn.Linear(width, 1)), init_std=0.01)


def main():
    arguments = measure.parser(__doc__).parse_args()
    print(measure.describe(arguments.device))
    x = torch.randn(ROWS, COLUMNS)
    data, rows = (x, x.sum(1, keepdim=True).sin()), []

    def train(model):
        options = {"epochs": 5, "device": str(arguments.device), "progress": False}
        bnn.Trainer(model, bnn.GaussianLikelihood(), **options).fit(data)

    for threads in arguments.threads:
        torch.set_num_threads(threads)
        for width in 16, 64, 256:
            mixture = bnn.Mixture(network(width) for _ in range(COMPONENTS))
            models = {"one": network(width), "mixture": mixture}
            jobs = {name: functools.partial(train, model) for name, model in models.items()}
            seconds = measure.interleaved(jobs, arguments.device, rounds=5)
            rows.append([width, threads, measure.ratio(seconds["mixture"], seconds["one"])])
    measure.print_table(rows, ["Width", "Threads", f"{COMPONENTS} components, over one network"])


if __name__ == "__main__":
    main()
