"""Attention's other head sizes, dtypes and masks, and shared prefixes."""

import random
from dataclasses import replace

import torch

from fi_bench.attention import Attention
from fi_bench.attention_calls import cascade_wrapper
from fi_bench.groups.decode import decode, one_query_each
from fi_bench.groups.prefill import causal_prompts, prefill
from fi_bench.row import Row, draw_size, using


def cascade(name: str, problem: Attention) -> Row:
    """Also beside plain decoding, where each request lists the shared pages as its own and reads them again."""
    plain = decode(name, problem)
    peers = {"fi-cascade": using("flashinfer", cascade_wrapper, problem=problem)}
    peers |= {route: plain.peers[route] for route in ("fi-fa2", "fi-xqa")}
    return replace(plain, ours=using("fi_attention", cascade_wrapper, problem=problem), peers=peers)


def rows() -> list[Row]:
    prompts, prompt = Attention([2048] * 4, [2048] * 4), Attention([8192], [8192])
    requests = one_query_each([2048] * 32)
    prefixed = one_query_each([16384 + own for own in range(193, 320, 2)], shared_pages=1024)
    variants = [
        causal_prompts(4, 4096, 32, 8, qk_dim=64, v_dim=64),
        causal_prompts(2, 4096, 16, 8, qk_dim=256, v_dim=256),
        prefill("ragged causal 4x2048 fp16", replace(prompts, dtype=torch.float16)),
        prefill("ragged causal 1x8192 window1024", replace(prompt, window=1024)),
        prefill("ragged random mask 4x2048", replace(prompts, mask="random")),
        prefill("paged causal 1x8192 fp8", replace(prompt, page_size=16, fp8_kv=True)),
        prefill("chunk 512 on 32k h8/1 fp8", Attention([512], [32768], heads=8, kv_heads=1, page_size=16, fp8_kv=True)),
        decode("decode 32x2k h28/4 bf16", replace(requests, heads=28, kv_heads=4)),
        decode("decode 32x2k h32/8 d64", replace(requests, qk_dim=64, v_dim=64)),
        decode("decode 32x2k h16/8 d256", replace(requests, heads=16, qk_dim=256, v_dim=256)),
        decode("decode 32x2k fp16", replace(requests, dtype=torch.float16)),
        decode("decode 32x4k window1024", one_query_each([4096] * 32, window=1024)),
        cascade("cascade 64x256 on a shared 16k", prefixed),
        prefill("tree verify 32x(16 on 4k)", Attention([16] * 32, [4096] * 32, page_size=16, mask="tree")),
    ]
    return [replace(row, group="variants") for row in variants]


def _draw(rng: random.Random) -> Row:
    batch = draw_size(rng, 2, 64)
    if rng.random() < 0.5:
        shared = 16 * draw_size(rng, 8, 1024)
        kv_lens = [shared + draw_size(rng, 16, 512) for _ in range(batch)]
        return cascade(f"cascade b{batch} on a shared {shared}", one_query_each(kv_lens, shared_pages=shared // 16))
    drafts, keys = rng.randint(4, 31), draw_size(rng, 128, 8192)
    trees = Attention([drafts] * batch, [keys] * batch, page_size=16, mask="tree")
    return prefill(f"tree verify {batch}x({drafts} on {keys})", trees)


DRAWS = [_draw]
