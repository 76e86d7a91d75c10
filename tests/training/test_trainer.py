import copy
import csv
import math
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo.testing
from sklearn import metrics
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import bayesnn as bnn
from bayesnn.training.options import TrainerOptions
from bayesnn.training.step import Step
from tests.helpers import blobs, gradients, mlp

OPTIONS = {"progress": False, "device": "cpu", "batch_size": 16, "epochs": 3, "seed": 0}


def trainer(model, likelihood=None, **options):
    return bnn.Trainer(model, likelihood, **OPTIONS | options)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_learns_and_logs_each_term(device, precision):
    seen, model = [], mlp(4, 3)
    fitter = trainer(
        model,
        lr=0.1,
        beta=0.5,
        kl_warmup=2,
        out="run",
        callback=seen.append,
        device=device,
        precision=precision,
    )
    history = fitter.fit(blobs(), blobs(300))
    last = history[-1]
    assert last["val_accuracy"] > 0.9
    assert [record["beta"] for record in history] == [0.25, 0.5, 0.5]
    assert last["loss"] == pytest.approx(last["nll"] + 0.5 * last["kl"] / 64)
    assert last["elbo"] == pytest.approx(-64 * last["nll"] - last["kl"])
    assert history[0]["loss"] < history[0]["nll"] + 0.25 * history[0]["kl"] / 64
    assert last["lr"] == pytest.approx(0.1 * (1 + math.cos(math.pi * 11 / 12)) / 2)
    with open("run/history.csv") as file:
        assert (
            [{k: float(v) for k, v in row.items()} for row in csv.DictReader(file)]
            == history
            == seen
        )


def test_several_samples_average_their_losses_and_each_holds_one_draw():
    layer, (x, y) = bnn.BayesianLinear(4, 4, init_std=1.0), blobs(8)
    model = nn.Sequential(layer, layer)
    criterion = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 100)
    torch.manual_seed(1)
    for _ in range(3):
        with bnn.fixed_sample(model):
            (criterion(model(x), y) / 3).backward()
    expected = gradients(model)
    torch.manual_seed(1)
    Step(criterion, TrainerOptions(train_samples=3, max_grad_norm=1e9), torch.device("cpu"))(x, y)
    assert_close(gradients(model), expected)


def test_a_step_leaves_local_layers_their_noise_per_example():
    layer, outputs = bnn.BayesianLinear(4, 3, estimator="local"), []
    layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    trainer(layer, epochs=1).fit((torch.ones(2, 4), torch.zeros(2).long()))
    assert not torch.equal(*outputs[0])


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = bnn.BayesianLinear(4, 3)

    def forward(self, a, b):
        return SimpleNamespace(logits=self.layer(a - b))


def test_every_form_of_data_trains_alike():
    (x, y), model = blobs(), TwoInputs()
    rows = [{"b": 0 * a, "a": a, "labels": label} for a, label in zip(x, y, strict=True)]
    forms = [
        ((x, 0 * x), y),
        (x, 0 * x, y),
        {"a": x, "b": 0 * x, "labels": y},
        ({"a": x, "b": 0 * x}, y),
    ]
    forms += [TensorDataset(x, 0 * x, y), rows, DataLoader(rows, 16, shuffle=True)]
    for data in forms:
        history = trainer(copy.deepcopy(model), lr=0.1).fit(data, data)
        assert history[-1]["val_accuracy"] > 0.9
        assert history[-1]["elbo"] == pytest.approx(-64 * history[-1]["nll"] - history[-1]["kl"])


def test_num_data_counts_what_is_trained_on():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*blobs(20), strict=True)

    subset = DataLoader(TensorDataset(*blobs()), 4, sampler=SubsetRandomSampler(range(20)))
    for data, given in (subset, None), (Stream(), 20):
        record = trainer(mlp(4, 3), epochs=1).fit(data, num_data=given)[0]
        assert record["loss"] == pytest.approx(record["nll"] + record["kl"] / 20)
    with pytest.raises(bnn.InputError, match="num_data"):
        trainer(mlp(4, 3)).fit(Stream())


