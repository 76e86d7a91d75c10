"""The zoo's baseline: a plain network, trained by AdamW in a plain loop, and its tuning."""

import copy
import math
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from zoo_entries import ENTRIES

WARMUP_SHARE, NUM_CHECKS = 0.1, 20
RATES = 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1
DECAYS = 0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0
BETA2S = 0.95, 0.999
GRIDS = RATES, DECAYS, BETA2S


class Trained(NamedTuple):
    model: nn.Module  # At its best epoch. A regression's outputs are standardised.
    val_nll: float  # After calibration.
    seconds: float  # Of CPU, in the steps alone.


def standardised(splits):
    """A regression's targets, in stds of the training targets. Labels stay as they are."""
    if not splits.train[1].is_floating_point():
        return splits
    std, mean = torch.std_mean(splits.train[1], 0)
    return type(splits)(*((x, (y - mean) / std) for x, y in splits))


@torch.no_grad()
def calibrated_nll(model, x, y):
    """At the best noise or temperature for these rows."""
    model.eval()
    outputs = torch.cat([model(batch) for batch in x.split(256)])
    if y.is_floating_point():
        return 0.5 * math.log(2 * math.pi * math.e * F.mse_loss(outputs, y))
    return min(F.cross_entropy(outputs / t, y).item() for t in torch.logspace(-0.5, 0.7, 61))


def train(model, splits, epochs, batch_size, lr, weight_decay, beta2):
    """A linear warm-up, then a cosine decay. Only matrices decay. It keeps the best epoch."""
    (x, y), val, _ = standardised(splits)
    loss = F.mse_loss if y.is_floating_point() else F.cross_entropy
    weights = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in weights if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr, (0.9, beta2), fused=True)
    steps = epochs * math.ceil(len(y) / batch_size)

    def share(step):
        rise = min(1, (step + 1) / (WARMUP_SHARE * steps))
        return rise * (1 + math.cos(math.pi * step / steps)) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    best_nll, best_state, seconds = math.inf, model.state_dict(), 0.0
    for epoch in range(1, epochs + 1):
        started = time.process_time()
        model.train()
        for rows in torch.randperm(len(y)).split(batch_size):
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
        seconds += time.process_time() - started
        is_checked = (epochs - epoch) % math.ceil(epochs / NUM_CHECKS) == 0
        if is_checked and (nll := calibrated_nll(model, *val)) < best_nll:
            best_nll, best_state = nll, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return Trained(model.eval(), best_nll, seconds)


def plain(name, splits, seed, cache=None, settings=None):
    """The entry's plain network, with its tuned settings or with (lr, weight_decay, beta2)."""
    entry = ENTRIES[name]
    model, settings = entry.build(seed), settings or (entry.lr, entry.weight_decay, entry.beta2)
    path = cache and cache / "-".join(map(str, [name, entry.epochs, *settings, f"seed{seed}.pt"]))
    if path and path.exists():
        state, *scores = torch.load(path)
        model.load_state_dict(state)
        return Trained(model.eval(), *scores)
    trained = train(model, splits, entry.epochs, entry.batch_size, *settings)
    if path:
        cache.mkdir(parents=True, exist_ok=True)
        torch.save([model.state_dict(), *trained[1:]], path)
    return trained


def tune(name, splits, cache=None):
    """From the entry's settings, move each in turn while the validation NLL falls."""
    scores = {}

    def settings_at(point):
        return tuple(grid[index] for grid, index in zip(GRIDS, point, strict=True))

    def score(point):
        if point not in scores:
            _, scores[point], seconds = plain(name, splits, 0, cache, settings_at(point))
            print(name, *settings_at(point), f"{scores[point]:.4f} in {seconds:.1f} s", flush=True)
        return scores[point]

    def descend(point, axis, size):
        for step in -1, 1:
            while 0 <= point[axis] + step < size:
                moved = tuple(index + step * (i == axis) for i, index in enumerate(point))
                if score(moved) >= score(point):
                    break
                point = moved
        return point

    entry = ENTRIES[name]
    point = RATES.index(entry.lr), DECAYS.index(entry.weight_decay), BETA2S.index(entry.beta2)
    for axis, grid in enumerate(GRIDS):
        point = descend(point, axis, len(grid))
    return settings_at(point)
