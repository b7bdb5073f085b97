"""Latent attention on the GPU: a kernel, between the planner and the merge where the call needs them."""

import math

import torch
from torch import Tensor

from fi_attention.gqa.schedule import Pieces
from fi_attention.mla.schedule import schedule
from fi_core import Gpu

_LOG2_E = math.log2(math.e)


def _is_built(gpu: Gpu, way: Pieces) -> bool:
    """A bundle holds the merge only if some call used it."""
    return gpu.has(way.kernels.attend) and (way.partials_shape[0] <= 1 or gpu.has(way.kernels.merge))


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
    for kernels, grid, plan_shape, partials_shape, section in ways:
        plan, partials = q.new_empty(plan_shape, dtype=torch.int32), q.new_empty(partials_shape, dtype=torch.float32)
        splits, heads, _, _ = partials_shape
        if section:
            gpu.launch(
                kernels.plan, (min(requests + 1, 4 * gpu.card.sm_count), 1, 1), k, q_indptr, *tables,
                None, None, None, None, plan, errors, block, -1, requests, q_shape[0], heads, kernels.workers, splits,
            )  # fmt: skip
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
        if splits > 1:
            blocks = gpu.card.sm_count * (3 if kernels is general.kernels else 1)
            gpu.launch(kernels.merge, (blocks, 1, 1), plan, partials, out, lse)
        return
