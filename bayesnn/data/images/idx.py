"""The IDX file format of MNIST and its relatives, gzipped or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from bayesnn.errors import InputError

_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path, ndim: int) -> np.ndarray:
    def damaged(how: str) -> InputError:
        return InputError(f"{path} is {how}; delete it, and download or copy it again")

    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # By content: browsers unpack a file and keep its name.
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error):
            raise damaged("truncated or damaged") from None
    header_size = 4 + 4 * ndim
    if len(content) < header_size:
        raise damaged("truncated")
    if content[:4] != _UNSIGNED_BYTES + bytes([ndim]):
        raise damaged(f"not an IDX file of bytes in {ndim} dimensions")
    shape = struct.unpack(f">{ndim}I", content[4:header_size])
    found, expected = len(content) - header_size, math.prod(shape)
    if found != expected:
        raise damaged(f"truncated or damaged: it holds {found:,} values, not {expected:,}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape).copy()
