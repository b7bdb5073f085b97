"""Number formats in plain PyTorch: codes, block scales and the layouts of scales. kernels/formats.py has the twins.

References use these, so import them by name: a trace's `run` copies what it needs. FP4 data and byte scales are uint8.
"""

import math
from collections.abc import Sequence

import torch

from fi_core.sizes import ceil_div

# Elements of a row that share a scale. "fp8" has no block scales.
BLOCK_SIZES = {"fp8_1x128": 128, "fp8_128x128": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
FORMATS = ("fp8", *BLOCK_SIZES)
FP4_FORMATS = ("mxfp4", "nvfp4")
BYTE_SCALE_FORMATS = ("mxfp8", *FP4_FORMATS)
# Rows in a tile of scales, which is four columns wide.
TILE_ROWS = {"128x4": 128, "8x4": 8, "128x4_groups": 128}
LAYOUTS = ("linear", *TILE_ROWS)
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def encode_e2m1(x: torch.Tensor) -> torch.Tensor:
    """One code for each value. Ties go to the even code, and anything past 6 saturates."""
    size, codes = x.abs(), torch.full_like(x, 7, dtype=torch.uint8)
    for code in reversed(range(7)):
        tie = (E2M1_VALUES[code] + E2M1_VALUES[code + 1]) / 2
        codes.masked_fill_(size < tie if code % 2 else size <= tie, code)
    return codes | x.signbit().to(torch.uint8) << 3


def decode_e2m1(codes: torch.Tensor) -> torch.Tensor:
    sizes = torch.tensor(E2M1_VALUES, dtype=torch.float32, device=codes.device)
    return torch.cat([sizes, -sizes])[codes.int()]


def pack_fp4(codes: torch.Tensor) -> torch.Tensor:
    """Element 2i is the low half of byte i."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_fp4(data: torch.Tensor) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def encode_ue8m0(x: torch.Tensor) -> torch.Tensor:
    """The least power of two that is at least `x`. Zero is byte 0, and what is not finite is byte 255, for NaN."""
    fraction, exponent = torch.frexp(x.double().clamp(min=2.0**-127))
    return (exponent + 126 + (fraction > 0.5)).clamp(max=255).where(x.isfinite(), 255).to(torch.uint8)


def decode_ue8m0(codes: torch.Tensor) -> torch.Tensor:
    return codes.view(torch.float8_e8m0fnu).float()


def to_fp8(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to nearest even, and saturate."""
    most = torch.finfo(dtype).max
    return x.float().clamp(-most, most).masked_fill(x.isnan(), torch.nan).to(dtype)  # NaN loses its sign, as on a GPU


def decode_scales(scales: torch.Tensor, format: str) -> torch.Tensor:
    if format == "nvfp4":
        return scales.view(torch.float8_e4m3fn).float()
    return decode_ue8m0(scales) if format in BYTE_SCALE_FORMATS else scales


def tiled_shape(rows: int, columns: int, layout: str) -> tuple[int, int]:
    """The nominal shape of a matrix of scales, padded to whole tiles."""
    return ceil_div(rows, TILE_ROWS[layout]) * TILE_ROWS[layout], ceil_div(columns, 4) * 4


def scale_shape(shape: Sequence[int], format: str, layout: str = "linear") -> tuple[int, ...]:
    """The shape of the scales of values shaped `[.., rows, K]`. Tiles are padded for each matrix."""
    *groups, rows, width = shape
    columns = ceil_div(width, BLOCK_SIZES[format])
    if layout != "linear":
        return (*groups, *tiled_shape(rows, columns, layout))
    return (*groups, ceil_div(rows, 128) if format == "fp8_128x128" else rows, columns)


def _pad(x: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return torch.nn.functional.pad(x, (0, columns - x.shape[-1], 0, rows - x.shape[-2]))


def tile_scales(scales: torch.Tensor, layout: str) -> torch.Tensor:
    """Linear `[.., rows, C]` scales in `layout`, each matrix padded with zeros."""
    if layout == "linear":
        return scales
    padded = _pad(scales, *tiled_shape(scales.shape[-2], scales.shape[-1], layout))
    return _swap_tile_axes(padded, layout, to_tiles=True)


def _swap_tile_axes(scales: torch.Tensor, layout: str, to_tiles: bool) -> torch.Tensor:
    """A 128x4 tile interleaves four bands of 32 rows, and an 8x4 tile is one band."""
    *groups, rows, columns = scales.shape
    band = min(TILE_ROWS[layout], 32)
    bands, tiles = TILE_ROWS[layout] // band, math.prod(groups) * rows // TILE_ROWS[layout]
    inner = (bands, band, columns // 4) if to_tiles else (columns // 4, band, bands)
    return scales.reshape(tiles, *inner, 4).transpose(1, 3).reshape(scales.shape).contiguous()


def linear_scales(
    scales: torch.Tensor, shape: Sequence[int], format: str, layout: str, indptr: torch.Tensor | None = None
) -> torch.Tensor:
    """The scales of values shaped `shape`, from `layout`. Only "128x4_groups" needs `indptr`."""
    if layout == "linear":
        return scales
    *outer, columns = scale_shape(shape, format)
    padded = _swap_tile_axes(scales, layout, to_tiles=False)[..., :columns]
    if layout == "128x4_groups":
        assert indptr is not None
        rows = torch.arange(outer[0], device=scales.device)
        group = (rows[:, None] >= indptr[1:-1]).sum(1)
        rows += (indptr[group] + 127 * group) // 128 * 128 - indptr[group]
        return padded[rows.clamp(0, len(padded) - 1)]  # a row that no group owns gets any scale
    if scales.ndim < len(shape):
        return padded[: math.prod(outer)].reshape(*outer, columns)
    return padded[..., : outer[-1], :]


def _spread(scales: torch.Tensor, shape: Sequence[int], format: str) -> torch.Tensor:
    """Linear scales, repeated for each element of their blocks."""
    if format == "fp8_128x128":
        scales = scales.repeat_interleave(128, -2)[..., : shape[-2], :]
    return scales.repeat_interleave(BLOCK_SIZES[format], -1)[..., : shape[-1]]


def _block_maxima(x: torch.Tensor, format: str) -> torch.Tensor:
    *groups, rows, columns = scale_shape(x.shape, format)
    height, width = 128 if format == "fp8_128x128" else 1, BLOCK_SIZES[format]
    return _pad(x.abs(), rows * height, columns * width).reshape(*groups, rows, height, columns, width).amax((-3, -1))


def quantize_blocks(
    x: torch.Tensor, format: str, dtype: torch.dtype = torch.float8_e4m3fn, global_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The data and the linear scales of `x [.., rows, K]`. A block that holds NaN or infinity gets a NaN scale.

    `dtype` is that of FP8 data. Only "fp8" and "nvfp4" take a `global_scale`, which must broadcast against `x`.
    """
    x = x.float()
    scaled = x if global_scale is None else x * global_scale
    if format == "fp8":
        return to_fp8(scaled.where(x.isfinite(), torch.nan), dtype), None
    largest = _block_maxima(x, format)
    largest = largest.where(largest.isfinite(), torch.nan)
    # A tensor, since a GPU would multiply by the reciprocal of a number.
    most = torch.full_like(largest, E2M1_VALUES[-1] if format in FP4_FORMATS else torch.finfo(dtype).max)
    if format == "nvfp4":
        wanted = (largest if global_scale is None else largest * global_scale) / most
        scales = to_fp8(wanted.where(largest != 0, 0), torch.float8_e4m3fn).view(torch.uint8)
    else:
        scales = encode_ue8m0(largest.double() / most) if format in BYTE_SCALE_FORMATS else largest / most
    divisor = _spread(decode_scales(scales, format), x.shape, format)
    values = (scaled / divisor).where(divisor != 0, 0).copysign(x)
    return pack_fp4(encode_e2m1(values)) if format in FP4_FORMATS else to_fp8(values, dtype), scales


def dequantize_blocks(
    data: torch.Tensor,
    scales: torch.Tensor | None,
    format: str,
    layout: str = "linear",
    indptr: torch.Tensor | None = None,
) -> torch.Tensor:
    """Data times block scales, in fp32."""
    values = decode_e2m1(unpack_fp4(data)) if format in FP4_FORMATS else data.float()
    if scales is None:
        return values
    scales = linear_scales(scales, values.shape, format, layout, indptr)
    return values * _spread(decode_scales(scales, format), values.shape, format)


def shuffled_rows(rows: int, tile: int = 128, device: torch.device | None = None) -> torch.Tensor:
    """The row order of `shuffle_matrix_a`, as `new = old[order]`. Of each 8n rows, r moves to r % n * 8 + r // n."""
    n = 4 if tile % 128 == 0 else 2
    return torch.arange(rows, device=device).view(rows // (8 * n), 8, n).transpose(1, 2).flatten()
