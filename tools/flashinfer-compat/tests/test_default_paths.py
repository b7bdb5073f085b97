"""The shapes, dtypes and strides with which vLLM and SGLang call us for common models, by default on an H100."""

import pytest
import torch

import flashinfer
from fi_core import dry_run

FP32, FP8, INT = torch.float32, torch.float8_e4m3fn, torch.int32


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def routing(tokens, top_k):
    return empty(tokens, top_k, dtype=INT), empty(tokens, top_k, dtype=FP32)


def qwen3_experts_in_vllm(tokens):
    weights = empty(128, 1536, 2048), empty(128, 2048, 768)
    flashinfer.cute_dsl_fused_moe_bf16(
        empty(tokens, 2048), *routing(tokens, 8), *weights, 128, 8, use_fused_finalize=False
    )


def nemotron_experts_in_sglang(tokens):
    for dtype, scales in (torch.bfloat16, None), (FP8, [empty(128, dtype=FP32), empty(dtype=FP32)] * 2):
        x, weights = empty(tokens, 2688, dtype=dtype), empty(128, 1856, 2688, dtype=dtype)
        flashinfer.cutlass_fused_moe(
            x, *routing(tokens, 6), weights, weights.view(128, 2688, 1856), torch.bfloat16, scales,
            activation_type=flashinfer.ActivationType.Relu2,
        )  # fmt: skip


def deepseek_attention_in_vllm(tokens):
    q, k = empty(tokens, 128, 192), empty(tokens, 1, 2112)[..., 2048:]
    positions, table = empty(tokens, dtype=torch.int64), empty(163840, 64, dtype=FP32)
    flashinfer.fp8_blockscale_gemm_sm90(
        empty(tokens, 7168), empty(2112, 7168, dtype=FP8), None, empty(17, 56, dtype=FP32)
    )
    flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q[..., 128:], k, 64, table, is_neox=False)
    flashinfer.concat_mla_k(q, empty(tokens, 128, 256)[..., :128], k)


def routers_in_sglang(tokens):
    ids, weights = routing(tokens, 8)
    flashinfer.fused_topk_deepseek(empty(tokens, 256, dtype=FP32), empty(256), 8, 4, 8, 1.0, weights, ids)
    flashinfer.tinygemm_bf16(empty(tokens, 2880), empty(32, 2880), empty(tokens, 32), empty(32), use_pdl=True)


def qwen3_next_prefill_in_vllm(tokens):
    pool = empty(9, 34, 128, 128, dtype=FP32)[:, 2:]  # a slot also holds the convolution's state
    k, gate, slots = empty(tokens, 16, 128), empty(tokens, 32, dtype=FP32), empty(1, dtype=INT)
    flashinfer.chunk_gated_delta_rule(
        k, k, empty(tokens, 32, 128), gate, gate, initial_state=pool, output_state=pool, output_final_state=True,
        cu_seqlens=empty(2, dtype=INT), state_indices=slots, output_state_indices=slots, backend="flashinfer",
    )  # fmt: skip


@pytest.mark.parametrize(
    "layer",
    [
        qwen3_experts_in_vllm,
        nemotron_experts_in_sglang,
        deepseek_attention_in_vllm,
        routers_in_sglang,
        qwen3_next_prefill_in_vllm,
    ],
)
def test_an_h100_has_kernels_for(layer):
    for tokens in 1, 4096:
        with dry_run("h100") as kernels:
            layer(tokens)
        assert kernels
