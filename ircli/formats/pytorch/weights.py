"""The data of the tensors in a `.pt2` file. Importing this module imports numpy."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ircli.formats.pytorch.archive import Archive, Stored
from ircli.ir.dtypes import WIDTH
from ircli.support.archives import require_memory


def overlap(a: Stored, b: Stored) -> bool:
    """Whether two views of one member have a byte in common, as far as a short search can rule it out."""
    origin = np.zeros(1, np.uint8)

    def addresses(stored: Stored) -> NDArray[Any]:
        """Its elements are never read."""
        width = WIDTH[stored.dtype]
        start = as_strided(origin, (2,), (stored.offset * width,))[1:]
        return as_strided(start, (*stored.shape, width), (*(stride * width for stride in stored.strides), 1))

    try:
        return np.shares_memory(addresses(a), addresses(b), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def read_weight(archive: Archive, stored: Stored, dtype: np.dtype[Any]) -> NDArray[Any]:
    with archive.reading():
        if 0 in stored.shape:
            return np.zeros(stored.shape, dtype)
        require_memory(prod(stored.shape) * dtype.itemsize, f"the tensor in {stored.member}", archive.file)
        order = ">" if archive.big_endian else "<"
        memory = np.frombuffer(archive.read_data(stored.member), f"{order}u{dtype.itemsize}")
        strides = [stride * dtype.itemsize for stride in stored.strides]
        # numpy refuses a view that leaves the buffer.
        bits: NDArray[Any] = np.ndarray(stored.shape, memory.dtype, memory, stored.offset * dtype.itemsize, strides)
        return bits.astype(bits.dtype.newbyteorder("="), order="C", copy=False).view(dtype)
