"""What the tracing tests share: every example call, the forms that examples leave out, and the real consumer."""

import importlib
import inspect
import os
from functools import partial

import pytest
import torch
from click.testing import CliRunner

import fi_attention
from fi_attention import Batch, Mask, attention
from fi_core import ops
from fi_core.examples import Inputs
from fi_core.observers import list_calls
from fi_trace import plugins
from fi_trace.cli import main
from runtime_support import EXAMPLES

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def consumer(module="data"):
    """flashinfer-bench, which CI must have."""
    name = f"flashinfer_bench.{module}"
    if os.environ.get("CI") == "true":
        return importlib.import_module(name)
    return pytest.importorskip(name, reason="needs flashinfer-bench, which `hatch run test` installs")


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def keywords(call):
    return dict(inspect.signature(call.func).bind_partial(*call.args).arguments) | call.keywords


def operator_calls(example):
    call = example(Inputs("meta"))
    with list_calls() as calls:
        call()
    return calls


def paged(make, rows=3, page_size=4, q_indptr=None, table=False, hnd=False, dtype=BF16, index=torch.int32, **options):
    """Three requests, of which one has no page. Last pages are partly filled."""
    k, v = make.normal(2, 7, *((2, page_size) if hnd else (page_size, 2)), 64, dtype=dtype)
    k, v = (k.transpose(1, 2), v.transpose(1, 2)) if hnd else (k, v)
    q_indptr = q_indptr and make.indices(q_indptr)
    last = [min(3, page_size), 0, 1]
    batch = Batch.paged(*(make.indices(x).to(index) for x in ([0, 3, 3, 5], [6, 0, 4, 2, 5], last)), q_indptr)
    if table:
        pages = make.indices([6, 0, 4, 0, 0, 0, 2, 5, 0]).view(3, 3)
        batch = Batch.from_table(pages, make.indices([11, 0, 5]), q_indptr)
    return partial(attention, make.normal(rows, 6, 64, dtype=dtype), k, v, batch, **options)


def ragged(make, heads=(6, 2), sizes=(64, 64), batched=True, hnd=False, **options):
    q, k, v = make.normal(5, heads[0], sizes[0]), *(make.normal(9, heads[1], size) for size in sizes)
    k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) if hnd else x for x in (k, v))
    batch = Batch.ragged(make.indices([0, 6, 9]), make.indices([0, 3, 5])) if batched else None
    return partial(attention, q, k, v, batch, **options)


def variant(make, example, dtypes=(BF16, BF16), mask=None, tensors=(), **options):
    """`example` with other dtypes for q and the cache, the mask that `mask` makes, and the `tensors` named."""
    call = example(make)
    q, k, v, batch = call.args
    sizes = {"sinks": q.shape[1], "scale": 1, "out_scale": 1}
    options |= {name: make.normal(sizes[name], dtype=FP32).sigmoid() / 4 for name in tensors}
    q, k, v = q.to(dtypes[0]), k.to(dtypes[1]), v.to(dtypes[1])
    return partial(attention, q, k, v, batch, mask=mask and mask(make), **call.keywords | options)


def packed_mask(make, indptr=None):
    bits = (make.permutation(10) * 29).to(torch.uint8)
    return Mask.packed(bits, indptr and make.indices(indptr))


def tree_mask(make):
    return Mask.tree(make.indices([1, 3, 1, 2, 129, 131]).to(torch.uint8)[:, None])


def block_mask(make):
    return Mask.blocks(4, make.indices([9, 5]), make.indices([7, 0]))


def norm(make, *shape, fused=False, dtype=BF16, weight=None, **options):
    tensors = [make.normal(*shape, dtype=dtype) for _ in range(1 + fused)]
    function = ops.fused_add_rmsnorm if fused else ops.rmsnorm
    return partial(function, *tensors, make.normal(shape[-1], dtype=weight or dtype), **options)


def append(make, dtype, layout):
    def data(*shape):
        return (8 * make.normal(*shape)).abs().to(dtype)

    cache = data(5, 2, *((4, 3) if layout == "NHD" else (3, 4)), 16)
    requests, positions, pages, indptr, last = map(make.indices, ([0, -1, 1], [5, 0, 2], [4, 1, 3], [0, 2, 3], [2, 3]))
    new = data(3, 3, 16), data(3, 3, 16)
    return partial(fi_attention.append_paged_kv_cache, *new, requests, positions, cache, pages, indptr, last, layout)


def rope(make):
    tensors = make.permutation(3).long(), make.normal(3, 4 * 32), make.normal(3, 2 * 32)
    return partial(fi_attention.apply_rope_with_cos_sin_cache, *tensors, 32, make.normal(5, 16, dtype=FP32), False)


def sample(make):
    settings = make.indices([3, 0, 7]), make.normal(5, dtype=FP32).sigmoid(), make.indices([2, 0, 0, 1, 2]).long()
    logits, seeds = make.normal(3, 50, dtype=FP32), make.permutation(5).long()
    return partial(ops.top_k_top_p_sampling_from_logits, logits, *settings, "joint", seed=seeds, offset=9)


