"""Every call into a private part of torch, each with the reason that no public one serves.

A subclass's overrides of its torch base's methods stay in the subclass.
tests/test_torch_internals.py checks both kinds against the installed torch.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.distributions import Chi2, Distribution, Gamma, StudentT
from torch.nn.modules import batchnorm, conv
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils import _python_dispatch, _pytree, checkpoint

# Inputs are nests of tensors. This is how torch.export and vmap walk them; it has no public name.
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# The base class of every BatchNorm, lazy and synchronised ones included.
BatchNorm = batchnorm._BatchNorm

# The base class of every convolution, transposed ones included.
Convolution = conv._ConvNd

# `nn.Parameter(tensor)` sets this attribute on a tensor subclass, in place of changing its type.
PARAMETER_FLAG = "_is_param"


def register_for_export(named_tuple: type) -> None:
    """`torch.export.save` refuses a named tuple that has no registered name."""
    _pytree._register_namedtuple(
        named_tuple, serialized_type_name=f"bayesnn.{named_tuple.__name__}"
    )


def register_container(
    kind: type,
    name: str,
    items: Callable[[Any], dict[str, Tensor]],
    build: Callable[[dict[str, Tensor]], object],
) -> None:
    """Let an exported program return `kind`. The public call for this takes only dataclasses."""

    def with_keys(container: object) -> tuple[list[tuple[Any, Tensor]], list[str]]:
        tensors = items(container)
        return [(_pytree.GetAttrKey(key), tensor) for key, tensor in tensors.items()], list(tensors)

    _pytree.register_pytree_node(
        kind,
        lambda container: (list(items(container).values()), list(items(container))),
        lambda tensors, keys: build(dict(zip(keys, tensors, strict=True))),
        serialized_type_name=f"bayesnn.{name}",
        flatten_with_keys_fn=with_keys,
    )


def write_count(tensor: Tensor) -> int | None:
    """How often a tensor was written in place, which shows a change without reading its values."""
    return None if tensor.is_inference() else tensor._version


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until either is written."""
    return torch._lazy_clone(tensor)


class WriteWatch:
    """Notices writes to tensors, even through `.data`, which `write_count` misses.

    A dropped `copy_on_write` leaves a mark on the storage. The next request for a writable pointer,
    such as `data_ptr()`, clears that mark and copies nothing.
    """

    def __init__(self, *tensors: Tensor) -> None:
        self._pairs = [(tensor, tensor.detach()) for tensor in tensors]
        for _, alias in self._pairs:
            with contextlib.suppress(RuntimeError):  # Shared or borrowed memory takes no mark.
                copy_on_write(alias)

    def is_unwritten(self) -> bool:
        is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
        return all(is_marked(tensor) and tensor.is_set_to(alias) for tensor, alias in self._pairs)


class _Foreach:
    def __getattr__(self, name: str) -> Callable[..., list[Tensor]]:
        return getattr(torch, f"_foreach_{name}")


# `foreach.add_(tensors, 1)` is `add_` on every tensor of a list, in a few launches on a device.
# Torch's optimisers are built from these, but none has a public name.
foreach = _Foreach()


