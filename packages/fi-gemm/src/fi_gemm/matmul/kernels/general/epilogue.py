"""From sums to results: factors, bias and the activation. Sums are [rows of the weight, rows of x]."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_core.kernels import curves
from fi_core.kernels.parts import at
from fi_gemm.quantize.kernels.tiles import own_or_only

KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


class Shaping(NamedTuple):
    """The tensors that matmul/piece.py describes under this name."""

    alpha: Any
    beta: Any
    limit: Any
    gate_factor: Any
    out_factor: Any


@triton.jit
def weight_rows(first_column, width, FEATURES: tl.constexpr, PAIRING: tl.constexpr):
    """The rows of the weight for a tile of an output of that width, and which exist. Gates come before their values."""
    feature = tl.arange(0, FEATURES)
    if PAIRING == "":
        column = first_column + feature
        rows = column
    else:
        column, is_up = first_column + feature % (FEATURES // 2), feature // (FEATURES // 2)
        if PAIRING == "gate_first":
            rows = column + is_up * width
        elif PAIRING == "up_first":
            rows = column + (1 - is_up) * width
        else:
            RUN: tl.constexpr = 32 if PAIRING == "up_32" else 1
            rows = column + (column // RUN + 1 - is_up) * RUN
    return rows, column < width


@triton.jit
def _load_own(numbers, index):
    return tl.load(at(numbers, (own_or_only(index, numbers.shape[0]),)))


@triton.jit
def scale_and_shift(sums, x_factor, w_factor, bias, group, weight, rows, exists):
    """An axis of a factor that has one element serves every index."""
    if w_factor is not None:
        place = own_or_only(weight, w_factor.shape[0]), own_or_only(rows, w_factor.shape[1])
        sums *= tl.load(at(w_factor, place), exists, 0.0)[:, None]
    if x_factor is not None:
        sums *= _load_own(x_factor, group)
    if bias is not None:
        if len(bias.shape) == 2:
            pointers = at(bias, (weight, rows))
        else:
            pointers = at(bias, (rows,))
        sums += tl.load(pointers, exists, 0.0).to(tl.float32)[:, None]
    return sums


@triton.jit
def _curve(x, alpha, weight, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu2":
        x = tl.maximum(x, 0.0, KEEP_NAN)
        return x * x
    elif ACTIVATION == "gelu" or ACTIVATION == "gelu_tanh" or alpha is None:
        return curves.activate(x, ACTIVATION)
    else:
        return x * tl.sigmoid(x * _load_own(alpha, weight))


@triton.jit
def activate(y, shaping, weight, ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr):
    """If it is gated, this gives half as many rows, from those that `weight_rows` chose."""
    if IS_GATED:
        y, up = y.reshape(2, y.shape[0] // 2, y.shape[1]).permute(1, 2, 0).split()
    if ACTIVATION != "":
        if shaping.limit is not None:
            limit = _load_own(shaping.limit, weight)
            y = tl.minimum(y, limit, KEEP_NAN)
        if shaping.gate_factor is not None:
            y *= _load_own(shaping.gate_factor, weight)
        y = _curve(y, shaping.alpha, weight, ACTIVATION)
    if IS_GATED:
        if shaping.limit is not None:
            up = tl.clamp(up, -limit, limit, KEEP_NAN)
        if shaping.beta is not None:
            up += _load_own(shaping.beta, weight)
        y *= up
    if shaping.out_factor is not None:
        y *= _load_own(shaping.out_factor, weight)
    return y
