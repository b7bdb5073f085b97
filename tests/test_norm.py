from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fi_core.ops import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, layernorm, rmsnorm
from fi_core.testing import assert_matches
from views import assert_margin_untouched, sixteen_bit, view_in_nans


def exact_norm(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps)


def random(device, *shape):
    return view_in_nans(torch.randn(shape, dtype=sixteen_bit(device), device=device))


@pytest.mark.parametrize("shape", [(3, 1), (5, 3, 128), (3, 4096), (2, 1001), (2, 8193), (2, 40_000)], ids=str)
def test_rmsnorm_of_views(shape, any_device):
    x, out, weight = random(any_device, *shape), random(any_device, *shape), random(any_device, shape[-1])
    assert rmsnorm(x, weight, out=out) is out
    assert_matches(out, exact_norm(x, weight))
    assert_margin_untouched(out)


@pytest.mark.parametrize("shape", [(3, 4096), (2, 40_000)], ids=str)
def test_fused_add_normalises_the_unrounded_sum(shape, any_device):
    x, residual, weight = random(any_device, *shape), random(any_device, *shape), random(any_device, shape[-1])
    total = x.float() + residual.float()
    assert fused_add_rmsnorm(x, residual, weight) is None
    assert torch.equal(residual, total.to(x.dtype))
    assert_matches(x, exact_norm(total, weight))
    of_rounded_sum = exact_norm(residual, weight).to(x.dtype)
    assert (x != exact_norm(total, weight).to(x.dtype)).sum() < (x != of_rounded_sum).sum()
    assert_margin_untouched(x)
    assert_margin_untouched(residual)


def test_matches_transformers_in_fp32(any_device):
    layer = LlamaRMSNorm(576, eps=1e-2).to(any_device)
    torch.nn.init.normal_(layer.weight)
    x = torch.randn(7, 576, device=any_device) / 8
    with torch.no_grad():
        assert_matches(rmsnorm(x, layer.weight, 1e-2), layer(x))


def test_gemma_matches_transformers(any_device):
    x, residual, weight = random(any_device, 3, 4096), random(any_device, 3, 4096), random(any_device, 4096)
    layer, total = GemmaRMSNorm(4096, eps=1e-2), x.float() + residual.float()
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    exact, alone = layer(x.float()), gemma_rmsnorm(x, weight, 1e-2)
    assert gemma_fused_add_rmsnorm(x, residual, weight, 1e-2) is None
    assert_matches(alone, exact)
    assert_matches(x, layer(total))
    assert torch.equal(residual, total.to(x.dtype))
    assert_margin_untouched(x)


@pytest.mark.parametrize("shape", [(5, 3, 72), (3, 4096), (2, 20_001)], ids=str)
@pytest.mark.parametrize("mean", [0, 1000])
def test_layernorm_matches_torch(shape, mean, any_device):
    x = view_in_nans(4 * random(any_device, *shape) + mean)
    weight, bias = (view_in_nans(torch.randn(shape[-1], device=any_device)) for _ in range(2))
    exact = torch.nn.functional.layer_norm(x.double(), weight.shape, weight.double(), bias.double(), 0.5)
    assert_matches(layernorm(x, weight, bias, 0.5), exact)


def test_heads_cut_from_a_packed_projection_are_normalised_in_place(any_device):
    packed, weight = random(any_device, 7, 9, 128), random(any_device, 128)
    exact, others = exact_norm(packed[:, :5], weight), packed[:, 5:].clone()
    assert_matches(rmsnorm(packed[:, :5], weight, out=packed[:, :5]), exact)
    assert torch.equal(packed[:, 5:], others)


@pytest.mark.parametrize("width", [4096, 40_000])
def test_out_may_be_the_input(width, any_device):
    x, weight = random(any_device, 2, width), random(any_device, width)
    exact = exact_norm(x, weight)
    assert_matches(rmsnorm(x, weight, out=x), exact)


def test_misaligned_and_transposed_inputs(any_device):
    x, weight = random(any_device, 3, 4096), random(any_device, 4096)
    for awkward in (view_in_nans(x, margin=1), x.T.contiguous().T):
        assert_matches(rmsnorm(awkward, weight), exact_norm(x, weight))


def test_squares_beyond_fp16_and_rows_of_zeros(any_device):
    x, weight = random(any_device, 2, 4096), random(any_device, 4096)
    x[0], x[1] = 60_000, 0
    assert_matches(rmsnorm(x, weight), exact_norm(x, weight))


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 64), (4, 0)], ids=str)
def test_empty(shape, any_device):
    x, weight = torch.ones(shape, device=any_device), torch.ones(shape[-1], device=any_device)
    assert rmsnorm(x, weight).shape == gemma_rmsnorm(x, weight).shape == layernorm(x, weight, weight).shape == shape
    fused_add_rmsnorm(x, x.clone(), weight)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(175_000, 12_288, dtype=torch.float16, device="cuda")
    weight = torch.randn(12_288, dtype=torch.float16, device="cuda")
    residual = rmsnorm(x, weight)
    assert_matches(residual[-4:], exact_norm(x[-4:], weight))
    total = x[-4:].float() + residual[-4:].float()
    fused_add_rmsnorm(x, residual, weight)
    assert_matches(x[-4:], exact_norm(total, weight))
    assert_matches(residual[-4:], total)
    exact = torch.nn.functional.layer_norm(x[-4:].double(), weight.shape, weight.double(), weight.double(), 1e-6)
    assert_matches(layernorm(x, weight, weight)[-4:], exact)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: rmsnorm(x.tolist(), w), TypeError, "input is a list"),
        (lambda x, w: rmsnorm(x.int(), w), ValueError, "input has dtype torch.int32"),
        (lambda x, w: rmsnorm(x[0], w), ValueError, r"input has shape \(8,\)"),
        (lambda x, w: rmsnorm(x, w[:4]), ValueError, r"weight has shape \(4,\), but needs \(8,\)"),
        (lambda x, w: rmsnorm(x, w, out=x.half()), ValueError, "out has dtype torch.float16"),
        (lambda x, w: rmsnorm(x, w.to("meta")), ValueError, "weight is on meta"),
        (lambda x, w: fused_add_rmsnorm(x, x[:1], w), ValueError, r"residual has shape \(1, 8\)"),
        (lambda x, w: gemma_fused_add_rmsnorm(x, None, w), TypeError, "residual is a NoneType"),
        (lambda x, w: layernorm(x, w[:4], w), ValueError, r"gemma has shape \(4,\)"),
        (lambda x, w: layernorm(x, w, w[:4]), ValueError, r"beta has shape \(4,\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 8), torch.ones(8))


@pytest.mark.gpu
def test_a_thread_whose_first_cuda_call_is_ours():
    x, weight = torch.randn(3, 4096, dtype=torch.bfloat16, device="cuda").split([2, 1])
    expected, out = rmsnorm(x, weight[0]), torch.zeros_like(x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rmsnorm, x, weight[0], out=out).result()
    assert torch.equal(out, expected)
