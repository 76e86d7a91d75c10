"""Process-wide settings, which a command may make and a library should not."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does."""


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def libraries_imported() -> Iterator[None]:
    """Import torch and pandas, and hide their objects from the garbage collector.

    Those live as long as the process. Scanning them, during the imports and again at exit, would
    be much of a short command's time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import bayesnn.runs.storage  # noqa: F401

        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
    try:
        yield
    finally:
        gc.unfreeze()  # The caller may be a program that goes on.
        atexit.unregister(gc.freeze)
        atexit.register(gc.freeze)


@contextmanager
def command_settings() -> Iterator[None]:
    """Log to stderr, stop at SIGTERM as at Ctrl-C, and tune the CPU for training."""
    import torch

    def terminate(*_: object) -> None:
        raise Terminated

    log, handler = logging.getLogger("bayesnn"), logging.StreamHandler(sys.stderr)
    log.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    log.addHandler(handler)
    previous_handler, threads = signal.signal(signal.SIGTERM, terminate), torch.get_num_threads()
    torch.set_flush_denormal(True)  # Denormal floats are many times slower on a CPU.
    keep_freed_memory()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
        signal.signal(signal.SIGTERM, previous_handler)
        log.removeHandler(handler)


def keep_freed_memory() -> None:
    """Stop glibc returning a step's memory to the system, for the next step to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
