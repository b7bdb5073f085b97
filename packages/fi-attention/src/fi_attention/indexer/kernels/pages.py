"""The index cache, as `[pages, bytes]`. A page holds the bytes of all its keys, and then their fp32 scales."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at


@triton.constexpr_function
def keys_in(page_bytes, size):
    return page_bytes // (size + 4)


@triton.jit
def key_at(cache, page, place, columns, SIZE: tl.constexpr):
    return at(cache, (page,)) + (place * SIZE + columns)


@triton.jit
def scale_at(cache, page, place, SIZE: tl.constexpr):
    return (at(cache, (page,)) + keys_in(cache.shape[1], SIZE) * SIZE).to(tl.pointer_type(tl.float32)) + place
