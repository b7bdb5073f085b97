"""The Llama forward pass over a flat run of tokens. Requests, pages and masks are the business of `attend`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding

from fi_attention import apply_rope_with_cos_sin_cache_inplace
from fi_core.ops import fused_add_rmsnorm, rmsnorm
from fi_gemm import Prepared, linear, prepare

from .config import ModelConfig

# (layer index, q, k, v) -> the attention output. Each tensor is [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Linear:
    def __init__(self, weight: Tensor, bias: bool = False, activation: str | None = None) -> None:
        self.weight, self.activation = weight, activation
        self.bias = weight.new_empty(len(weight)) if bias else None
        self._operand: Tensor | Prepared = weight

    def prepare(self) -> None:
        self._operand = prepare(self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._operand, self.bias, activation=self.activation)


class Layer:
    def __init__(self, config: ModelConfig, empty: Callable[..., Tensor]) -> None:
        self.attention_norm = empty(config.hidden_size)
        self.qkv = Linear(empty(sum(config.qkv_sizes), config.hidden_size), config.qkv_bias)
        self.qk_norms = (empty(config.head_size), empty(config.head_size)) if config.qk_norm else None
        self.output = Linear(empty(config.hidden_size, config.q_heads * config.head_size), config.output_bias)
        self.mlp_norm = empty(config.hidden_size)
        self.gate_up = Linear(empty(2 * config.mlp_size, config.hidden_size), config.mlp_bias, "silu")
        self.down = Linear(empty(config.hidden_size, config.mlp_size), config.mlp_bias)
        self.projections = self.qkv, self.output, self.gate_up, self.down


class Llama:
    """A model whose weights are allocated but not yet set: see `load_weights` and `randomize_weights`."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device | str) -> None:
        empty = partial(torch.empty, dtype=dtype, device=device)
        self.config = config
        self.embedding = empty(config.vocab_size, config.hidden_size)
        self.layers = [Layer(config, empty) for _ in range(config.layers)]
        self.final_norm = empty(config.hidden_size)
        self.lm_head = Linear(self.embedding if config.tied_embeddings else torch.empty_like(self.embedding))
        self.dtype, self.device = dtype, self.embedding.device
        self.cos_sin = _rope_table(config, self.device)

    def prepare(self) -> None:
        """Take the weights as final, which lets a product start to load them early. A runner calls this."""
        for layer in self.layers:
            for projection in layer.projections:
                projection.prepare()
        self.lm_head.prepare()

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        eps, head_size = self.config.norm_eps, self.config.head_size
        residual = embedding(tokens, self.embedding)
        x = rmsnorm(residual, self.layers[0].attention_norm, eps)
        for index, layer in enumerate(self.layers):
            if index > 0:
                fused_add_rmsnorm(x, residual, layer.attention_norm, eps)
            q, k, v = layer.qkv(x).split_with_sizes(self.config.qkv_sizes, dim=1)
            if layer.qk_norms:
                for part, weight in zip((q, k), layer.qk_norms, strict=True):
                    heads = part.view(len(tokens), -1, head_size)
                    rmsnorm(heads, weight, eps, out=heads)
            apply_rope_with_cos_sin_cache_inplace(positions, q, k, head_size, self.cos_sin)
            q, k, v = (part.view(len(tokens), -1, head_size) for part in (q, k, v))
            x = layer.output(attend(index, q, k, v).flatten(1))
            fused_add_rmsnorm(x, residual, layer.mlp_norm, eps)
            x = layer.down(layer.gate_up(x))
        fused_add_rmsnorm(x, residual, self.final_norm, eps)
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(hidden_states)


def _rope_table(config: ModelConfig, device: torch.device) -> Tensor:
    """Return fp32 `[positions, head size]`: each position's cosines, then its sines."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
    frequencies = 1 / config.rope_theta**exponents
    if scaling := config.rope_scaling:
        turns = frequencies * scaling.original_positions / math.tau
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    positions = torch.arange(config.max_positions, dtype=torch.float32, device=device)
    angles = torch.outer(positions, frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1)
