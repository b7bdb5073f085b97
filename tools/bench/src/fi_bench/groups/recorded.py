"""Draws from the ranges of the workloads that FlashInfer-Trace recorded from real inference.

The source is https://github.com/flashinfer-ai/flashinfer-bench (Apache-2.0), at commit ecafa9c and in pull request 221.
It lists only totals, so the split into requests is ours. Its matrix products are those that `gemm` draws.
"""

import random

from fi_bench.attention import Attention
from fi_bench.attention_calls import by_either_name
from fi_bench.groups import moe_models, norm, norm_variants
from fi_bench.groups.decode import decode, one_query_each
from fi_bench.groups.mla_variants import indexer_of
from fi_bench.groups.prefill import prefill
from fi_bench.latent import Latent, Sparse
from fi_bench.latent_calls import by_any_name
from fi_bench.row import Draw, Row, draw_size

MOST_TOKENS = 16384


def rows() -> list[Row]:
    return []


def _lengths(rng: random.Random, most_requests: int, most_each: int) -> list[int]:
    batch = draw_size(rng, 1, most_requests)
    longest = draw_size(rng, 8, most_each)
    return [draw_size(rng, longest // 8, longest) for _ in range(batch)]


def _prompts(rng: random.Random) -> list[int]:
    batch = draw_size(rng, 1, 32)
    longest = draw_size(rng, 8, MOST_TOKENS // batch)
    return [draw_size(rng, longest // 4, longest) for _ in range(batch)]


def _decode(rng: random.Random) -> Row:
    kv_lens = _lengths(rng, 64, 2048)
    problem = one_query_each(kv_lens, page_size=1, kv_heads=rng.choice([4, 8]))
    return by_either_name(
        rng, decode(f"decode b{len(kv_lens)} kv{sum(kv_lens)} {problem.model_label}", problem), problem
    )


def _prefill(rng: random.Random) -> Row:
    lens = _prompts(rng)
    problem = Attention(lens, lens, kv_heads=rng.choice([4, 8]), page_size=rng.choice([0, 1]))
    return by_either_name(rng, prefill(f"prompts b{len(lens)} q{sum(lens)} {problem.model_label}", problem), problem)


def _mla_decode(rng: random.Random) -> Row:
    kv_lens = _lengths(rng, 64, 3072)
    return by_any_name(rng, "mla", Latent([1] * len(kv_lens), kv_lens, page_size=1))


def _mla_prefill(rng: random.Random) -> Row:
    q_lens = _prompts(rng)
    return by_any_name(rng, "mla", Latent(q_lens, [n + draw_size(rng, 1, 64) for n in q_lens], page_size=1))


def _sparse(rng: random.Random) -> Row:
    tokens = rng.randint(2, 8)
    return by_any_name(rng, "mla top-2048", Sparse([1] * tokens, [4096] * tokens))


def _indexer(rng: random.Random) -> Row:
    kv_lens = _lengths(rng, 31, 91 * 64)
    return indexer_of([1] * len(kv_lens), kv_lens)


def _rmsnorm(rng: random.Random) -> Row:
    hidden = rng.choice([128, 128, 512, 1536, 2048, 4096, 7168])
    heads = 32 if hidden == 128 else 1
    return norm_variants.plain(norm_variants.RMS, heads * draw_size(rng, 1, MOST_TOKENS), hidden)


DRAWS: list[Draw] = [
    _decode,
    _prefill,
    _mla_decode,
    _mla_prefill,
    _sparse,
    _indexer,
    _rmsnorm,
    lambda rng: norm.fused_add_rmsnorm(draw_size(rng, 1, MOST_TOKENS), rng.choice([2048, 4096, 7168])),
    lambda rng: moe_models.of_model(moe_models.MODELS[0], True, draw_size(rng, 1, MOST_TOKENS), is_skewed=True),
]
