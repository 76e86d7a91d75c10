"""A strict pretend GPU, named "mps", for a Linux build of torch."""

import contextlib
import ctypes
import hashlib
import platform
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import torch
import torchgen

SOURCE = Path(__file__).with_name("pretend.cpp")
BUILD = Path(__file__).parents[2] / "build"
# It uses torch's private C++, so another release needs a trial before it is named here.
TORCH_RELEASE = "2.14"
# MPS has these now, but not in torch 2.7, the oldest that bayesnn supports.
ADDED_LATELY = {
    *("poisson", "binomial", "_standard_gamma", "_sample_dirichlet", "cauchy_", "log_normal_"),
    *("erfc", "igamma", "igammac", "special_erfcx", "special_i0e", "special_i1e"),
    *("kthvalue", "nanmedian", "unique_dim", "_logcumsumexp", "_cummax_helper", "_cummin_helper"),
    *("_linalg_eigh", "linalg_qr", "linalg_lstsq", "cholesky_inverse", "_cholesky_solve_helper"),
}

_library = None


def why_unavailable():
    """The reason why it cannot be installed here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the pretend GPU needs x86-64 Linux"
    if not torch.__version__.startswith(f"{TORCH_RELEASE}."):
        return f"the pretend GPU was built for torch {TORCH_RELEASE}, not {torch.__version__}"
    if torch.cuda.is_available():
        return "the pretend GPU cannot run beside a real one; set CUDA_VISIBLE_DEVICES=''"
    return None if shutil.which("g++") else "the pretend GPU needs g++"


def is_installed():
    return _library is not None


def install():
    """Make "mps" available in this process, for good. Call it before any backward pass."""
    global _library
    _library = ctypes.CDLL(str(_compiled()))
    _library.count_table.restype = ctypes.c_char_p
    _library.install()
    for name in _missing_on_mps():
        _library.add_missing_operator(name.encode())
    _patch_torch_mps()
    _patch_generators()
    for key in "MPS", "AutogradMPS":
        torch.library.impl("aten::scaled_dot_product_attention", key, _attention)


@contextlib.contextmanager
def without_mps_limits():
    """Allow float64 and every operator, as CUDA does."""
    _library.set_mps_limits(False)
    try:
        yield
    finally:
        _library.set_mps_limits(True)


@dataclass
class Counts:
    """By operator: its calls on the device, and those that made the host wait for a value.

    A copy from the host is listed under "upload".
    """

    calls: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


@contextlib.contextmanager
def counting():
    """Gives the block's `Counts`, which are filled in when it ends."""
    counts, before = Counts(), _counts_so_far()
    yield counts
    after = _counts_so_far()
    counts.calls, counts.waits = after.calls - before.calls, after.waits - before.waits


def _counts_so_far():
    counts = Counts()
    for name, calls, waits in map(str.split, _library.count_table().decode().splitlines()):
        counts.calls[name], counts.waits[name] = int(calls), int(waits)
    return counts


def _compiled():
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library, home = BUILD / f"pretend-{key}.so", Path(torch.__file__).parent
    BUILD.mkdir(exist_ok=True)
    with filelock.FileLock(BUILD / "pretend.lock"):
        if not library.exists():
            partial = library.with_suffix(".partial")
            flags = "-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{home}/include"
            links = f"-L{home}/lib", "-lc10", "-ltorch_cpu"
            subprocess.run(["g++", *flags, SOURCE, "-o", partial, *links], check=True)
            partial.replace(library)
    return library


def _missing_on_mps():
    """The operators that torch's own table gives a kernel for the CPU, and none for MPS."""
    import yaml

    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    rows = {
        row["func"].split("(")[0]: row for row in yaml.load(table.read_text(), yaml.CSafeLoader)
    }
    for name, row in rows.items():
        delegate = rows.get(row.get("structured_delegate"), {})
        backends = " ".join([*row.get("dispatch", ()), *delegate.get("dispatch", ())])
        backends = backends.replace(",", " ").split()
        is_there = any(backend.startswith(("MPS", "Composite")) for backend in backends)
        if name.split(".")[0] in ADDED_LATELY or ("CPU" in backends and not is_there):
            yield name


def _attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
    """Torch's own asks a table of kernels that has no row for MPS in a Linux build."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    formula = torch.ops.aten._scaled_dot_product_attention_math
    return formula(query, key, value, mask, dropout_p, is_causal, **options)[0]


def _patch_torch_mps():
    torch._C._has_mps = True
    torch._C._mps_is_available = torch.mps.is_available = lambda: True
    torch._C._mps_is_on_macos_or_newer = lambda *_: True
    torch.backends.mps.is_available.cache_clear()
    torch.mps.device_count = lambda: 1
    torch.mps.synchronize = torch.mps.empty_cache = lambda: None
    torch.mps.recommended_max_memory = lambda: 2**30
    torch.mps.current_allocated_memory = lambda: 0
    # Unpickling calls this.
    torch.UntypedStorage.mps = lambda storage: (
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).to("mps").untyped_storage()
    )


def _patch_generators():
    host_generator = torch.Generator

    def get_rng_state(device="mps"):
        state = host_generator().get_state()
        _library.get_rng_state(ctypes.c_void_p(state.data_ptr()))
        return state

    def set_rng_state(state, device="mps"):
        _library.set_rng_state(ctypes.c_void_p(state.data_ptr()))

    class AlwaysOnHost(type(host_generator)):
        """`torch.Generator("mps")` makes a state for `set_rng_state`, and cannot itself draw."""

        def __instancecheck__(cls, value):
            return isinstance(value, host_generator)

        def __call__(cls, device="cpu"):
            return host_generator("cpu" if torch.device(device).type == "mps" else device)

    torch.Generator = AlwaysOnHost("Generator", (host_generator,), {"__module__": "torch"})
    torch.mps.get_rng_state, torch.mps.set_rng_state = get_rng_state, set_rng_state
    torch.mps.manual_seed = lambda seed: set_rng_state(
        torch.Generator().manual_seed(seed).get_state()
    )
