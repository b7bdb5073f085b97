"""A quantised tensor, which knows its format."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fi_core.checks import FP8S, MAX_SCALED_ROW, check_shape, check_tensor
from fi_core.formats import BLOCK_SIZES, BYTE_SCALE_FORMATS, FORMATS, FP4_FORMATS, LAYOUTS, scale_shape
from fi_core.remember import once_per_shapes

FP4S = (torch.uint8, torch.float4_e2m1fn_x2)
_FP32 = (torch.float32,)


def check_format(format: str, layout: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}, but must be one of {', '.join(FORMATS)}")
    layouts = LAYOUTS if format in BYTE_SCALE_FORMATS else LAYOUTS[:1]
    if layout not in layouts:
        raise ValueError(f"layout is {layout!r}, but {format} needs {' or '.join(layouts)}")


def check_blocks(name: str, shape: Sequence[int], format: str) -> None:
    """`shape` counts elements, not bytes."""
    if len(shape) < 2:
        raise ValueError(f"{name} has {len(shape)} dimensions, but needs at least 2")
    if format in BYTE_SCALE_FORMATS and ((width := shape[-1]) % BLOCK_SIZES[format] or width > MAX_SCALED_ROW):
        raise ValueError(
            f"{name} has rows of {width} elements, but {format} needs a multiple of {BLOCK_SIZES[format]}, "
            f"and at most {MAX_SCALED_ROW}"
        )


def check_scale_bytes(name: str, scales: Tensor, format: str) -> torch.Size:
    """Require byte scales as uint8, or their FP8 view. Returns their shape."""
    return check_tensor(name, scales, (torch.uint8, torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu))


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """The values `data * block scale * factor`, shaped `[.., rows, K]`. Nothing is copied.

    FP4 data holds two elements in a byte. It and byte scales are kept as uint8 views. `factor` is fp32: one element,
    `[G]` for 3-D data, or `[rows, 1]` or `[G, rows, 1]` for a weight.
    """

    format: str
    data: Tensor
    scales: Tensor | None = None
    factor: Tensor | None = None
    layout: str = "linear"

    def __post_init__(self) -> None:
        format, scales, layout = self.format, self.scales, self.layout
        _check_parts((format, layout), self.data, scales, self.factor)
        if format in FP4_FORMATS:
            object.__setattr__(self, "data", as_bytes(self.data))
        if scales is not None and format in BYTE_SCALE_FORMATS:
            object.__setattr__(self, "scales", as_bytes(scales))
            if layout != "linear" and not scales.is_contiguous():
                raise ValueError(f"scales has strides {scales.stride()}, but must be contiguous in the layout {layout}")

    @property
    def shape(self) -> torch.Size:
        return in_elements(self.data.shape, self.format)

    def to(self, device: torch.device | str) -> "Quantized":
        device = torch.device(device)
        scales, factor = (None if x is None else x.to(device) for x in (self.scales, self.factor))
        return Quantized(self.format, self.data.to(device), scales, factor, self.layout)


def in_elements(stored: torch.Size, format: str) -> torch.Size:
    """The shape of the values that data of the shape `stored` holds."""
    if format not in FP4_FORMATS or not stored:
        return stored
    *outer, width = stored
    return torch.Size([*outer, 2 * width])


@once_per_shapes
def _check_parts(settings: tuple[str, str], data: Tensor, scales: Tensor | None, factor: Tensor | None) -> torch.Size:
    """Returns the shape of the values."""
    format, layout = settings
    check_format(format, layout)
    shape = in_elements(check_tensor("data", data, FP4S if format in FP4_FORMATS else FP8S), format)
    check_blocks("data", shape, format)
    if format == "fp8":
        if scales is not None:
            raise ValueError("scales were given, but fp8 has no block scales: pass factor")
    elif scales is None:
        raise ValueError(f"scales is None, but {format} needs {scale_shape(shape, format, layout)}")
    elif format in BYTE_SCALE_FORMATS:
        _check_byte_scales(check_scale_bytes("scales", scales, format), shape, format, layout)
    else:
        check_shape("scales", scales, _FP32, scale_shape(shape, format))
    if factor is not None:
        _check_factor(factor, shape)
    return shape


def _check_byte_scales(stored: torch.Size, shape: torch.Size, format: str, layout: str) -> None:
    found, allowed = tuple(stored), [scale_shape(shape, format, layout)]
    if layout == "128x4_groups":
        if len(shape) != 2:
            raise ValueError(f"data has {len(shape)} dimensions, but the layout 128x4_groups needs 2")
        if len(found) == 2 and found[0] % 128 == 0 and found[0] >= shape[0]:  # the groups decide how many more
            allowed = [(found[0], allowed[0][1])]
    elif layout != "linear" and len(shape) > 2:
        folded = scale_shape((math.prod(shape[:-1]), shape[-1]), format, layout)
        allowed = [*allowed, folded] if len(shape) == 3 else [folded]
    if found not in allowed:
        needed = " or ".join(map(str, allowed))
        raise ValueError(f"scales has shape {found}, but {format} data of {tuple(shape)} needs {needed} in {layout}")


def _check_factor(factor: Tensor, shape: torch.Size) -> None:
    check_tensor("factor", factor, _FP32)
    if factor.numel() != 1:
        allowed = [(shape[0],), (*shape[:2], 1)] if len(shape) == 3 else [(shape[0], 1)] if len(shape) == 2 else []
        if (found := tuple(factor.shape)) not in allowed:
            raise ValueError(f"factor has shape {found}, but needs {' or '.join(['one element', *map(str, allowed)])}")
