# ruff: noqa: N806  # A, B, C and D are Mamba's own names
"""Rows for one Mamba-2 step over a pool of states."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fi_bench.row import Call, Check, Inputs, Row, using
from fi_core.testing import assert_matches

HEADS, HEAD_SIZE, STATE_SIZE, GROUPS = 128, 64, 128, 8  # Nemotron-H 8B
CHECKED_REQUESTS = 3


def _inputs(device: torch.device, batch: int, state_dtype: torch.dtype) -> Inputs:
    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    state = normal(batch, HEADS, HEAD_SIZE, STATE_SIZE, dtype=state_dtype)
    slots = torch.randperm(batch).to(device, torch.int32)
    x, dt, A = normal(batch, HEADS, HEAD_SIZE), normal(batch, HEADS, 1), -normal(HEADS, 1, 1, dtype=torch.float32).exp()
    B, C = (normal(batch, GROUPS, STATE_SIZE) for _ in range(2))
    return state, slots, x, dt, A, B, C, normal(HEADS, 1), normal(HEADS, 1)


def _expect(state: Tensor, slots: Tensor, *tensors: Tensor) -> Check:
    requests = torch.linspace(0, len(slots) - 1, CHECKED_REQUESTS, device=slots.device).long()
    x, dt, A, B, C, D, dt_bias = (tensor.float() for tensor in tensors)
    x, step = x[requests], functional.softplus(dt[requests] + dt_bias)[..., None]
    B, C = (tensor[requests, :, None].repeat_interleave(HEADS // GROUPS, 1) for tensor in (B, C))
    new_state = state[slots[requests]] * (step * A).exp() + step * x[..., None] * B
    y = (new_state * C).sum(-1) + D * x

    def check(outputs: tuple[Tensor, Tensor]) -> None:
        assert_matches(outputs[0][requests], y)
        assert_matches(outputs[1][slots[requests]], new_state)

    return check


def _setup(library: Any, device: torch.device) -> Call:
    def call(state: Tensor, slots: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        x, dt, A, B, C, D, dt_bias = tensors
        y = library.selective_state_update(
            state, x, dt.expand_as(x), A.expand(state.shape[1:]), B, C, D.expand(x.shape[1:]),
            dt_bias=dt_bias.expand(x.shape[1:]), dt_softplus=True, state_batch_indices=slots,
        )  # fmt: skip
        return y, state

    return call


def mamba_row(group: str, batch: int, state_dtype: torch.dtype = torch.bfloat16) -> Row:
    state_bytes = HEADS * HEAD_SIZE * STATE_SIZE * state_dtype.itemsize
    token_bytes = (2 * HEADS * HEAD_SIZE + 2 * GROUPS * STATE_SIZE + HEADS) * torch.bfloat16.itemsize
    return Row(
        group=group,
        name=f"mamba step b{batch} {HEADS}x{HEAD_SIZE}x{STATE_SIZE} {str(state_dtype).removeprefix('torch.')} state",
        make_inputs=lambda device: _inputs(device, batch, state_dtype),
        expect=_expect,
        ours=using("fi_attention", _setup),
        peers={"fi": using("flashinfer.mamba", _setup)},
        nbytes=batch * (2 * state_bytes + token_bytes),
    )


def mamba_rows(group: str = "gdn-variants") -> list[Row]:
    return [mamba_row(group, batch) for batch in (1, 128)]