def adam_at_step(
    value: Tensor, grad: Tensor, moments: list[Tensor], step: Tensor, *rates: float
) -> None:
    """Adam's update by lr, the betas and eps. The public call would count a step for each slice."""
    options: dict[str, Any] = dict(zip(("lr", "beta1", "beta2", "eps"), rates, strict=True))
    options.update(weight_decay=0, amsgrad=False, maximize=False)
    torch._fused_adam_([value], [grad], [moments[0]], [moments[1]], [], [step], **options)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` by oneDNN, with no derivative. The public way takes tensors in its own layout."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Whether a hook changes or reads the parameter's gradient. No public call lists them."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook runs before or after the optimiser's step. No public call lists them."""
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def copy_each(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for many tensors, at the cost of one call."""
    if destinations:
        foreach.copy_(destinations, sources)


def without_subclass_dispatch() -> contextlib.AbstractContextManager[None]:
    """A context in which `__torch_function__` can call an operator on its own tensor."""
    return torch._C.DisableTorchFunctionSubclass()


def hollow_tensor(subclass: type) -> Any:
    """An instance with no values. The public constructors fail under torch.export's fake mode."""
    return Tensor._make_wrapper_subclass(subclass, (0,), device=torch.device("cpu"))


def skip_validation(distribution: Distribution) -> None:
    """Validation reads values back from the device, and only a constructor can turn it off."""
    distribution._validate_args = False


def student_t(df: Tensor, loc: Tensor, scale: Tensor) -> StudentT:
    """`StudentT`, whose own constructor validates and uploads, and so makes a device wait."""
    made, chi2 = StudentT.__new__(StudentT), Chi2.__new__(Chi2)
    made.df, made.loc, made.scale = torch.broadcast_tensors(df, loc, scale)
    Gamma.__init__(chi2, made.df / 2, df.new_full((), 0.5), validate_args=False)
    Distribution.__init__(made, made.df.shape, validate_args=False)
    made._chi2 = chi2
    return made


@contextlib.contextmanager
def without_validation() -> Iterator[None]:
    """For distributions that others construct. No public call reads the default back."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


# Modules. The public iterators drop repeated and empty entries, and no call lists the hooks.


def child_table(module: nn.Module) -> dict[str, Any]:
    """The live table of the module's children, in which a shared child has each of its names."""
    return module._modules


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`list(model.modules())` without the cost of their names, for a walk in every step."""
    seen: dict[nn.Module, None] = {}
    waiting: list[nn.Module | None] = [model]
    while waiting:
        if (module := waiting.pop()) is not None and module not in seen:
            seen[module] = None
            if children := module._modules:
                waiting.extend(reversed(children.values()))
    return list(seen)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The live table of the module's own parameters."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The live table of the module's own buffers, with those that are None."""
    return module._buffers


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    """Torch's own tools index this table directly, so only its type can explain a missing name."""
    vars(module)["_parameters"] = table


def compiled_module(model: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if `model` is such a wrapper."""
    return dict(model.named_children()).get("_orig_mod")


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made this module, and is filling it in one attribute at a time."""
    return vars(module).get("_is_replica", False)


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's forward and backward hooks, which a copy must not duplicate blindly."""
    forward = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return [*forward, *module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def remove_forward_hooks(module: nn.Module, is_unwanted: Callable[[object], bool]) -> None:
    """Remove hooks without their handles, which a saved model does not have."""
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def drop_weight_cache(rnn: nn.RNNBase) -> None:
    """An RNN computes from a cached list of its weights, which would hide every new draw."""
    del rnn._flat_weights, rnn._flat_weight_refs


def rebuild_weight_cache(rnn: nn.RNNBase) -> None:
    """Undo `drop_weight_cache`."""
    rnn._init_flat_weights()


# Autograd. Activation checkpointing repeats a forward pass in backward, and does not say so.


def next_node_number() -> int:
    """The number that autograd will give its next node. Numbers rise with time."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The number of the node whose backward is running, or None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends. Public hooks fire per node or tensor."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_fills_every_grad() -> bool:
    """Whether the running pass is a whole `backward()`, and is inside no `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def backward_keeps_graph() -> bool:
    """Whether the running backward has `retain_graph`, so that saved tensors must stay intact."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


# Transforms. A hand-written backward or a C kernel must step aside for them, so it must see them.

# Whether `vmap`, `grad` or another of `torch.func`'s transforms is running.
in_function_transform = torch._C._are_functorch_transforms_active


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def has_dispatch_mode() -> bool:
    """Whether a tool such as `make_fx` or a FLOP counter sees each operator, but no value."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_batch_of_gradients(grad: Tensor) -> bool:
    """`is_grads_batched=True` uses an older vmap, which `in_function_transform` does not see."""
    return _functorch.is_legacy_batchedtensor(grad)


# The C kernel needs the memory under a vmapped tensor. A custom operator's vmap rule would give
# it, but costs more per call than the kernel saves.

_ONLY_LEVEL = 1


def in_one_transform() -> bool:
    """Whether exactly one of `torch.func`'s transforms is running."""
    return _functorch.maybe_current_level() == _ONLY_LEVEL


def unwrap_vmapped(tensor: Tensor) -> tuple[Tensor, int | None]:
    """The whole stack under a lone `vmap`, and its mapped dimension if it has one."""
    return _functorch._unwrap_batched(tensor, _ONLY_LEVEL)


def wrap_vmapped(stack: Tensor) -> Tensor:
    """The inverse of `unwrap_vmapped`, for a stack mapped along its first dimension."""
    return _functorch._add_batch_dim(stack, 0, _ONLY_LEVEL)


# Derivatives of a user's model.


class OperatorWatch(_python_dispatch.TorchDispatchMode):
    """Calls `callback(operator, args, kwargs, output)` after each operator.

    The public function mode would miss the operators that C++ code calls.
    """

    def __init__(self, callback: Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]):
        super().__init__()
        self._callback = callback

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        output = operator(*args, **(kwargs or {}))
        self._callback(operator, args, kwargs or {}, output)
        return output

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


_CHECKPOINT_GENERATORS = [n for n in vars(checkpoint) if "_without_reentrant_generator" in n]


@contextlib.contextmanager
def without_checkpointing() -> Iterator[None]:
    """In this thread, `checkpoint(function, ...)` only calls the function. Torch has no switch."""
    thread, reentrant = threading.get_ident(), checkpoint.CheckpointFunction

    def only_here(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *a, **k: (ours if threading.get_ident() == thread else theirs)(*a, **k)

    def no_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    generators = {name: getattr(checkpoint, name) for name in _CHECKPOINT_GENERATORS}
    is_nested, apply = "apply" in vars(reentrant), reentrant.apply
    try:
        vars(checkpoint).update({name: only_here(no_hooks, f) for name, f in generators.items()})
        reentrant.apply = only_here(lambda function, _, *args: function(*args), apply)  # type: ignore[method-assign]
        yield
    finally:
        vars(checkpoint).update(generators)
        if is_nested:
            reentrant.apply = apply  # type: ignore[method-assign]
        else:
            del reentrant.apply
