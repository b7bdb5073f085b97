"""Norms that write FP8 or FP4."""

from torch import Tensor

from fi_core.api import public
from fi_core.checks import FP8S, check_or_allocate, check_scale, check_shape, check_tensor, one_element
from fi_core.ops.norm.operators import check_inputs, check_inputs_with_residual, norm
from fi_core.ops.norm.outputs import FP4S, fp4_data, fp4_scales, fp8_block_outputs


@public
def rmsnorm_fp8_blocks(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    gemma: bool = False,
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the RMS norm as e4m3 data and an fp32 scale for each 128 features: `Quantized("fp8_1x128", data, scales)`.

    With `residual`, `input` is first added to it in place, and the sum is normalised. `gemma` scales by `1 + weight`.
    """
    shape = check_inputs(input, weight) if residual is None else check_inputs_with_residual(input, residual, weight)
    out, scales = fp8_block_outputs(input, shape, out, scales)
    kind = "gemma" if gemma else "rms"
    norm(input, residual, weight, eps, out, kind=kind, format="fp8_1x128", scales=scales, block_size=128)
    return out, scales


@public
def rmsnorm_quant(
    out: Tensor, input: Tensor, weight: Tensor, scale: Tensor | float, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Fill the FP8 tensor `out` with the RMS norm divided by `scale`."""
    check_inputs(input, weight)
    _to_fp8(out, input, None, weight, scale, eps)


@public
def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor | float,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Add `input` to `residual`, and fill the FP8 tensor `out` with the RMS norm of the sum, divided by `scale`."""
    check_inputs_with_residual(input, residual, weight)
    _to_fp8(out, input, residual, weight, scale, eps)


@public
def rmsnorm_fp4quant(
    input: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the RMS norm as FP4 data and block scales. `global_scale` multiplies the values."""
    check_inputs(input, weight)
    return _to_fp4(
        input, None, weight, y_fp4, block_scale, global_scale, eps, block_size, scale_format, is_sf_swizzled_layout
    )


@public
def add_rmsnorm_fp4quant(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    output_both_sf_layouts: bool = False,
    block_scale_unswizzled: Tensor | None = None,
    enable_pdl: bool | None = None,
    y_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Add `input` to `residual`, and return `rmsnorm_fp4quant` of the unrounded sum."""
    if output_both_sf_layouts or block_scale_unswizzled is not None or y_out is not None:
        raise NotImplementedError("output_both_sf_layouts, block_scale_unswizzled and y_out must keep their defaults")
    check_inputs_with_residual(input, residual, weight)
    return _to_fp4(
        input, residual, weight, y_fp4, block_scale, global_scale, eps, block_size, scale_format, is_sf_swizzled_layout
    )


@public
def fused_rmsnorm_silu(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, block_scale: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the SiLU of the RMS norm. `out` may also be FP8, or FP4, which returns NVFP4 data and its scales."""
    shape = check_inputs(input, weight)
    if out is not None:
        check_tensor("out", out, (input.dtype, *FP8S, *FP4S))
    if out is not None and out.dtype in FP4S:
        out, data = fp4_data("out", out, input, 16)
        block_scale, scales = fp4_scales(block_scale, input, "nvfp4", 16, False)
        norm(input, None, weight, eps, data, activation="silu", format="nvfp4", scales=scales, block_size=16)
        return out, block_scale
    if block_scale is not None:
        raise ValueError("block_scale was given, but only an FP4 out has block scales")
    out = check_or_allocate("out", out, input.dtype if out is None else out.dtype, shape, input)
    norm(input, None, weight, eps, out, activation="silu", format="fp8" if out.dtype in FP8S else None)
    return out


def _to_fp8(
    out: Tensor, input: Tensor, residual: Tensor | None, weight: Tensor, scale: Tensor | float, eps: float
) -> None:
    check_shape("out", out, FP8S, input.shape)
    scale = check_scale("scale", scale)
    if isinstance(scale, Tensor):
        norm(input, residual, weight, eps, out, format="fp8", scale=scale)
    else:
        norm(input, residual, weight, eps, out, format="fp8", scale_value=scale)


def _to_fp4(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    y_fp4: Tensor | None,
    block_scale: Tensor | None,
    global_scale: Tensor | None,
    eps: float,
    block_size: int,
    scale_format: str | None,
    is_tiled: bool,
) -> tuple[Tensor, Tensor]:
    if block_size not in (16, 32):
        raise ValueError(f"block_size is {block_size!r}, but must be 16 or 32")
    if scale_format not in (None, "e4m3", "ue8m0"):
        raise ValueError(f"scale_format is {scale_format!r}, but must be 'e4m3' or 'ue8m0'")
    format = "nvfp4" if (scale_format == "e4m3" if scale_format else block_size == 16) else "mxfp4"
    if global_scale is not None:
        if format == "mxfp4":
            raise ValueError("global_scale was given, but only e4m3 scales have one, not ue8m0")
        global_scale = one_element("global_scale", global_scale)
    y_fp4, data = fp4_data("y_fp4", y_fp4, input, block_size)
    block_scale, scales = fp4_scales(block_scale, input, format, block_size, is_tiled)
    norm(
        input, residual, weight, eps, data,
        format=format, scale=global_scale, scales=scales, block_size=block_size, is_tiled=is_tiled,
    )  # fmt: skip
    return y_fp4, block_scale
