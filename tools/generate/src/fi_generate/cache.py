"""The paged KV cache, and a pass of the model that writes to it."""

from collections.abc import Callable

import torch
from torch import Tensor

from fi_attention import get_cache_slots, rope_and_cache

from .model import Llama
from .scheduler import Limits
from .step import Rows

Pages = tuple[Tensor, Tensor]  # one layer's keys and values


def new_cache(model: Llama, limits: Limits) -> list[Pages]:
    config = model.config
    shape = (config.layers, 2, limits.pages, limits.page_size, config.kv_heads, config.head_size)
    return [(keys, values) for keys, values in torch.empty(shape, dtype=model.dtype, device=model.device)]


def cached_pass(
    model: Llama,
    cache: list[Pages],
    rows: Rows,
    attend: Callable[[Tensor, Tensor, Tensor, Pages], Tensor],
    reads_k: bool = False,
) -> Tensor:
    """Return the hidden states of `rows`. Each layer stores its k and v, and then calls `attend(q, k, v, pages)`.

    Rotated keys go only to the cache, unless `reads_k` says that `attend` needs them in `k` too.
    """
    page_size = cache[0][0].shape[1]
    slots = get_cache_slots(rows.batch_indices, rows.positions, rows.page_ids, rows.kv_indptr, page_size)

    def store_and_attend(index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layer, pages = model.layers[index], cache[index]
        rope_and_cache(
            q, k, v, rows.positions, model.cos_sin, pages, slots,
            q_norm=layer.q_norm, k_norm=layer.k_norm, eps=model.config.norm_eps, out=q, k_out=k if reads_k else None,
        )  # fmt: skip
        return attend(q, k, v, pages)

    return model.hidden_states(rows.tokens, store_and_attend)
