"""Chooses latent attention's Hopper kernel. The general kernel is that of grouped-query attention."""

import functools

import torch

from fi_attention.gqa.kernels.work import PARTIAL_PADDING
from fi_attention.gqa.specs import TEAM_ROWS, Layer, Planned, arguments, largest_divisor, planned
from fi_core import Spec, view

_HOPPER = (
    "q q_rope k k_rope kv_indptr page_ids last_page_len kv_lens sinks device_scale device_out_scale out lse partials "
    "errors scale out_scale rope_scale block requests q_indptr plan section"
)
_TILE_KEYS = 32
_STAGES = {512: 5, 256: 8}  # by the latent size: the buffers of keys that fit in shared memory
_PARTIAL_COST = 3.0


def packed_width(layer: Layer) -> int:
    return layer.v_size // 2 + PARTIAL_PADDING


@functools.cache
def hopper(layer: Layer, requests_per_lane: int) -> Planned | None:
    if layer.card.arch != 90:
        return None
    group = largest_divisor(layer.full_group, TEAM_ROWS)
    # Partial results take 16 bits. In fp32, storing and merging them would be half the time of a small batch.
    partials = {"partials": view(torch.float32, None, None, None, packed_width(layer))}
    attend = Spec(
        "fi_attention.mla.kernels.kernel:LatentAttention",
        layer.card.arch,
        arguments(layer, _HOPPER) | partials,
        dict(
            group=group,
            alignment=layer.alignment(_TILE_KEYS),
            keys=_TILE_KEYS,
            stages=_STAGES[layer.v_size],
            requests_per_lane=requests_per_lane,
        ),
        compiler="cute",
    )
    merge = Spec(
        "fi_attention.mla.kernels.merge:MergeLatent",
        layer.card.arch,
        arguments(layer, "plan partials out lse") | partials,
        dict(group=group),
        compiler="cute",
    )
    kernels = planned(layer, attend, TEAM_ROWS, group, _TILE_KEYS, 1, _PARTIAL_COST)
    return kernels._replace(merge=merge, mergers=layer.card.sm_count, direct_requests=32 * requests_per_lane)
