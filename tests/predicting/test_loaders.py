"""`num_data`, and the rows of a result, follow what a loader really gives."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset, default_collate

import bayesnn as bnn
from tests.helpers import blobs, mlp

X, Y = blobs(50)
DATASET = TensorDataset(X, Y)


class Shuffled(torch_data.Sampler):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return iter([self.rows[i] for i in torch.randperm(len(self))])


class CustomLoader:
    def __len__(self):
        return 5

    def __iter__(self):
        return zip(X.split(10), Y.split(10), strict=True)


def without_class_zero(rows):
    return default_collate([row for row in rows if row[1] != 0])


@pytest.mark.parametrize(
    ("loader", "count"),
    [
        (DataLoader(DATASET, 16, shuffle=True, drop_last=True), 50),
        (DataLoader(DATASET, 16, drop_last=True), 48),
        (DataLoader(DATASET, 8, sampler=Shuffled(range(20)), drop_last=True), 20),
        (DataLoader(DATASET, 8, sampler=torch.arange(20)), 20),
        (DataLoader(DATASET, 8, sampler=torch_data.RandomSampler(range(20))), 20),
        (DataLoader(DATASET, 8, sampler=torch_data.RandomSampler(DATASET, True, 20)), 50),
        (DataLoader(DATASET, 8, sampler=torch_data.WeightedRandomSampler(1.0 * (Y > 0), 80)), 33),
        (DataLoader(DATASET, batch_sampler=[[0, 1, 2], [5, 6]]), 5),
        (DataLoader(DATASET, 25, collate_fn=without_class_zero), 33),
        (DataLoader(list(CustomLoader()), batch_size=None), 50),
        (CustomLoader(), 50),
        ((X.double().numpy(), Y.numpy()), 50),
        ([X, Y.numpy()], 50),
    ],
)
def test_num_data_counts_the_examples_that_training_draws_from(loader, count):
    (record,) = bnn.Trainer(mlp(4, 3), epochs=1, progress=False).fit(loader)
    assert record["loss"] == pytest.approx(record["nll"] + record["kl"] / count)


def test_no_result_loses_a_last_batch():
    model, loader = mlp(4, 3, init_std=1e-12), DataLoader(DATASET, 16, drop_last=True)
    expected = model(X).log_softmax(1).detach()
    assert_close(bnn.predict(model, loader).log_probs, expected)
    assert bnn.estimate_evidence(model, bnn.CategoricalLikelihood(), loader).num_data == 50
    (record,) = bnn.Trainer(model, epochs=1, lr=1e-9, progress=False).fit(DATASET, loader)
    assert record["val_nll"] == pytest.approx(-expected[range(50), Y].mean().item())
    assert len(loader) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"sampler": Shuffled(range(50))},
        {"batch_sampler": torch_data.BatchSampler(Shuffled(range(50)), 16, False)},
    ],
)
def test_predicting_in_a_shuffled_order_is_refused(options):
    with pytest.raises(bnn.InputError, match="unknown order"):
        bnn.predict(mlp(4, 3), DataLoader(DATASET, **options))


def test_a_stream_is_predicted_in_its_order():
    class Stream(torch_data.IterableDataset):
        def __iter__(self):
            return iter(DATASET)

    for source in Stream(), DataLoader(Stream(), 8):
        assert bnn.predict(mlp(4, 3), source).probs.shape == (len(DATASET), 3)


def test_a_fixed_order_of_the_users_own_is_kept():
    model, order = mlp(4, 3), [7, 2, 5]
    with bnn.posterior_mean(model):
        probs = bnn.predict(model, DataLoader(DATASET, 2, sampler=order)).probs
        torch.testing.assert_close(probs, model(DATASET.tensors[0][order]).softmax(1))


def test_data_that_one_epoch_would_use_up_is_refused():
    with pytest.raises(bnn.InputError, match="only once"):
        bnn.Trainer(mlp(4, 3)).fit(iter(CustomLoader()), num_data=50)


class CustomBatches(torch_data.BatchSampler):
    pass


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(DATASET, None, sampler=torch_data.BatchSampler(range(50), 16, True)),
        DataLoader(DATASET, batch_sampler=CustomBatches(range(50), 16, True)),
    ],
)
def test_no_batch_sampler_loses_rows_from_a_prediction(loader):
    model = mlp(4, 3)
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, loader).probs, model(X).softmax(1))
    assert len(loader) == 3


def test_a_shuffled_sampler_of_whole_batches_draws_from_every_example():
    sampler = torch_data.BatchSampler(torch_data.RandomSampler(DATASET), 16, True)
    loader, model = DataLoader(DATASET, None, sampler=sampler), mlp(4, 3)
    (record,) = bnn.Trainer(model, epochs=1, progress=False).fit(loader)
    assert record["elbo"] == pytest.approx(-50 * record["nll"] - record["kl"])
    with pytest.raises(bnn.InputError, match="shuffles"):
        bnn.predict(model, loader)


@pytest.mark.parametrize(
    "sampler",
    [
        torch_data.RandomSampler(DATASET, num_samples=20),
        torch_data.RandomSampler(DATASET, replacement=True),
        torch_data.WeightedRandomSampler(1.0 + 9 * (Y == 0), 50),
    ],
)
def test_the_evidence_scores_each_example_once_under_a_sampler_that_resamples(sampler):
    model, totals = mlp(4, 3), []
    for data in (X, Y), DataLoader(DATASET, 16, sampler=sampler):
        for _, posterior in bnn.named_posteriors(model):
            posterior.log_std.data.fill_(-30)
        evidence = bnn.estimate_evidence(model, bnn.CategoricalLikelihood(), data, num_samples=2)
        totals.append(evidence.expected_log_likelihood)
    assert totals[1] == pytest.approx(totals[0])
