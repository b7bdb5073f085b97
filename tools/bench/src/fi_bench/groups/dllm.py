"""Block-diffusion attention: whole prompts under the mask of blocks, and one block for each request over its cache."""

import random
from dataclasses import replace
from functools import partial

from fi_bench.attention import Attention
from fi_bench.attention_calls import attention_row, fa4, prefill_routes, prefill_wrapper
from fi_bench.block_calls import block_wrapper, expect_pieces, flex
from fi_bench.row import Row, Setup, draw_size, using

MODEL_HEADS = ((16, 4), (32, 4), (32, 8))  # LLaDA2.0-mini; LLaDA2.0-flash and SDAR-30B-A3B; SDAR-4B and 8B


def prompts(batch: int, length: int, block: int = 32) -> Attention:
    return Attention([length] * batch, [length] * batch, heads=32, kv_heads=4, mask="blocks", block=block)


def ours(problem: Attention) -> Setup:
    return using("fi_dllm", block_wrapper, problem=problem)


def custom_mask(problem: Attention) -> Setup:
    return prefill_routes(problem)["fi-fa2"]


def block_row(name: str, problem: Attention, peers: dict[str, Setup]) -> Row:
    return replace(attention_row("dllm", name, problem, ours(problem), peers), expect=partial(expect_pieces, problem))


def beside_causal(row: Row, problem: Attention, label: str, library: str, **options: str) -> Row:
    """Adds a contender that solves the same shape under the causal mask."""
    causal = replace(problem, mask="causal")
    peers = {**row.peers, label: using(library, prefill_wrapper, problem=causal, **options)}
    return replace(row, peers=peers, expect_of_peer={label: causal.expect})


def extend(name: str, problem: Attention) -> Row:
    peers = {"fi-custom-mask": custom_mask(problem)}
    if not problem.page_size:
        peers["flex"] = partial(flex, problem=problem)
    return beside_causal(block_row(name, problem, peers), problem, "(fi-fa3 causal)", "flashinfer", backend="fa3")


def denoise(name: str, problem: Attention) -> Row:
    """The queries are the last block and so see every key: peers need no mask."""
    plain = replace(problem, mask="none")
    return block_row(name, problem, prefill_routes(plain) | {"fa4": using("flash_attn.cute", fa4, problem=plain)})


def rows() -> list[Row]:
    step = partial(Attention, heads=16, kv_heads=4, page_size=16, mask="blocks", block=32)
    return [
        *(extend(f"block-extend B32 {batch}x{n} h32/4", prompts(batch, n)) for batch, n in [(1, 8192), (64, 512)]),
        *(denoise(f"denoise {batch}x(32 on 4k) h16/4", step([32] * batch, [4096] * batch)) for batch in (1, 16)),
    ]


def _draw(rng: random.Random) -> Row:
    kind, block = rng.choice(["prompts", "chunks", "denoise", "denoise"]), rng.choice([4, 8, 16, 32, 32])
    batch = draw_size(rng, 1, 128 if kind == "denoise" else 16)
    if kind == "prompts":
        q_lens = kv_lens = [draw_size(rng, 256, 8192 // batch)] * batch
    else:
        q_lens = [block if kind == "denoise" else block * draw_size(rng, 2, 2048 // block) for _ in range(batch)]
        kv_lens = [length + draw_size(rng, 128, 16384) // block * block for length in q_lens]
    page_size = 0 if kind == "prompts" else rng.choice([16, 16, 32, 128])
    heads, kv_heads = rng.choice(MODEL_HEADS)
    problem = Attention(q_lens, kv_lens, heads, kv_heads, page_size=page_size, mask="blocks", block=block)
    name = f"{kind} B{block} b{batch} q{sum(q_lens)} kv{sum(kv_lens)} {problem.model_label}"
    return (denoise if kind == "denoise" else extend)(name, problem)


DRAWS = [_draw]
