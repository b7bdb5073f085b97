"""Loads a kernel's library into this process, building it first if need be."""

import functools
from collections.abc import Callable

from fi_core import cudart, settings
from fi_core.jit.builder import build
from fi_core.jit.spec import Spec


@functools.cache
def load(spec: Spec) -> Callable[..., int | None]:
    import tvm_ffi

    [entry] = build([spec])
    if log := settings.spec_log():
        with log.open("a") as file:
            file.write(spec.json + "\n")
    cudart.load()
    function: Callable[..., int | None] = tvm_ffi.load_module(str(entry.library))["launch"]
    return function
