"""FlashInfer's products, against formats and layouts that are written out here from their definitions.

Most cases have at most 8 rows and a bf16 output, so that on a GPU they share their kernels.
"""

import inspect
import itertools
import re
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fi_core
import fi_gemm
import fi_trace
from fi_core.examples import Inputs
from fi_core.testing import assert_matches
from fi_gemm.adapters.products import dense
from fi_gemm.adapters.products.examples import EXAMPLES

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
NAN_SCALE = 255  # in e4m3 and in ue8m0
M, N, K = 7, 160, 576


def up(size, step):
    return -(-size // step) * step


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def with_byte_scales(format, *shape, dtype=E4M3):
    """Random data, its linear scales, and the values that they stand for."""
    block = 16 if format == "nvfp4" else 32
    if format == "mxfp8":
        data = normal(*shape, dtype=dtype)
        stored = data.double()
    else:
        codes = torch.randint(16, shape)
        data, stored = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]
    scales = torch.randint(*((40, 64) if format == "nvfp4" else (124, 129)), (*shape[:-1], shape[-1] // block)).byte()
    sizes = scales.view(E4M3).double() if format == "nvfp4" else 2 ** (scales.double() - 127)
    return data, scales, stored * sizes.repeat_interleave(block, -1)


def with_fp32_scales(block_rows, *shape, dtype=E4M3):
    *groups, rows, depth = shape
    data, scales = normal(*shape, dtype=dtype), torch.rand(*groups, -(-rows // block_rows), -(-depth // 128)) + 0.1
    return (
        data,
        scales,
        data.double() * scales[..., torch.arange(rows) // block_rows, :][..., torch.arange(depth) // 128],
    )


def swizzle(scales, tile=128):
    """Flat, with NaN in the padding."""
    rows, columns = scales.shape
    m, c, width = torch.arange(rows)[:, None], torch.arange(columns), up(columns, 4)
    if tile == 128:
        offsets = m // 128 * 128 * width + c // 4 * 512 + m % 32 * 16 + m % 128 // 32 * 4 + c % 4
    else:
        offsets = m // 8 * 8 * width + c // 4 * 32 + m % 8 * 4 + c % 4
    return torch.full((up(rows, tile) * width,), NAN_SCALE, dtype=torch.uint8).index_put((offsets,), scales)


def swizzle_2d(scales, tile=128):
    return swizzle(scales, tile).view(-1, up(scales.shape[1], 4))


def swizzle_each(scales):
    return torch.stack([swizzle_2d(matrix) for matrix in scales])


def shuffle(matrix):
    old = torch.arange(len(matrix))
    new = old // 32 * 32 + old % 4 * 8 + old % 32 // 4
    return matrix.view(torch.uint8)[new.argsort()].view(matrix.dtype)


def indptr_of(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def by_groups(x, weights, lengths):
    return torch.cat([rows @ weight.T for rows, weight in zip(x.split(lengths), weights, strict=True)])


@pytest.fixture
def call(device):
    """Calls a function on copies on the device that keep their strides, gaps included."""

    def moved(value):
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)

    return lambda function, *args, **kwargs: function(*moved(args), **{name: moved(x) for name, x in kwargs.items()})


# 16-bit


@pytest.mark.parametrize("rows", [0, M])
def test_mm_bf16(rows, call):
    a, w, bias = normal(rows, K), normal(N, K), normal(N)
    assert_matches(call(fi_gemm.mm_bf16, a, w.T, bias), a.double() @ w.double().T + bias)


def test_mm_bf16_takes_any_views_and_fills_only_its_out(device):
    a, b = normal(M, 2 * K).to(device)[:, K:], normal(K, N).to(device)
    whole = torch.zeros(M, 2 * N, dtype=FP16, device=device)
    out = whole[:, :N]
    assert fi_gemm.mm_bf16(a, b, None, True, out, FP16, "tgv") is out
    assert_matches(out, a.double() @ b.double())
    assert not whole[:, N:].any()


def test_bmm_bf16(call):
    a, w = normal(3, M, K), normal(3, N, K)
    assert_matches(call(fi_gemm.bmm_bf16, a, w.mT), a.double() @ w.double().mT)


def test_tinygemm(device):
    x, w, bias, out = (normal(*shape).to(device) for shape in [(M, 2880), (32, 2880), (32,), (M, 32)])
    assert fi_gemm.tinygemm_bf16(x, w, out, bias) is None
    assert_matches(out, x.double() @ w.double().T + bias)


def test_the_router_keeps_the_bits_of_fp32(device):
    x, w = (torch.randint(-9, 10, (rows, 7168), device=device).to(BF16) for rows in (M, 256))  # every sum is exact
    out = torch.empty(M, 256, device=device)
    assert fi_gemm.mm_M1_16_K7168_N256(x, w.T, out) is None
    assert torch.equal(out.double(), x.double() @ w.double().T)


@pytest.mark.parametrize("column_major", [True, False])
@pytest.mark.parametrize("indices", [None, [2, 0, 2, 4]])
def test_segments(column_major, indices, call):
    lengths, run = [3, 0, 1, 4], fi_gemm.SegmentGEMMWrapper(torch.empty(0)).run
    x, w = normal(8, K, dtype=FP16), normal(5, N, K, dtype=FP16)
    weights, ids = w if column_major else w.mT.contiguous(), indices and torch.tensor(indices)
    exact = by_groups(x.double(), w.double()[indices or [0, 1, 2, 3]], lengths)
    run = partial(call, run, x, weights, 4, column_major, weight_indices=ids)
    assert_matches(run(seg_lens=torch.tensor(lengths)), exact)
    assert_matches(run(seg_lens=torch.tensor([8, 0, 0, 0]), seg_indptr=indptr_of(lengths, torch.int64)), exact)


def test_segment_lengths_may_be_on_the_host_and_leave_rows_of_zeros(device):
    x, w = normal(8, K, dtype=FP16).to(device), normal(2, N, K, dtype=FP16).to(device)
    out = fi_gemm.SegmentGEMMWrapper(x).forward(x, w, 2, True, seg_lens=torch.tensor([2, 3]))
    assert_matches(out[:5], by_groups(x[:5].double(), w.double(), [2, 3]))
    assert not out[5:].any()


# FP8 with fp32 scales


@pytest.mark.parametrize("arranged", [True, False])
def test_mm_fp8(arranged, call):
    a, w = normal(M, 384, dtype=E4M3), normal(N, 384, dtype=E4M3)
    b = shuffle(w).view(N, 3, 128).transpose(0, 1).contiguous() if arranged else w
    assert_matches(call(fi_gemm.mm_fp8, a, b, torch.tensor(0.3)), 0.3 * a.double() @ w.double().T)


@pytest.mark.parametrize(("dtypes", "has_bias"), [((E4M3, E4M3), False), ((E5M2, E4M3), True)])
def test_bmm_fp8(dtypes, has_bias, call):
    a, w = normal(M, 3, K, dtype=dtypes[0]).transpose(0, 1), normal(3, N, K, dtype=dtypes[1])  # heads, as MLA has them
    bias = normal(N) if has_bias else None
    out = call(fi_gemm.bmm_fp8, a, w.mT, torch.tensor(0.3), torch.tensor([1.7]), BF16, bias=bias)
    assert_matches(out, 0.3 * 1.7 * a.double() @ w.double().mT + (bias if has_bias else 0))


def padded_columns(scales):
    return torch.nn.functional.pad(scales.T, (0, -len(scales) % 4), value=torch.nan).contiguous()


INPUT_SCALES = {
    "[C, M]": lambda scales: padded_columns(scales)[:, : len(scales)],
    "[C, up(M)]": padded_columns,
    "[M, C] by column": lambda scales: padded_columns(scales)[:, : len(scales)].T,
    "[M, C]": lambda scales: scales,
}


@pytest.mark.parametrize(
    ("rows", "depth", "form"),
    [(*size, form) for size in [(M, 384), (3, 384), (1, 256), (4, 512)] for form in INPUT_SCALES][:-1],
)
def test_blockscale_follows_the_shape_and_strides_of_the_input_scale(rows, depth, form, call):
    """The case left out, a contiguous 4 x 4, cannot be told from `[C, M]`."""
    (a, a_scale, x), (b, b_scale, w) = with_fp32_scales(1, rows, depth), with_fp32_scales(128, N, depth)
    assert_matches(call(fi_gemm.fp8_blockscale_gemm_sm90, a, b, INPUT_SCALES[form](a_scale), b_scale), x @ w.T)


def test_blockscale_takes_a_scale_for_each_row_of_the_weight(call):
    (a, a_scale, x), (b, b_scale, w) = with_fp32_scales(1, M, K), with_fp32_scales(1, N, K)
    assert_matches(call(fi_gemm.fp8_blockscale_gemm_sm90, a, b, a_scale, b_scale), x @ w.T)


def through_fp8(matrix, block_rows):
    blocks = matrix.float().view(-1, block_rows, matrix.shape[1] // 128, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return ((blocks / scales).to(E4M3).double() * scales).nan_to_num(0).view(matrix.shape)


@pytest.mark.parametrize("weight_is_fp8", [True, False])
def test_blockscale_quantises_16_bit_operands(weight_is_fp8, call):
    a, (b, b_scale, w) = normal(M, 384), with_fp32_scales(128, 256, 384)
    a[2, 128:256] = 0
    if not weight_is_fp8:
        b, b_scale, w = w.to(BF16), None, through_fp8(w.to(BF16), 128)
    assert_matches(call(fi_gemm.fp8_blockscale_gemm_sm90, a, b, None, b_scale), through_fp8(a, 1) @ w.T)


def test_blockscale_quantises_a_long_input_in_pieces(device, monkeypatch):
    a, (b, b_scale, w) = normal(600, 128), with_fp32_scales(128, 64, 128)
    heights = []
    monkeypatch.setattr(dense, "_QUANTIZED_AT_ONCE", 300 * 128)
    monkeypatch.setattr(dense, "quantize", lambda x, format: heights.append(len(x)) or fi_gemm.quantize(x, format))
    out = fi_gemm.fp8_blockscale_gemm_sm90(a.to(device), b.to(device), None, b_scale.to(device))
    assert heights == [256, 256, 88]
    assert_matches(out, through_fp8(a, 1) @ w.T)


def test_a_granularity_that_is_no_triple_is_named():
    b, scale, _ = with_fp32_scales(128, 128, 128)
    with pytest.raises(ValueError, match="scale_granularity_mnk is 128"):
        fi_gemm.gemm_fp8_nt_groupwise(b, b, scale, scale, "K", scale_granularity_mnk=128)


def in_mode(mode, *scales):
    return [x if mode == "K" else x.mT.contiguous() for x in scales]


@pytest.mark.parametrize("mode", ["K", "MN"])
@pytest.mark.parametrize(("rows", "block_rows"), [(M, 1), (200, 128)])
def test_groupwise(mode, rows, block_rows, call):
    (a, a_scale, x), (b, b_scale, w) = with_fp32_scales(block_rows, rows, K), with_fp32_scales(128, N, K)
    out = call(fi_gemm.gemm_fp8_nt_groupwise, a, b, *in_mode(mode, a_scale, b_scale), mode, 2, (block_rows, 128, 128))
    assert_matches(out, x @ w.T)


@pytest.mark.parametrize("mode", ["K", "MN"])
def test_grouped_groupwise(mode, call):
    lengths = [3, 0, 4, 0]
    (a, a_scale, x), (b, b_scale, w) = with_fp32_scales(1, M, K), with_fp32_scales(128, 4, N, K)
    scales = in_mode(mode, a_scale, b_scale)
    out = call(fi_gemm.group_gemm_fp8_nt_groupwise, a, b, *scales, indptr_of(lengths), scale_major_mode=mode)
    assert_matches(out, by_groups(x, w, lengths))


def check_masked(out, exact, counts):
    """`out` was all ones."""
    for group, count in enumerate(counts):
        assert_matches(out[group, :count], exact[group, :count])
        assert (out[group, count:] == 1).all()


def test_batch_deepgemm_reads_and_writes_only_the_counted_rows(call):
    counts, out = [M, 0, 2], torch.ones(3, M, N, dtype=BF16)
    (a, a_scale, x), (b, b_scale, w) = with_fp32_scales(1, 3, M, K), with_fp32_scales(128, 3, N, K)
    a_scale[2, 2:] = torch.nan
    out = call(fi_gemm.batch_deepgemm_fp8_nt_groupwise, a, b, a_scale, b_scale, torch.tensor(counts).int(), 3, out=out)
    check_masked(out, x @ w.mT, counts)


# Byte scales


@pytest.mark.parametrize(("tile", "backend"), [(128, "auto"), (8, "cudnn"), (128, "trtllm")])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_mm_with_byte_scales(format, tile, backend, call):
    (a, a_scales, x), (b, b_scales, w) = with_byte_scales(format, M, K), with_byte_scales(format, N, K)
    if backend == "trtllm":
        b, b_scales = shuffle(b), shuffle(b_scales)
    options = dict(use_8x4_sf_layout=tile == 8, backend=backend)
    if format == "mxfp8":
        assert_matches(call(fi_gemm.mm_mxfp8, a, b.T, swizzle(a_scales, tile), swizzle(b_scales), **options), x @ w.T)
    else:
        options |= dict(block_size=32, use_nvfp4=False) if format == "mxfp4" else {}
        scales = swizzle_2d(a_scales, tile), swizzle_2d(b_scales).T
        assert_matches(call(fi_gemm.mm_fp4, a, b.T, *scales, torch.tensor(0.3), **options), 0.3 * x @ w.T)


def test_mm_fp4_takes_typed_views_and_nominal_shapes(device):
    (a, a_scales, x), (b, b_scales, w) = with_byte_scales("nvfp4", M, K), with_byte_scales("nvfp4", N, K)
    a, b = (data.to(device).view(torch.float4_e2m1fn_x2) for data in (a, b))
    a_scales, b_scales = (swizzle(scales).to(device).view(E4M3) for scales in (a_scales, b_scales))
    assert_matches(fi_gemm.mm_fp4(a, b.T, a_scales.view(-1, 4), b_scales, torch.ones(1, device=device)), x @ w.T)


@pytest.mark.parametrize(("rows", "width"), [(16, 128), (17, 128), (129, 128), (16, 72)])
def test_scale_tiles_may_cross_a_batch_boundary(rows, width, device):
    a, w = normal(2, rows, 128).to(device), normal(2, width, 128).to(device)
    a, w = (x * 2.0 ** torch.randint(-4, 4, (*x.shape[:2], 1), device=device).to(BF16) for x in (a, w))
    (a8, a_scales), (w8, w_scales) = fi_gemm.mxfp8_quantize(a), fi_gemm.mxfp8_quantize(w)
    out = fi_gemm.bmm_mxfp8(a8, w8.mT, a_scales, w_scales, BF16)

    def alone(matrix):
        data, scales = fi_gemm.mxfp8_quantize(matrix, is_sf_swizzled_layout=False)
        return data.double() * 2 ** (scales.double() - 127).repeat_interleave(32).view(data.shape)

    for batch in range(2):
        assert_matches(out[batch], alone(a[batch]) @ alone(w[batch]).T)


@pytest.mark.parametrize("spare_rows", [0, 256])
@pytest.mark.parametrize(("a_format", "b_format"), [("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")])
def test_groups_with_byte_scales(a_format, b_format, spare_rows, call):
    lengths = [4, 0, 133, 3]
    indptr = indptr_of(lengths)
    (a, a_scales, x), (b, b_scales, w) = with_byte_scales(a_format, 140, K), with_byte_scales(b_format, 4, N, K)
    starts = (indptr + 127 * torch.arange(5)) // 128 * 128
    spread = torch.full((starts[-1] + spare_rows, a_scales.shape[1]), NAN_SCALE, dtype=torch.uint8)
    for start, own in zip(starts, a_scales.split(lengths), strict=False):
        spread[start : start + len(own)] = own
    operands = a, b, swizzle_2d(spread), swizzle_each(b_scales), indptr
    if b_format == "mxfp4":
        assert_matches(call(fi_gemm.group_gemm_mxfp4_nt_groupwise, *operands), by_groups(x, w, lengths))
    else:
        alpha = torch.randn(4)
        out = call(fi_gemm.group_gemm_nvfp4_nt_groupwise, *operands, alpha)
        assert_matches(out, by_groups(x, w * alpha[:, None, None], lengths))


def six_axes(scales):
    """Entry (m, c) of group g is at [m % 32, m % 128 // 32, m // 128, c % 4, c // 4, g]."""
    tiles = swizzle_each(scales)
    groups, rows, width = tiles.shape
    return tiles.as_strided((32, 4, rows // 128, 4, width // 4, groups), (16, 4, 128 * width, 1, 512, rows * width))


@pytest.mark.parametrize(
    ("format", "ab_dtype", "rhs_scales"),
    [
        ("nvfp4", "float4_e2m1fn", six_axes),
        ("nvfp4", "float4_e2m1fn", swizzle_each),  # as SGLang passes its weights
        ("mxfp4", "float4_e2m1fn", six_axes),
        ("mxfp8", "float8_e5m2", six_axes),
    ],
)
def test_masked(format, ab_dtype, rhs_scales, call, device):
    counts, alpha = [2, M, 0], torch.randn(3)
    (a, a_scales, x), (b, b_scales, w) = (with_byte_scales(format, 3, rows, K, dtype=E5M2) for rows in (M, N))
    a_scales[0, 2:] = NAN_SCALE
    out = torch.ones(3, M, N, dtype=BF16, device=device)
    sf_dtype, block = ("float8_e4m3fn", 16) if format == "nvfp4" else ("float8_e8m0fnu", 32)
    options = dict(ab_dtype=ab_dtype, sf_dtype=sf_dtype, c_dtype="bfloat16", sf_vec_size=block, alpha_dtype="float32")
    options |= dict(mma_tiler_mn=(128, 128), dst_signals=None, num_ranks=0, is_swap_ab=False)
    lhs, rhs = (a.permute(1, 2, 0), six_axes(a_scales)), (b.permute(1, 2, 0), rhs_scales(b_scales))
    run = partial(fi_gemm.grouped_gemm_nt_masked, out=out.permute(1, 2, 0), **options)
    assert call(run, lhs, rhs, masked_m=torch.tensor(counts).int(), alpha=alpha.view(1, 1, 3)) is None
    check_masked(out, alpha[:, None, None] * x @ w.mT, counts)


# What holds for them all


def product_calls(example):
    calls = []
    with fi_core.observe(lambda call, proceed: calls.append(call.arguments)):
        example()
    return [arguments for arguments in calls if "w" in arguments]


def arguments_of(name):
    example = EXAMPLES[name](Inputs("cpu"))
    return example.func, inspect.signature(example.func).bind(*example.args, **example.keywords).arguments


@pytest.mark.parametrize("name", EXAMPLES)
def test_weights_and_their_scales_are_read_where_they_lie(name):
    function, given = arguments_of(name)
    memory = {x.untyped_storage().data_ptr() for x in tree_leaves(given) if isinstance(x, torch.Tensor)}
    [used] = product_calls(partial(function, **given))
    assert {x.untyped_storage().data_ptr() for x in (used["w"], used["w_scales"]) if x is not None} <= memory
    assert not used["w_constant"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_has_a_definition(name):
    function, given = arguments_of(name)
    definition = fi_trace.fi_trace(function, **given)
    assert any(name in tag for tag in definition["tags"]) and "def run(" in definition["reference"]


@pytest.mark.parametrize("name", ["mm_bf16", "bmm_fp8", "gemm_fp8_nt_groupwise", "mm_mxfp8", "mm_fp4"])
def test_batch_invariance_reaches_the_operator(name):
    [used] = product_calls(partial(EXAMPLES[name](Inputs("cpu")), batch_invariant=True))
    assert used["batch_invariant"]


SPOILERS = {
    "dtype": torch.Tensor.double,
    "size": lambda x: x.new_empty([size + 1 for size in x.shape]),
    "type": lambda x: 1.0,
}


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_error_names_the_tensor_that_is_wrong(name, fault):
    function, given = arguments_of(name)
    spoil = SPOILERS[fault]
    for argument, value in given.items():
        if isinstance(value, torch.Tensor):
            variants = [spoil(value)]
        elif isinstance(value, tuple):
            variants = [(spoil(value[0]), value[1]), (value[0], spoil(value[1]))]
        else:
            continue
        for variant in variants:
            with pytest.raises(TypeError if fault == "type" else ValueError, match=rf"\b{argument}\b"):
                function(**given | {argument: variant})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "mm_fp4",
            {"a_descale": lambda x: x[:M]},
            "a_descale has 112 scales, but needs 2048: (128, 16) in the layout 128x4",
        ),
        ("mm_fp4", {"use_8x4_sf_layout": True}, "a_descale has 2048 scales, but needs 128: (8, 16) in the layout 8x4"),
        ("mm_fp4", {"b_descale": torch.Tensor.contiguous}, "b_descale has strides (256, 1), but must be .T of"),
        ("mm_fp4", {"a_descale": torch.Tensor.t}, "a_descale has its scales out of order in memory"),
        ("mm_fp4", {"block_size": 32}, "block_size is 32, but must be 16 with use_nvfp4=True"),
        ("mm_fp4", {"b": lambda b: b[:, :144], "backend": "trtllm"}, "b has 144 outputs, but a shuffled weight needs"),
        ("mm_fp4", {"a": lambda a: a[:, :4], "b": lambda b: b[:4]}, "a has rows of 8 elements, but nvfp4 needs a"),
        ("mm_fp4", {"out_dtype": torch.int8}, "out_dtype is torch.int8, but must be torch.bfloat16 or"),
        ("mm_fp4", {"out": torch.empty(M, 192, dtype=FP16)}, "out has dtype torch.float16, but needs torch.bfloat16"),
        ("mm_mxfp8", {"b_descale": lambda x: x.view(256, 8)}, "b_descale has shape (256, 8), but needs 1 dimension"),
        ("mm_fp8", {"b": lambda b: b.view(4, 192, 64)}, "b has shape (4, 192, 64), but needs (2, 192, 128)"),
        ("gemm_fp8_nt_groupwise", {"scale_major_mode": "MN"}, "a_scale has shape (7, 2), but needs (2, 7)"),
        ("gemm_fp8_nt_groupwise", {"scale_major_mode": None}, "scale_major_mode is None, but must be 'MN' or 'K'"),
        ("gemm_fp8_nt_groupwise", {"scale_granularity_mnk": (1, 64, 128)}, "scale_granularity_mnk is (1, 64, 128)"),
        ("fp8_blockscale_gemm_sm90", {"weight_scale": None}, "weight_scale is None, but weight has dtype"),
        ("fp8_blockscale_gemm_sm90", {"input_scale": torch.ones(M, 2)}, "input_scale is given, but input has dtype"),
        (
            "fp8_blockscale_gemm_sm90",
            {"input": lambda x: x.to(E4M3), "input_scale": torch.ones(M, 4)},
            "input_scale has shape (7, 4), but needs (2, 7) or (7, 2)",
        ),
        ("SegmentGEMMWrapper", {"seg_lens": None}, "seg_lens and seg_indptr are None"),
        ("SegmentGEMMWrapper", {"weight_indices": None}, "weights has 2 matrices, but without weight_indices needs 3"),
        ("group_gemm_nvfp4_nt_groupwise", {"a_scale": lambda x: x[:128]}, "a_scale has 2048 scales, but needs 4096"),
        ("grouped_gemm_nt_masked", {"sf_vec_size": 32}, "are ('float4_e2m1fn', 'float8_e4m3fn', 32), but must be"),
        ("grouped_gemm_nt_masked", {"c_dtype": "float16"}, "out has dtype torch.bfloat16, but needs torch.float16"),
        ("grouped_gemm_nt_masked", {"lhs": lambda x: (x[0], x[1].contiguous())}, "lhs[1] has its scales out of order"),
        ("grouped_gemm_nt_masked", {"alpha_dtype": "float16"}, "alpha_dtype is 'float16', but alpha has dtype"),
    ],
)
def test_an_error_gives_what_is_expected(name, changes, message):
    function, given = arguments_of(name)
    changed = {key: change(given[key]) if callable(change) else change for key, change in changes.items()}
    with pytest.raises(ValueError, match=re.escape(message)):
        function(**given | changed)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("gemm_fp8_nt_groupwise", "backend", "trtllm"),
        ("bmm_mxfp8", "out_scale", torch.zeros(1)),
        ("grouped_gemm_nt_masked", "dst_signals", torch.zeros(2)),
        ("grouped_gemm_nt_masked", "is_combine_fusion", True),
        ("grouped_gemm_nt_masked", "activation_type", 0),
        ("grouped_gemm_nt_masked", "c_dtype", "float8_e4m3fn"),
    ],
)
def test_an_unimplemented_option_is_refused(name, option, value):
    with pytest.raises(NotImplementedError, match=option):
        EXAMPLES[name](Inputs("cpu"))(**{option: value})
