"""One forward pass of a seeded transformers model, patched and with its default `sdpa` attention."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fi_bench.row import Call, Check, Row
from fi_core.testing import assert_matches
from fi_core.transformers import patch

# Four layers of Llama 3 8B, and a vocabulary small enough that they take most of the time.
LLAMA = dict(
    vocab_size=4096, hidden_size=4096, intermediate_size=14336, num_hidden_layers=4, num_attention_heads=32,
    num_key_value_heads=8, head_dim=128, max_position_embeddings=16384,
)  # fmt: skip


class Step(NamedTuple):
    batch: int
    past: int
    tokens: int
    is_padded: bool = False  # on the left, by up to half
    is_static: bool = False  # a static cache, timed in a CUDA graph; otherwise eager calls are timed to their end


def _seeded(settings: Mapping[str, Any], device: torch.device) -> Any:
    import transformers

    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**settings), dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    return model.requires_grad_(False).eval()


def _setup(
    settings: Mapping[str, Any],
    step: Step,
    parts: Sequence[str] | None,
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
) -> Call:
    import transformers

    model, length = _seeded(settings, device), step.past + step.tokens
    for weight in model.parameters():  # not `to`, which would also round the rotary frequencies
        weight.data = weight.data.to(dtype)
    patch(model, parts)
    cache = transformers.StaticCache(model.config, 2 * length) if step.is_static else transformers.DynamicCache()
    shape = 2, step.batch, settings["num_key_value_heads"], step.past, settings["head_dim"]
    for index in range(settings["num_hidden_layers"] if step.past else 0):
        cache.update(*torch.randn(shape, dtype=torch.bfloat16, device=device).to(dtype), index)
    pasts = [(layer, layer.keys, layer.values) for layer in cache.layers]
    padding = torch.arange(step.batch, device=device)[:, None] * length // (2 * step.batch)
    mask = torch.arange(length, device=device) >= padding if step.is_padded else None
    options = {"past_key_values": cache} if step.past else {}

    def call(tokens: torch.Tensor) -> torch.Tensor:
        for layer, keys, values in pasts:  # undo the last call
            if step.is_static:
                layer.cumulative_length.fill_(step.past)
            else:
                layer.keys, layer.values = keys, values
        logits: torch.Tensor = model(tokens, attention_mask=mask, use_cache=True, logits_to_keep=1, **options).logits
        # A sampler would wait for them too.
        return logits if step.is_static or logits.is_meta else logits.cpu()

    return call


def _weight_bytes(settings: Mapping[str, Any]) -> int:
    heads = settings["num_attention_heads"] + settings["num_key_value_heads"]
    layer = 2 * heads * settings["head_dim"] + 3 * settings["intermediate_size"]
    return int(2 * settings["hidden_size"] * (settings["num_hidden_layers"] * layer + settings["vocab_size"]))


def row_of(name: str, settings: Mapping[str, Any], step: Step) -> Row:
    setup = partial(_setup, settings, step)

    def expect(tokens: torch.Tensor) -> Check:
        exact, usual = (setup((), tokens.device, dtype)(tokens) for dtype in (torch.float32, torch.bfloat16))
        return lambda logits: assert_matches(logits.flatten(), exact.flatten(), usual.flatten())

    size = f"decode {step.batch}x{step.past}" if step.past else f"prefill {step.batch}x{step.tokens}"
    return Row(
        group="transformers-models",
        name=f"{name} {size}{' padded' * step.is_padded}, {'static in a graph' if step.is_static else 'eager'}",
        make_inputs=lambda device: (torch.randint(settings["vocab_size"], (step.batch, step.tokens), device=device),),
        expect=expect,
        ours=partial(setup, None),
        peers={"sdpa": partial(setup, ()), "(attention only)": partial(setup, ["attention"])},
        nbytes=_weight_bytes(settings) if step.is_static else 0,
        picks_weights=step.is_static,
        host_time=not step.is_static,
        host_batch=10,
    )


def rows() -> list[Row]:
    steps = [
        Step(1, 0, 4096),
        Step(4, 0, 1024, is_padded=True),
        Step(1, 4096, 1),
        Step(16, 2048, 1, is_padded=True),
        Step(1, 4096, 1, is_static=True),
        Step(16, 2048, 1, is_padded=True, is_static=True),
    ]
    return [row_of("llama3-8b 4 layers", LLAMA, step) for step in steps]
