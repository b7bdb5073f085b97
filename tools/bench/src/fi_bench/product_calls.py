"""The ways to compute a `Product`. Each takes the operands of one set, and returns the call to time."""

import itertools
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fi_gemm
from fi_bench.products import BLOCKS, FACTOR, Operand, Product, column_major
from fi_bench.row import Setup, Staged
from fi_core.ops import silu_and_mul
from fi_core.sizes import ceil_div

Timed = Callable[[], Any]
Way = Callable[[Product, Operand, Operand], Timed]


def by(way: Way, product: Product) -> Setup:
    return lambda device: Staged(lambda *inputs: way(product, *product.operands(*inputs)))


def factor(operand: Operand, value: float = FACTOR) -> Tensor:
    return torch.full((1,), value, device=operand.data.device)


def ints(values: list[int], beside: Operand) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=beside.data.device)


def indptr(product: Product, beside: Operand) -> Tensor:
    return ints([0, *itertools.accumulate(product.lengths)], beside)


def _as_ours(operand: Operand) -> Tensor | fi_gemm.Quantized:
    format, data, scales = operand
    if format is None:
        return data
    return fi_gemm.Quantized(
        format, data, scales if format in BLOCKS else None, factor(operand) if format in ("fp8", "nvfp4") else None
    )


def linear(product: Product, x: Operand, w: Operand) -> Timed:
    activation = "silu" if product.gated else None
    return partial(fi_gemm.linear, _as_ours(x), fi_gemm.prepare(_as_ours(w)), activation=activation)


def grouped_linear(product: Product, x: Operand, w: Operand) -> Timed:
    sizes: dict[str, Any] = {"counts": ints(product.lengths, x)} if product.capacity else {"indptr": indptr(product, x)}
    call = partial(fi_gemm.grouped_linear, _as_ours(x), fi_gemm.prepare(_as_ours(w)), **sizes)
    return lambda: product.split(call())


def cublas(product: Product, x: Operand, w: Operand) -> Timed:
    call = partial(functional.linear, x.values(product.dtype), w.values(product.dtype))
    return (lambda: silu_and_mul(call())) if product.gated else call


def deepgemm(product: Product, x: Operand, w: Operand) -> Timed:
    deep_gemm = import_module("deep_gemm")
    if product.capacity:
        typical = ceil_div(product.m, product.groups)
        call = _into_new_output(deep_gemm.fp8_m_grouped_gemm_nt_masked, x, w, ints(product.lengths, x), typical)
        return lambda: product.split(call())
    if not product.groups:
        return _into_new_output(deep_gemm.fp8_gemm_nt, x, w)

    # It needs each group to start a tile, and marks the rows between groups with -1.
    tile, lengths = int(deep_gemm.get_mk_alignment_for_contiguous_layout()), product.lengths
    rooms = [ceil_div(length, tile) * tile for length in lengths]
    owners = ints([g if row < lengths[g] else -1 for g, room in enumerate(rooms) for row in range(room)], x)
    padded = x.part((owners >= 0).cumsum(0) - 1)
    padded = padded._replace(scales=column_major(padded.scales))
    call = _into_new_output(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, padded, w, owners)
    return lambda: product.split(call(), rooms)


def _into_new_output(multiply: Callable[..., None], x: Operand, w: Operand, *groups: object) -> Timed:
    """Every contender allocates, so that all of them write into memory that is equally warm."""

    def call() -> Tensor:
        out = torch.empty(*x.data.shape[:-1], w.data.shape[-2], dtype=torch.bfloat16, device=x.data.device)
        multiply((x.data, x.scales), (w.data, w.scales), out, *groups)
        return out

    return call


def humming(product: Product, x: Operand, w: Operand) -> Timed:
    layers = import_module("humming.layer")
    mxfp4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    with w.data.device:  # the layer allocates on the default device
        layer = layers.HummingLayer(
            product.n, product.k, mxfp4, pad_n_to_multiple=256, pad_k_to_multiple=128, torch_dtype=product.dtype
        )
        tensors = {"weight": w.data.view(torch.int32), "weight_scale": w.scales.view(torch.float8_e8m0fnu)}
        layer.load_from_tensors(tensors)
        layer.transform()
    return partial(layer, x.data)
