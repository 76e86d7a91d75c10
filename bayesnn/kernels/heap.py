"""Keeps a training step's freed memory for the next step, without changing any setting of malloc.

glibc returns free memory at the top of its heap to the system, so each step would page its
temporaries in again. It never returns memory that lies below a block in use.
"""

import ctypes
import functools
import platform
import weakref

_RESERVED_BYTES = 2**27
# glibc maps a block of 128 KiB or more by itself, outside the heap.
_BLOCK_BYTES = 120 * 2**10


class HeapReserve:
    """One block in use, above a stretch of free heap whose pages cost nothing until written."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.malloc.argtypes, libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]
        blocks = [0] * (_RESERVED_BYTES // _BLOCK_BYTES)  # A growing list would use the heap too.
        for index in range(len(blocks)):
            blocks[index] = libc.malloc(_BLOCK_BYTES)
        weakref.finalize(self, libc.free, blocks.pop())
        for block in blocks:
            libc.free(block)


_reserves: weakref.WeakSet[HeapReserve] = weakref.WeakSet()


def reserve_heap() -> HeapReserve | None:
    """The process's one reserve, which lasts while a caller refers to it. None without glibc."""
    reserve = next(iter(_reserves), None)
    if reserve is None and _has_glibc():
        _reserves.add(reserve := HeapReserve())
    return reserve


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
