"""FlashInfer's quantisers. `backend` and `enable_pdl` are hints, and change nothing."""

import enum
import math

import torch
from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, INDICES, check_integer, check_shape, check_tensor
from fi_core.formats import scale_shape
from fi_gemm.adapters.rearrangements import shuffle_order
from fi_gemm.quantize import Quantized, check_float_dtype, checked_global_scale, dequantize
from fi_gemm.quantize.operators import encode, rearrange
from fi_gemm.quantize.value import FP4S, as_bytes, check_blocks, check_scale_bytes, in_elements


class SfLayout(enum.IntEnum):
    """How block scales lie in memory."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


def _layout(name: str, layout: SfLayout) -> str:
    # As a plain int, since torch 2.11 cannot compile the comparison of an enum.
    return ("128x4", "8x4", "linear")[check_integer(name, layout, 0, 2)]


def _global_scale(name: str, scale: Tensor, device: torch.device, groups: int = 1) -> Tensor:
    check_tensor(name, scale, FLOATS)
    return checked_global_scale(name, scale.to(device, torch.float32), groups)


def _quantize_rows(
    name: str, x: Tensor, format: str, layout: str, scale: Tensor | None, is_inverse: bool = False, alignment: int = 1
) -> tuple[Tensor, Tensor]:
    """Leading axes fold into the rows of the scales."""
    shape = x.shape
    check_blocks(name, shape, format)
    rows = x if len(shape) == 2 else x.flatten(0, -2)
    data, scales = encode(rows, format, layout, scale, is_inverse=is_inverse, alignment=alignment)
    assert scales is not None
    return data if len(shape) == 2 else torch.unflatten(data, 0, shape[:-1]), scales


def _quantize_fp4(
    name: str, x: Tensor, format: str, layout: str, scale: Tensor | None, is_inverse: bool = False
) -> tuple[Tensor, Tensor]:
    if x.ndim > 1 and x.stride(-1) != 1 and x.stride(-2) == 1:
        data, scales = _quantize_rows(name, x.mT, format, layout, scale, is_inverse)
        return data.mT, scales.mT
    return _quantize_rows(name, x, format, layout, scale, is_inverse)


@public
def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
) -> tuple[Tensor, Tensor]:
    """NVFP4, or with `sf_vec_size=32` and `sf_use_ue8m0` MXFP4, which has no global scale. Returns bytes and scales.

    A column-major input is quantised down its columns, and both results are transposed.
    """
    check_tensor("input", input, FLOATS)
    if sf_vec_size != (32 if sf_use_ue8m0 else 16):
        raise ValueError(f"sf_vec_size is {sf_vec_size}, but must be 32 with sf_use_ue8m0 and 16 without")
    layout = ("8x4" if is_sf_8x4_layout else "128x4") if is_sf_swizzled_layout else "linear"
    if sf_use_ue8m0 or global_scale is None:
        return _quantize_fp4("input", input, "mxfp4" if sf_use_ue8m0 else "nvfp4", layout, None)
    scale = _global_scale("global_scale", global_scale, input.device)
    return _quantize_fp4("input", input, "nvfp4", layout, scale, bool(is_global_scale_inversed))


@public
def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor,
    sfLayout: SfLayout = SfLayout.layout_128x4,  # noqa: N803
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """NVFP4 bytes and scales. `do_shuffle` puts the rows of both in the order of `shuffle_matrix_a` with tile 128."""
    if per_token_activation or expanded_idx_to_permuted_idx is not None:
        raise NotImplementedError("per_token_activation and expanded_idx_to_permuted_idx are not implemented")
    if sf_vec_size != 16:
        raise ValueError(f"sf_vec_size is {sf_vec_size}, but NVFP4 needs 16")
    check_tensor("a", a, FLOATS)
    layout, scale = _layout("sfLayout", sfLayout), _global_scale("a_global_sf", a_global_sf, a.device)
    if not do_shuffle:
        return _quantize_fp4("a", a, "nvfp4", layout, scale)
    if layout != "128x4":
        raise ValueError(f"sfLayout is {layout}, but do_shuffle needs layout_128x4")
    order = shuffle_order("a", a, 128)
    data, scales = _quantize_rows("a", a, "nvfp4", "linear", scale)
    return rearrange(data[None], order)[0], rearrange(scales[None], order, layout)[0]


@public
def mxfp4_quantize(
    a: Tensor,
    backend: str = "cuda",
    enable_pdl: bool | None = None,
    sfLayout: SfLayout = SfLayout.layout_128x4,  # noqa: N803
) -> tuple[Tensor, Tensor]:
    """MXFP4 bytes and scales."""
    check_tensor("a", a, FLOATS)
    return _quantize_fp4("a", a, "mxfp4", _layout("sfLayout", sfLayout), None)


def _fp4_value(names: tuple[str, str], data: Tensor, scales: Tensor, format: str, layout: str) -> tuple[Tensor, Tensor]:
    """Checked data, and its scales in the shape that `Quantized` needs, whatever their nominal one."""
    shape = check_tensor(names[0], data, FP4S)
    check_blocks(names[0], in_elements(shape, format), format)
    check_scale_bytes(names[1], scales, format)
    scales, outer = as_bytes(scales), shape[:-1] if layout == "linear" else [math.prod(shape[:-1])]
    wanted = scale_shape((*outer, 2 * shape[-1]), format, layout)
    if scales.numel() != math.prod(wanted):
        raise ValueError(f"{names[1]} has shape {tuple(scales.shape)}, but needs the elements of {wanted} in {layout}")
    return data, scales.reshape(wanted)


@public
def mxfp4_dequantize(a_fp4: Tensor, a_sf: Tensor, sfLayout: SfLayout = SfLayout.layout_128x4) -> Tensor:  # noqa: N803
    """The fp32 values of what `mxfp4_quantize` returned, on the same device."""
    layout = _layout("sfLayout", sfLayout)
    return dequantize(Quantized("mxfp4", *_fp4_value(("a_fp4", "a_sf"), a_fp4, a_sf, "mxfp4", layout), layout=layout))


@public
def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    sf_swizzle_layout: SfLayout | None = None,
) -> tuple[Tensor, Tensor]:
    """e4m3 data, its rows padded with zeros to a multiple of `alignment`, and flat scales."""
    check_tensor("input", input, FLOATS)
    if check_integer("alignment", alignment, 32) % 32:
        raise ValueError(f"alignment is {alignment}, but must be a multiple of 32")
    layout = "128x4" if is_sf_swizzled_layout else "linear"
    if sf_swizzle_layout is not None:
        layout = _layout("sf_swizzle_layout", sf_swizzle_layout)
    data, scales = _quantize_rows("input", input, "mxfp8", layout, None, alignment=alignment)
    return data, scales.flatten()


@public
def nvfp4_kv_quantize(input: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """NVFP4 bytes and linear scales, such that `input` is about `data * scale * global_scale`."""
    check_tensor("input", input, FLOATS, 2)
    scale = _global_scale("global_scale", global_scale, input.device)
    return _quantize_rows("input", input, "nvfp4", "linear", scale, is_inverse=True)


@public
def nvfp4_kv_dequantize(
    fp4_data: Tensor, block_scales: Tensor, global_scale: Tensor, output_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Return `data * scale * global_scale`."""
    check_float_dtype("output_dtype", output_dtype)
    data, scales = _fp4_value(("fp4_data", "block_scales"), fp4_data, block_scales, "nvfp4", "linear")
    factor = _global_scale("global_scale", global_scale, data.device)
    return dequantize(Quantized("nvfp4", data, scales, factor), output_dtype)


@public
def silu_and_mul_scaled_nvfp4_experts_quantize(a: Tensor, mask: Tensor, a_global_sf: Tensor) -> tuple[Tensor, Tensor]:
    """Gate and quantise the first `mask[i]` rows of each `a[i] [M, 2 K]`, as the `lhs` of `grouped_gemm_nt_masked`.

    The other rows become zeros.
    """
    groups, _, both = check_tensor("a", a, FLOATS, 3)
    if both % 32:
        raise ValueError(f"a has shape {tuple(a.shape)}, but its last dimension needs to be a multiple of 32")
    check_shape("mask", mask, INDICES, (groups,))
    scale = _global_scale("a_global_sf", a_global_sf, a.device, groups)
    data, scales = encode(a, "nvfp4", "128x4", scale, counts=mask, is_gated=True)
    assert scales is not None
    tiles = scales.view(torch.float8_e4m3fn).view(groups, scales.shape[1] // 128, scales.shape[2] // 4, 32, 4, 4)
    return data.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)
