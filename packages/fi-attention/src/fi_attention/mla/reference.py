import torch
from torch import Tensor

from fi_attention.gqa.reference import attention


def _slot_tables(slots: Tensor, count: int) -> tuple[Tensor, Tensor, None, Tensor]:
    """The batch in which each query is a request, over pages of one token."""
    if len(outside := ((slots < -1) | (slots.long() >= count)).nonzero()):
        query, entry = outside[0].tolist()
        raise ValueError(f"slots[{query}, {entry}] is {int(slots[query, entry])}, but must be -1 or under {count}")
    kv_lens = (slots != -1).sum(1)
    return torch.nn.functional.pad(kv_lens.cumsum(0), (1, 0)), slots[slots != -1], None, kv_lens


def latent_attention(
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
    sinks: Tensor | None = None,
    device_scale: Tensor | None = None,
    device_out_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention with one KV head, whose value is the latent part `k` of its key."""
    queries = q if q_rope is None else torch.cat([q.float(), rope_scale * q_rope.float()], -1)
    keys, values = (k if k_rope is None else k_rope)[:, :, None], k[:, :, None]
    if slots is not None:
        keys, values = keys.flatten(0, 1)[:, None], values.flatten(0, 1)[:, None]
        kv_indptr, page_ids, last_page_len, kv_lens = _slot_tables(slots, len(keys))
    return attention(
        queries, keys, values, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, causal, scale, out_scale,
        sinks=sinks, device_scale=device_scale, device_out_scale=device_out_scale, out_dtype=out_dtype or q.dtype,
    )  # fmt: skip
