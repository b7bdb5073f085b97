"""Oracles for the norms and activations that quantise. They use nothing from fi_core.formats."""

import torch

from fi_core.testing import assert_matches

GUARD = 0xA5
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
NEAR_TIE = 1e-5  # fp32's error may take a value this close to a tie to the other side


def guarded(device, dtype, *shape):
    """An output whose aligned rows have known bytes all around them."""
    *outer, width = shape
    size = width * dtype.itemsize
    whole = torch.full((*(n + 2 for n in outer), (size + 47) // 16 * 16), GUARD, dtype=torch.uint8, device=device)
    view = whole[(*(slice(1, -1) for _ in outer), slice(16, 16 + size))].view(dtype)
    view.whole = whole
    return view


def assert_guard_untouched(*views):
    for view in views:
        assert (view.whole != GUARD).sum() == (view.view(torch.uint8) != GUARD).sum()


def assert_rounded(actual, exact, rounding):
    """`actual` is `rounding(exact)`, or else a neighbour where `exact` is next to a tie."""
    actual, exact = actual.cpu().double(), exact.cpu()
    slack = NEAR_TIE * exact.abs().amax(-1, keepdim=True) / 16 + NEAR_TIE * exact.abs()
    assert ((rounding(exact - slack) <= actual) & (actual <= rounding(exact + slack))).all()


def round_fp8(x, dtype=torch.float8_e4m3fn):
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).double()


def round_fp4(x):
    return E2M1[(x.abs()[..., None] - E2M1).abs().argmin(-1)] * x.sign()


def block_maxima(x, size):
    return torch.stack([block.abs().amax(-1) for block in x.split(size, -1)], -1)


def assert_fp8_blocks(data, scales, exact):
    assert (data.dtype, scales.dtype, data.shape) == (torch.float8_e4m3fn, torch.float32, exact.shape)
    assert_matches(scales, block_maxima(exact, 128) / 448)
    assert_rounded(data, exact / scales.repeat_interleave(128, -1)[..., : exact.shape[-1]], round_fp8)


def assert_fp4_blocks(data, scales, exact, size):
    """uint8 `scales` are powers of two. `exact` includes any global scale."""
    data, scales, exact = data.view(torch.uint8).cpu(), scales.cpu(), exact.cpu()
    wanted = block_maxima(exact, size) / 6
    if scales.dtype is torch.uint8:
        scales = 2.0 ** (scales.double() - 127)
        assert_rounded(scales, wanted, lambda x: x.log2().ceil().exp2())
    else:
        assert_rounded(scales, wanted, round_fp8)
    codes = torch.stack([data % 16, data // 16], -1).flatten(-2).long()
    assert_rounded(torch.cat([E2M1, -E2M1])[codes], exact / scales.double().repeat_interleave(size, -1), round_fp4)
