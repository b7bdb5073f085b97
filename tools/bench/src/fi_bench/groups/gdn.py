"""The gated delta rule: a step and a prefill."""

import random

import torch

from fi_bench.delta_prefill import board_rows
from fi_bench.delta_step import Step, step_row
from fi_bench.row import Row, draw_size

MODELS = ((16, 16), (32, 16), (48, 16), (64, 16))  # value heads and key heads


def rows() -> list[Row]:
    return [*(step_row("gdn", Step(batch)) for batch in (1, 128)), *board_rows("gdn")]


def draw(rng: random.Random) -> Row:
    (heads, key_heads), gpus = rng.choice(MODELS), rng.choice([1, 2, 4])
    dtype = rng.choice([torch.float32, torch.bfloat16])
    step = Step(draw_size(rng, 1, 256), heads // gpus, key_heads // gpus, state_dtype=dtype, pooled=True)
    return step_row("gdn", step)
