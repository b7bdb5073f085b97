"""The other forms of latent attention, its indexer, and the copies around it."""

import random
from functools import partial
from typing import Any

import torch

from fi_bench.groups.mla import one_query_each
from fi_bench.latent import Indexer, Latent, Sparse
from fi_bench.latent_calls import by_any_name, deepgemm_indexer, latent_row, select_slots, trtllm_decode, wrapper
from fi_bench.row import Call, Check, Draw, Row, draw_size, ours_and_flashinfer, random_inputs, using

GROUP = "mla-variants"
SKEWED = [65536] + [512] * 63
variant = partial(latent_row, GROUP)


def indexer(name: str, problem: Indexer) -> Row:
    is_decode = max(problem.q_lens) == 1
    return Row(
        group=GROUP,
        name=name,
        make_inputs=problem.make_inputs,
        expect=problem.expect_slots,
        ours=using("fi_attention", select_slots, problem=problem),
        peers={"deepgemm + fi": using("deep_gemm", deepgemm_indexer, problem=problem)} if is_decode else {},
        nbytes=problem.kv_bytes,
        flops=problem.flops,
        fp8_flops=True,
    )


def concat(tokens: int, heads: int = 128, plain: int = 128, rotary: int = 64) -> Row:
    def copies(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> None:
        k[..., :plain], k[..., plain:] = k_nope, k_rope

    def returning_k(write: Call) -> Call:
        return lambda k, *parts: (write(k, *parts), k)[1]

    def expect(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> Check:
        return _equal_to(torch.cat([k_nope, k_rope.expand(-1, heads, -1)], -1))

    shapes = (tokens, heads, plain + rotary), (tokens, heads, plain), (tokens, 1, rotary)
    return Row(
        group=GROUP,
        name=f"concat_mla_k {tokens} h{heads}",
        make_inputs=random_inputs(torch.bfloat16, *shapes),
        expect=expect,
        ours=using("fi_attention", lambda library, device: returning_k(library.concat_mla_k)),
        peers={"torch": lambda device: returning_k(copies)},
        nbytes=2 * tokens * (heads * (2 * plain + rotary) + rotary),
    )


def append(requests: int, length: int) -> Row:
    """Writes whole prompts, whose length is a multiple of the page size."""
    problem, tokens = Latent([length] * requests, [length] * requests), requests * length
    parts = problem.v_dim, problem.qk_dim - problem.v_dim

    def setup(library: Any, device: torch.device) -> Call:
        token, tables = torch.arange(tokens, dtype=torch.int32, device=device), problem.page_tables(device)
        places, pages = (token // length, token % length), (tables.page_ids, tables.indptr, tables.last_page_len)

        def call(latent: torch.Tensor, rotary: torch.Tensor, *caches: torch.Tensor) -> Any:
            library.append_paged_mla_kv_cache(latent, rotary, *places, *caches, *pages)
            return caches

        return call

    def expect(latent: torch.Tensor, rotary: torch.Tensor, *caches: torch.Tensor) -> Check:
        check, pages = _equal_to(torch.cat([latent, rotary], -1)), problem.page_tables(latent.device).page_ids
        return lambda written: check(torch.cat(written, -1)[pages].flatten(0, 1))

    rows, pages = (tokens,), (tokens // problem.page_size, problem.page_size)
    return Row(
        group=GROUP,
        name=f"append_paged_mla_kv_cache {requests}x{length}",
        make_inputs=random_inputs(torch.bfloat16, *((*lead, size) for lead in (rows, pages) for size in parts)),
        expect=expect,
        nbytes=2 * problem.kv_bytes,
        **ours_and_flashinfer("fi_attention", setup),
    )


def _equal_to(expected: torch.Tensor) -> Check:
    def check(output: torch.Tensor) -> None:
        assert torch.equal(output, expected), "the copy differs from its source"

    return check


def rows() -> list[Row]:
    full, short = [4096] * 64, [1024] * 16
    return [
        *(variant(f"mla h{heads} skewed 1x64k+63x512", one_query_each(SKEWED, heads)) for heads in (16, 128)),
        variant("mla h16 64x4096 page1", one_query_each(full, 16, page_size=1)),
        variant("mla h16 64x(2 on 4096)", Latent([2] * 64, full, 16)),
        variant("mla h16 64x(4 on 4096)", Latent([4] * 64, full, 16)),
        variant("mla h128 64x(2 on 4096)", Latent([2] * 64, full, 128)),
        *(variant(f"mla h{heads} 64x4096 fp8", one_query_each(full, heads, fp8_kv=True)) for heads in (16, 128)),
        *(
            variant(f"mla h{heads} top-2048 of {batch}x8192", Sparse([1] * batch, [8192] * batch, heads))
            for heads in (16, 128)
            for batch in (1, 64)
        ),
        variant("mla h128 top-2048, chunk 512 on 8192", Sparse([512], [8192], 128)),
        variant("mla h16 chunk 512 on 8192", Latent([512], [8192], 16)),
        variant("mla h32 64x4096 d320/256", one_query_each(full, 32, qk_dim=320, v_dim=256)),
        variant("mla h16 16x1024 page1 by the wrapper", one_query_each(short, 16, page_size=1), wrapper),
        variant("mla h16 16x1024 by trtllm's name", one_query_each(short, 16), trtllm_decode),
        concat(2048),
        append(4, 2048),
        indexer("indexer top-2048 of 1x32768", Indexer([1], [32768])),
        indexer("indexer top-2048 of 64x16384", Indexer([1] * 64, [16384] * 64)),
        indexer("indexer top-2048, chunk 512 on 8192", Indexer([512], [8192])),
    ]


def _draw_lengths(rng: random.Random, least_keys: int) -> tuple[list[int], list[int]]:
    """Of the queries and the keys of a decode step, of drafts, or of a prompt's chunk."""
    batch = draw_size(rng, 1, 64)
    q_lens = rng.choice([[1] * batch, [rng.randint(2, 4)] * batch, [draw_size(rng, 16, 512)]])
    return q_lens, [length + draw_size(rng, least_keys, 16384) for length in q_lens]


def _draw_dense(rng: random.Random) -> Row:
    return by_any_name(rng, "mla", Latent(*_draw_lengths(rng, 128), rng.choice([16, 128]), fp8_kv=rng.random() < 0.3))


def _draw_sparse(rng: random.Random) -> Row:
    return by_any_name(rng, "mla top-2048", Sparse(*_draw_lengths(rng, 2048), rng.choice([16, 128])))


def indexer_of(q_lens: list[int], kv_lens: list[int]) -> Row:
    return indexer(f"indexer top-2048 b{len(q_lens)} q{sum(q_lens)} kv{sum(kv_lens)}", Indexer(q_lens, kv_lens))


DRAWS: list[Draw] = [
    _draw_dense,
    _draw_sparse,
    lambda rng: indexer_of(*_draw_lengths(rng, 2048)),
    lambda rng: concat(draw_size(rng, 1, 4096), rng.choice([16, 128])),
    lambda rng: append(draw_size(rng, 1, 8), 64 * draw_size(rng, 1, 32)),
]
