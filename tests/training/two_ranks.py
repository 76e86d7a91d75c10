"""Checks that run in each of two gloo processes. `test_distributed.py` starts them."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn import environment as env
from bayesnn.cli import main
from bayesnn.training.optimizer import Schedule
from bayesnn.training.options import TrainerOptions
from bayesnn.training.step import Step
from tests.helpers import blobs, gradients, mlp


def one_process_gradients(model, shards):
    """Each shard under the noise that its rank draws."""
    model = copy.deepcopy(model)
    criterion = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 50)
    for rank, (x, y) in enumerate(shards):
        torch.manual_seed(rank)
        with bnn.fixed_sample(model):
            (criterion(model(x), y) / 2).backward()
    return gradients(model)


def ddp_matches_one_process(rank):
    model, shards = mlp(4, 3, init_std=0.5), [blobs(8), blobs(8)]
    expected = one_process_gradients(model, shards)
    stepped = []
    for clip in None, 1e9:  # With a clip, the KL is in the loss.
        stepped.append(copy.deepcopy(model))
        objective = bnn.ELBOLoss(stepped[-1], bnn.CategoricalLikelihood(), 50)
        step = Step(objective, TrainerOptions(max_grad_norm=clip), torch.device("cpu"))
        torch.manual_seed(rank)
        step(*shards[rank])
    assert_close(gradients(stepped[1]), expected)
    assert_close(*(each.state_dict() for each in stepped))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp(4, 3, estimator="local") for _ in range(3))

    def forward(self, x):
        return self.experts[dist.get_rank()](x)


def a_pass_may_skip_a_bayesian_layer(rank):
    start, data, results = Routed(), blobs(), []
    for options in {"max_grad_norm": 1e9}, {}, {"find_unused_parameters": True}:
        model = copy.deepcopy(start)
        bnn.Trainer(model, epochs=2, seed=0, progress=False, device="cpu", **options).fit(data)
        results.append(model.state_dict())
        assert_close(results[-1], results[0])


def a_batched_mixture_keeps_the_ranks_equal(rank):
    mixture, everyone = bnn.Mixture(mlp(4, 5, 3) for _ in range(2)), [None, None]
    before = copy.deepcopy(mixture[1][0].weight_posterior.mean)
    bnn.Trainer(mixture, epochs=2, batch_size=16, progress=False, device="cpu").fit(blobs())
    dist.all_gather_object(everyone, mixture.state_dict())
    assert_close(*everyone, rtol=0, atol=0)
    assert not torch.equal(mixture[1][0].weight_posterior.mean, before)


def the_optimisers_keep_the_ranks_equal(rank):
    for kind in bnn.ELBOAdam, bnn.NaturalGradient:
        for prior in None, bnn.ScaleMixturePrior(0.5, 1, 0.1):
            torch.manual_seed(rank)
            model = nn.parallel.DistributedDataParallel(mlp(4, 600, 3, prior=prior, init_std=0.1))
            optimizer, kls, everyone = kind(model, 50, lr=1e-12), [], [None, None]
            for _ in range(3):
                x, y = blobs(8)
                optimizer.zero_grad()
                with bnn.fixed_sample(model):
                    nn.functional.cross_entropy(model(x), y).backward()
                    optimizer.step()
                kls.append(optimizer.kl.item())
            dist.all_gather_object(everyone, (model.state_dict(), optimizer.state_dict()["state"]))
            assert_close(*everyone, rtol=0, atol=0)
            if kind is bnn.ELBOAdam:  # Nothing has moved, so only fresh noise changes the KL.
                assert len(set(kls)) == (1 if prior is None else 3)


def the_ranks_settle_on_one_noise(rank):
    likelihood, (x, _) = bnn.GaussianLikelihood(), blobs()
    y = 100 * torch.randn(len(x), 3)
    bnn.Trainer(mlp(4, 3), likelihood, epochs=2, progress=False, device="cpu").fit((x, y))
    std = likelihood.noise_std.item()
    assert env.from_first_rank(std) == std == pytest.approx(100, rel=0.3)


def ranks_get_their_own_noise_and_examples(rank):
    layer, seen, everyone = bnn.BayesianLinear(1, 2), [], [None, None]

    def note_step(module, inputs, _):
        if module.training:
            seen.extend([module.weight.detach(), *inputs])

    layer.register_forward_hook(note_step)
    data = torch.arange(6.0)[:, None], torch.zeros(6).long()
    bnn.Trainer(layer, epochs=1, progress=False, device="cpu").fit(data)
    dist.all_gather_object(everyone, seen)
    weights, inputs = zip(*everyone, strict=True)
    assert not torch.equal(*weights)
    assert sorted(torch.cat(inputs).flatten().tolist()) == list(range(6))


def fsdp_matches_one_process(rank):
    mesh = init_device_mesh("cpu", (2,))
    shards = [(torch.randint(5, (8,)), torch.randint(3, (8,))) for _ in range(2)]
    for prior in None, bnn.CenteredPrior(), bnn.LearnedPrior(), bnn.ScaleMixturePrior(0.5, 1, 0.1):
        plain = nn.Sequential(nn.Embedding(5, 4, padding_idx=1), nn.Linear(4, 7), nn.Linear(7, 3))
        torch.manual_seed(9)
        for parameter in plain.parameters():
            nn.init.normal_(parameter)
        model = bnn.bayesianize(plain, prior=prior, init_std=0.3)
        is_exact = model[0].weight_posterior.prior.has_exact_kl
        # A sampled KL takes each shard's noise from its own rank, so both get the same here.
        used = shards if is_exact else shards[:1]
        expected, whole = one_process_gradients(model, used), copy.deepcopy(model)
        for module in (*model[:2], model):
            fully_shard(module, mesh=mesh)
        criterion = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 50)
        x, y = used[rank % len(used)]
        torch.manual_seed(rank % len(used))
        with bnn.fixed_sample(model):
            (criterion(model(x), y) * len(used) / 2).backward()
        assert_close({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
        for name, parameter in whole.named_parameters():
            parameter.grad = expected[name]
        for kind in bnn.ELBOAdam, bnn.NaturalGradient:
            kind(model, 50).step()
            kind(whole, 50).step()
            gathered = {name: p.full_tensor() for name, p in model.named_parameters()}
            assert_close(gathered, dict(whole.named_parameters()))
        optimizer, before = torch.optim.Adam(model.parameters(), 0.1), bnn.kl_divergence(model)
        for _ in range(5):
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        assert bnn.kl_divergence(model) < before


def the_command_resumes_and_only_the_first_rank_writes(rank):
    flags = ["train", "--data=mnist-sample", "--model=mlp", "--hidden=8", "--batch-size=512"]
    flags += ["--epochs=2", "--no-progress", "--device=cpu"]
    with pytest.MonkeyPatch.context() as patch:
        if rank:
            patch.setattr(Path, "replace", lambda *_: pytest.fail("rank 1 wrote a file"))
        assert main([*flags, "--out=whole"]) == 0
        before_step = Schedule.before_step

        def stop_halfway(schedule, epochs_done, steps_per_epoch):
            if epochs_done >= 1:
                raise KeyboardInterrupt
            before_step(schedule, epochs_done, steps_per_epoch)

        with pytest.MonkeyPatch.context() as stopping:
            stopping.setattr(Schedule, "before_step", stop_halfway)
            assert main([*flags, "--out=broken"]) == 130
        dist.barrier()
        assert main([*flags, "--out=broken", "--resume"]) == 0
    dist.barrier()
    assert_close(bnn.load("broken").state_dict(), bnn.load("whole").state_dict(), rtol=0, atol=0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for check in (
        ddp_matches_one_process,
        a_pass_may_skip_a_bayesian_layer,
        a_batched_mixture_keeps_the_ranks_equal,
        the_optimisers_keep_the_ranks_equal,
        the_ranks_settle_on_one_noise,
        ranks_get_their_own_noise_and_examples,
        fsdp_matches_one_process,
        the_command_resumes_and_only_the_first_rank_writes,
    ):
        torch.manual_seed(7)
        check(dist.get_rank())
    dist.destroy_process_group()
