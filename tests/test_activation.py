import pytest
import torch
from transformers.activations import GELUActivation, NewGELUActivation

from fi_core.ops import gated_activation_fp8_blocks, gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from fi_core.testing import assert_matches
from norm_cases import assert_fp8_blocks, assert_guard_untouched, guarded
from views import assert_margin_untouched, sixteen_bit, view_in_nans

GELUS = {"gelu": GELUActivation(use_gelu_python=True), "gelu_tanh": NewGELUActivation()}
each_gelu = pytest.mark.parametrize(("function", "name"), [(gelu_and_mul, "gelu"), (gelu_tanh_and_mul, "gelu_tanh")])


def exact(x, activation="silu"):
    if activation in GELUS:
        gate, up = x.double().chunk(2, -1)
        return GELUS[activation](gate) * up
    gate = x.double()[..., : x.shape[-1] // 2]
    return torch.nn.functional.glu(x.double().roll(x.shape[-1] // 2, -1)) * gate


def random(device, *shape):
    return view_in_nans(3 * torch.randn(shape, dtype=sixteen_bit(device), device=device))


@pytest.mark.parametrize("shape", [(1,), (3, 1536), (2, 1001), (2, 3, 5, 48)], ids=str)
def test_views(shape, any_device):
    x, out = random(any_device, *shape[:-1], 2 * shape[-1]), random(any_device, *shape)
    assert silu_and_mul(x, out=out) is out
    assert_matches(out, exact(x))
    assert_margin_untouched(out)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@each_gelu
def test_gelu_may_overwrite_its_values(function, name, any_device):
    x = random(any_device, 3, 2 * 1536)
    expected = exact(x, name)
    assert_matches(function(x, out=x[:, 1536:]), expected)
    assert_margin_untouched(x)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@each_gelu
def test_fp32_tells_the_gelus_apart(function, name, any_device):
    x = torch.cat([torch.linspace(-4, 4, 64), torch.ones(64)]).repeat(2, 1).to(any_device)
    x[1, :4] = torch.tensor([-1e30, -200, 200, 1e30])
    assert_matches(function(x), exact(x, name))


@pytest.mark.parametrize(
    ("shape", "name"), [((3, 1536), "silu"), ((2, 1001), "gelu"), ((5, 3, 48), "gelu_tanh")], ids=str
)
def test_fp8_blocks_into_views(shape, name, any_device):
    x = random(any_device, *shape[:-1], 2 * shape[-1])
    out = guarded(any_device, torch.float8_e4m3fn, *shape)
    scales = guarded(any_device, torch.float32, *shape[:-1], -(-shape[-1] // 128))
    results = gated_activation_fp8_blocks(x, name, out=out, scales=scales)
    assert results[0] is out and results[1] is scales
    assert_fp8_blocks(out, scales, exact(x, name))
    assert_guard_untouched(out, scales)


@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_fp8_blocks_of_zeros_and_of_what_is_not_finite(any_device):
    x = random(any_device, 3, 2 * 1536)
    x[0, :128], x[1, 128], x[2, 1536 + 300] = 0, torch.nan, torch.inf
    data, scales = gated_activation_fp8_blocks(x)
    assert scales[0, 0] == 0 and (data[0, :128].float() == 0).all()
    assert scales.isnan().nonzero().tolist() == [[1, 1], [2, 2]]
    assert_fp8_blocks(data[:, 384:], scales[:, 3:], exact(x)[:, 384:])


def test_fp8_blocks_refuse_an_unknown_activation():
    with pytest.raises(ValueError, match="activation is 'relu', but must be one of silu, gelu, gelu_tanh"):
        gated_activation_fp8_blocks(torch.ones(2, 8), "relu")


def test_out_may_be_the_gate(any_device):
    x = random(any_device, 3, 2 * 1536)
    expected = exact(x)
    assert_matches(silu_and_mul(x, out=x[:, :1536]), expected)


def test_misaligned_input(any_device):
    x = view_in_nans(random(any_device, 3, 2 * 1536), margin=1)
    assert_matches(silu_and_mul(x), exact(x))


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_extreme_gates_in_fp32(any_device):
    gates = torch.tensor([-1e30, -200.0, -20.0, 0.0, 20.0, 200.0, 1e30, torch.nan], device=any_device)
    x = torch.stack([gates, torch.full_like(gates, 2)], 1)
    assert_matches(silu_and_mul(x), exact(x))


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64), (3, 0)], ids=str)
def test_empty(shape, any_device):
    x = torch.ones(shape, device=any_device)
    results = silu_and_mul(x), gelu_and_mul(x), gated_activation_fp8_blocks(x)[0]
    assert {result.shape for result in results} == {(*shape[:-1], shape[-1] // 2)}


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(1_400_000, 2 * 1536, dtype=torch.bfloat16, device="cuda")
    data, scales = gated_activation_fp8_blocks(x)
    assert_matches(silu_and_mul(x)[-4:], exact(x[-4:]))
    assert_fp8_blocks(data[-4:], scales[-4:], exact(x[-4:]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 7),), "even last dimension"),
        ((torch.ones(()),), r"input has shape \(\)"),
        ((torch.ones(2, 8).double(),), "input has dtype torch.float64"),
        ((torch.ones(2, 8), torch.ones(2, 8)), r"out has shape \(2, 8\), but needs \(2, 4\)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        silu_and_mul(*arguments)
