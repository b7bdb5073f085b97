"""Draws through FlashInfer's further names, beside the peers of the group that has the same problem."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fi_gemm
import fi_moe
from fi_bench import attention_names as names
from fi_bench.attention import MODEL_HEADS, Attention
from fi_bench.delta_step import Step, step_row
from fi_bench.groups import dllm, fp8, gemm_variants, moe
from fi_bench.groups.decode import decode
from fi_bench.groups.prefill import prefill
from fi_bench.latent import Latent
from fi_bench.latent_calls import latent_row
from fi_bench.layer_calls import router
from fi_bench.layers import weights_of
from fi_bench.product_calls import Timed, Way, by, deepgemm, indptr, ints
from fi_bench.products import Operand, Product, draw_shape
from fi_bench.row import Call, Draw, Row, draw_size
from fi_core.sizes import round_up

Named = Callable[[Any, torch.device], Call]


def rows() -> list[Row]:
    return []


def _through(way: Named, row: Row, problem: Attention) -> Row:
    return row.through(f"{way.__name__}()", partial(way, problem))


def _draw_attention(way: Named, most_requests: int, most_queries: int, page_size: int, rng: random.Random) -> Row:
    batch, (heads, kv_heads, size) = draw_size(rng, 1, most_requests), rng.choice(MODEL_HEADS)
    q_lens = [draw_size(rng, 1, max(most_queries // batch, 1)) for _ in range(batch)]
    longest = draw_size(rng, 128, min(32768, 2**18 // batch))
    kv_lens = [length + draw_size(rng, longest // 8, longest) for length in q_lens]
    problem = Attention(q_lens, kv_lens, heads, kv_heads, size, size, page_size)
    name = f"b{batch} q{sum(q_lens)} kv{sum(kv_lens)} {problem.model_label}"
    return _through(way, (decode if page_size and most_queries == 1 else prefill)(name, problem), problem)


def _draw_blocks(rng: random.Random) -> Row:
    problem = dllm.prompts(1, 32 * draw_size(rng, 2, 256))
    return _through(
        names.block_extend_attention_with_offset, dllm.extend(f"B32 q{problem.q_lens[0]}", problem), problem
    )


def _draw_latent(rng: random.Random) -> Row:
    batch, keys = draw_size(rng, 1, 64), draw_size(rng, 128, 8192)
    problem = Latent([1] * batch, [keys] * batch, rng.choice([16, 128]))
    row = latent_row("mla", f"mla {batch}x{keys} {problem.model_label}", problem)
    return _through(names.xqa_batch_decode_with_kv_cache_mla, row, problem)


def _draw_step(name: str, step: Step, rng: random.Random) -> Row:
    row = step_row("gdn", replace(step, batch=draw_size(rng, 1, 256 // step.tokens), heads=rng.choice([16, 32])))
    return row.through(f"{name}()", row.ours)


def bmm_bf16(product: Product, x: Operand, w: Operand) -> Timed:
    call = partial(fi_gemm.bmm_bf16, x.data[None], w.data.T[None])
    return lambda: call()[0]


def gemm_fp8_nt_groupwise(product: Product, x: Operand, w: Operand) -> Timed:
    return partial(fi_gemm.gemm_fp8_nt_groupwise, x.data, w.data, x.scales.contiguous(), w.scales, "K")


def group_gemm_fp8_nt_groupwise(product: Product, x: Operand, w: Operand) -> Timed:
    arguments = x.data, w.data, x.scales.contiguous(), w.scales, indptr(product, x)
    return lambda: product.split(fi_gemm.group_gemm_fp8_nt_groupwise(*arguments, scale_major_mode="K"))


def batch_deepgemm_fp8_nt_groupwise(product: Product, x: Operand, w: Operand) -> Timed:
    arguments = x.data, w.data, x.scales, w.scales, ints(product.lengths, x), max(product.lengths)
    return lambda: product.split(fi_gemm.batch_deepgemm_fp8_nt_groupwise(*arguments))


def _product_row(way: Way, product: Product, *peer: Any) -> Row:
    row = gemm_variants.variant(product.w_format or "bf16", product, way, *peer)
    return row.through(f"{way.__name__}()", by(way, product))


def _draw_dense(way: Way, formats: tuple[str | None, str | None], peer: tuple[Any, ...], rng: random.Random) -> Row:
    return _product_row(way, Product(*draw_shape(rng, k_step=128), *formats), *peer)


def _draw_router(way: Way, peer: tuple[Any, ...], rng: random.Random) -> Row:
    return _product_row(way, Product(draw_size(rng, 1, 16), *rng.choice([(128, 2880), (256, 7168)])), *peer)


def _draw_grouped(way: Way, is_masked: bool, rng: random.Random) -> Row:
    product = Product(draw_size(rng, 8, 8192), *rng.choice(fp8.DEEPSEEK_EXPERT), *_BLOCKS, groups=rng.choice([8, 32]))
    return _product_row(way, replace(product, capacity=round_up(max(product.lengths), 128) * is_masked), *_DEEPGEMM)


def _draw_experts(rng: random.Random) -> Row:
    shape = rng.choice(moe.SHAPES)
    model = moe.model_of(shape)

    def setup(device: torch.device) -> Call:
        (w1, w2, *_), route = weights_of(model, device), router(model, device)

        def call(x: Tensor, logits: Tensor) -> Tensor:
            ids, shares = route(logits)
            return fi_moe.cutlass_fused_moe(x, ids, shares, w1.data, w2.data, x.dtype, [])[0]

        return call

    return moe.plain(draw_size(rng, 1, 8192), shape).through("cutlass_fused_moe()", setup)


_BLOCKS, _DEEPGEMM = ("fp8_1x128", "fp8_128x128"), (deepgemm, "deepgemm")
DRAWS: list[Draw] = [
    partial(_draw_attention, names.trtllm_batch_decode_with_kv_cache, 256, 1, 64),
    partial(_draw_attention, names.xqa_batch_decode_with_kv_cache, 256, 1, 16),
    partial(_draw_attention, names.cudnn_batch_decode_with_kv_cache, 256, 1, 16),
    partial(_draw_attention, names.trtllm_batch_context_with_kv_cache, 16, 8192, 64),
    partial(_draw_attention, names.batch_attention, 64, 8192, 16),
    partial(_draw_attention, names.trtllm_ragged_attention_deepseek, 16, 8192, 0),
    partial(_draw_attention, names.cudnn_batch_prefill_with_kv_cache, 16, 8192, 0),
    partial(_draw_attention, names.single_prefill_with_kv_cache, 1, 8192, 0),
    partial(_draw_attention, names.single_decode_with_kv_cache, 1, 1, 0),
    _draw_blocks,
    _draw_latent,
    partial(_draw_step, "gated_delta_rule_decode", Step(1, key_first=True)),
    partial(_draw_step, "gated_delta_rule_mtp", Step(1, tokens=3, pooled=True)),
    partial(_draw_dense, bmm_bf16, (None, None), ()),
    partial(_draw_dense, gemm_variants.mm_mxfp8, ("mxfp8", "mxfp8"), ()),
    partial(_draw_dense, gemm_fp8_nt_groupwise, _BLOCKS, _DEEPGEMM),
    partial(_draw_router, gemm_variants.tinygemm, ()),
    partial(_draw_router, gemm_variants.router, (gemm_variants.cublas_to_fp32,)),
    partial(_draw_grouped, group_gemm_fp8_nt_groupwise, False),
    partial(_draw_grouped, batch_deepgemm_fp8_nt_groupwise, True),
    _draw_experts,
]
