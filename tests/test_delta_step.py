"""The gated delta rule's step, against the recurrent function of transformers."""

import inspect
import math
from typing import NamedTuple

import pytest
import torch

import fi_core
from fi_attention import (
    gated_delta_rule_decode,
    gated_delta_rule_decode_pretranspose,
    gated_delta_rule_mtp,
    gated_delta_step,
)
from fi_core.testing import assert_matches
from views import assert_margin_untouched, sixteen_bit, view_in_nans

SLOTS = 7


class Sizes(NamedTuple):
    key_heads: int = 2
    heads: int = 4
    key: int = 32
    value: int = 16


SMALL, ODD, QWEN = Sizes(), Sizes(1, 2, 40, 11), Sizes(16, 32, 128, 128)


def layer(device, batch=3, tokens=1, sizes=SMALL):
    dtype, outer = sixteen_bit(device), (batch, tokens)
    q, k = torch.randn(2, *outer, sizes.key_heads, sizes.key).to(device, dtype)
    v = torch.randn(*outer, sizes.heads, sizes.value).to(device, dtype)
    a, b = torch.randn(*outer, 2 * sizes.heads).to(device, dtype).chunk(2, -1)
    log_rate, dt_bias = torch.randn(2, sizes.heads).to(device) - 1
    return dict(q=q, k=k, v=v, a=a, b=b, A_log=log_rate, dt_bias=dt_bias)


def states(device, *count, sizes=SMALL, dtype=torch.float32):
    return torch.randn(*count, sizes.heads, sizes.value, sizes.key).to(device, dtype)


