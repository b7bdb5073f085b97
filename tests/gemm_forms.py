"""The forms of product that the tests share.

Each compiles a kernel for each way to tile it. So forms are few, and most meet one tiling.
"""

import torch

from gemm_cases import BF16, E5M2, FP16, FP32, Form, Side

PLAIN = Form()
MXFP4 = Form(w=Side("mxfp4"), is_prepared=True)
FP8_BLOCKS = Form(Side("fp8_1x128"), Side("fp8_128x128"))
RAGGED = PLAIN._replace(grouping="indptr", has_ids=True)
MASKED = FP8_BLOCKS._replace(grouping="counts")
WIDENED = Form(Side("mxfp8", "128x4_groups"), Side("mxfp4", "128x4"), grouping="indptr")

TINY, SMALL, MIDDLING, TALL, TALLER, LARGE = (1, 7), (9, 16), (17, 32), (33, 64), (100, 128), (129, 300)
PREPARED, IDS, LONG = dict(is_prepared=True), dict(has_ids=True), dict(index=torch.int64)
BATCHED, COUNTS, INDPTR = (dict(grouping=name) for name in ("batched", "counts", "indptr"))
# Each kind of weight meets each grouping, an activation, a bias, fp16, and tiles from the smallest to the largest.
OPTIONS = [
    (Form(bias=BF16, activation="silu", **PREPARED), TINY),
    (Form(bias=FP32, activation="gelu", dtype=FP16), LARGE),
    (Form(bias=FP16, out=FP32, **BATCHED), MIDDLING),
    (Form(bias=BF16, out=FP16, **INDPTR, **LONG), LARGE),
    (Form(activation="gelu_tanh", dtype=FP16, **COUNTS, **IDS), TALLER),
    (Form(w=Side("fp8", factor="rows", fp8=E5M2), dtype=FP16, bias=FP16, **PREPARED), SMALL),
    (Form(w=Side("fp8", factor="groups"), activation="silu", **INDPTR, **IDS), LARGE),
    (Form(w=Side("fp8_128x128"), activation="gelu", bias=BF16, **INDPTR, **PREPARED), TINY),
    (Form(w=Side("fp8_1x128", factor="one"), dtype=FP16, **BATCHED, **PREPARED), LARGE),
    (Form(Side("fp8", factor="one"), Side("fp8", factor="one", is_shuffled=True, is_blocked=True)), TINY),
    (Form(Side("fp8"), Side("fp8", factor="rows", is_shuffled=True, is_blocked=True), bias=FP32, **BATCHED), LARGE),
    (Form(Side("fp8", factor="groups", fp8=E5M2), Side("fp8", factor="groups"), out=FP16, **BATCHED), LARGE),
    (Form(Side("fp8"), Side("fp8", fp8=E5M2), activation="gelu_tanh", out=FP32, **PREPARED), MIDDLING),
    (Form(Side("fp8_1x128"), Side("fp8_128x128"), activation="silu", bias=BF16, **INDPTR, **IDS, **PREPARED), LARGE),
    (Form(Side("fp8_128x128", factor="one"), Side("fp8_128x128"), activation="gelu", out=FP16, **INDPTR), SMALL),
    (Form(Side("fp8_1x128", fp8=E5M2), Side("fp8_1x128", factor="rows"), bias=FP32, **COUNTS, **LONG), TALLER),
    (Form(Side("fp8_128x128"), Side("fp8_128x128"), **COUNTS), LARGE),
    (Form(w=Side("mxfp8", "8x4", fp8=E5M2), activation="silu", **INDPTR, **PREPARED), SMALL),
    (Form(w=Side("mxfp8"), dtype=FP16, bias=FP32), TINY),
    (Form(Side("mxfp8", "128x4", is_folded=True), Side("mxfp8", "128x4", is_folded=True), **BATCHED), (16, 17, 129)),
    (Form(Side("mxfp8", "8x4", fp8=E5M2), Side("mxfp8", "128x4", is_shuffled=True), out=FP16), TALLER),
    (Form(w=Side("mxfp4", "128x4", "groups"), activation="silu", bias=BF16, **INDPTR, **IDS, **PREPARED), TINY),
    (Form(w=Side("mxfp4", "8x4", is_folded=True), activation="gelu_tanh", **COUNTS, **PREPARED), LARGE),
    (Form(w=Side("mxfp4", factor="rows"), dtype=FP16, out=FP32, **PREPARED), MIDDLING),
    (Form(Side("mxfp4", "128x4"), Side("mxfp4", "128x4", "one", is_shuffled=True), bias=FP16), SMALL),
    (Form(Side("mxfp8", "128x4_groups"), Side("mxfp4", "128x4"), **INDPTR, **LONG), LARGE),
    (Form(w=Side("nvfp4", factor="one"), dtype=FP16, activation="gelu", bias=FP16, **PREPARED), TINY),
    (Form(w=Side("nvfp4", "128x4", "rows"), bias=FP32, **BATCHED, **IDS, **PREPARED), LARGE),
    (Form(Side("nvfp4", "128x4", "groups"), Side("nvfp4", "128x4", "groups"), **COUNTS), TALLER),
    (Form(Side("nvfp4", "128x4_groups", "one"), Side("nvfp4", "128x4", "groups"), out=FP16, **INDPTR), MIDDLING),
    (Form(w=Side("nvfp4", "8x4", is_folded=True), dtype=FP16, activation="silu", **BATCHED), SMALL),
]
