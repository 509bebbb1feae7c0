"""Arrays laid out so that the CPU back end can use them without a copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

ALIGNMENT = 64


def aligned(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, at an address that is a multiple of `ALIGNMENT`."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % ALIGNMENT)


def taken(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`, aligned."""
    result = aligned((len(rows), *array.shape[1:]), array.dtype)
    return np.take(array, rows, axis=0, out=result, mode="clip")  # "raise" would need a buffer.


def joined(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The arrays end to end, aligned. If they lie so already, that memory is viewed.

    With a copy, a second run on 60,000 images would take 1.6 times as long to start.
    """
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    if lie_joined(arrays, dtype):
        owner: Any = arrays[0].base
        return np.ndarray(shape, dtype, owner, offset=arrays[0].ctypes.data - owner.ctypes.data)
    return np.concatenate(arrays, out=aligned(shape, dtype))


def lie_joined(arrays: Sequence[np.ndarray], dtype: np.dtype) -> bool:
    """Whether `joined` needs no copy."""
    owner, is_aligned = arrays[0].base, arrays[0].ctypes.data % ALIGNMENT == 0
    is_plain = isinstance(owner, np.ndarray) and owner.flags.carray
    return is_aligned and is_plain and _are_adjacent(arrays, dtype)


def _are_adjacent(arrays: Sequence[np.ndarray], dtype: np.dtype) -> bool:
    owner, address = arrays[0].base, arrays[0].ctypes.data
    for array in arrays:
        in_place = array.base is owner and array.ctypes.data == address
        if not (in_place and array.flags.c_contiguous and array.dtype == dtype):
            return False
        address += array.nbytes
    return True
