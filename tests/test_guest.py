"""Importing and using bayesnn changes nothing for other code in the process.

Each test runs this file in a fresh process. Other packages change the global state as they load, so
it loads them first, and compares the state from then on.
"""

import ast
import contextlib
import importlib.util
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import optimizer
from torch.utils import checkpoint

ROOT = Path(__file__).parents[1]


def global_state(packages):
    """The process's settings, and the members of each class of these packages."""
    state = {
        "environment": dict(os.environ),
        "working folder": os.getcwd(),
        "finders": [*sys.meta_path, *sys.path_hooks, *sys.path],
        "warnings filters": list(warnings.filters),
        "logging": [logging.root.level, *logging.root.handlers, logging.root.manager.disable],
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "python hooks": [sys.excepthook, threading.excepthook, warnings.showwarning],
        "python generators": [random.getstate(), np.random.get_state()[1].tolist()],
        "torch settings": [
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_float32_matmul_precision(),
            torch.backends.mha.get_fastpath_enabled(),
            torch.backends.cudnn.enabled,
            torch.backends.cudnn.benchmark,
            torch.backends.mkldnn.enabled,
            (torch.tensor(1e-40) * 1).item(),  # Zero if denormals are flushed.
        ],
        "checkpointing": dict(vars(checkpoint)),
    }
    for module in nn.modules.module, optimizer:
        tables = {name: table for name, table in vars(module).items() if isinstance(table, dict)}
        state |= {name: dict(table) for name, table in tables.items() if name.startswith("_global")}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(packages):
            for name, value in list(vars(module).items()):
                if issubclass(type(value), type) and value.__module__ == module_name:
                    # Python itself caches these on a class.
                    members = vars(value).keys() - {"__slotnames__", "__annotations__"}
                    state[f"{module_name}.{name}"] = {key: vars(value)[key] for key in members}
    return state


def import_dependencies():
    """Every other package's module that the source names, at the top or inside a function."""
    for path in (ROOT / "bayesnn").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                if not names[0].startswith("bayesnn"):
                    with contextlib.suppress(ImportError):  # An extra, or another platform's.
                        exec(ast.unparse(node), {})


def fit_and_predict(plain, inputs):
    import bayesnn as bnn

    data = inputs, torch.arange(8) % 2
    trained = bnn.bayesianize(plain, init_std=0.05)
    bnn.Trainer(trained, epochs=1, progress=False, device="cpu").fit(data)
    for model in trained, bnn.fit_posterior(plain, data, include="*"):
        bnn.predict(model, inputs, num_samples=2)
    return trained


@contextlib.contextmanager
def unchanged_state(*packages):
    before = global_state(packages)
    yield
    after = global_state(packages)
    changed = [name for name in before if after[name] != before[name]]
    assert not changed, changed


def use_torch_models():
    for name in "torch._dynamo", "tqdm.auto":
        importlib.import_module(name)
    with unchanged_state("torch.nn", "torch.optim", "torch.autograd", "torch.distributions"):
        plain = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        fit_and_predict(plain, torch.randn(8, 3))
    assert not {"transformers", "peft", "bayesnn.huggingface.patches"} & sys.modules.keys()


def use_everything():
    import peft
    import transformers

    import_dependencies()
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1)
    base = transformers.BertForSequenceClassification(config)
    plain = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    with unchanged_state("torch.nn", "torch.optim", "transformers", "peft"):
        for path in (ROOT / "bayesnn").rglob("*.py"):
            if path.stem not in ("__init__", "__main__"):
                importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        fit_and_predict(plain, torch.randint(9, (8, 3))).save_pretrained("saved")


def run_in_a_fresh_process(function):
    command = [sys.executable, __file__, function.__name__]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_fitting_a_torch_model_changes_nothing_and_loads_no_hugging_face():
    run_in_a_fresh_process(use_torch_models)


@pytest.mark.slow
def test_importing_every_module_and_fitting_a_peft_model_changes_nothing():
    if importlib.util.find_spec("peft") is None:
        pytest.skip("needs peft")
    run_in_a_fresh_process(use_everything)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
