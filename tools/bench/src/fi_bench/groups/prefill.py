"""Causal attention with many queries in a request, over ragged and paged KV."""

import random
from functools import partial

from fi_bench.attention import Attention
from fi_bench.attention_calls import attention_row, by_either_name, cudnn, fa4, prefill_routes, prefill_wrapper, xqa
from fi_bench.row import Row, draw_size, using


def prefill(name: str, problem: Attention) -> Row:
    peers = prefill_routes(problem)
    if problem.mask == "tree":
        peers["fi-xqa"] = using("flashinfer.decode", xqa, problem=problem)
    if problem.mask == "causal" and not problem.fp8_kv:
        if not problem.page_size and problem.window is None and len({*problem.q_lens, *problem.kv_lens}) == 1:
            peers["cudnn"] = partial(cudnn, problem=problem)
        peers["fa4"] = using("flash_attn.cute", fa4, problem=problem)
    return attention_row("prefill", name, problem, using("fi_attention", prefill_wrapper, problem=problem), peers)


def causal_prompts(batch: int, length: int, heads: int, kv_heads: int, qk_dim: int = 128, v_dim: int = 128) -> Row:
    problem = Attention([length] * batch, [length] * batch, heads, kv_heads, qk_dim, v_dim)
    return prefill(f"ragged causal {batch}x{length} h{heads}/{kv_heads} d{qk_dim}", problem)


def rows() -> list[Row]:
    return [
        causal_prompts(1, 512, 32, 8),
        causal_prompts(16, 1024, 32, 8),
        causal_prompts(1, 8192, 32, 8),
        causal_prompts(1, 32768, 8, 1),
        causal_prompts(2, 4096, 16, 16, qk_dim=192),
        prefill("paged causal 4x4096 page1", Attention([4096] * 4, [4096] * 4, page_size=1)),
        prefill("paged causal 4x4096 page16", Attention([4096] * 4, [4096] * 4, page_size=16)),
        prefill("chunk 512 on 32k h8/1", Attention([512], [32768], heads=8, kv_heads=1, page_size=16)),
        prefill("verify 32x(4 on 4k)", Attention([4] * 32, [4096] * 32, page_size=16)),
        prefill("mixed 1024 + 63 decodes on 4k", Attention([1024] + [1] * 63, [4096] * 64, page_size=16)),
    ]


def _draw(rng: random.Random) -> Row:
    batch = draw_size(rng, 1, 32)
    kind = rng.choice(["equal prompts", "prompts", "chunks", "drafts", "chunk and decodes"])
    prompts = [draw_size(rng, 32, 16384 // batch) for _ in range(batch)]
    q_lens = {
        "equal prompts": prompts[:1] * batch,
        "prompts": prompts,
        "chunks": [min(length, 2048) for length in prompts],
        "drafts": [rng.randint(2, 8)] * batch,
        "chunk and decodes": prompts[:1] + [1] * batch,
    }[kind]
    if "prompts" in kind:
        problem = Attention(q_lens, q_lens)
    else:
        kv_lens = [length + draw_size(rng, 128, 16384) for length in q_lens]
        problem = Attention(q_lens, kv_lens, page_size=rng.choice([1, 16, 16, 64, 128]))
    problem = problem.with_drawn_model(rng)
    row = prefill(f"{kind} b{len(q_lens)} q{sum(q_lens)} kv{sum(problem.kv_lens)} {problem.model_label}", problem)
    return by_either_name(rng, row, problem)


DRAWS = [_draw]
