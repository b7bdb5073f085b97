"""Grouped products, FlashInfer's interfaces and layouts, the fused activation, and the host's share of a call."""

import random
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import fi_gemm
from fi_bench.groups.fp8 import DEEPSEEK_EXPERT
from fi_bench.product_calls import Timed, Way, by, cublas, deepgemm, factor, grouped_linear, indptr, linear
from fi_bench.products import BLOCKS, FACTOR, FP8, Operand, Product, draw_shape
from fi_bench.row import Row, draw_size
from fi_core.formats import tile_scales
from fi_core.sizes import round_up


def _tiled(operand: Operand) -> Tensor:
    return tile_scales(operand.scales, "128x4")


def mm_fp4(product: Product, x: Operand, w: Operand) -> Timed:
    nvfp4, (_, block) = x.format == "nvfp4", BLOCKS[str(x.format)]
    alpha = factor(x, FACTOR**2 if nvfp4 else 1.0)
    return partial(fi_gemm.mm_fp4, x.data, w.data.T, _tiled(x), _tiled(w).T, alpha, block_size=block, use_nvfp4=nvfp4)


def mm_mxfp8(product: Product, x: Operand, w: Operand) -> Timed:
    return partial(fi_gemm.mm_mxfp8, x.data, w.data.T, _tiled(x).flatten(), _tiled(w).flatten())


def mm_bf16(product: Product, x: Operand, w: Operand) -> Timed:
    return partial(fi_gemm.mm_bf16, x.data, w.data.T)


def tinygemm(product: Product, x: Operand, w: Operand) -> Timed:
    def call() -> Tensor:
        out = x.data.new_empty(product.m, product.n)
        fi_gemm.tinygemm_bf16(x.data, w.data, out)
        return out

    return call


def router(product: Product, x: Operand, w: Operand) -> Timed:
    def call() -> Tensor:
        out = x.data.new_empty(product.m, product.n, dtype=torch.float32)
        fi_gemm.mm_M1_16_K7168_N256(x.data, w.data.T, out)
        return out

    return call


def cublas_to_fp32(product: Product, x: Operand, w: Operand) -> Timed:
    return partial(torch.mm, x.data, w.data.T, out_dtype=torch.float32)


def bmm_fp8(product: Product, x: Operand, w: Operand) -> Timed:
    call = partial(fi_gemm.bmm_fp8, x.data[None], w.data.T[None], factor(x), factor(w), product.dtype)
    return lambda: call()[0]


def scaled_mm(product: Product, x: Operand, w: Operand) -> Timed:
    return partial(torch._scaled_mm, x.data, w.data.T, factor(x)[0], factor(w)[0], out_dtype=product.dtype)


def blockscale_gemm(product: Product, x: Operand, w: Operand) -> Timed:
    return partial(fi_gemm.fp8_blockscale_gemm_sm90, x.data, w.data, None, w.scales)


def segments(product: Product, x: Operand, w: Operand) -> Timed:
    run = partial(fi_gemm.SegmentGEMMWrapper(x.scales).run, seg_indptr=indptr(product, x).long())
    return lambda: product.split(run(x.data, w.data, product.groups, True, x.data.new_empty(product.m, product.n)))


def grouped_mm(product: Product, x: Operand, w: Operand) -> Timed:
    ends = indptr(product, x)[1:].clone()
    return lambda: product.split(torch._grouped_mm(x.data, w.data.mT, ends))


def variant(name: str, product: Product, ours: Way, peer: Way = cublas, label: str = "cublas") -> Row:
    return product.row("gemm-variants", name, by(ours, product), **{label: by(peer, product)})


def experts(m: int, n: int, k: int, groups: int = 32, capacity: int = 0) -> Row:
    """By default the experts that one of eight GPUs holds."""
    product = Product(m, n, k, "fp8_1x128", "fp8_128x128", groups=groups, capacity=capacity)
    return variant("fp8 masked" if capacity else "fp8 grouped", product, grouped_linear, deepgemm, "deepgemm")


def both_packed(format: str, m: int, n: int, k: int) -> Row:
    name, way = ("mm_mxfp8", mm_mxfp8) if format == "mxfp8" else (f"mm_fp4 {format}", mm_fp4)
    return variant(name, Product(m, n, k, format, format), way)


def quantised_inside(m: int, n: int, k: int) -> Row:
    product = Product(m, n, k, w_format="fp8_128x128")
    expect = partial(product.expect, x_dtype=FP8)
    return replace(variant("fp8_blockscale_gemm_sm90", product, blockscale_gemm), expect=expect)


def rows() -> list[Row]:
    return [
        *(experts(m, n, k) for m in (256, 16384) for n, k in DEEPSEEK_EXPERT),
        *(experts(m, n, k, capacity=256) for m in (128, 2048) for n, k in DEEPSEEK_EXPERT),
        *(both_packed(kind, m, 4096, 4096) for kind in ("nvfp4", "mxfp4", "mxfp8") for m in (1, 16, 64, 256, 4096)),
        variant("mm_bf16", Product(16, 4096, 4096), mm_bf16),
        variant("tinygemm_bf16", Product(4, 128, 2880), tinygemm),
        variant("router", Product(16, 256, 7168), router, cublas_to_fp32),
        *(variant("bmm_fp8", Product(m, 4096, 4096, "fp8", "fp8"), bmm_fp8, scaled_mm, "torch") for m in (16, 4096)),
        *(quantised_inside(m, 4096, 7168) for m in (16, 4096)),
        *(variant("segments", Product(m, 1536, 2048, groups=32), segments, grouped_mm, "torch") for m in (256, 16384)),
        *(variant("nvfp4 x bf16", Product(m, 14336, 4096, w_format="nvfp4"), linear) for m in (1, 16, 128)),
        *(variant("silu fused", Product(m, 28672, 4096, gated=True), linear) for m in (1, 16, 128, 300, 4096)),
        replace(variant("eager linear", Product(1, 256, 1024), linear), host_time=True, nbytes=0, flops=0),
    ]


def _draw_dense(rng: random.Random) -> Row:
    shape = draw_shape(rng, k_step=128)
    per_tensor = variant("bmm_fp8", Product(*shape, "fp8", "fp8"), bmm_fp8, scaled_mm, "torch")
    weight_only = variant("nvfp4 x bf16", Product(*shape, w_format="nvfp4"), linear)
    packed = both_packed(rng.choice(["nvfp4", "mxfp4", "mxfp8"]), *shape)
    return rng.choice([per_tensor, weight_only, packed, quantised_inside(*shape)])


def _draw_grouped(rng: random.Random) -> Row:
    m, groups, (n, k) = draw_size(rng, 8, 8192), rng.choice([8, 32]), rng.choice([(1536, 2048), *DEEPSEEK_EXPERT])
    plain = Product(m, n, k, groups=groups)
    masked = experts(m, n, k, groups, capacity=round_up(max(plain.lengths), 128))
    return rng.choice([experts(m, n, k, groups), masked, variant("segments", plain, segments, grouped_mm, "torch")])


DRAWS = [_draw_dense, _draw_grouped]
