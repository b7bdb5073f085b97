"""16-bit products on prepared weights."""

import random

import torch

from fi_bench.groups.gemm_variants import mm_bf16
from fi_bench.product_calls import by, cublas, linear
from fi_bench.products import Product, draw_shape
from fi_bench.row import Row, draw_dtype, dtype_label


def plain(product: Product) -> Row:
    return product.row("gemm", dtype_label(product.dtype), by(linear, product), cublas=by(cublas, product))


def rows() -> list[Row]:
    shapes = (4096, 4096), (256, 7168), (7168, 2048)
    return [plain(Product(m, n, k)) for m in (1, 16, 128, 4096) for n, k in shapes]


def _draw(rng: random.Random) -> Row:
    product = Product(*draw_shape(rng), dtype=draw_dtype(rng))
    way = rng.choice([linear, mm_bf16]) if product.dtype is torch.bfloat16 else linear
    return plain(product).through(f"{way.__name__}()", by(way, product))


DRAWS = [_draw]
