"""The trtllm family's arguments as hidden states and experts, and the two ways to run them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_core.checks import INDICES, check_integer, check_shape, check_tensor
from fi_core.formats import BLOCK_SIZES, scale_shape
from fi_gemm import Prepared
from fi_moe.adapters.arguments import (
    BF16,
    BYTE_SCALES,
    E4M3,
    FP4S,
    FP32,
    SIXTEEN_BIT,
    Shape,
    activation_of,
    as_bytes,
    block_scales,
    check_bias,
    check_by_expert,
    check_share,
    check_swiglu,
    shapes_of,
    tiled_scales,
    weight_data,
)
from fi_moe.experts import Hidden, check_routing, make_rows, make_sum, run_experts
from fi_moe.experts.weights import Experts, as_experts
from fi_moe.routed import run_routed
from fi_moe.routing import replay_rows
from fi_moe.routing.methods import Names, check_router

TopkIds = Tensor | tuple[Tensor, Tensor]
Three = tuple[Tensor | None, Tensor | None, Tensor | None]
NEEDED: Any = None  # the default of a required parameter that follows an optional one
_NONE: Three = None, None, None
_NAMES = Names(
    "routing_logits", "top_k", "routing_method_type", "routing_bias", "n_group", "topk_group", "routed_scaling_factor"
)
_FP8_FORMATS = {1: "fp8_128x128", 2: "mxfp8"}


class Dims(NamedTuple):
    num_experts: int
    intermediate_size: int
    local_expert_offset: int
    local_num_experts: int
    activation_type: int


class Layer(NamedTuple):
    hidden: Hidden
    experts: Experts
    weights_on_input: bool = False

    def from_logits(
        self, logits: Tensor, settings: tuple[Any, ...], do_finalize: bool, output: Tensor | None, replay: Tensor | None
    ) -> list[Tensor]:
        """`settings` are those of `check_router`."""
        router = check_router(logits, *settings, names=_NAMES)  # type: ignore[misc]
        check_shape(
            "routing_logits", logits, (logits.dtype,), (self.hidden.data.shape[0], self.experts.total_experts or 0)
        )
        replay = replay_rows(replay, logits.shape[0], router.top_k)
        out, slot_rows = self._outputs(router.top_k, do_finalize, output)
        weights = None if slot_rows is None else torch.empty_like(slot_rows, dtype=torch.bfloat16)
        run_routed(router, self.hidden, self.experts, out, slot_rows, weights, replay, self.weights_on_input)
        return [out] if slot_rows is None or weights is None else [out, weights, slot_rows.flatten()]

    def from_ids(
        self, topk_ids: TopkIds, top_k: int, do_finalize: bool, output: Tensor | None, replay: Tensor | None = None
    ) -> list[Tensor]:
        shape = self.hidden.data.shape[0], check_integer("top_k", top_k, 1)
        if isinstance(topk_ids, (tuple, list)) and len(topk_ids) == 2:
            ids, weights = check_routing(topk_ids, self.hidden, ("topk_ids[0]", "topk_ids[1]"))
            check_shape("topk_ids[0]", ids, (ids.dtype,), shape)
        else:
            check_shape("topk_ids", topk_ids, INDICES, shape)
            bits, ids, *_ = topk_ids.unsqueeze(2).view(torch.int16).unbind(2)
            weights = bits.view(torch.bfloat16)
        out, slot_rows = self._outputs(top_k, do_finalize, output)
        replay = replay_rows(replay, *shape)
        run_experts(self.hidden, ids, weights, self.experts, out, slot_rows, self.weights_on_input)
        if replay is not None:
            replay.copy_(ids)
        return [out] if slot_rows is None else [out, weights.contiguous(), slot_rows.flatten()]

    def _outputs(self, top_k: int, do_finalize: bool, output: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if do_finalize:
            return make_sum(self.hidden, self.experts, output, torch.bfloat16, "output"), None
        if output is not None:
            raise ValueError("output is given, but needs do_finalize=True")
        return make_rows(self.hidden, self.experts, top_k, torch.bfloat16)


def bf16_layer(
    dims: Dims, hidden_states: Tensor, w1: Tensor, w2: Tensor, is_shuffled: bool, layout: int, swiglu: Three
) -> Layer:
    check_tensor("hidden_states", hidden_states, BF16, 2)
    return _layer(dims, Hidden(hidden_states), None, (w1, None), (w2, None), is_shuffled, layout, swiglu)


def fp8_block_layer(
    dims: Dims,
    hidden_states: Tensor,
    scales: Tensor | None,
    w1: tuple[Tensor, Tensor],
    w2: tuple[Tensor, Tensor],
    is_shuffled: bool,
    layout: int,
    kind: int,
    swiglu: Three,
) -> Layer:
    if (format := _FP8_FORMATS.get(check_integer("fp8_quantization_type", kind))) is None:
        raise ValueError(f"fp8_quantization_type is {kind!r}, but must be DeepSeekFp8 (1) or MxFp8 (2)")
    check_tensor("hidden_states", hidden_states, E4M3 + SIXTEEN_BIT, 2)
    hidden = _hidden(hidden_states, scales, "mxfp8" if format == "mxfp8" else "fp8_1x128")
    return _layer(dims, hidden, format, w1, w2, is_shuffled, layout, swiglu)


def fp8_per_tensor_layer(
    dims: Dims, hidden_states: Tensor, w1: Tensor, w2: Tensor, factors: Three, weights_on_input: bool, top_k: int
) -> Layer:
    check_tensor("hidden_states", hidden_states, E4M3, 2)
    if weights_on_input and top_k != 1:
        raise ValueError(f"top_k is {top_k}, but use_routing_scales_on_input needs 1")
    s1, gate, s2 = factors
    check_by_expert(
        dims.local_num_experts, output1_scales_scalar=s1, output1_scales_gate_scalar=gate, output2_scales_scalar=s2
    )
    layer = _layer(dims, Hidden(hidden_states, format="fp8"), "fp8", (w1, None), (w2, None), factors=factors)
    return layer._replace(weights_on_input=True) if weights_on_input else layer


def fp4_layer(
    dims: Dims,
    hidden_states: Tensor,
    scales: Tensor | None,
    w1: tuple[Tensor, Tensor],
    w2: tuple[Tensor, Tensor],
    biases: tuple[Tensor | None, Tensor | None],
    swiglu: Three,
    factors: Three,
) -> Layer:
    for name, (data, _) in ("gemm1_weights", w1), ("gemm2_weights", w2):
        if isinstance(data, Tensor) and data.dtype not in FP4S:
            raise ValueError(
                f"{name} has dtype {data.dtype}, but needs FP4 packed in torch.uint8. "
                "For bf16 weights call trtllm_bf16_moe, and for FP8 trtllm_fp8_block_scale_moe"
            )
    check_tensor("hidden_states", hidden_states, BF16 + E4M3 + FP4S, 2)
    hidden = _hidden(hidden_states, scales, "nvfp4" if hidden_states.dtype in FP4S else "mxfp8")
    s1, gate, s2 = factors
    check_by_expert(
        dims.local_num_experts, output1_scale_scalar=s1, output1_scale_gate_scalar=gate, output2_scale_scalar=s2
    )
    return _layer(dims, hidden, "fp4", w1, w2, swiglu=swiglu, factors=factors, biases=biases)


def _hidden(data: Tensor, scales: Tensor | None, format: str) -> Hidden:
    """`format` is what they have if they are not 16-bit."""
    name = "hidden_states_scale"
    if data.dtype in SIXTEEN_BIT:
        if scales is not None:
            raise ValueError(f"{name} is given, but must be None for hidden_states in {data.dtype}")
        return Hidden(data)
    tokens, width = data.shape
    tokens, columns = scale_shape((tokens, 2 * width if format == "nvfp4" else width), format)
    needed = (columns, tokens) if format == "fp8_1x128" else (tokens, columns)
    found = None if scales is None else check_tensor(name, scales, FP32 if format == "fp8_1x128" else BYTE_SCALES)
    if scales is None or (found != needed and (format == "fp8_1x128" or found != (tokens * columns,))):
        got = "is None" if found is None else f"has shape {tuple(found)}"
        raise ValueError(f"{name} {got}, but needs shape {needed}: one for each {BLOCK_SIZES[format]} of {format}")
    if format == "fp8_1x128":
        return Hidden(data, scales.T, None, format)
    if format == "mxfp8" and width % 32:
        raise ValueError(f"hidden_states has {width} columns, but mxfp8 needs a multiple of 32")
    scales = as_bytes(scales if scales.ndim == 2 else scales.view(needed))
    return Hidden(as_bytes(data) if format == "nvfp4" else data, scales, None, format)


def _fp4_format(scales: Any, shape: Shape) -> str:
    """Only the number of the first weight's scales tells."""
    found = tuple(check_tensor("gemm1_weights_scale", scales, BYTE_SCALES))
    mx, nv = scale_shape(shape, "mxfp4", "128x4"), scale_shape(shape, "nvfp4", "128x4")
    if mx == nv:
        raise ValueError(f"hidden_states has {shape[2]} values a row, but needs over 64 to tell MXFP4 from NVFP4")
    for format, (experts, rows, columns) in ("mxfp4", mx), ("nvfp4", nv):
        if scales.numel() == experts * rows * columns:
            return format
    raise ValueError(f"gemm1_weights_scale has shape {found}, but needs {mx} for MXFP4 or {nv} for NVFP4, in 128x4")


