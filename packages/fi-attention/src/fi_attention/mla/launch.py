"""Latent attention on the GPU: a kernel, between the planner and the merge where the call needs them."""

import math

import torch
from torch import Tensor

from fi_attention.gqa.pieces import merge_pieces, plan_pieces
from fi_attention.gqa.schedule import Pieces
from fi_attention.mla.schedule import schedule
from fi_core import Gpu

_LOG2_E = math.log2(math.e)
_NO_MASK = (None,) * 4  # the planner's offsets and bits


def _is_built(gpu: Gpu, way: Pieces) -> bool:
    """A bundle holds the merge only if some call used it."""
    return gpu.has(way.kernels.attend) and (not way.may_split or gpu.has(way.kernels.merge))


def latent_attention(
    gpu: Gpu,
    q: Tensor,
    q_rope: Tensor | None,
    k: Tensor,
    k_rope: Tensor | None,
    q_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    page_ids: Tensor | None,
    last_page_len: Tensor | None,
    kv_lens: Tensor | None,
    slots: Tensor | None,
    causal: bool,
    scale: float,
    out_scale: float,
    rope_scale: float,
    out: Tensor,
    lse: Tensor | None,
    sinks: Tensor | None,
    device_scale: Tensor | None,
    device_out_scale: Tensor | None,
    out_dtype: torch.dtype | None,
) -> None:
    q_shape, kv_dtype = q.shape, k.dtype
    if 0 in q_shape:
        return
    table = page_ids if slots is None else slots  # the kernels know slots by their lack of lengths
    assert table is not None
    table_shape = table.shape
    requests = table_shape[0] if kv_indptr is None else kv_indptr.numel() - 1
    hopper, general = schedule(
        gpu.card, q_shape, k.shape, 0 if k_rope is None else k_rope.shape[2], requests, table_shape[-1],
        q.dtype, kv_dtype, out.dtype, lse is not None,
        None if q_indptr is None else q_indptr.dtype,
        None if kv_indptr is None else kv_indptr.dtype,
        table.dtype,
        None if last_page_len is None else last_page_len.dtype,
        None if kv_lens is None else kv_lens.dtype,
        None, None, None, None, False, sinks is not None, device_scale is not None, device_out_scale is not None,
    )  # fmt: skip
    errors, scale, block = gpu.error_record("latent_attention"), scale * _LOG2_E, 1 if causal else 0
    fp8_rope_scale = rope_scale if kv_dtype.itemsize == 1 else None
    tables, tensors = (kv_indptr, table, last_page_len, kv_lens), (sinks, device_scale, device_out_scale, out, lse)

    # The Hopper kernel scales scores after taking their maximum.
    ways = (hopper, general) if hopper and scale > 1e-30 and _is_built(gpu, hopper) else (general,)
    for way in ways:
        kernels, grid, _, _, section = way
        plan, partials = plan_pieces(gpu, way, q, k, (q_indptr, *tables, *_NO_MASK), errors, block, -1, requests)
        if kernels is general.kernels:
            gpu.launch(
                kernels.attend, grid, q, k, None, q_rope, k_rope, table, None, *tensors, plan, partials, errors,
                scale, out_scale, None, block, fp8_rope_scale, section,
            )  # fmt: skip
        elif not gpu.try_launch(
            kernels.attend, grid, q, q_rope, k, k_rope, *tables, *tensors, partials, errors, scale, out_scale,
            fp8_rope_scale, block, requests, q_indptr, plan, section,
        ):  # fmt: skip
            del plan, partials  # or both ways' scratch would be held at once
            continue
        merge_pieces(gpu, way, plan, partials, out, lse)
        return
