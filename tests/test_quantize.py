"""quantize, dequantize and widen. The kernels must give the bits of the formats, which test_formats.py checks."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

import fi_core
from fi_core.formats import BLOCK_SIZES, dequantize_blocks, quantize_blocks, tile_scales, to_fp8
from fi_core.gpu import gpu_finder
from fi_core.kernels.formats import narrow
from fi_core.kernels.parts import Tensor
from fi_gemm import Quantized, dequantize, quantize
from fi_gemm.quantize import launch, operators
from quantize_cases import (
    BYTES,
    E4M3,
    E5M2,
    ROUNDINGS,
    assert_same_bits,
    codes_and_ties,
    finite_sizes,
    global_scale_for,
    hard_rows,
)
from views import sixteen_bit, view_in_nans

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # NumPy, in the interpreter
LAYOUTS = [
    ("fp8", "linear"),
    ("fp8_1x128", "linear"),
    ("fp8_128x128", "linear"),
    ("mxfp8", "128x4"),
    ("mxfp4", "8x4"),
    ("nvfp4", "128x4"),
]


@pytest.fixture(autouse=True)
def _outputs_start_dirty(monkeypatch):
    """So that padding which a kernel skips does not pass for zeros."""
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: new_empty(*args, **kwargs).fill_(3))
    monkeypatch.setattr(operators, "allocate", lambda like, shape, dtype: like.new_empty(shape, dtype=dtype))


def varied(*shape, dtype=torch.float32, device="cpu"):
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()).to(device, dtype)


def checked_quantize(x, format, layout="linear", dtype=E4M3, g=None, **options):
    q = quantize(x, format, dtype=dtype, layout=layout, global_scale=None if g is None else g.to(x.device), **options)
    data, scales = quantize_blocks(x.cpu(), format, dtype, None if g is None else g.view(-1, *[1] * (x.ndim - 1)))
    assert (q.format, q.layout, q.shape) == (format, layout, x.shape)
    assert_same_bits(q.data, data)
    if scales is not None:
        assert_same_bits(
            q.scales, tile_scales(scales if x.ndim < 4 or layout == "linear" else scales.flatten(0, -2), layout)
        )
    if g is not None:
        assert_same_bits(q.factor, 1 / g)
    return q


def checked_dequantize(q, dtype=torch.float32):
    on_cpu, actual = q.to("cpu"), dequantize(q, dtype)
    expected = dequantize_blocks(on_cpu.data, on_cpu.scales, q.format, q.layout)
    if q.factor is not None:
        expected *= on_cpu.factor.view(-1, *[1] * (expected.ndim - 1)) if q.factor.ndim < 2 else on_cpu.factor
    assert_same_bits(actual, expected.to(dtype))
    return actual.cpu()


@pytest.mark.parametrize(("format", "dtype"), ROUNDINGS)
def test_every_code_tie_and_saturation(format, dtype, kernel_device):
    for value in 1.0, 37.3:
        g = global_scale_for(format, value)
        checked_quantize(hard_rows(format, dtype, 1 if g is None else g).to(kernel_device), format, dtype=dtype, g=g)


@pytest.mark.parametrize(("format", "dtype"), ROUNDINGS)
def test_every_code_decodes_under_every_scale(format, dtype, kernel_device):
    data = BYTES.repeat(256, 1).view(torch.uint8 if format.endswith("fp4") else dtype)
    scales = quantize_blocks(dequantize_blocks(data, None, format), format)[1]
    if scales is not None:
        scales = BYTES[:, None].expand_as(scales) if scales.dtype is torch.uint8 else torch.randn_like(scales)
    checked_dequantize(Quantized(format, data, scales).to(kernel_device))


@pytest.mark.parametrize(("format", "dtype"), ROUNDINGS)
def test_zeros_stay_zeros_and_what_is_not_finite_becomes_nan(format, dtype, any_device):
    x = varied(3, 640)
    x[:, 384:512] = 0
    x[0, 5], x[1, 128], x[2, 383] = torch.nan, torch.inf, -torch.inf
    q = checked_quantize(x.to(any_device), format, dtype=dtype, g=global_scale_for(format))
    values, spoilt = checked_dequantize(q), ~x.isfinite()
    spoilt = spoilt.any(0, keepdim=True) if format == "fp8_128x128" else spoilt
    block = BLOCK_SIZES.get(format, 1)
    assert torch.equal(values.isnan(), spoilt.unflatten(1, (-1, block)).any(2).repeat_interleave(block, 1).expand_as(x))
    assert not values[:, 384:512].any()
    assert format == "fp8" or not q.scales[:, 384 // block : 512 // block].any()


def test_the_infinite_global_scale_of_a_zero_tensor_gives_zeros(any_device):
    q = checked_quantize(torch.zeros(2, 32, device=any_device), "nvfp4", g=torch.tensor([torch.inf]))
    assert not dequantize(q).any()


@pytest.mark.parametrize(("format", "layout"), LAYOUTS)
@pytest.mark.parametrize("large_from", [2**30, 0], ids=["small tiles", "large tiles"])
def test_views_off_the_tile_grid(format, layout, large_from, kernel_device, monkeypatch):
    monkeypatch.setattr(launch, "LARGE_PER_SM", large_from)
    for cached in "_choose_quantize", "_choose_dequantize":
        monkeypatch.setattr(launch, cached, getattr(launch, cached).__wrapped__)
    x = view_in_nans(varied(131, 544, dtype=sixteen_bit(kernel_device), device=kernel_device))
    checked_dequantize(checked_quantize(x, format, layout, g=global_scale_for(format)), x.dtype)


def test_any_width_and_strides(kernel_device):
    x = view_in_nans(varied(203, 5, dtype=sixteen_bit(kernel_device), device=kernel_device), margin=1).T
    q = checked_quantize(x, "fp8_1x128", column_major_scales=True)
    assert q.scales.stride() == (1, 8)
    checked_dequantize(q)


def test_groups_have_their_own_padding_and_factors(any_device):
    x = view_in_nans(varied(3, 17, 96, device=any_device))
    q = checked_quantize(x, "nvfp4", "128x4", g=torch.tensor([3.0, 50.0, 0.7]))
    assert q.scales.shape == (3, 128, 8)
    checked_dequantize(q)
    checked_dequantize(Quantized("nvfp4", q.data, q.scales, torch.randn(3, 17, 1, device=any_device), "128x4"))


@pytest.mark.parametrize(("format", "layout"), [("fp8_1x128", "linear"), ("fp8_128x128", "linear"), ("nvfp4", "128x4")])
def test_more_axes_fold(format, layout):
    checked_dequantize(checked_quantize(varied(2, 3, 50, 160), format, layout, g=global_scale_for(format)))


def test_a_factor_for_each_row(any_device):
    q = quantize(varied(19, 64), "nvfp4")
    checked_dequantize(Quantized("nvfp4", q.data, q.scales, torch.randn(19, 1)).to(any_device))


@pytest.mark.parametrize(("format", "most"), [("fp8", 448), ("nvfp4", 448 * 6)])
def test_the_default_global_scale_uses_the_whole_range(format, most):
    x = 1e-4 * varied(9, 64)
    q = quantize(x, format)
    assert dequantize_blocks(q.data, q.scales, format).abs().max() == most
    assert (dequantize(q) - x).norm() < 0.15 * x.norm()
    assert not dequantize(quantize(0 * x, format)).any()


@pytest.mark.parametrize(("format", "layout"), LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 128), (4, 0), (0, 4, 128)])
def test_empty_inputs(format, layout, shape, any_device):
    q = checked_quantize(torch.empty(shape, device=any_device), format, layout, g=global_scale_for(format))
    assert dequantize(q).shape == shape


def widened(q, first_row, rows, indptr=None):
    *groups, _, width = q.shape
    out = view_in_nans(torch.zeros(*groups, rows, width, dtype=sixteen_bit(q.data.device), device=q.data.device))
    launch.widen(gpu_finder.get()(out), q.data, q.scales, q.format, q.layout, indptr, first_row, out)
    assert out._base.isnan().sum() == out._base.numel() - out.numel()
    return out


def test_widen_reads_a_piece_of_folded_groups(kernel_device):
    data, scales = quantize_blocks(varied(3, 50, 96), "nvfp4")
    q = Quantized("nvfp4", data, tile_scales(scales.flatten(0, 1), "128x4"), layout="128x4").to(kernel_device)
    assert_same_bits(widened(q, 9, 30).float(), dequantize_blocks(data, scales, "nvfp4")[:, 9:39])


@pytest.mark.parametrize("sizes", [[5], [0, 130, 0, 3, 128, 1, 0], [1, 0] * 140], ids=["one", "uneven", "many"])
def test_widen_finds_each_groups_tiles(sizes, kernel_device):
    starts = [0, *itertools.accumulate(sizes)]
    data, scales = quantize_blocks(varied(starts[-1], 64), "mxfp4")
    padded = torch.zeros((starts[-1] + 127 * len(sizes)) // 128 * 128, 2, dtype=torch.uint8)
    for group, size in enumerate(sizes):
        padded[(starts[group] + 127 * group) // 128 * 128 :][:size] = scales[starts[group] :][:size]
    q = Quantized("mxfp4", data, tile_scales(padded, "128x4"), layout="128x4_groups")
    expected, indptr = dequantize_blocks(data, scales, "mxfp4"), torch.tensor(starts)
    assert_same_bits(dequantize_blocks(data, q.scales, "mxfp4", q.layout, indptr), expected)
    q, indptr = q.to(kernel_device), indptr.to(kernel_device)
    assert_same_bits(widened(q, 2, len(data) - 2, indptr).float(), expected[2:])
    for wild in -(2**62), 2**31, 2**63 - 1:
        assert widened(q, 0, 5, torch.full_like(indptr, wild)).isfinite().all()


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    piece, g = varied(128, 8192, dtype=torch.bfloat16, device="cuda"), global_scale_for("nvfp4")
    expected, x = checked_quantize(piece, "nvfp4", "128x4", g=g), piece.new_zeros(2**19 + 128, 8192)
    x[-128:] = piece
    q = quantize(x, "nvfp4", layout="128x4", global_scale=g.cuda())
    del x
    assert torch.equal(q.data[-128:], expected.data) and torch.equal(q.scales[-128:], expected.scales)
    assert torch.equal(dequantize(q, torch.bfloat16)[-128:], dequantize(expected, torch.bfloat16))


def test_sizes_make_no_new_kernels():
    with fi_core.dry_run("h100") as specs:
        for shape in itertools.product([1, 77, 5000], [512, 2880, 7168]):
            quantize(torch.empty(shape, device="meta"), "mxfp8", layout="128x4")
    assert len(specs) == 2


def test_fp8_and_fp4_views_are_taken_as_bytes():
    q = quantize(varied(4, 64), "mxfp4")
    viewed = Quantized("mxfp4", q.data.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e8m0fnu))
    assert viewed.data.data_ptr() == q.data.data_ptr() and torch.equal(dequantize(viewed), dequantize(q))


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


X, FP4, FP8 = torch.zeros(5, 64), zeros(5, 32), zeros(5, 64, dtype=E4M3)
MISTAKES = {
    "format is 'int4'": lambda: quantize(X, "int4"),
    "fp8_1x128 needs linear": lambda: quantize(X, "fp8_1x128", layout="128x4"),
    "only linear, 128x4 and 8x4": lambda: quantize(X, "mxfp8", layout="128x4_groups"),
    "x has dtype torch.float64": lambda: quantize(X.double(), "fp8"),
    "x has 1 dimensions": lambda: quantize(X[0], "fp8"),
    "x has rows of 48 .* multiple of 32": lambda: quantize(X[:, :48], "mxfp4"),
    "dtype is torch.float8_e5m2": lambda: quantize(X, "nvfp4", dtype=E5M2),
    "only fp8 and nvfp4 have one": lambda: quantize(X, "mxfp4", global_scale=torch.ones(1)),
    r"global_scale has shape \(5,\)": lambda: quantize(X, "nvfp4", global_scale=torch.ones(5)),
    "global_scale is a float": lambda: quantize(X, "nvfp4", global_scale=1.0),
    "column_major_scales needs linear": lambda: quantize(X, "mxfp8", layout="8x4", column_major_scales=True),
    "q is a Tensor": lambda: dequantize(FP8),
    "dtype is torch.int32": lambda: dequantize(Quantized("fp8", FP8), torch.int32),
    "only grouped_linear": lambda: dequantize(Quantized("mxfp4", FP4, zeros(128, 4), layout="128x4_groups")),
    "data has dtype torch.uint8": lambda: Quantized("fp8", FP4),
    "fp8 has no block scales": lambda: Quantized("fp8", FP8, torch.ones(1)),
    r"scales is None, but nvfp4 needs \(5, 4\)": lambda: Quantized("nvfp4", FP4),
    "scales has dtype torch.float8_e4m3fn": lambda: Quantized("mxfp4", FP4, zeros(5, 2, dtype=E4M3)),
    r"needs \(128, 4\) in 128x4": lambda: Quantized("mxfp4", FP4, zeros(5, 2), layout="128x4"),
    r"needs \(1, 1\)": lambda: Quantized("fp8_128x128", FP8, torch.ones(5, 1)),
    "must be contiguous": lambda: Quantized("mxfp4", FP4, zeros(4, 8).T, layout="8x4"),
    r"needs one element or \(5, 1\)": lambda: Quantized("fp8", FP8, factor=torch.ones(5)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


@triton.jit
def store_narrowed(x, out, size: tl.constexpr):
    places = tl.arange(0, size)
    tl.store(out + places, narrow(tl.load(x + places), Tensor(out, (size,), (1,))))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_other_kernels_round_to_fp8_as_the_quantisers_do(dtype, kernel_device):
    """Launched directly, a kernel takes the path of GPUs before sm_90, where Triton's own cast rounds twice."""
    if dtype is E4M3 and kernel_device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("Triton has no e4m3 before sm_89")
    values = torch.cat([codes_and_ties(finite_sizes(dtype)), torch.tensor([1e30, torch.inf, torch.nan])])
    values = torch.nn.functional.pad(torch.cat([values, -values]), (0, 2048 - 2 * len(values)))
    out = torch.empty(2048, dtype=dtype, device=kernel_device)
    store_narrowed[(1,)](values.to(kernel_device), out, 2048)
    assert_same_bits(out.cpu(), to_fp8(values, dtype))
