"""Causal attention with many queries in a request, over ragged and paged KV."""

import random
from dataclasses import replace

from fi_bench.attention import Attention
from fi_bench.row import Row, draw_size, using


def ragged(name: str, problem: Attention) -> Row:
    peers = {"fi-fa3": using("flashinfer", problem.ragged_wrapper, backend="fa3")}
    if len(set(problem.q_lens)) == 1:
        peers["cudnn"] = problem.cudnn
    return Row(
        group="prefill",
        name=name,
        make_inputs=problem.make_inputs,
        expect=problem.expect,
        ours=using("fi_attention", problem.ragged_wrapper),
        peers=peers | {"fa4": using("flash_attn.cute", problem.fa4)},
        nbytes=problem.kv_bytes + problem.q_and_out_bytes,
        flops=problem.flops_per_score * sum(length**2 / 2 for length in problem.q_lens),
    )


def paged(name: str, problem: Attention) -> Row:
    peers = {f"fi-{route}": using("flashinfer", problem.paged_wrapper, backend=route) for route in ("fa2", "fa3")}
    scores = sum(q * kv - q * (q - 1) // 2 for q, kv in zip(problem.q_lens, problem.kv_lens, strict=True))
    return Row(
        group="prefill",
        name=name,
        make_inputs=problem.make_inputs,
        expect=problem.expect,
        ours=using("fi_attention", problem.paged_wrapper),
        peers=peers | {"fa4": using("flash_attn.cute", problem.fa4)},
        nbytes=problem.kv_bytes + problem.q_and_out_bytes,
        flops=problem.flops_per_score * scores,
    )


def _prompts(batch: int, length: int, heads: int, kv_heads: int, qk_dim: int = 128, v_dim: int = 128) -> Row:
    problem = Attention([length] * batch, [length] * batch, heads, kv_heads, qk_dim, v_dim)
    return ragged(f"ragged causal {batch}x{length} h{heads}/{kv_heads} d{qk_dim}", problem)


def rows() -> list[Row]:
    other_sizes = _prompts(4, 4096, 32, 8, qk_dim=64, v_dim=64), _prompts(2, 4096, 16, 8, qk_dim=256, v_dim=256)
    return [
        _prompts(1, 512, 32, 8),
        _prompts(16, 1024, 32, 8),
        _prompts(1, 8192, 32, 8),
        _prompts(1, 32768, 8, 1),
        _prompts(2, 4096, 16, 16, qk_dim=192),
        *(replace(row, peers={peer: row.peers[peer] for peer in ("cudnn", "fa4")}) for row in other_sizes),
        paged("paged causal 4x4096 page1", Attention([4096] * 4, [4096] * 4, page_size=1)),
        paged("paged causal 4x4096 page16", Attention([4096] * 4, [4096] * 4, page_size=16)),
        paged("chunk 512 on 32k h8/1", Attention([512], [32768], heads=8, kv_heads=1, page_size=16)),
        paged("verify 32x(4 on 4k)", Attention([4] * 32, [4096] * 32, page_size=16)),
        paged("mixed 1024 + 63 decodes on 4k", Attention([1024] + [1] * 63, [4096] * 64, page_size=16)),
    ]


def draw(rng: random.Random) -> Row:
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
        make_row, problem = ragged, Attention(q_lens, q_lens)
    else:
        kv_lens = [length + draw_size(rng, 128, 16384) for length in q_lens]
        make_row, problem = paged, Attention(q_lens, kv_lens, page_size=rng.choice([1, 16, 16, 64, 128]))
    problem = problem.with_drawn_model(rng)
    return make_row(f"{kind} b{len(q_lens)} q{sum(q_lens)} kv{sum(problem.kv_lens)} {problem.model_label}", problem)
