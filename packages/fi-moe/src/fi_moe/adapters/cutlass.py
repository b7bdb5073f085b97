"""FlashInfer's two layers for Hopper, on tokens that are already routed."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fi_core import flashinfer_api, public
from fi_core.checks import check_integer, check_shape, check_tensor
from fi_gemm import Prepared, block_scale_interleave
from fi_moe.adapters.arguments import (
    BYTE_SCALES,
    E4M3,
    FP4S,
    SIXTEEN_BIT,
    Shape,
    activation_of,
    as_bytes,
    block_scales,
    check_bias,
    check_share,
    check_swiglu,
    refuse,
    shapes_of,
    tiled_scales,
    weight_data,
)
from fi_moe.adapters.enums import ActivationType
from fi_moe.experts import Hidden, check_routing, make_sum, run_experts
from fi_moe.experts.weights import as_experts, by_expert

_ROUTING = "token_selected_experts", "token_final_scales"
_NO_LIMIT = 3.4028234663852886e38
_SCALE_COUNTS = {None: 0, "fp8": 4, "fp8_128x128": 2, "mxfp4": 2}


@flashinfer_api
def interleave_moe_weights_for_sm90_mixed_gemm(weight: Tensor, quant_type: str = "fp4") -> Tensor:
    """MXFP4 codes `[E, rows, K / 2]` as `cutlass_fused_moe` takes them. The result may share their memory."""
    if quant_type != "fp4":
        error = NotImplementedError if quant_type in ("int4", "fp4_fp8") else ValueError
        raise error(f"quant_type is {quant_type!r}, but must be 'fp4'")
    check_tensor("weight", weight, FP4S, 3)
    # The order of `fi_gemm.prepare` is exact only with a factor for each row, which no argument could carry.
    return as_bytes(weight).contiguous()


@public
def interleave_moe_scales_for_sm90_mixed_gemm(scales: Tensor, group_size: int = 32) -> Tensor:
    """MXFP4 scales `[E, rows, K / 32]` as `cutlass_fused_moe` takes them, `[E, rows / 64, K / 128, 16, 16]`."""
    if group_size != 32:
        raise NotImplementedError(f"group_size is {group_size!r}, but only 32 is implemented")
    experts, rows, columns = check_tensor("scales", scales, BYTE_SCALES, 3)
    if rows % 64 or columns % 4:
        raise ValueError(f"scales has shape {(experts, rows, columns)}, but needs multiples of 64 rows and 4 columns")
    # The rows of one weight are the other's depth, so those of any whole layer fill their tiles.
    tiled = as_bytes(scales).contiguous() if rows % 128 else block_scale_interleave(as_bytes(scales))
    return tiled.view(experts, rows // 64, columns // 4, 16, 16).view(scales.dtype)


def _format_of(input: Tensor, weights: Tensor, is_deepseek: bool, is_w4: bool) -> str | None:
    if is_deepseek and is_w4:
        raise ValueError("use_deepseek_fp8_block_scale and use_w4_group_scaling are both set, but exclude each other")
    if getattr(weights, "dtype", None) is torch.int64:
        raise NotImplementedError("fc1_expert_weights is int64, but NVFP4 weights are not implemented")
    if is_w4 and input.dtype in E4M3:
        raise NotImplementedError("use_w4_group_scaling is set for an FP8 input, but int4 weights are not implemented")
    if is_deepseek and input.dtype in E4M3:
        raise ValueError(f"input has dtype {input.dtype}, but use_deepseek_fp8_block_scale needs a 16-bit one")
    if getattr(weights, "dtype", None) in E4M3 and not (is_deepseek or is_w4 or input.dtype in E4M3):
        needed = "torch.float8_e4m3fn, or use_deepseek_fp8_block_scale"
        raise ValueError(f"input has dtype {input.dtype}, but FP8 weights need {needed}")
    return "fp8_128x128" if is_deepseek else "mxfp4" if is_w4 else "fp8" if input.dtype in E4M3 else None


def _with_scales(data: Tensor, shape: Shape, format: str | None, all_scales: Sequence[Tensor], index: int) -> Prepared:
    if format is None:
        return Prepared(data, shape)
    name, scales = f"quant_scales[{index}]", all_scales[index]
    if format == "fp8_128x128":
        return Prepared(data, shape, format, block_scales(name, scales, shape))
    if format == "fp8":
        return Prepared(data, shape, format, factor=by_expert(name, scales, shape[0])[:, None])
    check_tensor(name, scales, (torch.int32, *BYTE_SCALES))
    check_shape(name, scales, (scales.dtype,), (shape[0], shape[1] // 64, shape[2] // 128, 16, 16 // scales.itemsize))
    return Prepared(data, shape, format, tiled_scales(name, scales, shape, format), "128x4")


@public
def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: Sequence[Tensor] | None,
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool | None = True,
    profile_ids: Sequence[int] | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    situ_beta: Tensor | None = None,
    situ_linear_beta: Tensor | None = None,
) -> list[Tensor]:
    """Return `[output]` for this rank's experts, `[E, 2I, H]` with up rows first and `[E, H, I]`."""
    refuse(
        input_sf=input_sf, cluster_size=cluster_size != 1, cluster_rank=cluster_rank, enable_alltoall=enable_alltoall,
        use_mxfp8_act_scaling=use_mxfp8_act_scaling, min_latency_mode=min_latency_mode, situ_beta=situ_beta,
        use_packed_weights=use_packed_weights, use_wfp4afp8_humming=use_wfp4afp8_humming,
        situ_linear_beta=situ_linear_beta,
    )  # fmt: skip
    _, hidden_size = check_tensor("input", input, SIXTEEN_BIT + E4M3, 2)
    format = _format_of(input, fc1_expert_weights, use_deepseek_fp8_block_scale, use_w4_group_scaling)
    if output_dtype not in SIXTEEN_BIT:
        raise ValueError(f"output_dtype is {output_dtype!r}, but must be torch.bfloat16 or torch.float16")
    scales = () if quant_scales is None else quant_scales
    if not isinstance(scales, Sequence):
        raise TypeError(f"quant_scales is a {type(scales).__name__}, but must be a list of tensors or None")
    if len(scales) != _SCALE_COUNTS[format]:
        kind = format or "16-bit"
        raise ValueError(f"quant_scales has {len(scales)} items, but {kind} weights need {_SCALE_COUNTS[format]}")
    check_integer("tp_rank", tp_rank, 0, check_integer("tp_size", tp_size, 1) - 1)
    check_integer("ep_rank", ep_rank, 0, check_integer("ep_size", ep_size, 1) - 1)

    dtypes = FP4S if format == "mxfp4" else E4M3 if format else (input.dtype,)
    count, _, depth = check_tensor("fc2_expert_weights", fc2_expert_weights, dtypes, 3)
    activation = activation_of(activation_type)
    first, second = shapes_of(count, hidden_size, 2 * depth if format == "mxfp4" else depth, activation)
    w1 = weight_data("fc1_expert_weights", fc1_expert_weights, dtypes, first, format)
    w2 = weight_data("fc2_expert_weights", fc2_expert_weights, dtypes, second, format)
    fc1, fc2 = _with_scales(w1, first, format, scales, 0), _with_scales(w2, second, format, scales, len(scales) // 2)
    # The input's scale, which comes last, is part of the first.
    mid_factor = by_expert("quant_scales[1]", scales[1], count) if format == "fp8" else None
    check_swiglu(activation, count, swiglu_alpha=swiglu_alpha, swiglu_beta=swiglu_beta, swiglu_limit=swiglu_limit)
    b1 = check_bias("fc1_expert_biases", fc1_expert_biases, fc1)
    b2 = check_bias("fc2_expert_biases", fc2_expert_biases, fc2)
    experts = as_experts(
        fc1, fc2, b1=b1, b2=None if tp_rank else b2, activation=activation, alpha=swiglu_alpha, beta=swiglu_beta,
        limit=swiglu_limit, mid_factor=mid_factor, first_expert=ep_rank * count, total_experts=ep_size * count,
    )  # fmt: skip

    hidden = Hidden(input, format="fp8" if format == "fp8" else None)
    ids, weights = check_routing((token_selected_experts, token_final_scales), hidden, _ROUTING)
    output = make_sum(hidden, experts, output, output_dtype, "output")
    run_experts(hidden, ids, weights, experts, output)
    return [output]


def _unless_default(name: str, number: float, default: float, like: Tensor) -> Tensor | None:
    if not isinstance(number, (float, Real)):
        raise TypeError(f"{name} is a {type(number).__name__}, but must be a float")
    return None if min(number, _NO_LIMIT) == default else like.new_full((1,), number, dtype=torch.float32)


@public
def cute_dsl_fused_moe_bf16(
    x: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    w1_weight: Tensor,
    w2_weight: Tensor,
    num_experts: int,
    top_k: int,
    num_local_experts: int | None = None,
    local_expert_offset: int = 0,
    use_fused_finalize: bool = True,
    moe_output: Tensor | None = None,
    enable_pdl: bool = True,
    activation_type: int = 3,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    swiglu_limit: float = _NO_LIMIT,
    situ_beta: float | None = None,
    situ_linear_beta: float | None = None,
    *,
    intermediate_buffer: Tensor | None = None,
    tactic: Any = None,
) -> Tensor:
    """Return `[T, H]` for 16-bit experts. A gated `w1_weight` alternates 32 up rows and their 32 gate rows."""
    refuse(situ_beta=situ_beta is not None, situ_linear_beta=situ_linear_beta is not None)
    _, hidden_size = check_tensor("x", x, SIXTEEN_BIT, 2)
    count = num_experts if num_local_experts is None else num_local_experts
    check_share(num_experts, local_expert_offset, count, "num_local_experts")
    activation, dtypes = activation_of(activation_type), (x.dtype,)
    depth = check_tensor("w2_weight", w2_weight, dtypes, 3)[2]
    if activation != "relu2" and depth % 32:
        raise ValueError(f"w2_weight has {depth} columns, but a gated activation needs a multiple of 32")
    first, second = shapes_of(count, hidden_size, depth, activation)
    w1 = Prepared(weight_data("w1_weight", w1_weight, dtypes, first, None), first)
    w2 = Prepared(weight_data("w2_weight", w2_weight, dtypes, second, None), second)
    alpha = _unless_default("swiglu_alpha", swiglu_alpha, 1.0, x)
    beta = _unless_default("swiglu_beta", swiglu_beta, 0.0, x)
    limit = _unless_default("swiglu_limit", swiglu_limit, _NO_LIMIT, x)
    check_swiglu(activation, count, swiglu_alpha=alpha, swiglu_beta=beta, swiglu_limit=limit)
    experts = as_experts(
        w1, w2, activation=activation, pairing="up_first" if activation == "relu2" else "up_32", alpha=alpha, beta=beta,
        limit=limit, first_expert=local_expert_offset, total_experts=num_experts,
    )  # fmt: skip

    hidden = Hidden(x)
    ids, weights = check_routing((token_selected_experts, token_final_scales), hidden, _ROUTING)
    check_shape(_ROUTING[0], ids, (ids.dtype,), (x.shape[0], check_integer("top_k", top_k, 1)))
    moe_output = make_sum(hidden, experts, moe_output, x.dtype, "moe_output")
    run_experts(hidden, ids, weights, experts, moe_output)
    return moe_output
