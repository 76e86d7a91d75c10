import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import bayesnn as bnn
from bayesnn.predicting.batches import Batches
from bayesnn.training.fit_data import hold_out, split_rows, with_targets, without_sampling_weights

IDS = torch.arange(100.0)[:, None]
LABELS = torch.tensor([0] * 79 + [1] * 20 + [2])
ROWS = TensorDataset(IDS, LABELS)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(IDS, LABELS, strict=True))


FORMS = {
    "tensors": (IDS, LABELS),
    "arrays": (IDS.double().numpy(), LABELS.numpy()),
    "dict": {"input": IDS, "labels": LABELS},
    "dataset": ROWS,
    "examples": [{"input": x, "y": int(y)} for x, y in ROWS],
    "loader": DataLoader(ROWS, 16),
    "shuffled loader": DataLoader(ROWS, 16, shuffle=True),
    "subset loader": DataLoader(ROWS, 16, sampler=SubsetRandomSampler(range(100))),
}


def batches(data):
    return Batches(data, 16, torch.device("cpu"), shuffle=True)


def read(data):
    pairs = [(x["input"] if isinstance(x, dict) else x, y) for x, y in batches(data)]
    return torch.cat([x for x, _ in pairs]).flatten().long(), torch.cat([y for _, y in pairs])


@pytest.mark.parametrize("seed", range(20))
def test_each_class_gives_its_share_and_keeps_a_row(seed):
    torch.manual_seed(seed)
    size = int(torch.randint(40, 3000, ()))
    labels = torch.multinomial(torch.rand(12) ** 6, size, replacement=True)
    train, val = split_rows(size, labels, seed)
    assert sorted([*train.tolist(), *val.tolist()]) == list(range(size))
    assert set(labels[train].tolist()) == set(labels.tolist())
    assert 0.1 * size - 1 <= len(val) <= 0.2 * size + 1
    shares = labels.bincount(minlength=12) * len(val) / size
    assert (labels[val].bincount(minlength=12) - shares).abs().max() < 1 + 12 * 0.25


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_is_split_alike(form):
    train, val = map(read, hold_out(nn.Linear(1, 3), batches(FORMS[form]), True, seed=0))
    expected = split_rows(100, LABELS, seed=0)
    for (ids, labels), rows in zip((train, val), expected, strict=True):
        assert sorted(ids.tolist()) == sorted(rows.tolist())
        assert torch.equal(labels, LABELS[ids])


def test_a_weighted_loader_never_trains_on_a_held_out_row():
    loader = DataLoader(ROWS, 16, sampler=WeightedRandomSampler(1.0 + 20 * LABELS, 2000))
    parts = hold_out(nn.Linear(1, 3), batches(without_sampling_weights(loader)), True, 0)
    (trained, _), (held_out, _) = map(read, parts)
    assert len(held_out) == 20
    assert not set(trained.tolist()) & set(held_out.tolist())


def test_a_weighted_loader_gives_each_of_its_rows_once():
    loader = DataLoader(ROWS, 16, sampler=WeightedRandomSampler(20.0 * LABELS, 2000))
    ids, _ = read(without_sampling_weights(loader))
    assert sorted(ids.tolist()) == LABELS.nonzero().flatten().tolist()


class Series(nn.Module):
    def forward(self, x):
        return x.cumsum(0)


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (nn.Linear(1, 3), (IDS[:9], LABELS[:9]), "too few"),
        (nn.Linear(1, 20), (IDS[:20], torch.arange(20)), "only one example"),
        (Series(), (IDS, LABELS), "depend on each other"),
        (nn.Linear(1, 3), Stream(), "a stream"),
        (nn.Linear(1, 3), DataLoader(ROWS, batch_sampler=[[0, 1], [2, 3]]), "sampler of its own"),
    ],
)
def test_data_that_cannot_be_split_asks_for_val_data(model, data, cause):
    with pytest.raises(bnn.InputError, match=f"{cause}.*val_data"):
        hold_out(model, batches(data), True, seed=0)


@pytest.mark.parametrize("data", [*FORMS.values(), Stream()], ids=[*FORMS, "stream"])
def test_targets_change_as_they_are_read_and_the_data_does_not(data):
    ids, changed = read(with_targets(batches(data), lambda target: target + 0.5))
    assert len(ids) == 100
    assert torch.equal(changed.float(), LABELS[ids] + 0.5)
    ids, labels = read(data)
    assert torch.equal(labels, LABELS[ids])
