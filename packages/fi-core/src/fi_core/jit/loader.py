"""Loads a kernel's library into this process, building it first if need be."""

import ctypes
import functools
from collections.abc import Callable

import torch

from fi_core import settings
from fi_core.jit.builder import build
from fi_core.jit.spec import Spec


@functools.cache
def load(spec: Spec) -> Callable[..., int | None]:
    import tvm_ffi

    [entry] = build([spec])
    if log := settings.spec_log():
        with log.open("a") as file:
            file.write(spec.json + "\n")
    # Libraries leave the CUDA runtime unlinked, so one bundle serves whichever version torch has loaded.
    ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}", mode=ctypes.RTLD_GLOBAL)
    function: Callable[..., int | None] = tvm_ffi.load_module(str(entry.library))["launch"]
    return function
