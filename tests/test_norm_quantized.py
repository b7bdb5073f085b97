from functools import partial

import pytest
import torch

import fi_core
import fi_gemm
from fi_core import ops
from fi_core.testing import assert_matches
from norm_cases import (
    assert_fp4_blocks,
    assert_fp8_blocks,
    assert_guard_untouched,
    assert_rounded,
    guarded,
    round_fp8,
)
from views import assert_margin_untouched, sixteen_bit, view_in_nans

E4M3, E5M2, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2


def inputs(device, *shape):
    """The input, the residual and the weight."""
    return [view_in_nans(torch.randn(s, dtype=sixteen_bit(device), device=device)) for s in (shape, shape, shape[-1:])]


def exact_norm(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps)


@pytest.mark.parametrize(
    ("shape", "dtype", "as_tensor"),
    [((3, 4096), E4M3, True), ((2, 1001), E5M2, True), ((5, 3, 72), E4M3, False)],
    ids=str,
)
def test_fp8_divides_by_its_scale_and_saturates(shape, dtype, as_tensor, any_device):
    x, _, weight = inputs(any_device, *shape)
    out, scale = guarded(any_device, dtype, *shape), 2.1 / torch.finfo(dtype).max
    assert ops.rmsnorm_quant(out, x, weight, torch.tensor(scale, device=any_device) if as_tensor else scale) is None
    assert_rounded(out, exact_norm(x, weight) / scale, partial(round_fp8, dtype=dtype))
    assert out.float().max() == torch.finfo(dtype).max
    assert_guard_untouched(out)


def test_fp8_after_an_add_leaves_the_input(any_device):
    x, residual, weight = inputs(any_device, 3, 4096)
    out, before, total = guarded(any_device, E4M3, 3, 4096), x.clone(), x.float() + residual.float()
    ops.fused_add_rmsnorm_quant(out, x, residual, weight, torch.full((1,), 0.3, device=any_device), 0.5)
    assert_rounded(out, exact_norm(total, weight, 0.5) / 0.3, round_fp8)
    assert torch.equal(x, before) and torch.equal(residual, total.to(x.dtype))


