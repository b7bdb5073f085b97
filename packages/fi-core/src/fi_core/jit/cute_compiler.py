"""CuTe DSL: a spec becomes an object file that holds the kernel and its launcher. Only build workers import this."""

import importlib
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

from fi_core.jit.spec import LONG, Argument, Spec, View

VERSION = f"nvidia-cutlass-dsl {cutlass.__version__}"
_DTYPES = {
    "uint8": cutlass.Uint8,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "int32": cutlass.Int32,
    "int64": cutlass.Int64,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
}


def _stand_in(kind: Argument) -> Any:
    if not isinstance(kind, View):
        return kind and _DTYPES[kind](0)
    dtype = _DTYPES[kind.dtype]
    # Kernels must read a LONG size with `cute.size`: `shape` cuts it to 32 bits.
    shape = tuple(
        cute.sym_int32() if size is None else cute.sym_int64() if size == LONG else size for size in kind.shape
    )
    if not kind.aligned:
        return cute.runtime.make_fake_tensor(dtype, shape, tuple(cute.sym_int64() for _ in shape))
    strides = (*(cute.sym_int64(divisibility=128 // dtype.width) for _ in shape[1:]), 1)
    return cute.runtime.make_fake_tensor(dtype, shape, strides, assumed_align=16)


def compile_kernel(spec: Spec, cubin: Path) -> tuple[list[str], int | None]:
    """Write the machine code to `cubin`. Returns the C compiler's inputs, and a block's shared bytes if known."""
    kernel = getattr(importlib.import_module(spec.module), spec.name)(**spec.constants)
    grid = [cutlass.Int32(1) for _ in range(3)]
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    options = f"--enable-tvm-ffi --gpu-arch sm_{spec.arch}a --keep-cubin --dump-dir ."
    compiled = cute.compile(kernel, *grid, *map(_stand_in, spec.arguments.values()), stream, options=options)
    compiled.export_to_c("kernel.o", function_name="launch")
    next(Path().glob("*.cubin")).rename(cubin)
    # One copy ships for each CUDA version installed; all call only what CUDA 12 and 13 share.
    runtime = max(Path(cutlass.__file__).parents[2].glob("cu*/lib/libcuda_dialect_runtime_static.a"))
    return ["kernel.o", str(runtime)], None
