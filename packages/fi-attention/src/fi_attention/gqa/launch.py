"""Attention on the GPU: one launch for decoding on Hopper, and otherwise a planner, a kernel and a merge."""

import functools
import math
import secrets
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_attention.gqa import specs
from fi_attention.gqa.kernels.work import PARCEL_COLUMNS, PARCEL_WORDS, RECORD_WORDS
from fi_core import Card, Gpu, Spec

_LOG2_E = math.log2(math.e)
_STAMP = secrets.randbits(64) - 2**63
_MAX_PARTIAL_BYTES = 48 << 20
# Splitting so few keys would cost more than the launch of the merge.
_NEVER_SPLIT_KEYS = 512
# Heads whose pieces run together. With more, too few blocks at a time would share one head's keys in L2.
_SECTION_HEADS = 8


class _Decode(NamedTuple):
    spec: Spec
    grid: tuple[int, int, int]
    scratch_size: int


@functools.lru_cache(4096)  # spares every layer after the first this arithmetic
def _describe(
    card: Card, q_shape: torch.Size, v_shape: torch.Size, requests: int, *kinds: Any
) -> tuple[specs.Layer, _Decode | None]:
    """`kinds` are the fields of a `Layer` from `q` on."""
    (tokens, q_heads, qk_size), (*slots, heads, v_size) = q_shape, v_shape
    layer = specs.Layer(card, qk_size, v_size, q_heads // heads, slots[1] if len(slots) == 2 else None, *kinds)
    for name, dtype in ("q", layer.q), ("out", layer.out):
        if dtype is torch.float32:
            raise ValueError(f"{name} has dtype torch.float32, but on a GPU it needs 16 bits or torch.float8_e4m3fn")
    if tokens * layer.full_group > specs.FEW_ROWS * requests:
        return layer, None
    rows = 8 if tokens * layer.full_group <= 8 * requests else specs.FEW_ROWS
    spec, blocks = specs.hopper_decode(layer, rows), max(card.sm_count // heads, 1)
    return layer, _Decode(
        spec, (heads, blocks, 1), blocks * heads * rows * v_size // PARCEL_COLUMNS * PARCEL_WORDS
    ) if spec else None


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
    window: int | None,
    block: int | None,
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    mask_bits: Tensor | None,
    mask_indptr: Tensor | None,
    soft_cap: float | None,
    sinks: Tensor | None,
    device_scale: Tensor | None,
    device_out_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
) -> None:
    q_shape, v_shape = q.shape, v.shape
    if 0 in q_shape:
        return
    requests = kv_lens.numel() if kv_lens is not None else 1 if kv_indptr is None else kv_indptr.numel() - 1
    layer, decode = _describe(
        gpu.card, q_shape, v_shape, requests, q.dtype, k.dtype, out.dtype, lse is not None,
        None if q_indptr is None else q_indptr.dtype,
        None if kv_indptr is None else kv_indptr.dtype,
        None if page_ids is None else page_ids.dtype,
        None if last_page_len is None else last_page_len.dtype,
        None if kv_lens is None else kv_lens.dtype,
        None if q_offsets is None else q_offsets.dtype,
        None if kv_offsets is None else kv_offsets.dtype,
        None if mask_indptr is None else mask_indptr.dtype,
        None if mask_bits is None else mask_bits.ndim,
        soft_cap is not None, sinks is not None, device_scale is not None, device_out_scale is not None,
    )  # fmt: skip
    errors, scale, soft_cap = gpu.error_record("attention"), scale * _LOG2_E, soft_cap and soft_cap * _LOG2_E
    block, window = 1 if causal else block or 0, -1 if window is None else window
    if decode and not batch_invariant and gpu.try_launch(
        decode.spec, decode.grid, q, k, v, kv_indptr, page_ids, last_page_len, kv_lens, mask_bits, mask_indptr,
        sinks, device_scale, device_out_scale, out, lse, gpu.scratch(q, decode.scratch_size), errors,
        scale, out_scale, soft_cap, _STAMP, block, window, requests,
    ):  # fmt: skip
        return

    tokens, heads = q_shape[0], q_shape[1] // layer.group
    section = specs.largest_divisor(heads, _SECTION_HEADS)
    keys = v_shape[0] if page_ids is None else page_ids.shape[-1] * v_shape[1]

    def run(kernels: specs.Planned) -> bool:
        slots = min(4 * kernels.workers, _MAX_PARTIAL_BYTES // (4 * kernels.rows * layer.partial_width)) // heads
        tiles = tokens // (kernels.rows // layer.group)
        # Whole prompts that give each worker about two tiles balance as they are.
        if batch_invariant or keys <= _NEVER_SPLIT_KEYS or (keys <= tokens and tiles * heads >= 1.9 * kernels.workers):
            slots = 0
        pieces = tiles + requests + 1 + slots
        plan = q.new_empty((1 + pieces + slots // 2, RECORD_WORDS), dtype=torch.int32)
        partials = q.new_empty((slots, heads, kernels.rows, layer.partial_width), dtype=torch.float32)
        gpu.launch(
            kernels.plan, (min(requests + 1, 4 * gpu.card.sm_count), 1, 1),
            k, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, q_offsets, kv_offsets, mask_bits, mask_indptr,
            plan, errors, block, window, requests, tokens, heads, kernels.workers, slots,
        )  # fmt: skip
        arguments = (
            q, k, v, page_ids, mask_bits, sinks, device_scale, device_out_scale, out, lse, plan, partials,
            errors, scale, out_scale, soft_cap, block, section,
        )  # fmt: skip
        if kernels.attend.compiler == "triton":
            gpu.launch(kernels.attend, (pieces * section, heads // section, 1), *arguments)
        elif not gpu.try_launch(kernels.attend, (min(kernels.workers, pieces * heads), 1, 1), *arguments):
            return False
        if slots > 1:
            gpu.launch(kernels.merge, (3 * gpu.card.sm_count, 1, 1), plan, partials, out, lse)
        return True

    # The Hopper kernel scales scores after taking their maximum, and its copy engine needs a cache that exists.
    mean_rows = math.inf if batch_invariant else tokens * layer.full_group / max(requests, 1)
    hopper = (
        specs.hopper_prefill(layer, q_indptr is None and mean_rows <= specs.TEAM_ROWS)
        if scale > 1e-30 and v_shape[0]
        else None
    )
    if not (hopper and gpu.has(hopper.attend) and run(hopper)):
        run(specs.general(layer, few_rows=mean_rows <= specs.FEW_ROWS))
