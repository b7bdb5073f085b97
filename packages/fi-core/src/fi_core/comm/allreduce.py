"""A sum over ranks, and the norm that follows it."""

from numbers import Real
from typing import Any

from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, check_integer, check_or_allocate, check_shape, check_tensor
from fi_core.comm.enums import AllReduceFusionPattern as Pattern
from fi_core.comm.operator import check_apart, check_devices, collective
from fi_core.comm.quantized import fp4_result, fp8_result
from fi_core.comm.workspace import AllReduceFusionWorkspace
from fi_core.memory import allocate
from fi_core.ops.norm.operators import fused_add_rmsnorm, norm


@public
def allreduce_fusion(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Tensor | float | None = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    moe_reduction_device_num_experts: int | None = None,
    moe_reduction_scale_input: Tensor | None = None,
    moe_reduction_active_experts_token_input: Tensor | None = None,
    moe_reduction_token_input: Tensor | None = None,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    expert_scale_factor: Tensor | None = None,
    shared_expert_output: Tensor | None = None,
    block_quant_group_size: int | None = None,
    weight_bias: float = 0.0,
    *,
    moe_finalize_backend: str = "trtllm",
) -> Tensor:
    """Sum `input [tokens, hidden]` over the workspace's ranks. Pattern 0 returns that sum, in `output` if given.

    Patterns 1 to 3 put the sum plus `residual_in` in `residual_out`, and return its RMS norm times
    `weight_bias + rms_gamma`: as it is in `norm_out` (1), divided by `scale_factor` in the FP8 `quant_out` (2), or as
    NVFP4 with the global scale `scale_factor` in `quant_out` and `scale_out` (3). An output may be one of the inputs.
    """
    # Every check comes before the collective, so that a refused call has sent nothing and written nothing.
    if check_integer("pattern", pattern, 0, Pattern.kARResidualRMSNormOutMXFP8Quant) > 3:
        raise NotImplementedError(f"pattern is {pattern}, but only patterns 0 to 3 are offered")
    if not isinstance(workspace, AllReduceFusionWorkspace):
        raise TypeError(
            f"workspace is a {type(workspace).__name__}, but must come from create_allreduce_fusion_workspace"
        )
    shape = check_tensor("input", input, FLOATS, 2)
    _refuse(
        pattern,
        moe_reduction_device_num_experts=moe_reduction_device_num_experts,
        moe_reduction_scale_input=moe_reduction_scale_input,
        moe_reduction_active_experts_token_input=moe_reduction_active_experts_token_input,
        moe_reduction_token_input=moe_reduction_token_input,
        expanded_idx_to_permuted_idx=expanded_idx_to_permuted_idx,
        expert_scale_factor=expert_scale_factor,
        shared_expert_output=shared_expert_output,
        block_quant_group_size=block_quant_group_size,
    )
    if pattern != Pattern.kARResidualRMSNormFP4Quant:
        _refuse(pattern, scale_out=scale_out)
    if pattern < Pattern.kARResidualRMSNormFP8Quant:
        _refuse(pattern, quant_out=quant_out, scale_factor=scale_factor)

    if pattern == Pattern.kAllReduce:
        _refuse(pattern, residual_in=residual_in, residual_out=residual_out, norm_out=norm_out, rms_gamma=rms_gamma)
        output = check_or_allocate("output", output, input.dtype, shape, input)
        check_devices("input", input, output=output)
        _sum(input, output, workspace, fp32_acc)
        return output

    _refuse(pattern, output=output)
    check_shape("residual_in", residual_in, (input.dtype,), shape)
    check_shape("rms_gamma", rms_gamma, FLOATS, (shape[1],))
    assert residual_in is not None and rms_gamma is not None
    residual_out = check_or_allocate("residual_out", residual_out, input.dtype, shape, input)
    for name, number in ("rms_eps", rms_eps), ("weight_bias", weight_bias):
        if not isinstance(number, (float, Real)):
            raise TypeError(f"{name} is a {type(number).__name__}, but must be a float")
    options: dict[str, Any] = {}
    if pattern == Pattern.kARResidualRMSNorm:
        result = out = check_or_allocate("norm_out", norm_out, input.dtype, shape, input)
        check_apart("norm_out", out, "residual_out", residual_out)
    elif pattern == Pattern.kARResidualRMSNormFP8Quant:
        result, out, options = fp8_result(input, quant_out, scale_factor)
    else:
        result, out, options = fp4_result(input, quant_out, scale_out, scale_factor, layout_code)
    check_devices(
        "input", input, residual_in=residual_in, residual_out=residual_out, rms_gamma=rms_gamma, norm_out=norm_out,
        quant_out=quant_out, scale_out=scale_out, scale_factor=scale_factor,
    )  # fmt: skip

    # A caller's norm_out may be a view of residual_in, which is still to be read, unless that is the other output.
    is_free = not options and (norm_out is None or (norm_out is input and residual_out is residual_in))
    total = out if is_free else allocate(input, shape, input.dtype)
    _sum(input, total, workspace, fp32_acc)
    if residual_out is not residual_in:
        residual_out.detach().copy_(residual_in.detach())
    if is_free and weight_bias == 0:
        fused_add_rmsnorm(total, residual_out, rms_gamma, rms_eps)
    else:
        weight = rms_gamma if weight_bias in (0, 1) else rms_gamma.float() + weight_bias
        norm(total, residual_out, weight, rms_eps, out, kind="gemma" if weight_bias == 1 else "rms", **options)
    return result


def _sum(input: Tensor, out: Tensor, workspace: AllReduceFusionWorkspace, fp32_acc: bool) -> None:
    collective(input, None, out, None, bool(fp32_acc), workspace.world_size, workspace.group_name)


def _refuse(pattern: int, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} was given, but pattern {pattern} has no use for it")
