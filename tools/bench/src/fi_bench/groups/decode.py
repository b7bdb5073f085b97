"""Attention with one query in each request, over paged KV."""

import random
from typing import Any

from fi_bench.attention import Attention
from fi_bench.attention_calls import attention_row, by_either_name, decode_wrapper, prefill_routes, xqa
from fi_bench.row import Row, draw_size, using

BATCHES = {
    "1x1k": [1024],
    "1x32k": [32768],
    "16x1k": [1024] * 16,
    "64x4k": [4096] * 64,
    "256x512": [512] * 256,
    "skewed 1x64k+63x512": [65536] + [512] * 63,
}


def one_query_each(kv_lens: list[int], page_size: int = 16, **options: Any) -> Attention:
    return Attention([1] * len(kv_lens), kv_lens, page_size=page_size, **options)


def decode(name: str, problem: Attention) -> Row:
    peers = prefill_routes(problem) | {"fi-fa2": using("flashinfer", decode_wrapper, problem=problem)}
    if problem.page_size >= 16:
        peers["fi-xqa"] = using("flashinfer.decode", xqa, problem=problem)
    return attention_row("decode", name, problem, using("fi_attention", decode_wrapper, problem=problem), peers)


def rows() -> list[Row]:
    return [
        decode(f"decode {name} {cache}", one_query_each(kv_lens, fp8_kv=cache == "fp8"))
        for cache in ("bf16", "fp8")
        for name, kv_lens in BATCHES.items()
    ]


def _draw(rng: random.Random) -> Row:
    batch = draw_size(rng, 1, 256)
    longest = draw_size(rng, 256, min(65536, 2**19 // batch))
    kv_lens = [draw_size(rng, longest // 16, longest) for _ in range(batch)]
    problem = one_query_each(kv_lens, page_size=rng.choice([1, 16, 16, 64, 128])).with_drawn_model(rng)
    row = decode(f"decode b{batch} kv{sum(kv_lens)} longest {max(kv_lens)} {problem.model_label}", problem)
    return by_either_name(rng, row, problem)


DRAWS = [_draw]
