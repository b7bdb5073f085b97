"""Bad indices that kernels met on the device, recorded in pinned host memory so that reading them never waits.

Each operator owns one word. A kernel stores the code of the offending argument's name there.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence

import torch

from fi_core import cudart
from fi_core.jit.spec import argument_code

_CAPACITY = 256
_CLEAN = bytes(4 * _CAPACITY)
_Record = ctypes.c_int32 * _CAPACITY
_parameters: dict[str, Sequence[str]] = {}
_record: "ctypes.Array[ctypes.c_int32] | None" = None
_allocating = threading.Lock()


def register(operator: str, parameters: Sequence[str]) -> None:
    if len(_parameters) == _CAPACITY:
        raise RuntimeError(f"cannot add operator {operator}: the error record holds {_CAPACITY} operators")
    _parameters[operator] = parameters


@functools.cache
def address_of(operator: str) -> int:
    """Where the kernels of `operator` report. The first call makes the record."""
    global _record
    with _allocating:
        if _record is None:
            # Without a GPU, only Triton's interpreter writes to it.
            pinned = torch.cuda.is_available()
            _record = _Record.from_address(cudart.allocate_pinned(len(_CLEAN))) if pinned else _Record()
    return ctypes.addressof(_record) + 4 * list(_parameters).index(operator)


def check_errors(*, wait: bool = False) -> None:
    """Raise ValueError if a kernel has met a bad index since the last check. Does nothing during graph capture.

    Only kernels that have already run are seen, unless `wait` is set, which waits for the current device first.
    """
    if _record is None or (not wait and bytes(_record) == _CLEAN):
        return
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        if torch.cuda.is_current_stream_capturing():
            return
        if wait:
            torch.cuda.synchronize()
    faults = []
    for slot, (operator, parameters) in enumerate(_parameters.items()):
        if code := _record[slot]:
            _record[slot] = 0
            names = (name for name in parameters if argument_code(name) == code)
            faults.append(f"{operator}: {next(names, 'one of its arguments')}")
    if faults:
        raise ValueError(
            f"an earlier call met an index out of range on the device ({', '.join(faults)}); "
            "the access was skipped and the results that needed it are NaN, or for tokens and indices 0 or -1"
        )
