"""Draws of the operators around the large ones: merges, bit packing, index helpers, repacking and routing."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fi_bench.attention import MODEL_HEADS
from fi_bench.groups.moe_models import MODELS
from fi_bench.groups.norm import HIDDEN_SIZES
from fi_bench.groups.rope import PAGE_SIZE, Step
from fi_bench.layer_calls import router
from fi_bench.layers import SCALE, Model
from fi_bench.products import bytes_each, random_operand
from fi_bench.row import Call, Check, Draw, Inputs, Row, draw_size, random_inputs, using
from fi_core.testing import assert_matches, widened_copy

GROUP = "small-ops"
BF16, CPU = torch.bfloat16, torch.device("cpu")
MOST_TOKENS = 8192
CHECKED_TOKENS = 32


def rows() -> list[Row]:
    return []


def _row(
    name: str, module: str, call: Call, make: Callable[[torch.device], Inputs], nbytes: float, has_peer: bool = False
) -> Row:
    """`call(library, *inputs)` returns a tuple of tensors, which is held to the CPU backend's in fp32."""

    def setup(library: Any, device: torch.device) -> Call:
        return partial(call, library)

    def expect(*inputs: Tensor) -> Check:
        exact = using(module, setup)(CPU)(*(widened_copy(x, CPU) for x in inputs))

        def check(outputs: Inputs) -> None:
            for output, wanted in zip(outputs, exact, strict=True):
                assert_matches(output, wanted)

        return check

    peers = {"fi": using("flashinfer", setup)} if has_peer else {}
    ours = using(module, setup)
    return Row(group=GROUP, name=name, make_inputs=make, expect=expect, ours=ours, peers=peers, nbytes=nbytes)


def merge(name: str, tokens: int, heads: int = 32, size: int = 128, states: int = 2) -> Row:
    """Only `merge_states` takes other than two states."""
    shapes = [(tokens, states, heads)] if name == "merge_states" else [(tokens, heads)] * 2

    def make(device: torch.device) -> Inputs:
        normal = partial(torch.randn, device=device)
        return tuple(x for shape in shapes for x in (normal(*shape, size, dtype=BF16), 8 + normal(shape)))

    def call(library: Any, *inputs: Tensor) -> Any:
        return getattr(library, name)(*inputs) or inputs[:2]

    nbytes = (states + 1) * tokens * heads * (2 * size + 4)
    return _row(f"{name} {states} of {tokens}x{heads}x{size}", "fi_attention", call, make, nbytes, has_peer=True)


