"""The same networks in plain torch, bayesnn and its peers. Each gives a model and its KL."""

import functools

from torch import nn

import bayesnn as bnn


def mlp(width):
    def build(linear, _):
        return nn.Sequential(
            linear(784, width), nn.ReLU(), linear(width, width), nn.ReLU(), linear(width, 10)
        )

    return build, (784,)


def cnn(linear, conv):
    return nn.Sequential(
        *(conv(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(conv(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), linear(1600, 128), nn.ReLU(), linear(128, 10)),
    )


def resnet18(*_):
    """It is built plain, so only what converts a model can take it."""
    from torchvision import models

    return models.resnet18()


# A builder that takes the layer classes, and the shape of one input.
NETWORKS = {
    "784-400-400-10": mlp(400),
    "784-1200-1200-10": mlp(1200),
    "CNN": (cnn, (1, 28, 28)),
    "ResNet-18": (resnet18, (3, 224, 224)),
}


def networks_for(device):
    """A step of the ResNet takes a CPU many seconds, and is what matters most on a GPU."""
    small = [name for name in NETWORKS if name != "ResNet-18"]
    return small if device.type == "cpu" else ["ResNet-18", *small]


def plain(build):
    return build(nn.Linear, nn.Conv2d), None


def ours(build, estimator="weight"):
    if build is resnet18:
        return bnn.bayesianize(build(), init_std=0.01, estimator=estimator), bnn.kl_divergence
    layers = bnn.BayesianLinear, bnn.BayesianConv2d
    return build(*(functools.partial(x, estimator=estimator) for x in layers)), bnn.kl_divergence


def from_layers(build, linear, conv):
    if build is resnet18:
        raise NotImplementedError("this benchmark builds no ResNet from its layers")
    return build(linear, conv)


def torchbnn(build):
    import torchbnn as peer

    layers = (functools.partial(x, 0, 0.1) for x in (peer.BayesLinear, peer.BayesConv2d))
    return from_layers(build, *layers), peer.BKLLoss(reduction="sum")


def bayesian_torch(build, estimator="Reparameterization"):
    from bayesian_torch import layers

    model = from_layers(build, *(getattr(layers, x + estimator) for x in ("Linear", "Conv2d")))
    bayesian = [layer for layer in model if hasattr(layer, "kl_loss")]
    for layer in bayesian:
        layer.dnn_to_bnn_flag = True  # Return a plain tensor, and compute the KL once.
    return model, lambda _: sum(layer.kl_loss() for layer in bayesian)


def blitz(build):
    from blitz.losses import kl_divergence_from_nn
    from blitz.modules import BayesianConv2d, BayesianLinear

    model = from_layers(build, BayesianLinear, lambda i, o, k: BayesianConv2d(i, o, (k, k)))
    return model, kl_divergence_from_nn


def torchbayesian(build):
    from torchbayesian.bnn import BayesianModule

    return BayesianModule(plain(build)[0]), lambda model: model.kl_divergence()


PEERS = {
    "torchbnn": torchbnn,
    "bayesian-torch": bayesian_torch,
    "blitz": blitz,
    "torchbayesian": torchbayesian,
}


def installed(contenders, *arguments):
    for name, make in contenders.items():
        try:
            yield name, make(*arguments)
        except (ImportError, NotImplementedError) as error:
            print(f"Skipping {name}: {error}.")
