"""Block-diffusion prefill in chunks, in large batches and at many lengths; and what its mask costs over the causal."""

from dataclasses import replace
from functools import partial

import torch

from fi_bench.attention import Attention
from fi_bench.attention_calls import workspace
from fi_bench.block_calls import block_by_block, expect_by_steps, flex, flex_in_chunks, in_chunks
from fi_bench.groups.dllm import beside_causal, block_row, custom_mask, ours, prompts
from fi_bench.measure import OURS
from fi_bench.row import Inputs, Row, Setup, using


def chunked(name: str, problem: Attention, chunk: int) -> Row:
    peers: dict[str, Setup] = {
        "fi-custom-mask": in_chunks(problem, chunk, custom_mask),
        "fi-cascade": using("flashinfer", block_by_block, problem=problem),
        "flex": partial(flex_in_chunks, problem=problem, chunk=chunk),
    }
    return replace(block_row(name, problem, peers), ours=in_chunks(problem, chunk, ours))


def whole(name: str, problem: Attention) -> Row:
    """The cascade's memory is left out: here it holds a plan for every block, where an engine would hold one."""

    def make_inputs(device: torch.device) -> Inputs:
        workspace(device)  # made now, or it would count as the memory of its first user
        return problem.make_inputs(device)

    peers: dict[str, Setup] = {"fi-custom-mask": custom_mask(problem), "flex": partial(flex, problem=problem)}
    return replace(
        block_row(name, problem, peers | {"fi-cascade": using("flashinfer", block_by_block, problem=problem)}),
        make_inputs=make_inputs,
        expect_of_peer={"fi-cascade": partial(expect_by_steps, problem)},
        memory_of=(OURS, *peers),
    )


def over_causal(name: str, problem: Attention) -> Row:
    return beside_causal(block_row(name, problem, {}), problem, "causal", "fi_attention")


def rows() -> list[Row]:
    paged = Attention([512] * 4, [4096] * 4, heads=16, kv_heads=4, page_size=16, mask="blocks")
    shapes = {"1x8192 h32/4": prompts(1, 8192), "64x512 h32/4": prompts(64, 512), "4x(512 on 4k) h16/4": paged}
    variants = [
        chunked("B32 8192 in chunks of 512 h32/4", prompts(1, 8192), 512),
        whole("B32 256x512 h32/4", prompts(256, 512)),
        *(whole(f"B32 1x{length} h32/4", prompts(1, length)) for length in (1024, 8192, 32768)),
        *(
            over_causal(f"B{block} beside causal {name}", replace(problem, block=block))
            for name, problem in shapes.items()
            for block in (4, 32)
        ),
    ]
    return [replace(row, group="dllm-variants") for row in variants]
