"""How each library is asked for block-diffusion attention. A call may return its output as a list of pieces."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from fi_bench.attention import Attention, indptr, int32
from fi_bench.attention_calls import workspace
from fi_bench.row import Call, Check, Setup

CPU = torch.device("cpu")
_FLEX_REQUESTS = 64  # fills the card, and lets larger batches reuse the compiled kernel
_PLAN_BYTES = 64 << 10


def block_wrapper(library: Any, device: torch.device, problem: Attention) -> Call:
    # With qo_indptr on the host, a step of few queries can be one launch.
    q_indptr = indptr(problem.q_lens, CPU if max(problem.q_lens) <= 16 else device)
    sizes = problem.heads, problem.kv_heads, problem.qk_dim
    arguments = torch.empty(0, device=device), "NHD", problem.block
    if problem.page_size:
        wrapper = library.BatchBlockExtendPagedOffsetWrapper(*arguments)
        wrapper.plan(q_indptr, *problem.page_tables(device), *sizes, problem.page_size, problem.dtype)
        return lambda q, k, v: wrapper.run(q, (k, v))
    wrapper = library.BatchBlockExtendRaggedOffsetWrapper(*arguments)
    wrapper.plan(q_indptr, indptr(problem.kv_lens, device), *sizes, problem.dtype)
    return lambda q, k, v: wrapper.run(q, k, v)


def flex(device: torch.device, problem: Attention) -> Call:
    """Needs equal prompts over ragged KV."""
    block, length = problem.block, problem.q_lens[0]
    mask = create_block_mask(
        lambda _, __, query, key: query // block >= key // block, None, None, length, length, device
    )

    def call(*qkv: Tensor) -> list[Tensor]:
        batches = (torch.split(torch.unflatten(x, 0, (-1, length)), _FLEX_REQUESTS) for x in qkv)
        return [_flex(mask, *batch) for batch in zip(*batches, strict=True)]

    return call


def flex_in_chunks(device: torch.device, problem: Attention, chunk: int) -> Call:
    """One compiled kernel serves all chunks: each is given every key, and its mask skips the later ones."""
    block, length = problem.block, problem.q_lens[0]

    def mask_from(start: Tensor) -> BlockMask:
        return create_block_mask(
            lambda _, __, query, key: (start + query) // block >= key // block, None, None, chunk, length, device
        )

    masks = [mask_from(torch.tensor(start, dtype=torch.int32, device=device)) for start in range(0, length, chunk)]
    return lambda q, k, v: [
        _flex(mask, queries, k[None], v[None]) for mask, queries in zip(masks, q[None].split(chunk, 1), strict=True)
    ]


def _flex(mask: BlockMask, *qkv: Tensor) -> Any:
    return _compiled_flex()(*(x.transpose(1, 2) for x in qkv), block_mask=mask, enable_gqa=True).transpose(1, 2)


@cache
def _compiled_flex() -> Call:
    # Without fullgraph, a shape past torch's limit of recompilations would be timed eagerly.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def block_by_block(library: Any, device: torch.device, problem: Attention) -> Call:
    """For each block, attention over itself, over its prefix, and a merge. Needs equal prompts of whole blocks.

    An engine holds each step's tokens together, so rows are taken in the order (step, request, token).
    """
    requests, block, steps = len(problem.q_lens), problem.block, problem.q_lens[0] // problem.block
    rows, sizes = indptr([block] * requests, CPU), (problem.heads, problem.kv_heads, problem.qk_dim)
    current = library.BatchPrefillWithRaggedKVCacheWrapper(workspace(device), backend="fa2")
    current.plan(rows, rows, *sizes, q_data_type=problem.dtype)
    pages = torch.arange(steps * requests, dtype=torch.int32, device=device).view(steps, requests).T
    prefixes = []
    for step in range(1, steps):
        # One graph holds every step, so each needs a wrapper. Their plans would otherwise take 8 MiB each.
        prefix = library.BatchPrefillWithPagedKVCacheWrapper(workspace(device), backend="fa2")
        prefix.reset_workspace_buffer(workspace(device), torch.empty(_PLAN_BYTES, dtype=torch.uint8, device=device))
        tables = indptr([step] * requests, CPU), pages[:, :step].flatten(), int32([block] * requests, CPU)
        prefix.plan(rows, *tables, *sizes, block, q_data_type=problem.dtype)
        prefixes.append(prefix)

    def call(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        paged, outputs = tuple(torch.unflatten(x, 0, (-1, block)) for x in (k, v)), []
        for prefix, *step in zip([None, *prefixes], *(x.chunk(steps) for x in (q, k, v)), strict=True):
            out, lse = current.run(*step, return_lse=True)
            if prefix is not None:
                library.merge_state_in_place(out, lse, *prefix.run(step[0], paged, return_lse=True))
            outputs.append(out)
        return outputs

    return call


def in_chunks(problem: Attention, chunk: int, setup_of: Callable[[Attention], Setup]) -> Setup:
    """One prompt over ragged KV, with a call for each chunk of queries."""

    def setup(device: torch.device) -> Call:
        ends = range(chunk, problem.q_lens[0] + 1, chunk)
        calls = {end: setup_of(replace(problem, q_lens=[chunk], kv_lens=[end]))(device) for end in ends}
        return lambda q, k, v: [call(q[end - chunk : end], k[:end], v[:end]) for end, call in calls.items()]

    return setup


def expect_pieces(problem: Attention, q: Tensor, k: Tensor, v: Tensor) -> Check:
    check = problem.expect(q, k, v)
    return lambda output: check(_joined(output))


def expect_by_steps(problem: Attention, q: Tensor, k: Tensor, v: Tensor) -> Check:
    """For the order of rows of `block_by_block`."""

    def by_request(x: Tensor) -> Tensor:
        return torch.unflatten(x, 0, (-1, len(problem.q_lens), problem.block)).transpose(0, 1).flatten(0, 2)

    check = problem.expect(by_request(q), by_request(k), by_request(v))
    return lambda output: check(by_request(_joined(output)))


def _joined(output: Tensor | list[Any]) -> Tensor:
    return output.flatten(0, -3) if isinstance(output, Tensor) else torch.cat([_joined(piece) for piece in output])
