"""Number formats in Triton. Before sm_89 it has no e4m3, so there kernels get such tensors as bytes."""

import triton
import triton.language as tl


@triton.jit
def widen(x, dtype: tl.constexpr):
    """Convert values of any float format to a wider one, exactly."""
    if x.dtype == tl.uint8:
        code = x.to(tl.uint16)
        half = (((code & 0x80) << 8) | ((code & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256
        x = tl.where(code & 0x7F == 0x7F, float("nan"), half).to(tl.float16)
    elif x.dtype == tl.float8e5:
        x = (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif x.dtype == tl.float8e4nv:
        x = x.to(tl.float16)
    return x.to(dtype)


@triton.jit
def narrow(x, tensor):
    """Round fp32 values for storing in `tensor`, to nearest even. e4m3 saturates."""
    if tensor.ptr.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)
        # Adding a number this much larger leaves three bits after the point, rounded by the hardware.
        large = (exponent + 20) << 23
        steps = (size + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
        code = tl.where(x != x, 0x7F, 8 * (exponent - 121) + steps)
        x = code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)
    return x.to(tensor.ptr.dtype.element_ty)
