import pytest
import torch

from fi_core.ops import silu_and_mul
from fi_core.testing import assert_matches
from views import assert_margin_untouched, sixteen_bit, view_in_nans


def exact(x):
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
    assert silu_and_mul(torch.ones(shape, device=any_device)).shape == (*shape[:-1], shape[-1] // 2)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(1_400_000, 2 * 1536, dtype=torch.bfloat16, device="cuda")
    assert_matches(silu_and_mul(x)[-4:], exact(x[-4:]))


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
