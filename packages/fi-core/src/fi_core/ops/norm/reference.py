import torch

from fi_core.formats import BLOCK_SIZES, quantize_blocks, tile_scales, to_fp8


def rmsnorm(input: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    x = input.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()).to(input.dtype)


def fused_add_rmsnorm(
    input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = input.float() + residual.float()
    return rmsnorm(total, weight, eps).to(input.dtype), total.to(residual.dtype)


def _quantize_by(
    x: torch.Tensor, format: str, block_size: int, global_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As `quantize_blocks`, but FP4 blocks may have either size with either kind of scale."""
    if block_size == BLOCK_SIZES[format]:
        return quantize_blocks(x, format, global_scale=global_scale)
    # Each 8 values fill a block of the format's own size with the largest magnitude of the block that they are from.
    blocks = torch.unflatten(x, -1, (x.shape[-1] // block_size, block_size // 8, 8))
    filling = blocks.abs().amax((-2, -1), keepdim=True).expand(*blocks.shape[:-1], BLOCK_SIZES[format] - 8)
    data, scales = quantize_blocks(torch.cat([blocks, filling], -1), format, global_scale=global_scale)
    assert scales is not None
    return data[..., :4].flatten(-3), scales[..., 0, 0]


def norm(
    input: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    scale: torch.Tensor | None,
    scale_value: float | None,
    kind: str,
    activation: str | None,
    format: str | None,
    dtype: torch.dtype | None,
    block_size: int | None,
    layout: str | None,
) -> tuple[torch.Tensor | None, ...]:
    """Returns the result, its block scales and any new residual. `scale` divides FP8 values and multiplies NVFP4's."""
    x = input.float() if residual is None else input.float() + residual.float()
    new_residual = [] if residual is None else [x.to(residual.dtype)]
    if kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = rmsnorm(x, weight.float() + 1 if kind == "gemma" else weight, eps)
    if bias is not None:
        x = x + bias.float()
    if activation == "silu":
        x = torch.nn.functional.silu(x)
    if format is None or dtype is None:
        return x.to(input.dtype), None, *new_residual
    if block_size is None:
        return to_fp8(x / ((scale_value or 1.0) if scale is None else scale), dtype), None, *new_residual
    data, scales = _quantize_by(x, format, block_size, scale)
    if scales is not None and layout == "128x4":
        scales = tile_scales(scales.flatten(0, -2), layout)
    return data, scales, *new_residual
