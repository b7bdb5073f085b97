"""Bad indices that kernels met on the device, recorded in pinned host memory so that reading them never waits.

Each operator owns one word. A kernel stores the code of the offending argument's name there.
"""

import ctypes
import functools
from collections.abc import Sequence

import torch

from fi_core.jit.spec import argument_code

_CAPACITY = 256
_CLEAN = bytes(4 * _CAPACITY)
_parameters: dict[str, Sequence[str]] = {}


def register(operator: str, parameters: Sequence[str]) -> None:
    if len(_parameters) == _CAPACITY:
        raise RuntimeError(f"cannot add operator {operator}: the error record holds {_CAPACITY} operators")
    _parameters[operator] = parameters


@functools.cache
def _record() -> torch.Tensor:
    with torch.inference_mode(False):  # the record outlives the mode of its first caller
        return torch.zeros(_CAPACITY, dtype=torch.int32, device="cpu", pin_memory=torch.cuda.is_available())


@functools.cache
def address_of(operator: str) -> int:
    return _record().data_ptr() + 4 * list(_parameters).index(operator)


def check_errors(*, wait: bool = False) -> None:
    """Raise ValueError if a kernel has met a bad index since the last check. Does nothing during graph capture.

    Only kernels that have already run are seen, unless `wait` is set, which waits for the current device first.
    """
    if not address_of.cache_info().currsize:
        return
    if not wait and ctypes.string_at(_record().data_ptr(), len(_CLEAN)) == _CLEAN:
        return
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        if torch.cuda.is_current_stream_capturing():
            return
        if wait:
            torch.cuda.synchronize()
    faults = []
    for slot, ((operator, parameters), code) in enumerate(zip(_parameters.items(), _record().tolist(), strict=False)):
        if code:
            _record()[slot] = 0
            faults += [f"{operator}: {name}" for name in parameters if argument_code(name) == code]
    if faults:
        raise ValueError(
            f"an earlier call met an index out of range on the device ({', '.join(faults)}); "
            "the access was skipped and the output rows that needed it are NaN"
        )
