"""FP8 activations with 1x128 scales, by prepared FP8 weights with 128x128 scales."""

import random

from fi_bench.product_calls import by, deepgemm, linear
from fi_bench.products import Product, draw_shape
from fi_bench.row import Row

DEEPSEEK_EXPERT = (7168, 2048), (4096, 7168)


def block_scaled(m: int, n: int, k: int) -> Row:
    product = Product(m, n, k, "fp8_1x128", "fp8_128x128")
    return product.row("fp8", "fp8 block", by(linear, product), deepgemm=by(deepgemm, product))


def rows() -> list[Row]:
    return [block_scaled(m, n, k) for m in (1, 128, 4096) for n, k in DEEPSEEK_EXPERT]


def _draw(rng: random.Random) -> Row:
    return block_scaled(*draw_shape(rng, k_step=128))


DRAWS = [_draw]
