"""What the adapters share. Errors use the caller's names and shapes."""

import math

import torch
from torch import Tensor

from fi_core.checks import FLOATS, check_integer, check_shape, check_tensor
from fi_core.formats import BLOCK_SIZES, FP4_FORMATS, scale_shape
from fi_gemm import Prepared
from fi_moe.adapters.enums import ActivationType
from fi_moe.experts.weights import by_expert

BF16, FP32, E4M3 = (torch.bfloat16,), (torch.float32,), (torch.float8_e4m3fn,)
SIXTEEN_BIT, FP4S = (torch.bfloat16, torch.float16), (torch.uint8, torch.float4_e2m1fn_x2)
BYTE_SCALES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu)  # engines label all kinds e4m3
Shape = tuple[int, int, int]

# By number: Swiglu, Geglu, SwigluBias, Relu2 and GegluTanh.
_ACTIVATIONS = {3: "swiglu", 4: "geglu", 5: "swiglu", 6: "relu2", 8: "geglu_tanh"}
_BLOCK_BYTES = 128


def refuse(**options: object) -> None:
    """Options that are off when they are None, False or 0."""
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"{name} is given, but is not implemented")


def activation_of(activation_type: int) -> str:
    number = check_integer("activation_type", activation_type, 0, 13)
    if number not in _ACTIVATIONS:
        error = ValueError if number == ActivationType.InvalidType else NotImplementedError
        known = ", ".join(ActivationType(x).name for x in _ACTIVATIONS)
        raise error(f"activation_type is {ActivationType(number).name}, but must be one of {known}")
    return _ACTIVATIONS[number]


def check_share(num_experts: int, offset: int, count: int, name: str) -> None:
    """A rank's `count` experts, which the caller gives as `name`, must be among all."""
    check_integer(name, count, 1, check_integer("num_experts", num_experts, 1))
    check_integer("local_expert_offset", offset, 0, num_experts - count)


def shapes_of(experts: int, hidden: int, intermediate: int, activation: str) -> tuple[Shape, Shape]:
    """Of the two weights, in elements."""
    return (experts, intermediate * (1 if activation == "relu2" else 2), hidden), (experts, hidden, intermediate)


def check_by_expert(experts: int, **numbers: Tensor | None) -> None:
    for name, value in numbers.items():
        if value is not None:
            by_expert(name, value, experts)


def check_swiglu(activation: str, experts: int, **numbers: Tensor | None) -> None:
    """Alpha, beta and the limit."""
    check_by_expert(experts, **numbers)
    for name, value in numbers.items() if activation != "swiglu" else ():
        if value is not None:
            raise ValueError(f"{name} is given, but needs an activation_type of Swiglu or SwigluBias")


def check_bias(name: str, bias: Tensor | None, weight: Prepared) -> Tensor | None:
    if bias is not None:
        check_shape(name, bias, FLOATS, weight.shape[:2])
    return bias


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)


def weight_data(
    name: str, data: Tensor, dtypes: tuple[torch.dtype, ...], shape: Shape, format: str | None, in_blocks: bool = False
) -> Tensor:
    """A weight of `shape` elements, whose rows may be cut into blocks of 128 bytes."""
    found, (experts, rows, depth) = check_tensor(name, data, dtypes), shape
    is_fp4 = format in FP4_FORMATS
    block = _BLOCK_BYTES // data.dtype.itemsize
    step = block << is_fp4 if in_blocks else BLOCK_SIZES[format] if format in ("mxfp8", *FP4_FORMATS) else 1
    if depth % step:
        raise ValueError(f"{name} must have rows of {depth} elements, but its layout needs a multiple of {step}")
    needed = (experts, depth // step, rows, block) if in_blocks else (experts, rows, depth // 2 if is_fp4 else depth)
    if found != needed:
        raise ValueError(
            f"{name} has shape {tuple(found)}, but needs {needed}: "
            f"{experts} experts from {depth} inputs to {rows} outputs{', in blocks' * in_blocks}"
        )
    return as_bytes(data) if is_fp4 else data


def block_scales(name: str, scales: Tensor, shape: Shape) -> Tensor:
    """DeepSeek's, for each 128x128 of a weight."""
    check_shape(name, scales, FP32, scale_shape(shape, "fp8_128x128"))
    return scales


def tiled_scales(name: str, scales: Tensor, shape: Shape, format: str) -> Tensor:
    """Scales in 128x4 tiles, whose shape and dtype are nominal: only their bytes count."""
    needed = scale_shape(shape, format, "128x4")
    if (found := scales.numel() * scales.dtype.itemsize) != math.prod(needed):
        raise ValueError(f"{name} has {found} scales, but needs {needed} in 128x4, for blocks of {BLOCK_SIZES[format]}")
    if not scales.is_contiguous():
        raise ValueError(f"{name} has strides {scales.stride()}, but must be contiguous")
    scales = as_bytes(scales)
    return scales if scales.shape == needed else scales.view(needed)
