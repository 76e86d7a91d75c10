"""Each private part of torch that bayesnn uses. A failure here means that torch has changed it."""

import ast
import inspect
import re
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from bayesnn import _torch
from bayesnn.kernels import reference
from tests.helpers import ROOT


def seen_in_backward(probe, **options):
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.grad_fn.register_prehook(lambda grads: seen.append(probe(*grads)))
    options.setdefault("grad_outputs", torch.ones(2))
    torch.autograd.grad(y, x, **options)
    return seen[0]


def seen_under(transform, probe):
    seen = []
    transform(lambda x: seen.append(probe(x)) or x.sum())(torch.arange(6.0).view(2, 3))
    return seen[0]


def test_tree_leaves_and_tree_map_only():
    tree = {"a": (torch.ones(1), "text"), "b": [torch.zeros(1)]}
    assert _torch.tree_leaves(_torch.tree_map_only(torch.Tensor, float, tree)) == [1, "text", 0]


@pytest.mark.slow
def test_register_container(tmp_path):
    class Box(types.SimpleNamespace):
        pass

    class Model(nn.Module):
        def forward(self, x):
            return Box(negated=-x)

    _torch.register_container(Box, "Box", vars, lambda tensors: Box(**tensors))
    torch.export.save(torch.export.export(Model(), (torch.ones(1),)), tmp_path / "model.pt2")
    assert torch.export.load(tmp_path / "model.pt2").module()(torch.ones(1)).negated == -1


def test_hollow_tensor_hands_every_operator_to_its_class():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            raise LookupError(operator)

    with pytest.raises(LookupError, match=r"aten\.sum"):
        _torch.hollow_tensor(Hollow).sum()


def test_copy_on_write():
    original = torch.zeros(3)
    first, second = _torch.copy_on_write(original), _torch.copy_on_write(original)
    first.data.add_(1), original.add_(2)
    assert (first[0], second[0], original[0]) == (1, 0, 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.data.mul_(2),
        lambda x: x.detach()[1:].zero_(),
        lambda x: x.detach().numpy().fill(3),
        lambda x: setattr(x, "data", _torch.copy_on_write(torch.zeros(3))),
    ],
)
def test_a_write_watch_sees_writes_and_not_reads(write):
    x = nn.Parameter(torch.ones(3))
    address, watch = x.data_ptr(), _torch.WriteWatch(x)
    memory = x.detach()
    (x.exp() @ x).backward()
    assert watch.is_unwritten()
    write(x)
    assert not watch.is_unwritten()
    assert memory.data_ptr() == address


def test_a_write_watch_does_not_vouch_for_borrowed_memory():
    assert not _torch.WriteWatch(torch.from_numpy(torch.ones(3).numpy())).is_unwritten()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_linear():
    x, weight, bias = torch.randn(5, 3).T, torch.randn(5, 4).T, torch.randn(4)
    torch.testing.assert_close(_torch.onednn_linear(x, weight, bias), x @ weight.T + bias)


def test_has_step_hooks():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        assert not _torch.has_step_hooks(optimizer)
        with register(print):
            assert _torch.has_step_hooks(optimizer)


def test_backward_fills_every_grad():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(_torch.backward_fills_every_grad()))
    (x * 2).backward()
    assert seen == [True]
    assert not seen_in_backward(lambda _: _torch.backward_fills_every_grad())


def test_adam_at_step():
    value, grad, *moments = torch.rand(4, 5)
    rates = reference.AdamRates(0.1, 0.9, 0.99, 1e-3)
    expected = reference.adam_step(value, *moments, grad, 3, rates)
    _torch.adam_at_step(value, grad, moments, torch.tensor(3.0), *rates)
    torch.testing.assert_close((value, *moments), expected)


@pytest.mark.slow
def test_compiled_module():
    layer = nn.Linear(1, 1)
    assert _torch.compiled_module(torch.compile(layer, backend="eager")) is layer
    assert _torch.compiled_module(layer) is None


def test_has_gradient_hooks():
    for register in torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook:
        parameter = nn.Parameter(torch.ones(1))
        handle = register(parameter, lambda _: None)
        assert _torch.has_gradient_hooks(parameter)
        handle.remove()
        assert not _torch.has_gradient_hooks(parameter)


def test_foreach_acts_on_every_tensor():
    assert list(_torch.foreach.add([torch.ones(()), torch.zeros(())], 2)) == [3, 2]


def test_convolution():
    kinds = nn.Conv1d, nn.ConvTranspose3d, nn.LazyConv2d
    assert all(issubclass(kind, _torch.Convolution) for kind in kinds)


