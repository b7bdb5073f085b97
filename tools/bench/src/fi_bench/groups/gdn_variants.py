"""Recurrent layers beyond the `gdn` group: pools, draft tokens, long and many prompts, and Mamba."""

import random

import torch

from fi_bench.delta_prefill import variant_rows
from fi_bench.delta_step import Step, step_row
from fi_bench.mamba import mamba_row, mamba_rows
from fi_bench.row import Row, draw_size

GROUP = "gdn-variants"
STEPS = (
    *(Step(batch, 32, tokens=4, pooled=True) for batch in (1, 64)),
    *(Step(batch, 32, pooled=True) for batch in (1, 16)),
    Step(128, 32, state_dtype=torch.bfloat16, pooled=True),
    Step(128, key_first=True),
)


def rows() -> list[Row]:
    return [*(step_row(GROUP, step) for step in STEPS), *variant_rows(GROUP), *mamba_rows(GROUP)]


def _draw(rng: random.Random) -> Row:
    return mamba_row(GROUP, draw_size(rng, 1, 256), rng.choice([torch.bfloat16, torch.float32]))


DRAWS = [_draw]
