"""How each library is asked to solve an attention problem. The wrappers serve both fi_attention and FlashInfer."""

import random
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fi_bench.attention import FP8, Attention, PageTables, indptr, int32
from fi_bench.row import Call, Row, Setup, using


def attention_row(group: str, name: str, problem: Attention, ours: Setup, peers: dict[str, Setup]) -> Row:
    return Row(
        group=group,
        name=name,
        make_inputs=problem.make_inputs,
        expect=problem.expect,
        # Over an FP8 cache, XQA rounds the queries and the probabilities to FP8 too.
        expect_of_peer={"fi-xqa": partial(problem.expect, precision=FP8)} if problem.fp8_kv else {},
        ours=ours,
        peers=peers,
        nbytes=problem.kv_bytes + (problem.q_and_out_bytes if max(problem.q_lens) > 1 else 0),
        flops=problem.flops,
    )


def prefill_routes(problem: Attention) -> dict[str, Setup]:
    """Those of FlashInfer's prefill routes that support `problem`."""
    routes = ["fa2"] if problem.fp8_kv or problem.needs_custom_mask else ["fa2", "fa3"]
    return {f"fi-{route}": using("flashinfer", prefill_wrapper, problem=problem, backend=route) for route in routes}


def prefill_wrapper(library: Any, device: torch.device, problem: Attention, **options: Any) -> Call:
    rule: dict[str, Any] = {"causal": problem.mask == "causal"}
    if problem.needs_custom_mask:
        masks = [problem.visible(request, torch.arange(n, device=device)) for request, n in enumerate(problem.q_lens)]
        rule = {"custom_mask": torch.cat([mask.flatten() for mask in masks])}
    q_indptr, rule = indptr(problem.q_lens, device), rule | _plan_options(problem)
    if problem.page_size:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace(device), **options)
        wrapper.plan(q_indptr, *problem.page_tables(device), *_sizes(problem), problem.page_size, **rule)
        return _paged_run(wrapper)
    wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace(device), **options)
    wrapper.plan(q_indptr, indptr(problem.kv_lens, device), *_sizes(problem), problem.v_dim, **rule)
    return lambda q, k, v: wrapper.run(q, k, v)


def our_api(library: Any, device: torch.device, problem: Attention) -> Call:
    """Needs a causal mask."""
    q_indptr = indptr(problem.q_lens, device) if len(set(problem.q_lens)) > 1 else None
    if problem.page_size:
        batch = library.Batch.paged(*problem.page_tables(device), q_indptr)
    else:
        batch = library.Batch.ragged(indptr(problem.kv_lens, device), q_indptr)
    return partial(library.attention, batch=batch, causal=max(problem.q_lens) > 1, window=problem.window)


def by_attention(row: Row, problem: Attention) -> Row:
    return row.through("attention()", using("fi_attention", our_api, problem=problem))


def by_either_name(rng: random.Random, row: Row, problem: Attention) -> Row:
    return rng.choice([by_attention(row, problem), row.through("the wrapper", row.ours)])


def decode_wrapper(library: Any, device: torch.device, problem: Attention) -> Call:
    wrapper, plan = unplanned_decode(library, device, problem, problem.page_tables(device))
    plan()
    return _paged_run(wrapper)


def unplanned_decode(library: Any, device: torch.device, problem: Attention, tables: PageTables) -> tuple[Any, Call]:
    wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace(device), use_tensor_cores=True, backend="fa2")
    return wrapper, partial(wrapper.plan, *tables, *_sizes(problem), problem.page_size, **_plan_options(problem))


def cascade_wrapper(library: Any, device: torch.device, problem: Attention) -> Call:
    """Two levels: all queries on the shared pages, then each request on its own."""
    shared = (
        indptr([sum(problem.q_lens)], device),
        indptr([problem.shared_pages], device),
        problem.pages_by_request[0][: problem.shared_pages].to(device),
        int32([problem.page_size], device),
    )
    own = indptr(problem.q_lens, device), *problem.page_tables(device, slice(problem.shared_pages, None))
    levels = map(list, zip(shared, own, strict=True))
    wrapper = library.MultiLevelCascadeAttentionWrapper(2, workspace(device))
    wrapper.plan(*levels, *_sizes(problem), problem.page_size, causal=True, **_plan_options(problem))
    return _paged_run(wrapper)


def xqa(library: Any, device: torch.device, problem: Attention) -> Call:
    """Needs one query in each request, or trees of one size below 32."""
    options = {"bmm1_scale": problem.qk_dim**-0.5, "window_left": _window_left(problem)}
    if problem.mask == "tree":
        drafts = problem.q_lens[0]
        words = (torch.stack(problem.masks_by_request) * 2 ** torch.arange(drafts)).sum(-1, keepdim=True)
        options |= {"q_len_per_req": drafts, "mask": words.to(device, torch.int32).view(torch.uint16)}
    tables = problem.block_table(device), int32(problem.kv_lens, device), max(problem.kv_lens)
    decode, scratch = library.xqa_batch_decode_with_kv_cache, workspace(device, owner="xqa")
    return lambda q, k, v: decode(q, (k, v), scratch, *tables, **options)


def fa4(flash_attn: Any, device: torch.device, problem: Attention) -> Call:
    options = {
        "cu_seqlens_q": indptr(problem.q_lens, device),
        "causal": problem.mask == "causal",
        "max_seqlen_q": max(problem.q_lens),
        "max_seqlen_k": max(problem.kv_lens),
        "window_size": (problem.window, None),
    }
    if problem.page_size:
        options |= {"page_table": problem.block_table(device), "seqused_k": int32(problem.kv_lens, device)}
    else:
        options |= {"cu_seqlens_k": indptr(problem.kv_lens, device)}
    return lambda q, k, v: flash_attn.flash_attn_varlen_func(q, k, v, **options)[0]


def cudnn(device: torch.device, problem: Attention) -> Call:
    """Needs ragged KV, one length for all queries and keys, and no window."""

    def call(*qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.view(len(problem.q_lens), -1, *x.shape[1:]).transpose(1, 2) for x in qkv)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    return call


def _paged_run(wrapper: Any) -> Call:
    return lambda q, k, v: wrapper.run(q, (k, v))


def _sizes(problem: Attention) -> tuple[int, int, int]:
    return problem.heads, problem.kv_heads, problem.qk_dim


def _window_left(problem: Attention) -> int:
    return -1 if problem.window is None else problem.window


def _plan_options(problem: Attention) -> dict[str, Any]:
    return {"q_data_type": problem.dtype, "kv_data_type": problem.kv_dtype, "window_left": _window_left(problem)}


@cache
def workspace(device: torch.device, owner: str = "wrappers") -> torch.Tensor:
    """Only FlashInfer needs it large. XQA has its own, because its semaphores must stay zero between calls."""
    return torch.zeros(512 << 20 if device.type == "cuda" else 1 << 10, dtype=torch.uint8, device=device)