def _weight(name: str, data: Tensor, scales: Any, shape: Shape, format: str | None, order: str | None) -> Prepared:
    if order and shape[1] % (step := 32 if order == "shuffled" else 16):
        raise ValueError(f"{name} has {shape[1]} rows, but needs a multiple of {step} to be shuffled")
    if format in (None, "fp8"):
        return Prepared(data, shape, format, order=order)
    name += "_scale"
    if format == "fp8_128x128":
        return Prepared(data, shape, format, block_scales(name, scales, shape), order=order)
    check_tensor(name, scales, BYTE_SCALES)
    return Prepared(data, shape, format, tiled_scales(name, scales, shape, format), "128x4", order=order)


def _layer(
    dims: Dims,
    hidden: Hidden,
    format: str | None,
    w1: tuple[Tensor, Tensor | None],
    w2: tuple[Tensor, Tensor | None],
    is_shuffled: bool = True,
    layout: int = 0,
    swiglu: Three = _NONE,
    factors: Three = _NONE,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Layer:
    """Each weight comes with its scales. `format` may be "fp4", for either kind."""
    num_experts, depth, offset, count, activation_type = dims
    check_share(num_experts, offset, count, "local_num_experts")
    if check_integer("weight_layout", layout) not in (0, 2):
        raise ValueError(f"weight_layout is {layout!r}, but must be MajorK (0) or BlockMajorK (2)")
    is_deepseek = format == "fp8_128x128"
    if not (is_shuffled or is_deepseek):
        raise ValueError(f"use_shuffled_weight is False, but {format or 'bf16'} weights need True")
    order = None if not is_shuffled else "shuffled_64" if is_deepseek else "shuffled"
    activation, width = activation_of(activation_type), hidden.data.shape[1] * (2 if hidden.format == "nvfp4" else 1)
    shapes = shapes_of(count, width, check_integer("intermediate_size", depth, 1), activation)
    dtypes = FP4S if format == "fp4" else E4M3 if format else BF16
    format = _fp4_format(w1[1], shapes[0]) if format == "fp4" else format
    first, second = (
        _weight(name, weight_data(name, data, dtypes, shape, format, layout == 2), scales, shape, format, order)
        for name, (data, scales), shape in (("gemm1_weights", w1, shapes[0]), ("gemm2_weights", w2, shapes[1]))
    )
    (alpha, beta, limit), (mid_factor, gate_factor, out_factor) = swiglu, factors
    check_swiglu(activation, count, gemm1_alpha=alpha, gemm1_beta=beta, gemm1_clamp_limit=limit)
    experts = as_experts(
        first, second, b1=check_bias("gemm1_bias", biases[0], first), b2=check_bias("gemm2_bias", biases[1], second),
        activation=activation, pairing="up_first" if is_deepseek else "up_1", alpha=alpha, beta=beta, limit=limit,
        gate_factor=gate_factor, mid_factor=mid_factor, out_factor=out_factor, first_expert=offset,
        total_experts=num_experts,
    )  # fmt: skip
    return Layer(hidden, experts)
