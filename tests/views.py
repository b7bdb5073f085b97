"""Tensors with NaN all around them, so that a stray read shows in the result and a stray write in the margin."""

import torch


def view_in_nans(values, margin=8):
    """A copy of `values` cut from a larger tensor. A margin of 8 keeps rows aligned; one of 1 does not."""
    *outer, width = values.shape
    whole = values.new_full((*(size + 2 for size in outer), (width + 7) // 8 * 8 + 2 * margin), torch.nan)
    return whole[(*(slice(1, -1) for _ in outer), slice(margin, margin + width))].copy_(values)


def assert_margin_untouched(view):
    assert view._base.isnan().sum() - view.isnan().sum() == view._base.numel() - view.numel()


def sixteen_bit(device):
    """bf16, except where Triton's interpreter, which rounds it wrongly, may be standing in for the GPU."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16
