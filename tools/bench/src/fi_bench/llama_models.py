"""fi_generate's forward pass on three sets of operators, over one copy of the weights: ours, a peer's and PyTorch's."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from fi_gemm import Quantized
from fi_generate import Linear, Llama, ModelConfig, randomize_weights

_in_use: WeakValueDictionary[tuple[ModelConfig, torch.device], Llama] = WeakValueDictionary()


def seeded(config: ModelConfig, device: torch.device) -> Llama:
    """The bf16 weights, which last while a contender holds them. They are never prepared, so that all can read them."""
    if device.type == "meta":
        return Llama(replace(config, layers=1), torch.bfloat16, device)  # further layers launch the same kernels
    if (model := _in_use.get((config, device))) is None:
        model = _in_use[config, device] = Llama(config, torch.bfloat16, device)
        randomize_weights(model)
    return model


class SharedLlama(Llama):
    """`source` with projections of its own, which `project` makes from the source's."""

    def __init__(self, source: Llama, project: Callable[[Linear], Linear] = copy) -> None:
        vars(self).update(vars(source))
        self._source = source
        self.layers, self.lm_head = [copy(layer) for layer in source.layers], project(source.lm_head)
        for layer in self.layers:
            projections = layer.qkv, layer.output, layer.gate_up, layer.down
            layer.qkv, layer.output, layer.gate_up, layer.down = map(project, projections)


class _TorchLinear(Linear):
    def __init__(self, source: Linear, library: Any) -> None:
        self.weight, self._library = source.weight, library

    def __call__(self, x: Tensor | Quantized, activation: str | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        out = functional.linear(x, self.weight if x.dtype is self.weight.dtype else self.weight.to(x.dtype))
        return self._library.silu_and_mul(out) if activation else out


class LibraryLlama(SharedLlama):
    """Multiplies with torch, which is cuBLAS on a GPU, and takes its norms and activation from `library`."""

    def __init__(self, source: Llama, library: Any) -> None:
        config = source.config
        if config.fp8 or config.qk_norm or config.qkv_bias or config.output_bias or config.mlp_bias:
            raise ValueError(f"source needs a config with no FP8, Q/K norm or bias, got {config}")
        super().__init__(source, lambda linear: _TorchLinear(linear, library))
        self.library, self.is_prepared = library, True

    def norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> Tensor:
        if residual is not None:
            return self.add_and_norm(x, residual, weight)
        normed: Tensor = self.library.rmsnorm(x, weight, self.config.norm_eps)
        return normed

    def add_and_norm(self, x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        self.library.fused_add_rmsnorm(x, residual, weight, self.config.norm_eps)
        return x


class _Plain:
    """The `library` of the reference."""

    def rmsnorm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight.to(x.dtype), eps)

    def fused_add_rmsnorm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
        x.copy_(self.rmsnorm(residual.add_(x), weight, eps))

    def silu_and_mul(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up


def plain_logits(source: Llama, prompts: Sequence[tuple[list[int], list[int]]], dtype: torch.dtype) -> Tensor:
    """For each prompt and some positions in it, the logits there, by PyTorch alone in `dtype` and with no cache."""
    model, group = LibraryLlama(source, _Plain()), source.config.q_heads // source.config.kv_heads
    model.embedding = source.embedding.to(dtype)

    def rotated(x: Tensor) -> Tensor:
        (cos, sin), (low, high) = model.cos_sin[: len(x), None].chunk(2, -1), x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(dtype)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # With grouped heads, torch's fp32 attention would hold every score at once.
        heads = rotated(q), rotated(k).repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        q, k, v = (x.transpose(0, 1)[None] for x in heads)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)[0].transpose(0, 1)

    hidden = [model.hidden_states(torch.tensor(tokens, device=model.device), attend)[at] for tokens, at in prompts]
    return model.logits(torch.cat(hidden))
