"""Keeps a loop's freed memory for its next step, without changing any setting of malloc.

glibc returns free memory at the top of its heap to the system, so each step would page its
temporaries in again. It never returns memory that lies below a block in use.
"""

import ctypes
import functools
import platform
import time
import weakref

_RESERVED_BYTES = 2**27
# glibc maps a block of 128 KiB or more by itself, outside the heap.
_BLOCK_BYTES = 120 * 2**10
# Reserving takes milliseconds, which a shorter loop than this would not win back.
_FIRST_WAIT_SECONDS = 0.1


class HeapReserve:
    """One block in use, above a stretch of free heap. Its pages cost nothing until written.

    The block is freed with this object. Without glibc, it does nothing.
    """

    def __init__(self) -> None:
        self._wait = _FIRST_WAIT_SECONDS
        self._due = time.monotonic() + self._wait
        self._free_block: weakref.finalize | None = None

    def renew(self) -> None:
        """Call at each step. It reserves ever more rarely, as lasting tensors use up the room."""
        if time.monotonic() < self._due or (libc := _glibc()) is None:
            return
        blocks = [0] * (_RESERVED_BYTES // _BLOCK_BYTES)  # A growing list would use the heap too.
        for index in range(len(blocks)):
            blocks[index] = libc.malloc(_BLOCK_BYTES) or 0
        blocks.sort()
        if self._free_block is not None:
            self._free_block()
        self._free_block = weakref.finalize(self, libc.free, blocks.pop())
        for block in blocks:
            libc.free(block)
        self._wait *= 2
        self._due = time.monotonic() + self._wait


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.malloc.argtypes, libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]
    return libc
