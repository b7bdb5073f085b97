"""Attention on the GPU: a kernel, between a planner and a merge where the call needs them."""

import math
import secrets

import torch
from torch import Tensor

from fi_attention.gqa.pieces import merge_pieces, plan_pieces
from fi_attention.gqa.schedule import schedule
from fi_core import Gpu

_LOG2_E = math.log2(math.e)
_STAMP = secrets.randbits(64) - 2**63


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
    decode, direct, hopper, general = schedule(
        gpu.card, q_shape, v_shape, requests, v_shape[0] if page_ids is None else page_ids.shape[-1], batch_invariant,
        block, q.dtype, k.dtype, out.dtype, lse is not None,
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
    tables = kv_indptr, page_ids, last_page_len, kv_lens, q_offsets, kv_offsets, mask_bits, mask_indptr
    tensors = sinks, device_scale, device_out_scale, out, lse
    numbers = errors, scale, out_scale, soft_cap, block
    if decode and gpu.try_launch(
        decode.spec, decode.grid, q, k, v, *tables, *tensors, gpu.scratch(q, decode.scratch_size), *numbers,
        window, requests, _STAMP,
    ):  # fmt: skip
        return
    if direct:
        gpu.launch(direct.spec, direct.grid, q, k, v, *tables, *tensors, q_indptr, *numbers, window, requests)
        return

    # The Hopper kernel scales scores after taking their maximum.
    ways = (hopper, general) if hopper and scale > 1e-30 and gpu.has(hopper.kernels.attend) else (general,)
    for way in ways:
        kernels, grid, _, _, section = way
        plan, partials = plan_pieces(gpu, way, q, k, (q_indptr, *tables), errors, block, window, requests)
        if kernels is general.kernels:
            gpu.launch(
                kernels.attend, grid, q, k, v, None, None, page_ids, mask_bits, *tensors, plan, partials, *numbers,
                None, section,
            )  # fmt: skip
        elif not gpu.try_launch(
            kernels.attend, grid, q, k, v, *tables, *tensors, partials, *numbers, window, requests,
            q_indptr, plan, section,
        ):  # fmt: skip
            del plan, partials  # or both ways' scratch would be held at once
            continue
        merge_pieces(gpu, way, plan, partials, out, lse)
        return