@pytest.mark.parametrize(
    ("shape", "adds", "gemma"),
    [
        ((3, 4096), False, False),
        ((5, 7168), True, False),
        ((2, 1001), True, True),
        ((7, 3, 72), False, True),
        ((3, 1), False, False),
        ((2, 20_000), True, False),
        ((2, 2, 1024), True, False),
    ],
    ids=str,
)
def test_fp8_blocks_into_views(shape, adds, gemma, any_device):
    x, residual, weight = inputs(any_device, *shape)
    out, scales = (
        guarded(any_device, E4M3, *shape),
        guarded(any_device, torch.float32, *shape[:-1], -(-shape[-1] // 128)),
    )
    before, total = x.clone(), x.float() + adds * residual.float()
    ops.rmsnorm_fp8_blocks(x, weight, residual=residual if adds else None, gemma=gemma, out=out, scales=scales)
    assert_fp8_blocks(out, scales, exact_norm(total, weight.double() + gemma))
    assert torch.equal(x, before) and torch.equal(residual, total.to(x.dtype)) == adds
    assert_guard_untouched(out, scales)
    assert_margin_untouched(residual)


@pytest.mark.gpu
def test_fp8_blocks_do_not_depend_on_the_number_of_rows():
    """A few rows have a kernel of their own."""
    x, residual, weight = inputs(torch.device("cuda"), 300, 7168)
    few, many = (ops.rmsnorm_fp8_blocks(x[:rows], weight, residual=residual[:rows].clone()) for rows in (5, 300))
    assert all(torch.equal(a.float(), b[:5].float()) for a, b in zip(few, many, strict=True))


@pytest.mark.parametrize("shape", [(5, 4096), (3, 2, 4096)], ids=str)
def test_the_product_takes_fp8_blocks_without_a_copy(shape):
    x, _, weight = inputs(torch.device("cpu"), *shape)
    w, calls = fi_gemm.quantize(torch.randn(128, 4096), "fp8_128x128"), []
    data, scales = ops.rmsnorm_fp8_blocks(x, weight)
    ours = fi_gemm.Quantized("fp8_1x128", data, scales)
    with fi_core.observe(lambda call, proceed: (calls.append(call), proceed())):
        product = fi_gemm.linear(ours, w)
    assert_matches(product, fi_gemm.dequantize(ours) @ fi_gemm.dequantize(w).T)
    assert {data.data_ptr(), scales.data_ptr()} <= {
        t.data_ptr() for t in calls[0].arguments.values() if torch.is_tensor(t)
    }
    assert scales.flatten(0, -2).stride() == (1, 8)


@pytest.mark.parametrize(
    ("shape", "size", "scale_format", "global_scale"),
    [
        ((3, 4096), 16, None, 37.0),
        ((5, 3, 96), 32, None, None),
        ((3, 80), 16, "ue8m0", None),
        ((3, 2880), 32, "e4m3", 37.0),
    ],
    ids=str,
)
def test_fp4(shape, size, scale_format, global_scale, any_device):
    x, _, weight = inputs(any_device, *shape)
    scale = global_scale and torch.full((1,), global_scale, device=any_device)
    data, scales = ops.rmsnorm_fp4quant(x, weight, global_scale=scale, block_size=size, scale_format=scale_format)
    assert (data.dtype, scales.dtype) == (FP4, E4M3 if global_scale else torch.uint8)
    assert_fp4_blocks(data, scales, exact_norm(x, weight) * (global_scale or 1), size)


@pytest.mark.filterwarnings("ignore:.* encountered")
@pytest.mark.parametrize(
    ("shape", "size"),
    [((13, 10, 80), 16), ((3, 160), 32), pytest.param((2, 16_416), 32, marks=pytest.mark.gpu)],
    ids=str,
)
def test_swizzled_scales_are_padded_with_zeros(shape, size, any_device):
    x, residual, weight = inputs(any_device, *shape)
    rows, columns, total = x[..., 0].numel(), shape[-1] // size, x.float() + residual.float()
    padded, dtype = -(-columns // 4) * 4, E4M3 if size == 16 else torch.uint8
    data = guarded(any_device, FP4, *shape[:-1], shape[-1] // 2)
    scales = guarded(any_device, dtype, -(-rows // 128) * 128 * padded)
    results = ops.add_rmsnorm_fp4quant(x, residual, weight, data, scales, None, 0.0, size, is_sf_swizzled_layout=True)
    assert results[0] is data and results[1] is scales
    m, c, flat = torch.arange(rows)[:, None], torch.arange(columns), scales.view(torch.uint8).cpu()
    linear = flat[m // 128 * 128 * padded + c // 4 * 512 + m % 32 * 16 + m % 128 // 32 * 4 + c % 4]
    assert_fp4_blocks(data, linear.view(*shape[:-1], columns).view(dtype), exact_norm(total, weight, 0.0), size)
    assert flat.count_nonzero() == linear.count_nonzero()
    assert torch.equal(residual, total.to(x.dtype))
    assert_guard_untouched(data, scales)


def test_the_dtype_of_out_picks_the_format_after_silu(any_device):
    x, _, weight = inputs(any_device, 3, 4096)
    exact = torch.nn.functional.silu(exact_norm(x, weight))
    outs = None, guarded(any_device, E4M3, 3, 4096), guarded(any_device, FP4, 3, 2048)
    plain, fp8, (fp4, scales) = (ops.fused_rmsnorm_silu(x, weight, out=out) for out in outs)
    assert plain.dtype is x.dtype and fp8 is outs[1] and fp4 is outs[2] and scales.dtype is E4M3
    assert_matches(plain, exact)
    assert_rounded(fp8, exact, round_fp8)
    assert_fp4_blocks(fp4, scales, exact, 16)


def test_new_fp4_outputs_compile():
    x, _, weight = inputs(torch.device("cpu"), 3, 96)
    call = partial(ops.rmsnorm_fp4quant, is_sf_swizzled_layout=True)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")(x, weight)
    assert [(result.dtype, result.shape) for result in compiled] == [(FP4, (3, 48)), (E4M3, (128 * 8,))]
    assert all(
        torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(compiled, call(x, weight), strict=True)
    )


@pytest.mark.parametrize("shape", [(3, 0, 2560), (0, 64), (4, 0)], ids=str)
def test_empty(shape, any_device):
    x, weight = torch.ones(shape, device=any_device), torch.ones(shape[-1], device=any_device)
    ops.rmsnorm_quant(torch.empty_like(x, dtype=E4M3), x, weight, 1.0)
    assert ops.rmsnorm_fp8_blocks(x, weight)[1].shape == (*shape[:-1], -(-shape[-1] // 128))
    assert ops.rmsnorm_fp4quant(x, weight, is_sf_swizzled_layout=True)[1].shape == (0,)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(175_000, 12_288, dtype=torch.float16, device="cuda")
    weight = torch.randn(12_288, dtype=torch.float16, device="cuda")
    (data, scales), (codes, bytes) = ops.rmsnorm_fp8_blocks(x, weight), ops.rmsnorm_fp4quant(x, weight, block_size=32)
    assert_fp8_blocks(data[-4:], scales[-4:], exact_norm(x[-4:], weight))
    assert_fp4_blocks(codes[-4:], bytes[-4:], exact_norm(x[-4:], weight), 32)


@pytest.mark.gpu
def test_fp4_after_an_add_of_more_than_2_to_the_31_elements():
    x, residual = (torch.randn(175_000, 12_288, dtype=torch.float16, device="cuda") for _ in range(2))
    weight, total = torch.randn(12_288, dtype=torch.float16, device="cuda"), x[-4:].float() + residual[-4:].float()
    codes, bytes = ops.add_rmsnorm_fp4quant(x, residual, weight, block_size=32)
    assert_fp4_blocks(codes[-4:], bytes[-4:], exact_norm(total, weight), 32)
    assert_matches(residual[-4:], total)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: ops.rmsnorm_quant(x, x, w, 1.0), ValueError, "out has dtype torch.float32"),
        (lambda x, w: ops.rmsnorm_quant(x.to(E4M3), x, w, w), ValueError, r"scale has shape \(48,\)"),
        (lambda x, w: ops.rmsnorm_quant(x.to(E4M3), x, w, 0.0), ValueError, "scale is 0.0, but must be positive"),
        (lambda x, w: ops.rmsnorm_quant(x.to(E4M3), x, w, None), TypeError, "scale is a NoneType"),
        (lambda x, w: ops.rmsnorm_fp8_blocks(x, w, scales=x), ValueError, r"scales has shape \(2, 48\).* \(2, 1\)"),
        (lambda x, w: ops.rmsnorm_fp8_blocks(x, w, residual=x.half()), ValueError, "residual has dtype"),
        (lambda x, w: ops.rmsnorm_fp4quant(x, w, block_size=8), ValueError, "block_size is 8"),
        (lambda x, w: ops.rmsnorm_fp4quant(x, w, block_size=32), ValueError, "48 elements.* multiple of 32"),
        (lambda x, w: ops.rmsnorm_fp4quant(x, w, scale_format="e5m2"), ValueError, "scale_format is 'e5m2'"),
        (lambda x, w: ops.rmsnorm_fp4quant(x, w, global_scale=w[:1], scale_format="ue8m0"), ValueError, "global_scale"),
        (lambda x, w: ops.rmsnorm_fp4quant(x, w, x.byte()), ValueError, r"y_fp4 has shape \(2, 48\)"),
        (lambda x, w: ops.rmsnorm_fp4quant(x, w, None, x.byte(), is_sf_swizzled_layout=True), ValueError, "need 512"),
        (lambda x, w: ops.add_rmsnorm_fp4quant(x, x, w, y_out=x), NotImplementedError, "y_out"),
        (lambda x, w: ops.fused_rmsnorm_silu(x, w, block_scale=x), ValueError, "block_scale was given"),
        (lambda x, w: ops.fused_rmsnorm_silu(x, w, out=x.half()), ValueError, "out has dtype torch.float16"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 48), torch.ones(48))
