"""16-bit activations by prepared MXFP4 weights."""

import random

import torch

from fi_bench.product_calls import by, humming, linear
from fi_bench.products import Product, draw_shape
from fi_bench.row import Row, draw_dtype, dtype_label


def mxfp4(m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Row:
    product = Product(m, n, k, w_format="mxfp4", dtype=dtype)
    return product.row("fp4", f"mxfp4 x {dtype_label(dtype)}", by(linear, product), humming=by(humming, product))


def rows() -> list[Row]:
    return [mxfp4(m, 14336, 4096) for m in (1, 16, 128, 4096)]


def _draw(rng: random.Random) -> Row:
    return mxfp4(*draw_shape(rng), draw_dtype(rng))


DRAWS = [_draw]
