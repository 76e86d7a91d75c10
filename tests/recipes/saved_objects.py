"""The objects in format_1_objects/, and what is measured on each.

That folder is this module's output under commit 88c339c: `python -m tests.recipes.saved_objects`.
Never regenerate it. Every tensor is too small for the C kernel, so both paths draw the same noise.
"""

import contextlib
import copy
from pathlib import Path

import torch
from torch import nn

import bayesnn as bnn

FOLDER = Path(__file__).with_name("format_1_objects")
X = torch.linspace(-2, 2, 96).sin().mul(7).sin().view(24, 4)
LABELS = X[:, :3].argmax(1)
TOKENS = LABELS.view(8, 3)


def layers():
    return nn.Sequential(
        nn.Unflatten(1, (1, 4)),
        bnn.BayesianConv1d(1, 2, 2, estimator="flipout", prior=bnn.ScaleMixturePrior(0.5, 1, 0.1)),
        bnn.BayesianConvTranspose1d(2, 1, 2, prior=torch.distributions.Laplace(0.0, 0.5)),
        nn.Flatten(),
        # The release's prior had no floor, and took no argument.
        bnn.BayesianLinear(4, 5, estimator="local", prior=bnn.LearnedPrior(0), init_std=0.1),
        bnn.BayesianLinear(5, 3, prior=bnn.CenteredPrior(), init_std=bnn.RelativeStd(0.3)),
    )


def converted():
    plain = nn.Sequential(nn.Embedding(3, 4, padding_idx=0), nn.LayerNorm(4), nn.Linear(4, 3))
    plain[2].weight = plain[0].weight
    return bnn.bayesianize(plain, init_std=0.1)


def recurrent():
    return bnn.bayesianize(nn.LSTM(4, 3), init_std=0.1)


MODELS = {"layers": (layers, X), "converted": (converted, TOKENS), "recurrent": (recurrent, X)}


def outputs(model, inputs):
    """The output at the means and under a draw, and the KL, before and after a training step."""

    def call():
        output = model(inputs)
        return output[0] if isinstance(output, tuple) else output

    torch.manual_seed(1)
    results, optimizer = [], torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        with bnn.posterior_mean(model):
            at_mean = call()
        drawn, kl = call(), bnn.kl_divergence(model)
        results.append([tensor.detach() for tensor in (at_mean, drawn, kl)])
        (drawn.square().mean() + kl / 100).backward()
        optimizer.step()
    return results


def losses(criterion):
    """The loss's terms over three steps."""
    torch.manual_seed(1)
    target = X[:, :3] if isinstance(criterion.likelihood, bnn.GaussianLikelihood) else LABELS
    results, optimizer = [], torch.optim.SGD(criterion.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        terms = criterion.terms(criterion.model(X), target)
        terms.loss.backward()
        optimizer.step()
        results.append(torch.stack(terms).detach())
    return results


def predictions(predictor):
    return list(predictor(X))


def run_outputs(run):
    torch.manual_seed(1)
    with bnn.posterior_mean(run.model):
        return list(run.predict(torch.ones(2, *run.schema.input_shape), 1))


def trainer(out, **options):
    torch.manual_seed(2)
    settings = {"epochs": 4, "batch_size": 8, "lr": 0.02, "kl_warmup": 1, "patience": 9, "seed": 3}
    return bnn.Trainer(layers(), out=out, progress=False, device="cpu", **settings, **options)


def fit(fitter, **options):
    history = fitter.fit((X, LABELS), (X, LABELS), **options)
    return dict(fitter.model.state_dict()), [record["elbo"] for record in history]


def _save_all():
    def stop_half_way(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    def save(name, value, measure):
        torch.save(value, FOLDER / f"{name}.pt")
        expected[name] = measure(copy.deepcopy(value))

    FOLDER.mkdir()
    torch.manual_seed(0)
    expected = {}
    for name, (build, inputs) in MODELS.items():
        model = build()
        torch.save(model.state_dict(), FOLDER / f"{name}_state.pt")
        save(name, model, lambda each, inputs=inputs: outputs(each, inputs))
    save("elbo", bnn.ELBOLoss(layers(), bnn.GaussianLikelihood(0.5), 24, beta=0.5), losses)
    save("pac_bayes", bnn.PACBayesLoss(layers(), bnn.CategoricalLikelihood(), 2400), losses)
    for name, likelihood in ("classes", None), ("bits", bnn.BernoulliLikelihood()):
        save(f"predictor_{name}", bnn.Predictor(layers(), likelihood, num_samples=3), predictions)
    predictor = bnn.Predictor(layers(), bnn.GaussianLikelihood(0.5), num_samples=3)
    torch.save(predictor.state_dict(), FOLDER / "predictor_numbers_state.pt")
    save("predictor_numbers", predictor, predictions)
    save("prediction", predictor(X), list)
    for name in "table", "images":
        save(f"run_{name}", bnn.open_run(FOLDER.with_name("format_1") / name), run_outputs)
    with contextlib.suppress(KeyboardInterrupt):
        fit(trainer(FOLDER / "half_trained", callback=stop_half_way))
    expected["trained"] = fit(trainer(None))
    torch.save(expected, FOLDER / "expected.pt")


if __name__ == "__main__":
    _save_all()
