"""The CUDA runtime that torch brought, for what torch does not offer."""

import ctypes
import functools

import torch

_OLDEST = (12, 8)  # the first with cudaLibraryLoadData
_RELAXED_CAPTURE = 2
_PORTABLE_AND_MAPPED = 3


@functools.cache
def load() -> ctypes.CDLL:
    """Expose its symbols to kernel libraries. They leave it unlinked, so one bundle serves CUDA 12 and 13."""
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if version < _OLDEST:
        raise RuntimeError(f"torch {torch.__version__} is not built for CUDA 12.8 or later, which the kernels need")
    return ctypes.CDLL(f"libcudart.so.{version[0]}", mode=ctypes.RTLD_GLOBAL)


def bind_context(device: int) -> None:
    """Give this thread the context of `device`, if that is its current one. Launchers bind any other as they switch.

    A new thread has none until it calls the runtime, and launchers go straight to the driver.
    """
    if device == torch.cuda.current_device() and (status := load().cudaSetDevice(device)):
        raise RuntimeError(f"cudaSetDevice({device}) failed with CUDA error {status}")


def allocate_pinned(size: int) -> int:
    """The address of host memory that every GPU can write, kept until the process ends.

    This is safe during graph capture, when torch's allocator would take the memory from that graph's own pool.
    """
    runtime, address, mode = load(), ctypes.c_void_p(), ctypes.c_int(_RELAXED_CAPTURE)
    runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    status = runtime.cudaHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
    runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    if status or not address.value:
        raise RuntimeError(f"cudaHostAlloc of {size} bytes failed with CUDA error {status}")
    ctypes.memset(address, 0, size)
    return address.value
