"""Latent attention with one query in each request."""

import random
from typing import Any

from fi_bench.latent import Latent
from fi_bench.latent_calls import by_any_name, latent_row
from fi_bench.row import Row, draw_dtype, draw_size

MODELS = (  # heads, size of a key, size of a value
    (128, 576, 512),  # DeepSeek-V3
    (64, 576, 512),  # Kimi K2
    (16, 576, 512),  # DeepSeek-V2-Lite
    (20, 576, 512),  # GLM-4.7-Flash
    (32, 320, 256),  # Mistral Small 4
    (64, 512, 512),  # no rotary part
)


def one_query_each(kv_lens: list[int], heads: int, **options: Any) -> Latent:
    return Latent([1] * len(kv_lens), kv_lens, heads, **options)


def rows() -> list[Row]:
    return [
        latent_row("mla", f"mla h{heads} {batch}x{keys}", one_query_each([keys] * batch, heads))
        for heads, batch, keys in ((16, 1, 8192), (16, 16, 1024), (16, 64, 4096), (128, 1, 8192), (128, 64, 4096))
    ]


def _draw(rng: random.Random) -> Row:
    batch = draw_size(rng, 1, 256)
    longest = draw_size(rng, 256, min(65536, 2**19 // batch))
    kv_lens = [draw_size(rng, longest // 16, longest) for _ in range(batch)]
    heads, qk_dim, v_dim = rng.choice(MODELS)
    heads //= rng.choice([gpus for gpus in (1, 2, 4, 8) if heads % gpus == 0])
    page_size, dtype = rng.choice([1, 16, 32, 64, 64, 128]), draw_dtype(rng)
    problem = one_query_each(kv_lens, heads, qk_dim=qk_dim, v_dim=v_dim, page_size=page_size, dtype=dtype)
    return by_any_name(rng, "mla", problem)


DRAWS = [_draw]
