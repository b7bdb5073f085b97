"""Seeded random calls of `attention`. `-k property` selects them, and they are short enough for compute-sanitizer."""

import math
import random

import torch

from attention_cases import (
    DECODE,
    LAYOUTS,
    PREFILL,
    RAGGED,
    SMALL_PAGES,
    TABLE_DECODE,
    TABLE_PREFILL,
    VARIANTS,
    Case,
    offsets,
    on_any_device,
    random_lengths,
)
from fi_core.testing import assert_matches

each_config = on_any_device([DECODE, TABLE_DECODE, PREFILL, TABLE_PREFILL, RAGGED, SMALL_PAGES, *VARIANTS])


def random_cases(config, device, seed):
    """The config fixes the page size and the group, so that no draw compiles a kernel."""
    draw, is_gpu = random.Random(f"{seed} {config._replace(idle=0)}"), device.type == "cuda"
    for _ in range(4 if is_gpu else 1):
        count = draw.randint(1, 6 if is_gpu else 3)
        q_lens = [length % (300 if is_gpu else 24) for length in random_lengths(draw, count, 300)]
        yield draw, Case.fitted(
            config, q_lens, random_lengths(draw, count, 3000 if is_gpu else 200), device,
            kv_heads=draw.randint(1, 3 if is_gpu else 2), padding=draw.choice([0, 0, 5]), layout=draw.choice(LAYOUTS),
            window=draw.choice([None, *random_lengths(draw, 1, 1000)]), block=int(300 ** draw.random()),
            soft_cap=50 ** draw.random(),
        )  # fmt: skip


@each_config
def test_property_any_call_matches_pytorch(config, any_device):
    for draw, case in random_cases(config, any_device, seed=0):
        case.check(causal=draw.random() < 0.5, scale=draw.uniform(0.01, 0.2), out_scale=draw.uniform(-2, 2))


def nan_but_for(tensor, rows):
    result = torch.full_like(tensor, math.nan)
    result[rows] = tensor[rows]
    return result


@each_config
def test_property_a_request_is_safe_from_nan_in_all_others(config, any_device):
    for draw, case in random_cases(config, any_device, seed=1):
        request, expected = draw.randrange(len(case.kv_lens) - config.idle), case.expected()
        rows, keys = case.rows_of(request), slice(*offsets(case.kv_lens)[request : request + 2])
        case.q.copy_(nan_but_for(case.q, rows))
        case.store(nan_but_for(case.keys, keys), nan_but_for(case.values, keys))
        assert_matches(case.run()[0][rows], expected.out[rows], expected.usual_out[rows])
