"""The paged KV cache, and a pass of the model that writes to it."""

from collections.abc import Callable

import torch
from torch import Tensor

from fi_attention import append_paged_kv_cache

from .model import Llama
from .scheduler import Limits
from .step import Rows

Pages = tuple[Tensor, Tensor]  # one layer's keys and values


def new_cache(model: Llama, limits: Limits) -> list[Pages]:
    config = model.config
    shape = (config.layers, 2, limits.pages, limits.page_size, config.kv_heads, config.head_size)
    return [(keys, values) for keys, values in torch.empty(shape, dtype=model.dtype, device=model.device)]


def cached_pass(
    model: Llama, cache: list[Pages], rows: Rows, attend: Callable[[Tensor, Tensor, Tensor, Pages], Tensor]
) -> Tensor:
    """Return the hidden states of `rows`. Each layer stores its k and v, and then calls `attend(q, k, v, pages)`."""

    def store_and_attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pages = cache[layer]
        append_paged_kv_cache(
            k, v, rows.batch_indices, rows.positions, pages, rows.page_ids, rows.kv_indptr, rows.last_page_len
        )
        return attend(q, k, v, pages)

    return model.hidden_states(rows.tokens, rows.positions, store_and_attend)