def test_early_stopping_keeps_the_best_epoch():
    model, (x, y), states = mlp(4, 3), blobs(), []
    fitter = trainer(
        model,
        epochs=20,
        lr=0.05,
        patience=2,
        callback=lambda _: states.append(copy.deepcopy(model.state_dict())),
    )
    assert len(fitter.fit((x, y), (x, (y + 1) % 3))) == 3
    assert_close(model.state_dict(), states[0], rtol=0, atol=0)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.random(), y


@pytest.mark.parametrize(("as_loader", "optimizer"), [(0, "adam"), (1, "adam"), (0, "natural")])
def test_resuming_gives_the_same_bits(as_loader, optimizer):
    x, y = torch.randn(40, 2, 4, 4), torch.randn(40)
    plain = nn.Sequential(
        nn.Conv2d(2, 8, 3),
        nn.BatchNorm2d(8),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(32, 80),
        nn.Linear(80, 1),
    )
    start = bnn.bayesianize(plain).to(memory_format=torch.channels_last), bnn.GaussianLikelihood()

    def fit(out, stop_at=None, **options):
        def stop(record):
            if record["epoch"] == stop_at:
                raise KeyboardInterrupt

        parts = nn.ModuleList(copy.deepcopy(start))
        loader = DataLoader(Noisy(x, y), 16, shuffle=True, generator=torch.Generator())
        schedule = {"epochs": 5, "patience": 9, "check_every": 2, "kl_warmup": 3}
        fitter = trainer(*parts, out=out, callback=stop, optimizer=optimizer, **schedule)
        fitter.fit(loader if as_loader else (x, y), (x, y), **options)
        return parts.state_dict()

    with pytest.raises(KeyboardInterrupt):
        fit("broken", stop_at=3)
    with pytest.raises(bnn.InputError, match="already holds a checkpoint"):
        fit("broken")
    assert_close(fit("broken", resume=True), fit("whole"), rtol=0, atol=0)


def test_a_commands_run_folder_is_left_alone():
    Path("run").mkdir()
    Path("run/run.json").write_text("{}")
    with pytest.raises(bnn.InputError, match="holds a run of `bayesnn train`"):
        trainer(mlp(4, 3), out="run").fit(blobs())
    assert [path.name for path in Path("run").iterdir()] == ["run.json"]


def test_a_wholly_frozen_model_is_refused():
    with pytest.raises(bnn.InputError, match=r"requires_grad_\(\).*predictor\.model"):
        trainer(mlp(4, 3).requires_grad_(False)).fit(blobs())


def test_a_non_finite_loss_names_its_step_and_keeps_the_checkpoint():
    steps, saved, path = iter(range(1, 99)), [], Path("run/checkpoint.safetensors")
    fitter = trainer(
        mlp(4, 3),
        out="run",
        augment=lambda x: x * (math.nan if next(steps) == 7 else 1),
        callback=lambda _: saved.append(path.read_bytes()),
    )
    with pytest.raises(
        bnn.NonFiniteLossError, match=r"step 7 \(epoch 2\); the checkpoint from epoch 1"
    ):
        fitter.fit(blobs())
    assert saved == [path.read_bytes()]

    path.write_bytes(saved[0][:-9])
    with pytest.raises(bnn.InputError, match="truncated"):
        fitter.fit(blobs(), resume=True)


@pytest.mark.slow
def test_a_compiled_step_compiles_once_through_warm_up(monkeypatch, device):
    torch._dynamo.reset()
    counter, real = torch._dynamo.testing.CompileCounterWithBackend("aot_eager"), torch.compile
    if device.type == "cpu":  # Inductor takes a minute on a CPU.
        monkeypatch.setattr(
            torch, "compile", lambda f, mode: real(f, backend=counter, fullgraph=True)
        )
    model, (x, y) = mlp(4, 3), blobs()
    history = trainer(model, compile=True, kl_warmup=2, lr=0.1, device=device).fit((x, y), (x, y))
    assert history[-1]["val_accuracy"] > 0.9
    assert counter.frame_count == (device.type == "cpu")
    with pytest.raises(bnn.InputError, match="label 3 is out of range"):
        trainer(model, compile=True, device=device).fit((x, y + 1))


