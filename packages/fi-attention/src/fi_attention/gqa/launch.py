"""Attention on the GPU: a planner unless the batch only decodes, the attention kernel, and a merge of its splits."""

import math

import torch
from torch import Tensor

from fi_attention.gqa import specs
from fi_attention.gqa.kernels.work import RECORD_WORDS
from fi_core import Gpu
from fi_core.gpu import is_aligned

_LOG2_E = math.log2(math.e)
_MAX_PARTIAL_BYTES = 48 << 20
# Splitting so few keys would cost more than the launch of the merge.
_NEVER_SPLIT_KEYS = 512
# Heads whose pieces run together. With more, too few blocks at a time would share one head's keys in L2.
_SECTION_HEADS = 8


def attention(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    page_ids: Tensor | None,
    last_page_len: Tensor | None,
    kv_lens: Tensor | None,
    causal: bool,
    scale: float,
    out_scale: float,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    (tokens, q_heads, qk_size), v_shape, dtype = q.shape, v.shape, q.dtype
    if dtype is torch.float32:
        raise ValueError("q has dtype torch.float32, but on a GPU it needs torch.bfloat16 or torch.float16")
    if not tokens * q_heads:
        return
    requests = kv_lens.shape[0] if kv_lens is not None else 1 if kv_indptr is None else kv_indptr.shape[0] - 1
    layer = specs.Layer(
        gpu.card,
        dtype,
        qk_size,
        v_shape[-1],
        q_heads // v_shape[-2],
        None if page_ids is None else v_shape[1],
        lse is not None,
        *[x if x is None else x.dtype for x in (q_indptr, kv_indptr, page_ids, last_page_len, kv_lens)],
    )
    keys = kv_indptr, page_ids, last_page_len, kv_lens
    errors, scale = gpu.error_record("attention"), scale * _LOG2_E
    kernels = specs.for_shares(layer, min(tokens // requests, 128)) if q_indptr is None else None
    kernels = kernels or _choose_planned(gpu, layer, tokens, requests, scale, (q, k, v, out))
    heads, workers = q_heads // kernels.group, gpu.card.sm_count * kernels.tiles.blocks_per_sm

    if kernels.plan is None:
        q_len, shares = tokens // requests, max(workers // heads, 1)
        rows = q_len * kernels.group
        merges = q.new_empty((min(shares, requests), RECORD_WORDS), dtype=torch.int32)
        partials = q.new_empty((2 * shares * (shares > 1), heads, rows, kernels.partial_width), dtype=torch.float32)
        gpu.launch(
            kernels.attend, (heads, shares, 1),
            q, k, v, *keys, out, lse, merges, partials, errors, scale, out_scale, causal, requests, q_len,
        )  # fmt: skip
        merges_at_once = min(shares, requests) * (shares > 1)
    else:
        rows, tile_tokens = kernels.tiles.rows, kernels.tiles.rows // kernels.group
        most_keys = v_shape[0] if page_ids is None else page_ids.shape[-1] * v_shape[1]
        slots = min(4 * workers, _MAX_PARTIAL_BYTES // (4 * rows * kernels.partial_width)) // heads
        slots *= most_keys > _NEVER_SPLIT_KEYS
        most_pieces = tokens // tile_tokens + requests + 1 + slots
        plan = q.new_empty((1 + most_pieces, RECORD_WORDS), dtype=torch.int32)
        merges = q.new_empty((slots // 2, RECORD_WORDS), dtype=torch.int32)
        partials = q.new_empty((slots, heads, rows, kernels.partial_width), dtype=torch.float32)
        gpu.launch(
            kernels.plan, (min(requests + 1, gpu.card.sm_count), 1, 1),
            k, q_indptr, *keys, plan, merges, errors, causal, requests, tokens, heads, workers, slots, tile_tokens,
        )  # fmt: skip
        section = specs.largest_divisor(heads, _SECTION_HEADS)
        persistent = kernels.attend.compiler == "cute"
        grid = (min(workers, most_pieces * heads), 1, 1) if persistent else (most_pieces * section, heads // section, 1)
        gpu.launch(kernels.attend, grid, q, k, v, page_ids, out, lse, plan, partials, errors, scale, out_scale, section)
        merges_at_once = min(slots // 2, -(-8 * gpu.card.sm_count * kernels.merge_rows // (heads * rows)))

    gpu.launch(kernels.merge, (merges_at_once, heads, -(-rows // kernels.merge_rows)), merges, partials, out, lse)


def _choose_planned(
    gpu: Gpu, layer: specs.Layer, tokens: int, requests: int, scale: float, tensors: tuple[Tensor, ...]
) -> specs.Kernels:
    few_rows = tokens * layer.full_group <= specs.FEW_ROWS * requests
    # The Hopper kernel scales scores after taking their maximum, and its copy engine needs real, aligned tensors.
    hopper = None if few_rows or not scale > 1e-30 else specs.for_hopper_plan(layer)
    if hopper and all(x.numel() and is_aligned(x) for x in tensors) and gpu.has(hopper.attend):
        return hopper
    return specs.for_general_plan(layer, few_rows)
