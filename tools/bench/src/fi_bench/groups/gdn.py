"""The gated delta rule: a step and a prefill."""

import random
from typing import Any

import torch
from torch import Tensor

from fi_bench.delta_prefill import board_rows, prefill_row
from fi_bench.delta_step import Step, our_api, step_row
from fi_bench.row import Call, Row, draw_size, using

MODELS = ((16, 16), (32, 16), (48, 16), (64, 16))  # value heads and key heads


def rows() -> list[Row]:
    return [*(step_row("gdn", Step(batch)) for batch in (1, 128)), *board_rows("gdn")]


def _draw_step(rng: random.Random) -> Row:
    (heads, key_heads), gpus = rng.choice(MODELS), rng.choice([1, 2, 4])
    tokens = rng.choice([1, 1, rng.randint(2, 4)])
    dtype = rng.choice([torch.float32, torch.bfloat16])
    step = Step(draw_size(rng, 1, 256 // tokens), heads // gpus, key_heads // gpus, tokens, dtype, pooled=True)
    row = step_row("gdn", step)
    ours = using("fi_attention", our_api, step=step)
    return rng.choice([row.through("FlashInfer's name", row.ours), row.through("gated_delta_step()", ours)])


def _draw_prefill(rng: random.Random) -> Row:
    sequences = draw_size(rng, 1, 32)
    length = draw_size(rng, 32, 16384 // sequences)

    def in_place(library: Any, device: torch.device) -> Call:
        prefill, bounds = library.gated_delta_prefill, torch.arange(sequences + 1, device=device) * length

        def call(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            *tokens, state = inputs
            return prefill(*tokens, bounds, state, normalize=False), state

        return call

    row, ours = prefill_row("gdn", sequences, length, rng.choice([8, 16, 32])), using("fi_attention", in_place)
    return rng.choice([row.through("FlashInfer's name", row.ours), row.through("gated_delta_prefill()", ours)])


DRAWS = [_draw_step, _draw_prefill]