def packbits(bits: int, segments: int = 0) -> Row:
    """FlashInfer's `segment_packbits` waits for the GPU, so no graph can hold it."""

    def make(device: torch.device) -> Inputs:
        flags = torch.randint(2, (bits,), dtype=torch.bool, device=device)
        if not segments:
            return (flags,)
        indptr = (torch.arange(segments + 1, device=device) * bits // segments).int()
        return flags, indptr, flags.new_zeros(bits // 8 + segments, dtype=torch.uint8)

    def call(library: Any, flags: Tensor, *rest: Tensor) -> Any:
        return library.pack_segments(flags, rest[0], out=rest[1]) if segments else (library.packbits(flags),)

    name = f"pack_segments {bits} in {segments}" if segments else f"packbits {bits}"
    return _row(name, "fi_attention", call, make, bits * 9 / 8, has_peer=not segments)


def positions(tokens: int) -> Row:
    def make(device: torch.device) -> Inputs:
        tables = Step(tokens).tables(device)
        return tables.indptr.clone(), tables.offsets + tables.indptr.diff()

    def call(library: Any, *tables: Tensor) -> Any:
        return library.get_batch_indices_positions(*tables, tokens)

    return _row(f"get_batch_indices_positions {tokens}", "fi_attention", call, make, 8 * tokens, has_peer=True)


def slots(tokens: int) -> Row:
    def make(device: torch.device) -> Inputs:
        tables = Step(tokens).tables(device)
        return tuple(x.clone() for x in (tables.batch_indices, tables.positions, tables.kv_indices, tables.kv_indptr))

    def call(library: Any, *tables: Tensor) -> Inputs:
        return (library.get_cache_slots(*tables, PAGE_SIZE),)

    return _row(f"get_cache_slots {tokens}", "fi_attention", call, make, 16 * tokens)


def index_keys(tokens: int, size: int = 128, page_size: int = 64) -> Row:
    def make(device: torch.device) -> Inputs:
        keys = torch.randn(tokens, size, dtype=BF16, device=device)
        cache = keys.new_zeros(-(-tokens // page_size), page_size, size + 4, dtype=torch.uint8)
        return keys, torch.arange(tokens, device=device), cache

    def call(library: Any, *inputs: Tensor) -> Inputs:
        library.append_index_keys(*inputs)
        return inputs[2:]

    return _row(f"append_index_keys {tokens}", "fi_attention", call, make, tokens * (3 * size + 12))


def dequantize(format: str, *shape: int) -> Row:
    def call(library: Any, data: Tensor, scales: Tensor) -> Inputs:
        return (library.dequantize(library.Quantized(format, data, scales), BF16),)

    nbytes = shape[0] * shape[1] * (2 + bytes_each(format))
    make = partial(random_operand, format, shape, BF16)
    return _row(f"dequantize {format} {shape[0]}x{shape[1]}", "fi_gemm", call, make, nbytes)


def shuffle(*shape: int) -> Row:
    def call(library: Any, weight: Tensor) -> Inputs:
        return (library.shuffle_matrix_a(weight, 128),)

    name, nbytes = f"shuffle_matrix_a {shape[0]}x{shape[1]}", 4 * shape[0] * shape[1]
    return _row(name, "fi_gemm", call, random_inputs(BF16, shape), nbytes)


def routing(model: Model, tokens: int) -> Row:
    def expect(logits: Tensor) -> Check:
        sample = torch.linspace(0, tokens - 1, CHECKED_TOKENS, device=logits.device).long()

        def by_expert(ids: Tensor, weights: Tensor) -> Tensor:
            return logits.new_zeros(CHECKED_TOKENS, model.experts).scatter(1, ids.long(), weights)

        exact = by_expert(*model.route(logits[sample]))
        return lambda output: assert_matches(by_expert(*(x[sample] for x in output)), exact)

    return Row(
        group=GROUP,
        name=f"route {model.name.split()[0]} t{tokens}",
        make_inputs=random_inputs(torch.float32, (tokens, model.experts)),
        expect=expect,
        ours=partial(router, model),
        peers={"torch": lambda device: model.route},
        nbytes=tokens * (4 * model.experts + 8 * model.top_k),
    )


def _draw_routing(rng: random.Random) -> Row:
    model, tokens = rng.choice(MODELS[:2]), draw_size(rng, 1, MOST_TOKENS)

    def fused_topk(library: Any, device: torch.device, groups: int) -> Call:
        bias, shape = torch.zeros(model.experts, device=device), (tokens, model.top_k)

        def call(logits: Tensor) -> Inputs:
            ids, shares = logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape)
            library.fused_topk_deepseek(logits, bias, groups, groups // 2, model.top_k, SCALE, shares, ids)
            return ids, shares

        return call

    row = routing(model, tokens)
    if model.groups and rng.random() < 0.5:
        return row.through("fused_topk_deepseek()", using("fi_moe", fused_topk, groups=model.groups))
    return row


def _draw_merge(name: str, rng: random.Random) -> Row:
    (heads, _, size), states = rng.choice(MODEL_HEADS), draw_size(rng, 2, 32) if name == "merge_states" else 2
    return merge(name, draw_size(rng, 1, MOST_TOKENS // states), heads, size, states)


DRAWS: list[Draw] = [
    *(partial(_draw_merge, name) for name in ("merge_state", "merge_state_in_place", "merge_states")),
    lambda rng: packbits(draw_size(rng, 256, 2**25)),
    lambda rng: packbits(draw_size(rng, 256, 2**25), segments=draw_size(rng, 1, 128)),
    lambda rng: positions(draw_size(rng, 1, MOST_TOKENS)),
    lambda rng: slots(draw_size(rng, 1, MOST_TOKENS)),
    lambda rng: index_keys(draw_size(rng, 1, MOST_TOKENS)),
    lambda rng: dequantize(
        rng.choice(["fp8_128x128", "mxfp8", "mxfp4", "nvfp4"]), draw_size(rng, 1, 4096), rng.choice(HIDDEN_SIZES)
    ),
    lambda rng: shuffle(32 * draw_size(rng, 1, 128), rng.choice(HIDDEN_SIZES)),
    _draw_routing,
]
