"""From sums to results: factors, bias and the gated activation. Sums are [rows of the weight, rows of x]."""

import math

import triton
import triton.language as tl

from fi_core.kernels.parts import at

ROOT_HALF, TANH_SLOPE = tl.constexpr(math.sqrt(0.5)), tl.constexpr(math.sqrt(8 / math.pi))


@triton.jit
def weight_rows(first_column, width, FEATURES: tl.constexpr, IS_GATED: tl.constexpr):
    """The rows of the weight for a tile of an output of that width, and which exist. Gates come before their values."""
    feature = tl.arange(0, FEATURES)
    if IS_GATED:
        column = first_column + feature % (FEATURES // 2)
        rows = feature // (FEATURES // 2) * width + column
    else:
        column = first_column + feature
        rows = column
    return rows, column < width


@triton.jit
def scale_and_shift(sums, x_factor, w_factor, bias, group, weight, rows, exists):
    """An axis of a factor that has one element serves every index."""
    if w_factor is not None:
        place = tl.minimum(weight, w_factor.shape[0] - 1), tl.minimum(rows, w_factor.shape[1] - 1)
        sums *= tl.load(at(w_factor, place), exists, 0.0)[:, None]
    if x_factor is not None:
        sums *= tl.load(at(x_factor, (tl.minimum(group, x_factor.shape[0] - 1),)))
    if bias is not None:
        if len(bias.shape) == 2:
            pointers = at(bias, (weight, rows))
        else:
            pointers = at(bias, (rows,))
        sums += tl.load(pointers, exists, 0.0).to(tl.float32)[:, None]
    return sums


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * ROOT_HALF)
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(x * TANH_SLOPE * (1 + 0.044715 * x * x))
    else:
        share = tl.sigmoid(x)
    return x * share


@triton.jit
def apply_gates(sums, ACTIVATION: tl.constexpr):
    """Half as many rows, from those that `weight_rows` chose."""
    gate, value = sums.reshape(2, sums.shape[0] // 2, sums.shape[1]).permute(1, 2, 0).split()
    return activate(gate, ACTIVATION) * value
