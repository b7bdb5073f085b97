"""FlashInfer's quantisers and rearrangements: their shapes, conventions and formulas."""

import pytest
import torch

import fi_core
import fi_gemm
from fi_core.formats import dequantize_blocks, quantize_blocks, tile_scales
from fi_core.ops import silu_and_mul
from fi_gemm import SfLayout
from quantize_cases import E4M3, assert_same_bits
from views import sixteen_bit

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # NumPy, in the interpreter
LAYOUTS = {SfLayout.layout_128x4: "128x4", SfLayout.layout_8x4: "8x4", SfLayout.layout_linear: "linear"}
G = torch.tensor(300.7)


def expected(x, format, layout, g=None):
    data, scales = quantize_blocks(x.cpu(), format, global_scale=g)
    return data, tile_scales(scales.flatten(0, -2), layout)


def assert_same_pair(actual, wanted):
    for pair in zip(actual, wanted, strict=True):
        assert_same_bits(*pair)


def random_bytes(*shape, device="cpu"):
    return torch.randint(1, 127, shape, dtype=torch.uint8, device=device)


def shuffled(x, n):
    old, new = torch.arange(len(x)), torch.empty_like(x)
    new[old // (8 * n) * 8 * n + old % n * 8 + old % (8 * n) // n] = x
    return new


@pytest.mark.parametrize(("code", "layout"), LAYOUTS.items())
def test_leading_axes_fold_into_each_layout(code, layout):
    x, flags = torch.randn(2, 17, 96).bfloat16(), (layout != "linear", layout == "8x4")
    nvfp4, mxfp4, mxfp8 = (expected(x, name, layout, g) for name, g in [("nvfp4", G), ("mxfp4", None), ("mxfp8", None)])
    assert_same_pair(fi_gemm.nvfp4_quantize(x, G, code), nvfp4)
    assert_same_pair(fi_gemm.fp4_quantize(x, G, 16, False, *flags), nvfp4)
    assert_same_pair(fi_gemm.fp4_quantize(x, None, 16, False, *flags), expected(x, "nvfp4", layout))
    assert_same_pair(fi_gemm.fp4_quantize(x, G, 32, True, *flags), mxfp4)
    assert_same_pair(fi_gemm.mxfp4_quantize(x, sfLayout=code), mxfp4)
    assert_same_pair(fi_gemm.mxfp8_quantize(x, False, sf_swizzle_layout=code), (mxfp8[0], mxfp8[1].flatten()))
    values = dequantize_blocks(*quantize_blocks(x, "mxfp4"), "mxfp4")
    assert_same_bits(fi_gemm.mxfp4_dequantize(mxfp4[0], mxfp4[1].flatten(), code), values)


def test_a_column_major_input_is_quantised_down_its_columns():
    x = torch.randn(40, 64)
    assert_same_pair(fi_gemm.fp4_quantize(x.T, G), [part.T for part in expected(x, "nvfp4", "128x4", G)])


def test_mxfp8_pads_rows_to_the_alignment(any_device):
    x = torch.randn(5, 96).to(any_device, sixteen_bit(any_device))
    data, scales = expected(torch.nn.functional.pad(x, (0, 160)), "mxfp8", "128x4")
    assert_same_pair(fi_gemm.mxfp8_quantize(x, alignment=256), (data, scales.flatten()))


def test_the_cache_functions_take_the_inverse_scale(any_device):
    x, inverse = torch.randn(9, 64), torch.tensor([0.0031])
    data, scales = wanted = expected(x, "nvfp4", "linear", 1 / inverse)
    x, scale = x.to(any_device), inverse.to(any_device)
    assert_same_pair(fi_gemm.fp4_quantize(x, scale, is_sf_swizzled_layout=False, is_global_scale_inversed=True), wanted)
    assert_same_pair(stored := fi_gemm.nvfp4_kv_quantize(x, scale), wanted)
    values = dequantize_blocks(data, scales, "nvfp4") * inverse
    assert_same_bits(fi_gemm.nvfp4_kv_dequantize(*stored, scale, torch.float32), values)
    assert (values - x.cpu()).norm() < 0.15 * x.norm().item()


def test_do_shuffle_moves_data_and_scales():
    x = torch.randn(160, 96)
    assert_same_pair(fi_gemm.nvfp4_quantize(x, G, do_shuffle=True), expected(shuffled(x, 4), "nvfp4", "128x4", G))


def experts(a, mask, g):
    """The result, with its groups first again."""
    data, scales = fi_gemm.silu_and_mul_scaled_nvfp4_experts_quantize(a, torch.tensor(mask, device=a.device), g)
    groups, rows, both = a.shape
    assert data.shape == (rows, both // 4, groups) and scales.dtype is E4M3
    assert scales.shape == (32, 4, (rows + 127) // 128, 4, (both + 127) // 128, groups)
    return data.permute(2, 0, 1), scales.permute(5, 2, 4, 0, 1, 3).view(torch.uint8).view(
        groups, 128 * scales.shape[2], -1
    )


def test_experts_equal_the_gate_then_the_quantiser(any_device):
    a, mask = torch.randn(3, 130, 288).to(any_device, sixteen_bit(any_device)), [130, 0, 21]
    g, gated = torch.tensor([100.0, 7.0, 333.3]), silu_and_mul(a).cpu()
    for group, count in enumerate(mask):
        a[group, count:], gated[group, count:] = torch.nan, 0
    data, scales = quantize_blocks(gated, "nvfp4", global_scale=g[:, None, None])
    assert_same_pair(experts(a, mask, g.to(any_device)), (data, tile_scales(scales, "128x4")))


@pytest.mark.parametrize("count", [-1, 21, 2**32])
def test_a_bad_count_makes_its_group_nan(count, kernel_device):
    a, g = torch.randn(2, 20, 96).to(kernel_device, sixteen_bit(kernel_device)), G.to(kernel_device)
    values = dequantize_blocks(*(part.cpu() for part in experts(a, [20, count], g)), "nvfp4", "128x4")
    assert values[0].isfinite().all() and values[1].isnan().all()
    with pytest.raises(ValueError, match="quantize: counts"):
        fi_core.check_errors(wait=True)


@pytest.mark.parametrize("shape", [(0, 4), (130, 9), (3, 17, 6)])
def test_block_scale_interleave(shape, any_device):
    scales = random_bytes(*shape[:-1], shape[-1] + 1, device=any_device)[..., 1:].view(E4M3)
    tiles = tile_scales(scales.cpu().view(torch.uint8), "128x4").flatten().view(E4M3)
    assert_same_bits(fi_gemm.nvfp4_block_scale_interleave(scales), tiles)


@pytest.mark.parametrize(("tile", "n"), [(64, 2), (128, 4), (256, 4)])
def test_shuffles(tile, n, any_device):
    x = random_bytes(96, 130)
    assert_same_bits(fi_gemm.shuffle_matrix_a(x.to(any_device), tile), shuffled(x, n))
    assert_same_bits(
        fi_gemm.shuffle_matrix_sf_a(x.to(any_device), tile), tile_scales(shuffled(x, n), "128x4").flatten()
    )
    assert_same_bits(x[fi_gemm.get_w2_permute_indices_with_cache({}, x, tile)], shuffled(x, n))


def test_interleave(any_device):
    x = torch.randn(10, 7).half()
    new = fi_gemm.reorder_rows_for_gated_act_gemm(x.to(any_device)).cpu()
    assert torch.equal(new[::2], x[:5]) and torch.equal(new[1::2], x[5:])


def test_gated_indices_interleave_then_shuffle_and_are_remembered():
    x, memo, indices = random_bytes(64, 3), {}, fi_gemm._maybe_get_cached_w3_w1_permute_indices
    assert_same_bits(x[indices(memo, x, 128)], shuffled(fi_gemm.reorder_rows_for_gated_act_gemm(x), 4))
    assert_same_bits(x[indices(memo, x, 128, is_gated_act_gemm=False)], shuffled(x, 4))
    assert_same_bits(x[indices(memo, x, 64, is_gated_act_gemm=False)], shuffled(x, 2))
    assert indices(memo, x, 128) is indices(memo, x, 128)


def test_block_layouts(any_device):
    w = random_bytes(64, 384)
    assert_same_bits(fi_gemm.convert_to_block_layout(w.to(any_device), 128), torch.stack(w.split(128, 1)))
    prepared = fi_gemm.prepare_low_latency_gemm_weights(w.view(E4M3).to(any_device), {})
    assert prepared.is_contiguous()
    assert_same_bits(prepared, torch.stack(shuffled(w, 4).split(128, 1)).view(E4M3))


X, A, W = torch.zeros(8, 64), torch.zeros(2, 4, 64), random_bytes(8, 32)
gate = fi_gemm.silu_and_mul_scaled_nvfp4_experts_quantize
MISTAKES = {
    "sf_vec_size is 32": lambda: fi_gemm.fp4_quantize(X, G, 32),
    "input has rows of 24": lambda: fi_gemm.fp4_quantize(X[:, :24], G),
    "a_global_sf is a NoneType": lambda: fi_gemm.nvfp4_quantize(X, None),
    "sfLayout is 3": lambda: fi_gemm.mxfp4_quantize(X, sfLayout=3),
    "do_shuffle needs layout_128x4": lambda: fi_gemm.nvfp4_quantize(X, G, SfLayout.layout_linear, True),
    "a has shape .* multiple of 32 rows": lambda: fi_gemm.nvfp4_quantize(X, G, do_shuffle=True),
    "per_token_activation": lambda: fi_gemm.nvfp4_quantize(X, G, per_token_activation=True),
    "alignment is 48": lambda: fi_gemm.mxfp8_quantize(X, alignment=48),
    r"a_sf has shape \(8, 2\), .* \(128, 4\)": lambda: fi_gemm.mxfp4_dequantize(W, W[:, :2]),
    "output_dtype is torch.uint8": lambda: fi_gemm.nvfp4_kv_dequantize(W, W[:, :4], G, torch.uint8),
    "mask has shape": lambda: gate(A, torch.tensor([1]), G),
    "counts holds 5": lambda: gate(A, torch.tensor([1, 5]), G),
    "multiple of 2 rows": lambda: fi_gemm.reorder_rows_for_gated_act_gemm(W[:3]),
    "32 columns, but needs a multiple of 128": lambda: fi_gemm.convert_to_block_layout(W, 128),
    "unswizzled_sf has dtype": lambda: fi_gemm.block_scale_interleave(X),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        MISTAKES[message]()
