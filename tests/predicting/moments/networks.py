"""Small networks around one operation, and their outputs by moments and by draws."""

import torch
from torch import nn

import bayesnn as bnn
from bayesnn.predicting.moments import moment_outputs
from bayesnn.sampling.draws import call_with_draws, draw_weights

NUM_DRAWS = 4000
# Five standard errors of a covariance from that many draws, in units of the variance.
SAMPLING_ERROR = 5 * (2 / NUM_DRAWS) ** 0.5


class Around(nn.Module):
    """A Bayesian layer, `function`, and a plain head that keeps `function` from being last."""

    def __init__(self, first, function, x, std=0.05, outputs=3):
        super().__init__()
        self.first, self.function = bnn.bayesianize(first, init_std=std), function
        self.head = None
        if outputs:
            with torch.no_grad():
                self.head = nn.Linear(self.eval()(x)[0].numel(), outputs)

    def forward(self, x):
        y = self.function(self.first(x))
        return y if self.head is None else self.head(y.reshape(y.shape[0], -1))


@torch.no_grad()
def by_moments(model, x, **options):
    return torch.cat(list(moment_outputs(model.eval(), x.clone(), **options)))


@torch.no_grad()
def by_draws(model, x, count=NUM_DRAWS):
    posteriors = [q for _, q in bnn.named_posteriors(model)]
    return call_with_draws(
        model.eval(), x, posteriors, [draw_weights(q, count) for q in posteriors]
    )


def covariance(samples):
    centred = (samples - samples.mean(0)).reshape(*samples.shape[:2], -1)
    return torch.einsum("sbi,sbj->bij", centred, centred) / len(samples)


def assert_as_draws(model, x, slack=0.0):
    """Means and covariances agree within sampling error, plus `slack` stds or variances."""
    actual, expected = by_moments(model, x), by_draws(model, x)
    assert actual.shape[1:] == expected.shape[1:]
    std = expected.std(0).reshape(len(x), -1) + 1e-6
    mean_error = (actual.mean(0) - expected.mean(0)).reshape(len(x), -1) / std
    error = (covariance(actual) - covariance(expected)) / (std[:, None] * std[:, :, None])
    assert mean_error.abs().max() <= 5 / NUM_DRAWS**0.5 + slack
    assert error.abs().max() <= SAMPLING_ERROR + slack


def assert_about_as_draws(model, x, factor=1.4, mean_error=0.25):
    """For a rule that approximates: the total variance, and the means' typical error in stds."""
    actual, expected = by_moments(model, x), by_draws(model, x, 500)
    assert actual.shape[1:] == expected.shape[1:]
    variance = expected.var(0).mean()
    assert 1 / factor <= actual.var(0, correction=0).mean() / variance <= factor
    assert ((actual.mean(0) - expected.mean(0)).square().mean() / variance).sqrt() <= mean_error


class Residual(nn.Module):
    """Batch norm, in-place operations, a skip, max pooling and global pooling."""

    def __init__(self, width=12, outputs=3):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        )
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        x = self.stem(x)
        y = self.norm(self.conv(x))
        y += x
        y = nn.functional.adaptive_avg_pool2d(y.relu_(), 1)
        return self.head(y.view(y.size(0), -1))


class Words(nn.Module):
    """An embedding, a masked mean, and a mean and a positive std for its outputs."""

    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 12)
        self.norm, self.head = nn.LayerNorm(12), nn.Linear(12, 2)

    def forward(self, words):
        states, mask = nn.functional.gelu(self.mix(self.words(words))), (words != 0).unsqueeze(-1)
        mean, std = self.head(self.norm((states * mask).sum(1) / mask.sum(1))).chunk(2, -1)
        return torch.cat([mean, nn.functional.softplus(std)], -1)


def examples():
    """Bayesian networks and inputs that between them reach most of the rules."""
    wide = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 20), nn.LogSoftmax(-1))
    plain = {
        "residual": (Residual(), torch.rand(6, 1, 8, 8)),
        "words": (Words(), torch.randint(1, 9, (6, 6)).triu()),
        "many_classes": (wide, torch.randn(6, 4)),
    }
    return {k: (bnn.bayesianize(m, init_std=0.05).eval(), x) for k, (m, x) in plain.items()}


EXAMPLES = "residual", "words", "many_classes"