def test_buffer_table():
    module = nn.Module()
    module.register_buffer("cache", None)
    assert _torch.buffer_table(module) == {"cache": None}
    _torch.buffer_table(module)["cache"] = cache = torch.ones(1)
    assert module.cache is cache


def test_batch_norm():
    kinds = nn.BatchNorm1d, nn.BatchNorm3d, nn.LazyBatchNorm2d, nn.SyncBatchNorm
    assert all(issubclass(kind, _torch.BatchNorm) for kind in kinds)


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


def test_register_for_export():
    class Model(nn.Module):
        def forward(self, x):
            return Pair(x, -x)

    _torch.register_for_export(Pair)
    torch.export.save(torch.export.export(Model(), (torch.ones(1),)), "model.pt2")
    assert torch.export.load("model.pt2").module()(torch.ones(1)).second == -1


def test_skip_validation():
    distribution = torch.distributions.Normal(0.0, 1.0, validate_args=True)
    _torch.skip_validation(distribution)
    assert distribution.log_prob(torch.tensor(torch.nan)).isnan()


def test_student_t():
    results, arguments = [], (torch.tensor(3.0), torch.randn(4, 2), torch.rand(2))
    for make in _torch.student_t, torch.distributions.StudentT:
        torch.manual_seed(0)
        made = make(*arguments)
        results.append((made.log_prob(made.sample((3,))), made.expand((5, 4, 2)).sample()))
    torch.testing.assert_close(*results)


def test_child_table_and_parameter_table():
    layer = nn.Linear(1, 1, bias=False)
    model = nn.Sequential(layer, layer)
    assert _torch.child_table(model) == {"0": layer, "1": layer}
    _torch.parameter_table(layer)["bias"] = bias = nn.Parameter(torch.ones(1))
    assert layer.bias is bias


def test_modules_of():
    shared = nn.Sequential(nn.Tanh(), torch.jit.trace(nn.Sequential(nn.ReLU()), torch.ones(1)))
    model = nn.ModuleList([nn.Sequential(shared, nn.ReLU()), shared, None, nn.Identity()])
    assert _torch.modules_of(model) == list(model.modules())


def test_hooks_of_and_remove_forward_hooks():
    module, hooks = nn.Identity(), [lambda *_: None for _ in range(4)]
    module.register_forward_pre_hook(hooks[0])
    module.register_forward_hook(hooks[1], always_call=True)
    module.register_full_backward_hook(hooks[2])
    module.register_full_backward_pre_hook(hooks[3])
    assert _torch.hooks_of(module) == hooks
    _torch.remove_forward_hooks(module, lambda hook: hook is hooks[1])
    assert _torch.hooks_of(module) == [hooks[0], *hooks[2:]]


def test_drop_weight_cache_and_rebuild_weight_cache():
    rnn, x = nn.GRU(1, 1), torch.ones(2, 1)
    expected = rnn(x)[0]
    _torch.drop_weight_cache(rnn)
    with pytest.raises(AttributeError, match="_flat_weight"):
        rnn(x)
    _torch.rebuild_weight_cache(rnn)
    assert torch.equal(rnn(x)[0], expected)


def test_next_node_number_and_running_node_number():
    assert _torch.running_node_number() is None
    expected = _torch.next_node_number()
    assert seen_in_backward(lambda _: _torch.running_node_number()) == expected


def test_after_backward():
    events, x = [], torch.ones(1, requires_grad=True)
    y = x * 2
    y.register_hook(lambda _: _torch.after_backward(lambda: events.append(x.grad.item())))
    y.backward()
    assert events == [2]


@pytest.mark.parametrize("keep", [True, False])
def test_backward_keeps_graph(keep):
    assert seen_in_backward(lambda _: _torch.backward_keeps_graph(), retain_graph=keep) is keep


def test_is_batch_of_gradients():
    batched = {"grad_outputs": torch.eye(2), "is_grads_batched": True}
    assert seen_in_backward(_torch.is_batch_of_gradients, **batched)
    assert not seen_in_backward(_torch.is_batch_of_gradients)


def test_in_function_transform_and_in_one_transform():
    def probe(_):
        return _torch.in_function_transform(), _torch.in_one_transform()

    assert probe(None) == (False, False)
    assert seen_under(torch.vmap, probe) == seen_under(torch.func.grad, probe) == (True, True)
    assert seen_under(lambda f: torch.vmap(torch.vmap(f)), probe) == (True, False)


def test_in_forward_mode_and_has_dispatch_mode():
    assert (_torch.in_forward_mode(), _torch.has_dispatch_mode()) == (False, False)
    with forward_ad.dual_level(), FlopCounterMode(display=False):
        assert (_torch.in_forward_mode(), _torch.has_dispatch_mode()) == (True, True)


