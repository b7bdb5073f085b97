"""Chooses latent attention's Hopper kernel. The general kernel is that of grouped-query attention."""

import functools

from fi_attention.gqa.specs import TEAM_ROWS, Layer, Planned, arguments, largest_divisor, planned
from fi_core import Spec

_HOPPER = (
    "q q_rope k k_rope kv_indptr page_ids last_page_len kv_lens sinks device_scale device_out_scale out lse partials "
    "errors scale out_scale rope_scale block requests q_indptr plan section"
)
TILE_KEYS = 32
_STAGES = {512: 5, 256: 8}  # by the latent size: the buffers of keys that fit in shared memory
_PARTIAL_COST = 3.0


@functools.cache
def hopper(layer: Layer) -> Planned | None:
    if layer.card.arch != 90:
        return None
    group = largest_divisor(layer.full_group, TEAM_ROWS)
    attend = Spec(
        "fi_attention.mla.kernels.kernel:LatentAttention",
        layer.card.arch,
        arguments(layer, _HOPPER),
        dict(group=group, alignment=layer.alignment(TILE_KEYS), keys=TILE_KEYS, stages=_STAGES[layer.v_size]),
        compiler="cute",
    )
    return planned(layer, attend, TEAM_ROWS, group, TILE_KEYS, 1, _PARTIAL_COST)
