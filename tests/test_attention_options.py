"""The options of `attention`, alone and together, on cases small enough for Triton's interpreter."""

import pytest

from attention_cases import LAYOUTS, VARIANTS, Case


@pytest.mark.parametrize("config", VARIANTS, ids=str)
def test_variants(config, any_device):
    first = VARIANTS.index(config)
    config = config.without_bf16() if any_device.type == "cpu" else config
    for turn, window in enumerate([None, 20], first):
        q_lens = [140 // config.group, 0, 1, 3] if config.q_indptr else config.queries
        options = {"kv_heads": 1 + turn % 2, "padding": int(config.q_indptr), "layout": LAYOUTS[turn % 3]}
        Case(config, q_lens, [150, 7, 0, 2], any_device, window=window, **options).check(causal=turn % 3 == 0)