def indices(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def oracle(inputs, state, normalize=True):
    """The outputs, and the state after each token as `[batch, tokens, heads, V, K]`."""
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    recur = inspect.unwrap(model.torch_recurrent_gated_delta_rule)
    q, k, v, a, b, log_rate, dt_bias = (x.float().cpu() for x in inputs.values())
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    log_decay = -log_rate.exp() * torch.nn.functional.softplus(a + dt_bias)
    outs, history = [], [state.float().cpu().mT]
    for q_t, k_t, v_t, g, beta in zip(*(x.split(1, 1) for x in (q, k, v, log_decay, b.sigmoid())), strict=True):
        options = dict(initial_state=history[-1], output_final_state=True, use_qk_l2norm_in_kernel=normalize)
        out, after = recur(q_t, k_t, v_t, g=g, beta=beta, **options)
        outs.append(out)
        history.append(after)
    return torch.cat(outs, 1), torch.stack(history[1:], 1).mT


def assert_pool(pool, before, written):
    """The slots in `written` hold those states, and all others their old bits."""
    for slot in range(len(pool)):
        if slot in written:
            assert_matches(pool[slot], written[slot])
        else:
            assert torch.equal(pool[slot], before[slot])


@pytest.mark.parametrize("sizes", [SMALL, ODD], ids=["small", "odd"])
@pytest.mark.parametrize("key_first", [False, True], ids=["keys last", "keys first"])
def test_one_token_in_each_layout(any_device, sizes, key_first):
    inputs, state = layer(any_device, sizes=sizes), states(any_device, 3, sizes=sizes)
    exact, history = oracle(inputs, state)
    state, output = view_in_nans(state.mT if key_first else state), view_in_nans(inputs["v"])
    decode = gated_delta_rule_decode if key_first else gated_delta_rule_decode_pretranspose
    results = decode(**inputs | {x: view_in_nans(inputs[x]) for x in "qkv"}, state=state, output=output)
    assert results[0] is output and results[1] is state
    assert_matches(output, exact)
    assert_matches(state.mT if key_first else state, history[:, 0])
    assert_margin_untouched(state)
    assert_margin_untouched(output)


def test_rows_that_are_not_aligned(kernel_device):
    inputs, state = layer(kernel_device), view_in_nans(states(kernel_device, 3), margin=1)
    exact, history = oracle(inputs, state)
    assert_matches(gated_delta_step(**inputs | {"k": view_in_nans(inputs["k"], margin=1)}, state=state), exact)
    assert_matches(state, history[:, 0])
    assert_margin_untouched(state)


def test_a_scale_and_no_normalisation(any_device):
    inputs, state = layer(any_device), states(any_device, 3)
    exact, history = oracle(inputs, state, normalize=False)
    out, _ = gated_delta_rule_decode_pretranspose(**inputs, state=state, scale=0.5, use_qk_l2norm=False)
    assert_matches(out, exact * 0.5 * math.sqrt(SMALL.key))
    assert_matches(state, history[:, 0])


@pytest.mark.filterwarnings("ignore:overflow encountered")  # the interpreter's, in the branch that is not chosen
def test_extreme_gates_and_a_key_of_zeros(any_device):
    inputs, state = layer(any_device), states(any_device, 3)
    inputs["a"][:, 0] = torch.tensor([-1e4, 25, 1e4, 19])
    inputs["b"][:, 0] = torch.tensor([1e4, -1e4, 30, 0])
    inputs["q"][1] = inputs["k"][2] = 0
    exact, history = oracle(inputs, state)
    assert_matches(gated_delta_step(**inputs, state=state), exact)
    assert_matches(state, history[:, 0])


@pytest.mark.parametrize(("tokens", "is_narrow"), [(1, False), (1, True), (3, True)])
def test_a_strided_pool_with_padding_and_write_slots(any_device, tokens, is_narrow):
    inputs, dtype = layer(any_device, 4, tokens), sixteen_bit(any_device) if is_narrow else torch.float32
    pool = view_in_nans(states(any_device, SLOTS, dtype=dtype))
    before, reads, writes = pool.clone(), [5, -1, 2, 0], [1, 3, -1, 0]
    exact, history = oracle(inputs, pool[reads])
    inputs["v"][1], exact[1] = torch.nan, 0
    out, returned = gated_delta_rule_decode_pretranspose(
        **inputs,
        state=None,
        output=torch.ones_like(inputs["v"]),
        initial_state=pool,
        initial_state_indices=indices(any_device, reads, torch.int64),
        output_state_indices=indices(any_device, writes),
    )
    assert returned is pool
    assert_matches(out, exact)
    assert_pool(pool, before, {1: history[0, -1], 0: history[3, -1]})
    assert_margin_untouched(pool)


@pytest.mark.parametrize("disable", [None, True, False])
def test_draft_tokens_fill_the_buffer_by_batch_row(any_device, disable):
    inputs, pool, reads = layer(any_device, 3, 3), states(any_device, SLOTS), [4, -2, 1]
    before, buffer = pool.clone(), torch.full((4, 5, *pool.shape[1:]), 7.0, device=any_device)
    exact, history = oracle(inputs, pool[reads])
    exact[1], expected = 0, buffer.cpu().clone()
    expected[[0, 2], :3] = history[[0, 2]]
    out, _ = gated_delta_rule_mtp(
        **inputs,
        initial_state=pool,
        initial_state_indices=indices(any_device, reads),
        output=torch.ones_like(inputs["v"]),
        intermediate_states_buffer=buffer,
        disable_state_update=disable,
    )
    assert_matches(out, exact)
    assert_matches(buffer, expected)
    assert_pool(pool, before, {4: history[0, -1], 1: history[2, -1]} if disable is False else {})


def test_draft_tokens_go_to_slots_of_their_own(any_device):
    inputs, pool, reads = layer(any_device, 3, 3), states(any_device, SLOTS), [4, -1, 1]
    before, (exact, history) = pool.clone(), oracle(inputs, pool[reads])
    exact[1] = 0
    out, _ = gated_delta_rule_mtp(
        **inputs,
        initial_state=pool,
        initial_state_indices=indices(any_device, reads),
        ssm_state_indices=indices(any_device, [[4, 0, 6], [5, 99, 5], [2, -1, 3]]),
        disable_state_update=False,
    )
    assert_matches(out, exact)
    assert_pool(
        pool, before, {4: history[0, 0], 0: history[0, 1], 6: history[0, 2], 2: history[2, 0], 3: history[2, 2]}
    )


def test_draft_tokens_with_keys_first(any_device):
    inputs, state = layer(any_device, 3, 3), states(any_device, 3)
    exact, history = oracle(inputs, state)
    state = state.mT.contiguous()
    buffer = state.new_empty(3, 3, *state.shape[1:])
    assert_matches(gated_delta_step(**inputs, state=state, history=buffer, key_first=True), exact)
    assert_matches(buffer.mT, history)
    assert torch.equal(state, buffer[:, -1])


@pytest.mark.parametrize(
    ("name", "reads", "writes"),
    [
        ("slots", [2, SLOTS], [3, 4]),
        ("slots", [2, 2**32 + 1], [3, 4]),
        ("write_slots", [2, 1], [3, SLOTS]),
        ("write_slots", [2, 1], [[-1, 3], [SLOTS, 2**31 - 1]]),
    ],
)
class TestASlotOutOfRange:
    def test_is_skipped_and_reported_by_the_kernel(self, kernel_device, name, reads, writes):
        inputs, pool = layer(kernel_device, 2, 2), view_in_nans(states(kernel_device, SLOTS))
        before, (exact, history) = pool.clone(), oracle(inputs, pool[[2, 1]])
        slots = dict(slots=indices(kernel_device, reads, torch.int64), write_slots=indices(kernel_device, writes))
        out = gated_delta_step(**inputs, state=pool, **slots)
        with pytest.raises(ValueError, match=f"gated_delta_step: {name}"):
            fi_core.check_errors(wait=True)
        if name == "slots":
            exact[1] = torch.nan
        assert_matches(out, exact)
        assert_pool(pool, before, {3: history[0, -1]})
        assert_margin_untouched(pool)

    def test_is_refused_on_the_cpu(self, name, reads, writes):
        pool = states("cpu", SLOTS)
        before, slots = pool.clone(), dict(slots=torch.tensor(reads), write_slots=torch.tensor(writes))
        with pytest.raises(ValueError, match=f"^{name} holds"):
            gated_delta_step(**layer(pool.device, 2, 2), state=pool, **slots)
        assert torch.equal(pool, before)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 1), (3, 0)])
