"""What the pretend GPU in devices/ cannot show: launches, memory, and CUDA's own branches."""

import copy
import importlib
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import bayesnn as bnn
from bayesnn import environment as env
from bayesnn.kernels.noise import DrawnNoise
from bayesnn.sampling import draws, memory
from bayesnn.sampling.calls import tensors_in
from bayesnn.training.options import TrainerOptions
from bayesnn.training.step import Step
from tests.helpers import ROOT, blobs, gradients, mlp
from tests.kernels.paths import use_path

META = torch.device("meta")
predict_module = importlib.import_module("bayesnn.predicting.bulk")


class DeviceOnly(TorchDispatchMode):
    """Fails on any CPU tensor. Reading a value back from a meta tensor fails by itself."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert all(tensor.is_meta for tensor in tensors_in(result)), function
        if not function.is_view and not function.__name__.startswith("empty"):
            self.launches.append(function.__name__)
        return result


@pytest.fixture(autouse=True)
def _adam_on_meta(monkeypatch):
    """Fused Adam has a meta kernel, but does not list the device."""
    adam = importlib.import_module("torch.optim.adam")
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda _: None)


def step_of(model, device=META, **options):
    objective = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 100)
    return Step(objective, TrainerOptions(**options), device)


def meta_batch(*shape):
    return torch.empty(4, *shape, device=META), torch.empty(4, dtype=torch.long, device=META)


def launches(job):
    job()
    with DeviceOnly() as mode:
        job()
    return mode.launches


def test_the_kl_takes_as_many_launches_for_forty_layers_as_for_one():
    shallow, deep = (mlp(*[4] * size).to(META) for size in (2, 41))
    assert launches(lambda: bnn.kl_divergence(shallow)) == launches(lambda: bnn.kl_divergence(deep))


@pytest.mark.parametrize("kind", [bnn.ELBOAdam, bnn.NaturalGradient])
def test_so_does_an_update_even_with_its_rates_on_the_device(kind):
    actual = []
    for size in 2, 11:
        model = mlp(*[4] * size).to(META)
        model(meta_batch(4)[0]).sum().backward()
        optimizer = kind(model, 100)
        optimizer.beta = torch.empty((), device=META)
        if kind is bnn.NaturalGradient:  # Fused Adam's meta kernel takes no tensor for a rate.
            optimizer.param_groups[0]["lr"] = torch.empty((), device=META)
        actual.append(launches(optimizer.step))
    assert actual[0] == actual[1]


@pytest.mark.parametrize("optimizer", ["adam", "natural"])
def test_a_step_adds_one_launch_for_each_tensor_to_a_plain_ones(optimizer):
    extra = []
    for size in 3, 8:
        model, batch = mlp(*[4] * size), meta_batch(4)
        plain = bnn.NLLLoss(bnn.to_deterministic(model).to(META), bnn.CategoricalLikelihood(), 100)
        steps = step_of(model.to(META), optimizer=optimizer), Step(plain, TrainerOptions(), META)
        ours, theirs = (len(launches(lambda s=step, b=batch: s(*b))) for step in steps)
        extra.append(ours - theirs)
    # The product that gives a log std its gradient.
    assert extra[1] - extra[0] == 5 * 2


class Twice(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.conv, self.cell, self.reentrant = nn.Conv2d(2, 4, 3), nn.Linear(16, 16), reentrant

    def forward(self, x):
        x = self.conv(x).flatten(1)
        for _ in range(2):
            plain = self.reentrant is None
            x = self.cell(x) if plain else checkpoint(self.cell, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_draws_made_together_give_the_plain_formulas_gradients(reentrant, device, monkeypatch):
    use_path(monkeypatch, "device")
    plain = Twice(reentrant).to(device, memory_format=torch.channels_last)
    model, x = bnn.bayesianize(plain, init_std=0.3), torch.randn(3, 2, 4, 4, device=device)
    noises, plain.reentrant = {}, None

    def note(*_):
        assert all(type(q.hold.value) is DrawnNoise for _, q in posteriors)
        noises.update({name: q.hold.noise for name, q in posteriors})
        with torch.no_grad():  # A change after the draws were made must not be missed.
            model.cell.bias_posterior.mean.add_(1)

    posteriors = list(bnn.named_posteriors(model))
    model.conv.register_forward_pre_hook(note)
    output = model(x)
    output.square().sum().backward()
    actual = gradients(model)
    weights = {n.removesuffix("_posterior"): q.mean + q.std * noises[n] for n, q in posteriors}
    expected = torch.func.functional_call(plain, weights, x)
    expected.square().sum().backward()
    assert_close((output, actual), (expected, gradients(model)), rtol=1e-4, atol=1e-4)
    assert len({noise.flatten()[0].item() for noise in noises.values()}) == len(noises)


def test_a_compiled_step_keeps_its_noise_and_beta_at_fixed_addresses(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, mode: module)
    model, seen = mlp(4, 3), []
    step = step_of(model, torch.device("cpu"), compile=True, max_grad_norm=1)

    def note(*_):
        tensors = model[0].weight_posterior.hold.noise, step.objective.beta
        seen.append([(tensor, tensor.data_ptr(), tensor.clone()) for tensor in tensors])

    model.register_forward_hook(note)
    for beta in 0.25, 0.5:
        step.set_beta(beta)
        step(*blobs())
    for (_, address, values), (_, later_address, later_values) in zip(*seen, strict=True):
        assert address == later_address
        assert (values != later_values).all()


@pytest.mark.cuda
@pytest.mark.parametrize("clip", [None, 1e9])
def test_cuda_graphs_draw_afresh_and_follow_a_warm_up(clip):
    torch._dynamo.reset()
    device, model = torch.device("cuda"), mlp(4, 3, init_std=0.5).cuda()
    step = step_of(model, device, compile=True, lr=1e-12, max_grad_norm=clip)
    batch, rows = [tensor.cuda() for tensor in blobs()], []
    for beta in range(8):
        step.set_beta(beta)
        rows.append(step(*batch))
    loss, nll, kl = torch.stack(rows).cpu().T
    assert len(nll.unique()) == 8
    assert_close(loss, nll + torch.arange(8) * kl / 100)


def count_calls(monkeypatch, module, name):
    spy = mock.Mock(wraps=getattr(module, name))
    monkeypatch.setattr(module, name, spy)
    return spy


@pytest.mark.parametrize(("gigabytes", "chunks"), [(64, 1), (4, 4)])
def test_a_prediction_draws_once_for_all_batches_in_chunks_that_fit(monkeypatch, gigabytes, chunks):
    for module in draws, predict_module:
        monkeypatch.setattr(module, "free_bytes", lambda _: gigabytes * 2**30)
    layers = bnn.BayesianConv2d(1, 40, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), mlp(40, 10)
    spy = count_calls(monkeypatch, draws, "draw_weights")
    batches = iter(torch.empty(8, 512, 1, 28, 28, device=META))
    bnn.predict(nn.Sequential(*layers).to(META), batches)
    assert [call.args[1] for call in spy.call_args_list] == [32 // chunks] * (4 * chunks)


def test_free_memory_counts_what_torch_has_cached(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (700, 9000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5000)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 4400)
    assert memory.free_bytes(torch.device("cuda")) == 1024
    assert memory.free_bytes(torch.device("cpu")) is None


def test_out_of_memory_halves_the_draws_and_is_not_held_against_the_model(monkeypatch):
    predictor, x = bnn.Predictor(mlp(4, 3, init_std=1.0), num_samples=7), torch.randn(2, 4)
    expected, vmap, sizes, room = copy.deepcopy(predictor)(x), torch.vmap, [], 2

    def cramped(function, **options):
        def run(*stacks):
            sizes.append(len(stacks[0]))
            if sizes[-1] > room:
                raise torch.OutOfMemoryError
            return vmap(function, **options)(*stacks)

        return run

    monkeypatch.setattr(torch, "vmap", cramped)
    assert_close(predictor(x), expected)
    assert sizes == [7, 4, 2, 2, 3, 2, 1]
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        predictor(x)
    room = 7
    assert_close(predictor(x), expected)
    assert sizes[-1] == 7


def test_a_lone_run_makes_its_gpu_the_current_one(monkeypatch):
    monkeypatch.setattr(env, "pick_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        bnn.Trainer(mlp(4, 3), device="cuda:1").fit(blobs())
    torch.cuda.set_device.assert_called_once_with(torch.device("cuda:1"))


@pytest.mark.parametrize(("platform", "has_openmp"), [("linux", True), ("darwin", False)])
def test_the_kernel_brings_no_second_openmp_runtime_to_macos(monkeypatch, platform, has_openmp):
    setuptools = pytest.importorskip("setuptools")
    monkeypatch.setattr(setuptools, "setup", mock.Mock())
    script = runpy.run_path(str(ROOT / "setup.py"))
    command, kernel = script["BuildKernel"](setuptools.Distribution()), script["kernel"]
    with mock.patch.object(script["build_ext"], "build_extension"), monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        command.build_extension(kernel)
    assert ("-fopenmp" in kernel.extra_compile_args + kernel.extra_link_args) == has_openmp


@pytest.mark.slow
def test_gpu_check_skips_what_lacks_a_package_and_says_so(monkeypatch):
    Path("pydantic.py").write_text("raise ModuleNotFoundError(\"No module named 'pydantic'\")")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    flags = "--device=cpu", "--out=out", "--stages", "recipe", "report"
    result = subprocess.run([sys.executable, ROOT / "scripts/gpu_check.py", *flags], check=False)
    assert result.returncode == 0
    assert Path("out/figures.txt").read_text().splitlines()[-2:] == [
        "recipe: skipped, as it needs pydantic",
        "report: skipped, as it needs the recipe's run",
    ]
