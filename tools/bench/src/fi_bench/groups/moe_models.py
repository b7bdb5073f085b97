"""Real models' expert layers in their own formats, through our API and through the trtllm names."""

import itertools
import random
from dataclasses import replace
from functools import partial

from fi_bench.groups.moe import plain
from fi_bench.layer_calls import our_api, trtllm
from fi_bench.layers import Model, layer
from fi_bench.row import Row, draw_size

MODELS = (
    Model("deepseek-v3 fp8", 256, 8, 7168, 2048, held=32, format="fp8_128x128", groups=8),
    Model("gpt-oss-120b mxfp4", 128, 4, 2880, 2880, held=128, format="mxfp4", is_biased=True),
    Model("llada2-mini bf16", 256, 8, 2048, 512, held=256, groups=8),
)


def of_model(model: Model, is_trtllm: bool, tokens: int, is_skewed: bool) -> Row:
    name = f"{model.name}{' trtllm' * is_trtllm} t{tokens} {'skewed' if is_skewed else 'even'}"
    return layer("moe-models", name, model, tokens, is_skewed, (trtllm if is_trtllm else our_api)(model))


def rows() -> list[Row]:
    both = False, True
    timed = itertools.starmap(of_model, itertools.product(MODELS, both, (1, 32, 256, 4096), both))
    hosts = (of_model(MODELS[-1], is_trtllm, 1, False) for is_trtllm in both)
    return [
        *timed,
        *(replace(row, name=f"{row.name}, host time", host_time=True, nbytes=0, flops=0) for row in hosts),
        replace(plain(4096), group="moe-models"),
    ]


def _draw(is_trtllm: bool, rng: random.Random) -> Row:
    return of_model(rng.choice(MODELS), is_trtllm, draw_size(rng, 1, 8192), rng.random() < 0.5)


DRAWS = [partial(_draw, False), partial(_draw, True)]
