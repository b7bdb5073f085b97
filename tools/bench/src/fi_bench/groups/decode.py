"""Attention with one query in each request, over paged KV."""

import random

from fi_bench.attention import Attention
from fi_bench.row import Row, draw_size, using


def one_query_each(kv_lens: list[int], heads: int = 32, kv_heads: int = 8, page_size: int = 16) -> Attention:
    return Attention([1] * len(kv_lens), kv_lens, heads, kv_heads, page_size=page_size)


def decode(name: str, problem: Attention) -> Row:
    peers = {"fi-fa2": using("flashinfer", problem.decode_wrapper)}
    if problem.page_size >= 16:
        peers["fi-xqa"] = using("flashinfer", problem.xqa)
    return Row(
        group="decode",
        name=name,
        make_inputs=problem.make_inputs,
        expect=problem.expect,
        ours=using("fi_attention", problem.decode_wrapper),
        peers=peers,
        nbytes=problem.kv_bytes,
    )


def rows() -> list[Row]:
    return [
        decode("decode 1x1k bf16", one_query_each([1024])),
        decode("decode 1x32k bf16", one_query_each([32768])),
        decode("decode 16x1k bf16", one_query_each([1024] * 16)),
        decode("decode 64x4k bf16", one_query_each([4096] * 64)),
        decode("decode 256x512 bf16", one_query_each([512] * 256)),
        decode("decode skewed 1x64k+63x512 bf16", one_query_each([65536] + [512] * 63)),
        decode("decode 32x2k h28/4 bf16", one_query_each([2048] * 32, heads=28, kv_heads=4)),
    ]


def draw(rng: random.Random) -> Row:
    batch = draw_size(rng, 1, 256)
    longest = draw_size(rng, 256, min(65536, 2**19 // batch))
    kv_lens = [draw_size(rng, longest // 16, longest) for _ in range(batch)]
    problem = one_query_each(kv_lens, page_size=rng.choice([1, 16, 16, 64, 128])).with_drawn_model(rng)
    return decode(f"decode b{batch} kv{sum(kv_lens)} longest {max(kv_lens)} {problem.model_label}", problem)
