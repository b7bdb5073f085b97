"""Routing and 16-bit experts, beside PyTorch's grouped product."""

import random
from dataclasses import replace

import torch

from fi_bench.layer_calls import grouped_mm, our_api
from fi_bench.layers import Model, layer
from fi_bench.row import Inputs, Row, draw_dtype, draw_size, dtype_label
from fi_core.ops import silu_and_mul

# Experts, top k, hidden size and intermediate size of Qwen3-30B-A3B, Granite 3.1 1B, OLMoE, Qwen1.5-MoE, Qwen3-Next,
# and of Qwen3-235B-A22B and Mixtral 8x7B on one of four GPUs.
SHAPES = (
    *((128, 8, 2048, 768), (32, 8, 1024, 512), (64, 8, 2048, 1024), (60, 4, 2048, 1408), (512, 10, 2048, 512)),
    *((128, 8, 4096, 384), (8, 2, 4096, 3584)),
)


def model_of(shape: tuple[int, int, int, int], dtype: torch.dtype = torch.bfloat16) -> Model:
    experts, top_k, hidden, inner = shape
    return Model(f"moe {dtype_label(dtype)} e{experts} top{top_k} h{hidden} i{inner}", *shape, experts, dtype=dtype)


def plain(tokens: int, shape: tuple[int, int, int, int] = SHAPES[0], dtype: torch.dtype = torch.bfloat16) -> Row:
    """Every set draws its own logits, so the floor counts the experts that they are expected to hit."""
    model, (experts, top_k, hidden, inner) = model_of(shape, dtype), shape

    def make_inputs(device: torch.device) -> Inputs:
        return torch.randn(tokens, hidden, dtype=dtype, device=device), torch.randn(tokens, experts, device=device)

    def activation(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return silu_and_mul(x.new_empty(tokens * top_k, 2 * inner))

    peers = {"torch-grouped-mm": grouped_mm(model)} if dtype is torch.bfloat16 else {}
    row = layer("moe", f"{model.name} t{tokens}", model, tokens, False, our_api(model), **peers)
    hit = int(experts * (1 - (1 - top_k / experts) ** tokens))
    return replace(row, make_inputs=make_inputs, nbytes=hit * 6 * hidden * inner, other_kernels=activation)


def rows() -> list[Row]:
    return [plain(tokens) for tokens in (1, 16, 256, 8192)]


def _draw(rng: random.Random) -> Row:
    return plain(draw_size(rng, 1, 8192), rng.choice(SHAPES), draw_dtype(rng))


DRAWS = [_draw]
