"""Element types, shapes, lists and choices between Python and C."""

import ctypes
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ._library import MAX_RANK, Dims, KilnError, Status, Tensor, encode

DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype(np.float32),
    2: np.dtype(np.uint8),
    3: np.dtype(np.int8),
    4: np.dtype(np.uint16),
    5: np.dtype(np.int16),
    6: np.dtype(np.int32),
    7: np.dtype(np.int64),
    9: np.dtype(np.bool_),
    10: np.dtype(np.float16),
    11: np.dtype(np.float64),
    12: np.dtype(np.uint32),
    13: np.dtype(np.uint64),
    16: np.dtype(ml_dtypes.bfloat16),
    17: np.dtype(ml_dtypes.float8_e4m3fn),
    19: np.dtype(ml_dtypes.float8_e5m2),
}
_TYPES = {dtype: number for number, dtype in DTYPES.items()}


def type_number(name: str, dtype: np.dtype[Any]) -> int:
    if dtype not in _TYPES:
        raise KilnError(f'"{name}" has the unsupported element type {dtype}', Status.UNSUPPORTED)
    return _TYPES[dtype]


def dense(value: Any, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """`value` as C wants it, copied only if need be. Python's own numbers and lists take `dtype`."""
    if not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        value = np.from_dlpack(value)
    array = np.asarray(value)
    if dtype is not None and not hasattr(value, "dtype") and (array.dtype.kind != "f" or dtype.kind in "fV"):
        array = np.asarray(value, dtype)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def to_dims(name: str, shape: Sequence[int]) -> Any:
    if len(shape) > MAX_RANK:
        raise KilnError(f'"{name}" has rank {len(shape)}; the most is {MAX_RANK}', Status.UNSUPPORTED)
    for size in shape:
        if not 0 <= operator.index(size) < 2**63:
            raise KilnError(f'"{name}" cannot have the shape {tuple(shape)}')
    return Dims(*shape)


def choose(option: str, value: str, choices: Sequence[str]) -> int:
    if value not in choices:
        raise KilnError(f"unknown {option} {value!r}; use {', '.join(choices)}")
    return choices.index(value)


def listed(kind: Any, items: Sequence[Any]) -> tuple[Any, int]:
    return (kind * len(items))(*items), len(items)


def tensors_of(arrays: Mapping[str, NDArray[Any]]) -> tuple[Any, int]:
    tensors = [
        Tensor(
            encode(name),
            type_number(name, a.dtype),
            a.ndim,
            to_dims(name, a.shape),
            a.ctypes.data_as(ctypes.c_void_p),
        )
        for name, a in arrays.items()
    ]
    return listed(Tensor, tensors)
