"""Rows for the gated delta rule's step. A call returns the output, and the last states or those after each token."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fi_bench.row import Call, Check, Inputs, Row, Staged, using
from fi_core.testing import assert_matches

SIZE = 128
CHECKED_REQUESTS = 3
PEER_ERROR = 0.02  # of a result's norm: some peers round to bf16 on the way


@dataclass(frozen=True)
class Step:
    """Several tokens are drafts, which leave the pool as it is and save the state after each."""

    batch: int
    heads: int = 16
    key_heads: int = 16
    tokens: int = 1
    state_dtype: torch.dtype = torch.float32
    pooled: bool = False
    key_first: bool = False

    @property
    def name(self) -> str:
        heads = f"h{self.heads}" + f"/{self.key_heads}" * (self.key_heads != self.heads)
        stage = "decode" if self.tokens == 1 else f"{self.tokens} drafts"
        form = " bf16" * (self.state_dtype is torch.bfloat16) + " pool" * self.pooled + " keys first" * self.key_first
        return f"gdn {stage} b{self.batch} {heads}{form}"

    @property
    def nbytes(self) -> int:
        return self.batch * self.heads * SIZE * SIZE * self.state_dtype.itemsize * (1 + self.tokens)

    def inputs(self, device: torch.device) -> Inputs:
        normal, outer = partial(torch.randn, dtype=torch.bfloat16, device=device), (self.batch, self.tokens)
        q, k, v = (normal(*outer, heads, SIZE) for heads in (self.key_heads, self.key_heads, self.heads))
        a, b = (normal(*outer, self.heads) for _ in range(2))
        log_rate, dt_bias = (torch.rand(self.heads, device=device) - 1 for _ in range(2))
        state = normal(self.batch, self.heads, SIZE, SIZE, dtype=self.state_dtype)
        slots = (torch.randperm if self.pooled else torch.arange)(self.batch).to(device, torch.int32)
        history = [state.new_zeros(*outer, *state.shape[1:])] if self.tokens > 1 else []
        return q, k, v, state, slots, log_rate, a, dt_bias, b, *history


def _gates(log_rate: Tensor, a: Tensor, dt_bias: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the decay, and the strength of the write."""
    return -log_rate.exp() * functional.softplus(a.float() + dt_bias), b.float().sigmoid()


def _roughly(actual: Tensor, exact: Tensor) -> None:
    error = (actual.float() - exact).norm() / exact.norm()
    assert error <= PEER_ERROR, f"an error of {error:.3g} of the norm"


def _expect(step: Step, compare: Callable[[Tensor, Tensor], None], *inputs: Tensor) -> Check:
    q, k, v, state, slots, log_rate, a, dt_bias, b, *_ = inputs
    requests = torch.linspace(0, step.batch - 1, CHECKED_REQUESTS, device=q.device).long()
    q, k = (x[requests].float().repeat_interleave(step.heads // step.key_heads, 2) for x in (q, k))
    q, k = (functional.normalize(x, dim=-1)[..., None, :] for x in (q, k))
    log_decay, beta = (x[..., None] for x in _gates(log_rate, a[requests], dt_bias, b[requests]))
    current, after_each = (state.mT if step.key_first else state)[slots[requests]].float(), []
    for token in range(step.tokens):
        current = current * log_decay[:, token, ..., None].exp()
        change = beta[:, token] * (v[requests, token] - (current * k[:, token]).sum(-1))
        current = current + change[..., None] * k[:, token]
        after_each.append(current)
    history = torch.stack(after_each, 1)

    def check(outputs: tuple[Tensor, Tensor]) -> None:
        out, states = outputs
        compare(out[requests], (history * q).sum(-1) * SIZE**-0.5)
        if states.ndim == history.ndim:
            compare(states[requests], history)
        else:
            compare((states.mT if step.key_first else states)[slots[requests]], current)

    return check


def _by_flashinfers_names(library: Any, device: torch.device, step: Step) -> Call:
    decode = library.gated_delta_rule_decode if step.key_first else library.gated_delta_rule_decode_pretranspose

    def call(q: Tensor, k: Tensor, v: Tensor, state: Tensor, slots: Tensor, *gates: Tensor) -> Any:
        if step.pooled:
            return decode(q, k, v, None, *gates, initial_state=state, initial_state_indices=slots)
        return decode(q, k, v, state, *gates)

    def verify(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        *rest, history = inputs
        out, _ = library.gated_delta_rule_mtp(*rest, intermediate_states_buffer=history, disable_state_update=True)
        return out, history

    return call if step.tokens == 1 else verify


def our_api(library: Any, device: torch.device, step: Step) -> Call:
    advance = partial(library.gated_delta_step, key_first=step.key_first, update=step.tokens == 1)

    def call(q: Tensor, k: Tensor, v: Tensor, state: Tensor, slots: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        log_rate, a, dt_bias, b = rest[:4]
        history = rest[4] if step.tokens > 1 else None
        out = advance(q, k, v, state, a, b, log_rate, dt_bias, slots=slots if step.pooled else None, history=history)
        return out, state if history is None else history

    return call


def _fla(library: Any, device: torch.device, step: Step) -> Call:
    """It is given its gates ready, and the states of the batch in its own layout. It saves only the last ones."""

    def stage(q: Tensor, k: Tensor, v: Tensor, state: Tensor, slots: Tensor, *gates: Tensor) -> Callable[[], Any]:
        g, beta = _gates(*gates[:4])
        states = (state if step.key_first else state.mT)[slots].contiguous()
        options = dict(g=g, beta=beta, initial_state=states, output_final_state=True, use_qk_l2norm_in_kernel=True)
        return partial(library.fused_recurrent_gated_delta_rule, q, k, v, **options)

    return Staged(stage)


def _expect_of_fla(step: Step, *inputs: Tensor) -> Check:
    check, slots = _expect(step, _roughly, *inputs), inputs[4]
    return lambda outputs: check((outputs[0], (outputs[1] if step.key_first else outputs[1].mT)[slots.argsort()]))


def step_row(group: str, step: Step) -> Row:
    fla = "fla" if step.tokens == 1 else "(fla)"
    return Row(
        group=group,
        name=step.name,
        make_inputs=step.inputs,
        expect=partial(_expect, step, assert_matches),
        ours=using("fi_attention", _by_flashinfers_names, step=step),
        peers={
            "fi": using("flashinfer.gdn_decode", _by_flashinfers_names, step=step),
            fla: using("fla.ops.gated_delta_rule", _fla, step=step),
        },
        expect_of_peer={"fi": partial(_expect, step, _roughly), fla: partial(_expect_of_fla, step)},
        nbytes=step.nbytes,
    )
