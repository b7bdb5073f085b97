"""Recurrent layers beyond the `gdn` group: pools, draft tokens, long and many prompts, and Mamba."""

import torch

from fi_bench.delta_prefill import variant_rows
from fi_bench.delta_step import Step, step_row
from fi_bench.mamba import mamba_rows
from fi_bench.row import Row

GROUP = "gdn-variants"
STEPS = (
    *(Step(batch, 32, tokens=4, pooled=True) for batch in (1, 64)),
    *(Step(batch, 32, pooled=True) for batch in (1, 16)),
    Step(128, 32, state_dtype=torch.bfloat16, pooled=True),
    Step(128, key_first=True),
)


def rows() -> list[Row]:
    return [*(step_row(GROUP, step) for step in STEPS), *variant_rows(GROUP), *mamba_rows(GROUP)]
