"""Activations and gates, for every Triton kernel."""

import triton
import triton.language as tl

ROOT_HALF = tl.constexpr(0.5**0.5)
TANH_SLOPE = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi), since (1 + tanh(y)) / 2 is sigmoid(2 y)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * ROOT_HALF)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(x * (TANH_SLOPE + TANH_SLOPE * 0.044715 * x * x))
    else:
        x = silu(x)
    return x


@triton.jit
def softplus(x):
    power = tl.exp(tl.minimum(x, 20.0))
    total = 1 + power
    # The second term gives back what the sum rounded away, which is most of a small result.
    return tl.where(x <= 20, tl.log(total) + (power - (total - 1)) / total, x)