@pytest.mark.cuda
def test_a_cuda_step_never_waits_and_its_checkpoint_opens_on_a_cpu():
    model, data = mlp(4, 3), blobs()
    trainer(model, device="cuda", out="run").fit(data)
    on_cpu = mlp(4, 3)
    trainer(on_cpu, out="run").fit(data, resume=True)
    assert_close(on_cpu.state_dict(), model.state_dict(), check_device=False, rtol=0, atol=0)
    step = Step(
        bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 64), TrainerOptions(), torch.device("cuda")
    )
    batch = [tensor.cuda() for tensor in data]
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"epoch": 1}, blobs(), "unknown option 'epoch': did you mean 'epochs'"),
        ({"lr": -1}, blobs(), "lr: should be greater than 0"),
        ({"device": "gpu"}, blobs(), "unknown device"),
        ({"patience": 1}, blobs(), "needs validation data"),
        ({}, (torch.ones(5, 4), torch.ones(4)), "one row per example"),
        ({}, (torch.ones(0, 4), torch.ones(0)), "no examples"),
        ({}, torch.ones(5, 4), "pair of tensors"),
        ({}, (torch.ones(1, 4), torch.tensor([7])), "label 7 is out of range"),
    ],
)
def test_bad_arguments_are_named(options, data, message):
    with pytest.raises(bnn.InputError, match=message):
        trainer(mlp(4, 3), **options).fit(data)


def test_a_language_model_is_not_taught_to_copy():
    tokens = torch.randint(5, (4, 6))
    model = bnn.bayesianize(nn.Embedding(5, 5))
    model.forward = lambda input_ids: model.weight[input_ids]
    with pytest.raises(bnn.InputError, match="next_token=True"):
        trainer(model).fit({"input_ids": tokens, "labels": tokens})


def test_batch_norm_meets_no_lone_example_and_keeps_frozen_statistics():
    frozen, live = nn.BatchNorm1d(4).requires_grad_(False), nn.BatchNorm1d(4)
    trainer(nn.Sequential(frozen, live, mlp(4, 3)).eval(), epochs=1).fit(blobs(17))
    assert (frozen.num_batches_tracked, live.num_batches_tracked) == (0, 1)


def test_a_short_last_batch_counts_by_its_examples():
    model, (x, y) = nn.Linear(4, 3), blobs(19)
    # At this rate no weight moves, so every step scores the same model.
    (record,) = bnn.Trainer(model, objective=bnn.NLLLoss, lr=1e-20, **OPTIONS | {"epochs": 1}).fit(
        (x, y)
    )
    expected = metrics.log_loss(y, model(x).detach().double().softmax(1))
    assert record["nll"] == pytest.approx(expected, rel=1e-5)


def test_the_kls_weight_rises_with_every_step_of_the_warm_up():
    betas = []

    class Recording(bnn.ELBOLoss):
        def terms(self, output, target):
            betas.append(float(self.beta))
            return super().terms(output, target)

    options = OPTIONS | {"epochs": 3, "beta": 0.5, "kl_warmup": 2}
    bnn.Trainer(mlp(4, 3), objective=Recording, **options).fit(blobs(64))
    assert betas == pytest.approx(torch.linspace(0, 0.5, 9).tolist() + [0.5] * 3)


def test_early_stopping_keeps_no_epoch_from_within_the_warm_up():
    model, (x, y), states = mlp(4, 3), blobs(), []
    history = bnn.Trainer(
        model,
        callback=lambda _: states.append(copy.deepcopy(model.state_dict())),
        **OPTIONS | {"epochs": 20, "lr": 0.05, "patience": 2, "kl_warmup": 3},
    ).fit((x, y), (x, (y + 1) % 3))
    scores = [record["val_nll"] for record in history]
    assert scores == sorted(scores)  # The labels are wrong, so each epoch is worse than the last.
    assert len(history) == 5
    assert_close(model.state_dict(), states[2], rtol=0, atol=0)


def test_the_options_load_without_torch():
    code = "import sys, bayesnn.training.options; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
