"""A Bayesian U-Net labels each pixel of scenes of MNIST digits, against a plain U-Net."""

import argparse

import torch
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import nn

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.data.mnist import load_images

BACKGROUND, VOID = 10, 255
LIKELIHOOD = bnn.CategoricalLikelihood(class_dim=1, ignore_index=VOID)


def scenes(images, classes, count):
    """Three half-size images on each noisy canvas. Their faint edges get the ignored label."""
    glyphs = nn.functional.avg_pool2d(images, 2)[:, 0]
    x, y = torch.zeros(count, 1, 32, 32), torch.full((count, 32, 32), BACKGROUND)
    for canvas, labels in zip(x[:, 0], y, strict=True):
        for pick in torch.randint(len(glyphs), (3,)):
            box = tuple(slice(start, start + 14) for start in torch.randint(19, (2,)).tolist())
            canvas[box] = canvas[box].maximum(glyphs[pick])
            labels[box][glyphs[pick] > 0.1] = VOID
            labels[box][glyphs[pick] > 0.3] = classes[pick]
    return x + 0.1 * torch.randn_like(x), y


def block(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle = block(1, 12), block(12, 24, stride=2)
        self.bottom = nn.Sequential(block(24, 48, stride=2), block(48, 48), block(48, 24))
        self.up, self.merge = nn.Upsample(scale_factor=2), block(48, 16)
        self.head = nn.Conv2d(28, 11, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(top)
        middle = self.merge(torch.cat([middle, self.up(self.bottom(middle))], 1))
        return self.head(torch.cat([top, self.up(middle)], 1))


def fit(model, objective, data, epochs):
    # num_data is the number of images, as the likelihood sums over an image's labelled pixels.
    options = {"lr": 0.01, "epochs": epochs, "batch_size": 16, "device": "cpu"}
    bnn.Trainer(model, LIKELIHOOD, objective=objective, **options).fit(data)


def score(probs, labels):
    scores = evaluation.classification_metrics(probs, labels, ignore_index=VOID)
    digits = labels.where(labels != BACKGROUND, VOID)
    on_digits = evaluation.classification_metrics(probs, digits, ignore_index=VOID)
    return scores | {"accuracy on digits": on_digits["accuracy"]}


def draw(x, y, prediction, path, rows=4):
    classes = {"cmap": ListedColormap([*colormaps["tab10"].colors, "black", "white"]), "vmax": 11}
    columns = {
        "Scene": (x[:, 0], {"cmap": "gray", "vmax": 1}),
        "Labels, void in white": (y, classes),
        "Predicted class": (prediction.probs.argmax(-1), classes),
        "Aleatoric, nats": (prediction.aleatoric, {"cmap": "magma", "vmax": 2}),
        "Epistemic, nats": (prediction.epistemic, {"cmap": "magma", "vmax": 0.3}),
    }
    figure = Figure(figsize=(9, 7.8), layout="compressed")
    grid = figure.subplots(rows, len(columns))
    for axes, (title, (maps, style)) in zip(grid.T, columns.items(), strict=True):
        axes[0].set_title(title)
        for cell, values in zip(axes, maps[:rows], strict=True):
            image = cell.imshow(values.numpy(), vmin=0, interpolation="nearest", **style)
            cell.set_axis_off()
        if "nats" in title:
            figure.colorbar(image, ax=axes, location="bottom", pad=0.01, shrink=0.8)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="segmentation.png")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    images, digits = load_images("mnist-sample", "train")
    train = scenes(images[:5000], digits[:5000], 2000)
    val = scenes(images[5000:], digits[5000:], 300)
    x, y = scenes(*load_images("mnist-sample", "test"), 500)

    plain = UNet().to(memory_format=torch.channels_last)
    model = bnn.bayesianize(plain, prior=bnn.GaussianPrior(std=0.3), init_std=0.01)
    fit(model, bnn.ELBOLoss, train, arguments.epochs)
    fit(plain, bnn.NLLLoss, train, arguments.epochs)

    prediction = bnn.predict(model, x, LIKELIHOOD, num_samples=16, batch_size=50)
    scaled = bnn.calibrate(plain, val, LIKELIHOOD)(x)
    for name, probs in ("Bayesian", prediction.probs), ("Plain, calibrated", scaled.probs):
        print(f"{name}:", ", ".join(f"{k} {v:.4f}" for k, v in score(probs, y).items()))
    draw(x, y, prediction, arguments.out)
