"""The Llama forward pass over a flat run of tokens. Positions, pages and masks are the business of `attend`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding

from fi_core.ops import fused_add_rmsnorm, gated_activation_fp8_blocks, rmsnorm, rmsnorm_fp8_blocks
from fi_gemm import Prepared, Quantized, linear, prepare, quantize

from .config import ModelConfig
from .parallel import Ranks, share_of

# (layer index, q, k, v) -> the attention output. Each is [tokens, heads, head size], before any Q/K norm and RoPE.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Linear:
    """A projection, whose weight may be set until `prepare`."""

    def __init__(self, weight: Tensor, bias: bool = False) -> None:
        self.weight = weight
        self.bias = weight.new_empty(len(weight)) if bias else None
        self._operand: Tensor | Prepared = weight

    def prepare(self, fp8: bool = False) -> None:
        self._operand = prepare(quantize(self.weight, "fp8_128x128") if fp8 else self.weight)
        self.weight = self.weight.to("meta")  # frees what the operand does not share

    def __call__(self, x: Tensor | Quantized, activation: str | None = None) -> Tensor:
        return linear(x, self._operand, self.bias, activation=activation, out_dtype=self.weight.dtype)


class Layer:
    def __init__(self, config: ModelConfig, empty: Callable[..., Tensor]) -> None:
        self.attention_norm = empty(config.hidden_size)
        self.qkv = Linear(empty(sum(config.qkv_sizes), config.hidden_size), config.qkv_bias)
        self.q_norm, self.k_norm = (empty(config.head_size) if config.qk_norm else None for _ in range(2))
        self.output = Linear(empty(config.hidden_size, config.q_heads * config.head_size), config.output_bias)
        self.mlp_norm = empty(config.hidden_size)
        self.gate_up = Linear(empty(2 * config.mlp_size, config.hidden_size), config.mlp_bias)
        self.down = Linear(empty(config.hidden_size, config.mlp_size), config.mlp_bias)

    def mlp(self, x: Tensor | Quantized) -> Tensor:
        if isinstance(x, Quantized):  # a product can apply the SiLU, but cannot write FP8
            return self.down(Quantized("fp8_1x128", *gated_activation_fp8_blocks(self.gate_up(x))))
        return self.down(self.gate_up(x, "silu"))


class Llama:
    """A model whose weights are allocated but not yet set: see `load_weights` and `randomize_weights`.

    With `ranks`, it is this process's share of the model, and `self.config` has the sizes of that share.
    """

    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, device: torch.device | str, ranks: Ranks | None = None
    ) -> None:
        empty = partial(torch.empty, dtype=dtype, device=device)
        self.ranks, self.whole_config = ranks, config
        self.config = config = share_of(config, ranks.size) if ranks else config
        self.embedding = empty(config.vocab_size, config.hidden_size)
        self.layers = [Layer(config, empty) for _ in range(config.layers)]
        self.final_norm = empty(config.hidden_size)
        self.lm_head = Linear(self.embedding if config.tied_embeddings else torch.empty_like(self.embedding))
        self.dtype, self.device = dtype, self.embedding.device
        self.cos_sin = _rope_table(config, self.device)
        self.is_prepared = False

    def prepare(self) -> None:
        """Take the weights as final, and quantise them if the config says so. A runner calls this."""
        if self.is_prepared:
            return
        for layer in self.layers:
            for projection in layer.qkv, layer.output, layer.gate_up, layer.down:
                projection.prepare(self.config.fp8)
        self.lm_head.prepare()
        self.is_prepared = True

    def hidden_states(self, tokens: Tensor, attend: Attend) -> Tensor:
        config = self.config
        x = residual = embedding(tokens, self.embedding)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(self.norm(x, residual if index else None, layer.attention_norm))
            heads = qkv.view(len(tokens), -1, config.head_size)
            q, k, v = heads.split_with_sizes([config.q_heads, config.kv_heads, config.kv_heads], dim=1)
            x = attend(index, q, k, v).flatten(1)
            # One more launch costs less than widening an FP8 weight to meet 16-bit rows.
            x = layer.output(quantize(x, "fp8_1x128", column_major_scales=True) if config.fp8 else x)
            x = layer.mlp(self.norm(x, residual, layer.mlp_norm))
        return self.add_and_norm(x, residual, self.final_norm)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(hidden_states)

    def norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> Tensor | Quantized:
        """Add `x` to any `residual` in place, and return the norm of the sum as a projection takes it."""
        eps = self.config.norm_eps
        if self.config.fp8:
            if self.ranks and residual is not None:
                self.ranks.sum(x)
            return Quantized("fp8_1x128", *rmsnorm_fp8_blocks(x, weight, eps, residual=residual))
        return rmsnorm(x, weight, eps) if residual is None else self.add_and_norm(x, residual, weight)

    def add_and_norm(self, x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        """`x` comes from an output or down projection, so each rank has only a term of it."""
        (self.ranks.sum_and_norm if self.ranks else fused_add_rmsnorm)(x, residual, weight, self.config.norm_eps)
        return x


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
