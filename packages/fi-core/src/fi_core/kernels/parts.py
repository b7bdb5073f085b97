"""Parts of every Triton kernel: tensor arguments, the early start, and the error record."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fi_core.jit.spec import argument_code

# The compiler sets the target here. It stays 0 in the interpreter, which has no early launch or inline assembly.
ARCH = tl.constexpr(0)


class Tensor(NamedTuple):
    """How a kernel receives a `View`. Sizes that the spec fixes are constexpr; strides are 64 bits wide."""

    ptr: Any
    shape: Any
    stride: Any


@triton.jit
def at(tensor, indices):
    """Pointers to `tensor[indices]`, for a tuple of indices that broadcast against each other."""
    pointer = tensor.ptr
    for axis in tl.static_range(len(indices)):
        pointer += tl.cast(indices[axis], tl.int64) * tensor.stride[axis]
    return pointer


@triton.jit
def wait_for_inputs():
    """Call this before touching memory. It lets the kernel, and the next one, start while their predecessors run."""
    if ARCH >= 90:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(pointers):
    """All writes go through L2, so this may come before `wait_for_inputs`. The interpreter cannot run it."""
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


_code = triton.constexpr_function(argument_code)


@triton.jit
def report(errors, ARGUMENT: tl.constexpr, is_bad):
    """Where `is_bad`, record the operator's argument of that name at `errors`, a `Gpu.error_record`."""
    address = errors + tl.zeros_like(is_bad.to(tl.int64))
    tl.store(address.to(tl.pointer_type(tl.int32)), _code(ARGUMENT), is_bad)
