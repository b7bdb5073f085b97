"""Rows for the gated delta rule over packed prompts."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fi_bench.row import Call, Check, Inputs, Row, Staged, using
from fi_core.testing import assert_matches

SIZE = 128
# Under these inputs' gates, older tokens decay by about e^-30, so a check may start this long before its tokens.
_MEMORY = 512
_CHECKED = 64


def _inputs(sequences: int, length: int, heads: int, device: torch.device) -> Inputs:
    tokens = sequences * length
    q, k, v = (torch.randn(tokens, heads, SIZE, dtype=torch.bfloat16, device=device) for _ in range(3))
    q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    alpha, beta = torch.exp(-torch.rand(tokens, heads, device=device) / 8), torch.rand(tokens, heads, device=device)
    return q, k, v, alpha, beta, torch.randn(sequences, heads, SIZE, SIZE, device=device)


def _recur(precision: torch.dtype, state: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, with the state held in `precision`."""
    outputs = []
    for q, k, v, alpha, beta in zip(*(x.float() for x in tokens), strict=True):
        state = state.float() * alpha[:, None, None]
        written = beta[:, None] * (v - (state * k[:, None]).sum(-1))
        state = (state + written[:, :, None] * k[:, None]).to(precision)
        outputs.append((state * q[:, None]).sum(-1) * SIZE**-0.5)
    return torch.stack(outputs).to(precision), state


def _expect(length: int, *inputs: Tensor) -> Check:
    """Checks the last sequence: its last state, and its outputs from just after the start or a long memory."""
    *tokens, states = inputs
    window = min(length, _MEMORY + _CHECKED)
    checked = length if window == length else _CHECKED
    exact, baseline = (_recur(x, states[-1], *(y[-window:] for y in tokens)) for x in (torch.float32, torch.bfloat16))

    def check(result: tuple[Tensor, Tensor]) -> None:
        output, state = result[0].flatten(0, -3), result[1]
        assert output.isfinite().all(), "the output holds NaN or infinity"
        assert_matches(output[-checked:], exact[0][-checked:], baseline[0][-checked:])
        assert_matches(state[-1].bfloat16(), exact[1], baseline[1])

    return check


def _chunked(library: Any, device: torch.device, bounds: list[int]) -> Call:
    cu_seqlens = torch.tensor(bounds, device=device)
    return lambda q, k, v, g, beta, state: library.chunk_gated_delta_rule(
        q, k, v, g, beta, None, state, True, cu_seqlens
    )


def _fla(library: Any, device: torch.device) -> Call:
    """Gets its own best case: a batch of equal lengths, and the logarithms of the gates."""

    def stage(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Call:
        batched = (torch.unflatten(x, 0, (len(state), -1)) for x in (q, k, v, g.log(), beta))
        options = dict(initial_state=state, output_final_state=True, state_v_first=True)
        return partial(library.chunk_gated_delta_rule, *batched, **options)

    return Staged(stage)


def prefill_row(group: str, sequences: int, length: int, heads: int) -> Row:
    bounds = list(accumulate([length] * sequences, initial=0))
    return Row(
        group=group,
        name=f"gdn prefill {sequences}x{length} h{heads}",
        make_inputs=partial(_inputs, sequences, length, heads),
        expect=partial(_expect, length),
        ours=using("fi_attention", _chunked, bounds=bounds),
        peers={
            "fi": using("flashinfer.gdn_prefill", _chunked, bounds=bounds),
            "fla": using("fla.ops.gated_delta_rule", _fla),
        },
        nbytes=sequences * heads * SIZE * 8 * (length + SIZE),
    )


def board_rows(group: str = "gdn") -> list[Row]:
    return [prefill_row(group, 1, 8192, 16)]


def variant_rows(group: str = "gdn_variants") -> list[Row]:
    return [prefill_row(group, 1, 32768, 8), prefill_row(group, 64, 512, 32)]