def test_empty_inputs(any_device, batch, tokens):
    inputs, state = layer(any_device, batch, tokens), states(any_device, batch)
    before = state.clone()
    assert gated_delta_step(**inputs, state=state).shape == inputs["v"].shape
    assert torch.equal(state, before)


def test_heads_that_take_several_warps(kernel_device):
    sizes = Sizes(1, 2, 128, 40)
    for batch in (1, 4):  # the interpreter's small card gives these tiles of different sizes
        inputs, state = layer(kernel_device, batch, 2, sizes), states(kernel_device, batch, sizes=sizes)
        exact, history = oracle(inputs, state)
        assert_matches(gated_delta_step(**inputs, state=state), exact)
        assert_matches(state, history[:, -1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "tokens", "dtype", "key_first"),
    [
        (1, 1, torch.float32, False),
        (9, 1, torch.float32, False),
        (9, 1, torch.float32, True),
        (9, 4, torch.bfloat16, False),
    ],
)
def test_the_sizes_of_qwen3_next(batch, tokens, dtype, key_first):
    device = torch.device("cuda")
    inputs, state = layer(device, batch, tokens, QWEN), states(device, batch, sizes=QWEN, dtype=dtype)
    exact, history = oracle(inputs, state)
    state = state.mT.contiguous() if key_first else state
    assert_matches(gated_delta_step(**inputs, state=state, key_first=key_first), exact)
    assert_matches(state.mT if key_first else state, history[:, -1])