PREFILL = dict(rows=5, q_indptr=[0, 3, 3, 5], causal=True)
# Each under the name that its definition must have.
NAMED = {
    "gqa_paged_decode_h6_kv2_d64_ps4": paged,
    "gqa_paged_decode_h6_kv2_d64_ps1": partial(paged, page_size=1, causal=True, return_lse=True),
    "gqa_paged_decode_h6_kv2_d64_ps4_hnd": partial(paged, hnd=True),
    "gqa_paged_decode_h6_kv2_d64_ps4_fp16_int64": partial(paged, dtype=FP16, index=torch.int64),
    "gqa_paged_decode_h6_kv2_d64_ps4_table": partial(paged, table=True),
    "gqa_paged_decode_h6_kv2_d64_ps4_out_scale0p5": partial(paged, out_scale=0.5, scale=0.3),
    "gqa_paged_prefill_causal_h6_kv2_d64_ps4": partial(paged, **PREFILL),
    "gqa_paged_prefill_causal_h6_kv2_d64_ps1": partial(paged, page_size=1, **PREFILL),
    "gqa_paged_prefill_causal_h6_kv2_d64_ps4_uniform": partial(paged, rows=6, causal=True),
    "gqa_paged_prefill_noncausal_h6_kv2_d64_ps4": partial(paged, **PREFILL | dict(causal=False)),
    "gqa_ragged_prefill_causal_h6_kv2_d64": partial(ragged, causal=True),
    "gqa_ragged_prefill_causal_h6_kv2_d64_hnd": partial(ragged, causal=True, hnd=True),
    "gqa_ragged_prefill_noncausal_h6_kv2_qk64_vo32_single": partial(ragged, sizes=(64, 32), batched=False),
    "mla_ragged_prefill_causal_h4_qk192_vo128": partial(ragged, heads=(4, 4), sizes=(192, 128), causal=True),
    "gqa_paged_decode_h6_kv2_d64_ps4_window0": partial(paged, window=0),
    "gqa_paged_decode_h6_kv2_d64_ps4_device_scale_device_out_scale_k_cache_fp8e5m2_v_cache_fp8e5m2": partial(
        variant, example=paged, dtypes=(BF16, E5M2), tensors=("scale", "out_scale")
    ),
    "gqa_paged_decode_h6_kv2_d64_ps4_out_dtype_fp16": partial(paged, out_dtype=FP16),
    "gqa_paged_prefill_noncausal_h6_kv2_d64_ps4_uniform_tree_mask_fp8e4m3fn_out_dtype_bf16": partial(
        variant, example=partial(paged, rows=6), dtypes=(E4M3, E4M3), mask=tree_mask, out_dtype=BF16
    ),
    "gqa_paged_prefill_causal_h6_kv2_d64_ps4_packed_mask_mask_indptr_sinks_window5_soft_cap2p5": partial(
        variant,
        example=partial(paged, **PREFILL),
        mask=partial(packed_mask, indptr=[1, 6, 6, 8]),
        tensors=["sinks"],
        window=5,
        soft_cap=2.5,
    ),
    "gqa_ragged_prefill_noncausal_h6_kv2_d64_single_packed_mask_out_dtype_fp8e4m3fn": partial(
        variant, example=partial(ragged, batched=False), mask=packed_mask, out_dtype=E4M3
    ),
    "gqa_ragged_prefill_noncausal_h6_kv2_d64_q_offsets_kv_offsets_block4_batch_invariant": partial(
        variant, example=ragged, mask=block_mask, batch_invariant=True
    ),
    "rmsnorm_h4096": lambda make: norm(make, 3, 4096, eps=1e-5),
    "rmsnorm_h4096_eps1e-06": lambda make: norm(make, 3, 4096),
    "rmsnorm_h128": lambda make: norm(make, 3, 128),
    "rmsnorm_h128_3d_weight_fp32": lambda make: norm(make, 3, 2, 128, weight=FP32),
    "fused_add_rmsnorm_h4096": lambda make: norm(make, 3, 4096, fused=True, eps=1e-5),
    "fused_add_rmsnorm_h128_fp16": lambda make: norm(make, 3, 128, fused=True, dtype=FP16),
    "silu_and_mul_d24_1d": lambda make: partial(ops.silu_and_mul, make.normal(48)),
    "silu_and_mul_d24_3d": lambda make: partial(ops.silu_and_mul, make.normal(2, 3, 48)),
    "append_paged_kv_cache_kv3_d16_ps4_hnd_uint8": partial(append, dtype=torch.uint8, layout="HND"),
    "append_paged_kv_cache_kv3_d16_ps4_fp8e4m3fn": partial(append, dtype=torch.float8_e4m3fn, layout="NHD"),
    "rope_h4_kv2_d32_r16_int64_not_is_neox": rope,
    "top_k_top_p_sampling_from_logits_v50_indices_top_ks_top_ps_seeds_fp32_int64_joint": sample,
}
CASES = {
    title: example
    for title, example in (EXAMPLES | NAMED).items()
    if any(plugins.templates().get(call.operator.name, "missing") for call in operator_calls(example))
}
