import torch

from fi_core.formats import dequantize_blocks, quantize_blocks, shuffled_rows, tile_scales
from fi_core.ops.activation.reference import silu_and_mul


def quantize(
    x: torch.Tensor,
    global_scale: torch.Tensor | None,
    counts: torch.Tensor | None,
    format: str,
    layout: str,
    dtype: torch.dtype,
    alignment: int,
    is_inverse: bool,
    is_gated: bool,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Returns the data, the scales and the factor. `global_scale` is `[1]` or `[groups]`."""
    if is_gated:
        x = silu_and_mul(x)
    if counts is not None:
        if (is_bad := (counts < 0) | (counts > x.shape[1])).any():
            raise ValueError(f"counts holds {int(counts[is_bad][0])}, but needs values from 0 to {x.shape[1]}")
        x = x.where(torch.arange(x.shape[1], device=x.device)[:, None] < counts[:, None, None], 0)
    x, factor = torch.nn.functional.pad(x, (0, -x.shape[-1] % alignment)), None
    if global_scale is not None:
        inverse = global_scale.reciprocal()
        global_scale, factor = (inverse, global_scale.clone()) if is_inverse else (global_scale, inverse)
        global_scale = global_scale.reshape(-1, *[1] * (x.ndim - 1))
    data, scales = quantize_blocks(x, format, dtype, global_scale)
    return data, None if scales is None else tile_scales(scales, layout), factor


def dequantize(
    data: torch.Tensor,
    scales: torch.Tensor | None,
    factor: torch.Tensor | None,
    format: str,
    layout: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`factor` is `[1 or groups, 1 or rows]`."""
    values = dequantize_blocks(data, scales, format, layout)
    if factor is not None:
        values = values * (factor if data.ndim == 3 else factor[0])[..., None]
    return values.to(dtype)


def row_order(rows: int, order: str | None, device: torch.device) -> torch.Tensor:
    """Gather indices: `new = old[indices]`."""
    if order in ("shuffle16", "shuffle32"):
        return shuffled_rows(rows, 128 if order == "shuffle32" else 64, device)
    indices = torch.arange(rows, device=device)
    return indices.view(2, rows // 2).T.flatten() if order == "interleave" else indices


def rearrange(x: torch.Tensor, order: str | None, layout: str) -> torch.Tensor:
    return tile_scales(x[:, row_order(x.shape[1], order, x.device)], layout)