def test_unwrap_vmapped_and_wrap_vmapped():
    stack, dim = seen_under(torch.vmap, _torch.unwrap_vmapped)
    assert (stack.shape, dim) == ((2, 3), 0)
    assert seen_under(torch.vmap, lambda _: _torch.unwrap_vmapped(stack))[1] is None
    assert torch.equal(torch.vmap(lambda _: _torch.wrap_vmapped(-stack))(stack), -stack)


@pytest.mark.parametrize(
    ("owner", "name", "arguments"),
    [
        (nn.Module, "_apply", "fn recurse"),
        (nn.Module, "_load_from_state_dict", "state_dict prefix"),
        (nn.Conv2d, "_conv_forward", "input weight bias"),
        (nn.ConvTranspose2d, "_output_padding", "input output_size stride padding kernel_size"),
        (nn.MultiheadAttention, "_reset_parameters", ""),
        (nn.RNNBase, "_update_flat_weights", ""),
    ],
)
def test_a_method_that_a_subclass_calls_or_overrides(owner, name, arguments):
    actual = list(inspect.signature(getattr(owner, name)).parameters)
    assert actual[1 : 1 + len(arguments.split())] == arguments.split()


def test_write_count():
    x = torch.ones(2)
    assert _torch.write_count(x) == 0
    x[:1].zero_()
    assert _torch.write_count(x) == 1


def test_copy_each():
    copies = [torch.zeros(2), torch.zeros((), dtype=torch.long)]
    _torch.copy_each(copies, [torch.ones(2), torch.tensor(3)])
    assert [copy.tolist() for copy in copies] == [[1, 1], 3]


def test_without_subclass_dispatch_and_the_parameter_flag():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Marked)
    with _torch.without_subclass_dispatch():
        assert type(x + 1) is torch.Tensor
    assert vars(nn.Parameter(x)) == {_torch.PARAMETER_FLAG: True}


def test_set_parameter_table():
    module, weight = nn.Module(), nn.Parameter(torch.ones(1))
    _torch.set_parameter_table(module, {"weight": weight})
    assert module.weight is weight


def test_is_replica():
    module = nn.Module()
    assert _torch.is_replica(module._replicate_for_data_parallel())
    assert not _torch.is_replica(module)


def test_without_validation(monkeypatch):
    # Compiling turns it off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    with _torch.without_validation():
        assert torch.distributions.Normal(0.0, -1.0).scale == -1
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_without_checkpointing(use_reentrant):
    def count_calls():
        x, calls = torch.ones(2, requires_grad=True), []
        y = checkpoint(lambda x: calls.append(x) or x.sin(), x, use_reentrant=use_reentrant)
        y.sum().backward()
        return len(calls)

    with _torch.without_checkpointing(), ThreadPoolExecutor(1) as other_thread:
        assert (count_calls(), other_thread.submit(count_calls).result()) == (1, 2)
    assert count_calls() == 2


def test_operator_watch_sees_inside_torchs_functions():
    seen, layer, x = [], nn.Linear(2, 2), torch.ones(1, 2)
    with _torch.OperatorWatch(lambda operator, *_: seen.append(operator.__name__)):
        layer(x)
    assert "addmm.default" in seen


def test_each_function_has_a_test_here():
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    functions = inspect.getmembers(_torch, inspect.isfunction)
    # torch.compile leaves functions of its own in the modules that it has met.
    assert [name for name, _ in functions if name not in tests and name[:2] != "__"] == []


def private_uses(path, ours):
    """Private names that a file imports from torch, or reads from an object that may be torch's."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names = [
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
            ]
            yield from (name for name in names if name.startswith("torch") and "._" in name)
        elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_":
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            if not is_own and node.attr not in ours:
                yield ast.unparse(node)


def test_no_other_file_uses_a_private_name_of_torchs():
    paths = [path for path in (ROOT / "bayesnn").rglob("*.py") if path.name != "_torch.py"]
    source = "".join(path.read_text("utf-8") for path in paths)
    defined = set(re.findall(r"def (_\w+)|self\.(_\w+) ?[:=]", source))
    torchs = nn.Conv1d(1, 1, 1), nn.RNN(1, 1), torch.Tensor, torch.distributions.Normal(0, 1), torch
    named_tuples = {"_asdict", "_fields", "_replace"}
    ours = {a or b for a, b in defined}.difference(*map(dir, torchs)) | named_tuples
    assert [(path.name, use) for path in paths for use in private_uses(path, ours)] == []