@pytest.mark.gpu
def test_a_slot_past_two_to_the_31_elements():
    device = torch.device("cuda")
    inputs, state = layer(device, 1), states(device, 1, dtype=torch.bfloat16)
    exact, history = oracle(inputs, state)
    pool, last = state.new_empty(2**31 // state.numel() + 2, *state.shape[1:]), 2**31 // state.numel() + 1
    pool[last - 1] = state[0]
    slots = dict(slots=indices(device, [last - 1], torch.int64), write_slots=indices(device, [last]))
    assert_matches(gated_delta_step(**inputs, state=pool, **slots), exact)
    assert_matches(pool[last], history[0, 0])


CPU, READS = torch.device("cpu"), torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (dict(q=torch.ones(3, 2, 32).half()), "q has shape .* 4 dimensions"),
        (dict(q=torch.ones(3, 1, 2, 1024).half()), "size 1 to 512"),
        (dict(k=torch.ones(3, 1, 2, 32)), "k has dtype"),
        (dict(v=torch.ones(3, 1, 3, 16).half()), "a multiple of 2 heads"),
        (dict(b=torch.ones(3, 4)), "b has shape"),
        (dict(dt_bias=torch.ones(2)), "dt_bias has shape"),
        (dict(state=torch.ones(3, 4, 32, 16)), r"state has shape .* needs \(3, 4, 16, 32\)"),
        (dict(state=None), "got no state"),
        (dict(initial_state_indices=READS), "got state and initial_state_indices"),
        (dict(state=None, initial_state=torch.ones(5, 4, 16, 32)), "got initial_state, but"),
        (dict(state=None, initial_state=torch.ones(5, 4, 32, 16), initial_state_indices=READS), "initial_state has"),
        (dict(output_state_indices=READS), "initial_state_indices is None"),
        (dict(intermediate_states_buffer=torch.ones(2, 1, 4, 16, 32)), "intermediate_states_buffer has shape"),
        (dict(output=torch.ones(3, 4, 16).half()), "output has shape"),
    ],
)
def test_a_bad_decode_is_refused(changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        gated_delta_rule_decode_pretranspose(**layer(CPU) | {"state": states(CPU, 3)} | changes)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (dict(initial_state_indices=READS[:2]), "initial_state_indices has shape"),
        (dict(ssm_state_indices=READS.expand(2, 3).T), "ssm_state_indices is given, but the update"),
        (dict(output_state_indices=READS), "output_state_indices is given, but the update"),
        (dict(ssm_state_indices=READS), "ssm_state_indices has shape"),
        (dict(ssm_state_indices=READS.expand(3, 3), disable_state_update=False), r"needs \(3, 2\)"),
        (dict(ssm_state_indices=READS.expand(2, 3).T, output_state_indices=READS), "at most one"),
    ],
)
def test_bad_draft_slots_are_refused(changes, complaint):
    pool = dict(initial_state=states(CPU, SLOTS), initial_state_indices=READS)
    with pytest.raises(ValueError, match=complaint):
        gated_delta_rule_mtp(**layer(CPU, 3, 2) | pool | changes)


def test_the_definitions_have_the_datasets_names():
    sizes = Sizes(4, 8, 128, 128)
    decode, drafts = ({**x, **{n: x[n].bfloat16() for n in "qkvab"}} for x in (layer(CPU, 3, t, sizes) for t in (1, 2)))
    state = states(CPU, 3, sizes=sizes)
    definition = gated_delta_rule_decode_pretranspose.fi_trace(**decode, state=state)
    assert definition["name"] == "gdn_decode_qk4_v8_d128_k_last"
    assert " ".join([*definition["inputs"], *definition["outputs"]]) == (
        "q k v state A_log a dt_bias b scale output new_state"
    )
    assert gated_delta_rule_decode.fi_trace(**decode, state=state)["name"] == "gdn_decode_qk4_v8_d128_k_first"
    definition = gated_delta_rule_mtp.fi_trace(**drafts, initial_state=state, initial_state_indices=READS.int())
    assert definition["name"] == "gdn_mtp_qk4_v8_d128_k_last"
