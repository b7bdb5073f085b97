"""The formats in plain PyTorch, against other people's code and against the layouts' formulas."""

import importlib
import os

import numpy as np
import pytest
import torch

from fi_core import formats
from quantize_cases import (
    BYTES,
    E2M1_SIZES,
    E4M3,
    E5M2,
    ROUNDINGS,
    around,
    assert_same_bits,
    codes_and_ties,
    finite_sizes,
    global_scale_for,
    hard_rows,
)


@pytest.fixture
def ml_dtypes():
    return importlib.import_module("ml_dtypes") if os.environ.get("CI") == "true" else pytest.importorskip("ml_dtypes")


def cast(values, dtype, ml_dtypes):
    most = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -most, most).astype(dtype)


def floats(array):
    return torch.from_numpy(array.astype(np.float32))


def test_e2m1_ties_go_to_the_even_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, torch.inf])
    assert formats.encode_e2m1(ties).tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 7]
    assert formats.encode_e2m1(-ties).tolist() == [8, 10, 10, 12, 12, 14, 14, 15, 15]
    assert formats.pack_fp4(torch.tensor([1, 10], dtype=torch.uint8)).tolist() == [0xA1]


def test_e2m1_agrees_with_ml_dtypes(ml_dtypes):
    values = torch.cat([codes_and_ties(E2M1_SIZES), 4 * torch.randn(1000).abs()])
    values = torch.cat([values, -values])
    theirs = cast(values.numpy(), ml_dtypes.float4_e2m1fn, ml_dtypes)
    assert_same_bits(formats.encode_e2m1(values), torch.from_numpy(theirs.view(np.uint8)))
    assert_same_bits(formats.decode_e2m1(BYTES[:16]), floats(BYTES[:16].numpy().view(ml_dtypes.float4_e2m1fn)))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_fp8_rounds_and_saturates_as_ml_dtypes(dtype, ml_dtypes):
    values = torch.cat([codes_and_ties(finite_sizes(dtype)), torch.tensor([464, 61440, 1e30, torch.inf, torch.nan])])
    values = torch.cat([values, -values])
    theirs = cast(values.numpy(), getattr(ml_dtypes, str(dtype).removeprefix("torch.")), ml_dtypes)
    assert_same_bits(formats.to_fp8(values, dtype).float(), floats(theirs))


def test_ue8m0_rounds_up(ml_dtypes):
    powers = formats.decode_ue8m0(BYTES)
    assert_same_bits(powers, floats(BYTES.numpy().view(ml_dtypes.float8_e8m0fnu)))
    exact, above, below = formats.encode_ue8m0(around(powers[:255])).chunk(3)
    assert torch.equal(exact, BYTES[:255]) and torch.equal(above, BYTES[1:]) and torch.equal(below, BYTES[:255])
    assert formats.encode_ue8m0(torch.tensor([0, 1e-45, torch.inf, torch.nan])).tolist() == [0, 0, 255, 255]


@pytest.mark.parametrize(("format", "dtype"), ROUNDINGS[2:])
def test_blocks_follow_their_formulas_in_numpy(format, dtype, ml_dtypes):
    g = global_scale_for(format)
    x = hard_rows(format, dtype, 1 if g is None else g)
    code = ml_dtypes.float4_e2m1fn if format.endswith("fp4") else getattr(ml_dtypes, str(dtype).removeprefix("torch."))
    most, blocks = np.float32(ml_dtypes.finfo(code).max), x.unflatten(1, (-1, formats.BLOCK_SIZES[format])).numpy()
    largest = np.abs(blocks).max((0, 2) if format == "fp8_128x128" else 2, keepdims=True)
    with np.errstate(all="ignore"):
        if format == "nvfp4":
            scale = cast(g.numpy() * largest / most, ml_dtypes.float8_e4m3fn, ml_dtypes).astype(np.float32)
            blocks = blocks * g.numpy()
        elif format.startswith("mx"):
            scale = np.exp2(np.ceil(np.log2(largest.astype(np.float64) / most)).clip(-127)).astype(np.float32)
        else:
            scale = largest / most
        stored = cast(blocks / np.where(scale == 0, np.inf, scale), code, ml_dtypes)

    data, scales = formats.quantize_blocks(x, format, dtype, g)
    assert_same_bits(formats.decode_scales(scales, format), floats(scale[..., 0]))
    assert_same_bits(formats.dequantize_blocks(data, None, format), floats(stored).flatten(1))
    assert_same_bits(formats.dequantize_blocks(data, scales, format), (floats(stored) * floats(scale)).flatten(1))


def test_mxfp4_decodes_as_in_transformers():
    decode = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    data, scales = BYTES.repeat(2, 5, 1), torch.randint(1, 250, (2, 5, 16), dtype=torch.uint8)
    theirs = decode(data.unflatten(2, (16, 16)), scales, dtype=torch.float32)
    assert torch.equal(formats.dequantize_blocks(data, scales, "mxfp4"), theirs.mT.cpu())


@pytest.mark.parametrize("layout", ["128x4", "8x4"])
@pytest.mark.parametrize(("rows", "columns"), [(0, 4), (1, 1), (130, 9), (256, 8)])
def test_tiles_put_each_scale_at_its_offset(layout, rows, columns):
    scales = torch.randint(1, 256, (2, rows, columns), dtype=torch.uint8)
    m, c, padded = torch.arange(rows)[:, None], torch.arange(columns), (columns + 3) // 4 * 4
    if layout == "128x4":
        height, offsets = 128, m // 128 * 128 * padded + c // 4 * 512 + m % 32 * 16 + m % 128 // 32 * 4 + c % 4
    else:
        height, offsets = 8, m // 8 * 8 * padded + c // 4 * 32 + m % 8 * 4 + c % 4
    expected = torch.zeros(2, (rows + height - 1) // height * height, padded, dtype=torch.uint8)
    expected.flatten(1)[:, offsets] = scales
    assert torch.equal(formats.tile_scales(scales, layout), expected)
    assert torch.equal(formats.linear_scales(expected, (2, rows, 32 * columns), "mxfp8", layout), scales)
