# ruff: noqa: N806  # A, B, C and D are Mamba's own names
"""selective_state_update, against the PyTorch path of transformers' Mamba2."""

import inspect
from itertools import accumulate

import pytest
import torch

import fi_core
from fi_attention import selective_state_update
from fi_core.testing import assert_matches

SLOTS, HEADS, SIZE, WIDTH, GROUPS = 9, 4, 6, 16, 2
BY_TOKEN = ("x", "dt", "B", "C", "z")


@pytest.fixture(scope="module")
def oracle():
    """Takes the tokens at `places` from `state`, in fp32. Returns their outputs, and the state after each."""
    mamba2 = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    if not hasattr(mamba2, "mamba2_selective_state_update"):
        pytest.skip("this transformers has the step only inside its layer")
    step = inspect.unwrap(mamba2.mamba2_selective_state_update)

    def run(state, layer, places):
        state, outputs, states = state.to("cpu", torch.float32, copy=True)[None], [], []
        layer = {name: value.cpu().float() for name, value in layer.items()}
        for place in places:
            x, dt, B, C, z = (layer[name][place][None] if name in layer else None for name in BY_TOKEN)
            outputs.append(step(state, x, dt, layer["A"], B, C, layer["D"], layer.get("dt_bias"), True, z)[0])
            states.append(state[0].clone())
        return torch.stack(outputs), torch.stack(states)

    return run


def make(device, *tokens, dtype=torch.float32, sizes=(HEADS, SIZE, WIDTH, GROUPS), per_head=True, slots=SLOTS):
    """A pool, and a layer's other tensors."""
    heads, size, width, groups = sizes
    rows, columns = (1, 1) if per_head else (size, width)

    def normal(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    layer = dict(
        x=normal(*tokens, heads, size),
        dt=normal(*tokens, heads, rows).expand(*tokens, heads, size),
        A=(-normal(heads, rows, columns, dtype=torch.float32).abs()).expand(heads, size, width),
        B=normal(*tokens, groups, width),
        C=normal(*tokens, groups, width),
        D=normal(heads, rows).expand(heads, size),
        z=normal(*tokens, heads, size),
        dt_bias=normal(heads, rows).expand(heads, size),
    )
    return normal(slots, heads, size, width), layer


def update(state, layer, **options):
    options = {
        name: torch.tensor(value, dtype=torch.int32, device=state.device) if isinstance(value, list) else value
        for name, value in options.items()
    }
    return selective_state_update(state, **layer | {"dt_softplus": True} | options)


def assert_pool(pool, before, written):
    """`written` maps slots to their new states. Every other slot must have kept its bits."""
    for slot in range(len(pool)):
        if slot in written:
            assert_matches(pool[slot], written[slot])
        else:
            assert torch.equal(pool[slot], before[slot]), slot


def assert_rows(oracle, state, layer):
    """Calls without indices, and checks every row."""
    before, y = state.clone(), update(state, layer)
    results = [oracle(before[row], layer, [row]) for row in range(len(y))]
    assert_matches(y, torch.cat([outputs for outputs, _ in results]))
    assert_pool(state, before, {row: states[0] for row, (_, states) in enumerate(results)})


@pytest.mark.parametrize(
    ("dtype", "sizes", "per_head"),
    [
        (torch.float32, (HEADS, SIZE, WIDTH, GROUPS), True),
        (torch.float16, (2, 80, 128, 1), True),
        (torch.float16, (3, 5, 12, 3), False),
    ],
)
def test_one_token(any_device, oracle, dtype, sizes, per_head):
    assert_rows(oracle, *make(any_device, 2, dtype=dtype, sizes=sizes, per_head=per_head))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "state_dtype"), [(1, torch.bfloat16), (9, torch.bfloat16), (9, torch.float32)])
def test_nemotron_h(oracle, batch, state_dtype):
    state, layer = make("cuda", batch, dtype=torch.bfloat16, sizes=(128, 64, 128, 8))
    del layer["z"]
    assert_rows(oracle, state.to(state_dtype), layer)


def test_no_softplus_bias_or_gate(any_device, oracle):
    state, layer = make(any_device, 1)
    del layer["z"], layer["dt_bias"]
    outputs, states = oracle(state[0], layer, [0])
    steps = torch.nn.functional.softplus(layer["dt"][..., :1])
    assert_matches(update(state, layer, dt=steps, dt_softplus=False), outputs)
    assert_matches(state[0], states[0])


def test_tiny_and_huge_steps_stay_exact(any_device, oracle):
    state, layer = make(any_device, 1)
    layer["dt"] = torch.tensor([-18.0, -8, 19, 200], device=any_device)[None, :, None].expand(1, HEADS, SIZE)
    assert_rows(oracle, state.zero_(), layer)


def test_no_head_axis(any_device, oracle):
    state, layer = make(any_device, 2, 3, sizes=(1, 20, WIDTH, 1), per_head=False)
    before, buffer = state.clone(), state.new_zeros(2, 3, 20, WIDTH)
    flat = {name: value.squeeze(2 if name in BY_TOKEN else 0) for name, value in layer.items()}
    y = update(state[:, 0], flat, intermediate_states_buffer=buffer)
    for row in range(2):
        outputs, states = oracle(before[row], layer, [(row, token) for token in range(3)])
        assert_matches(y[row], outputs[:, 0])
        assert_matches(buffer[row], states[:, 0])
        assert_matches(state[row], states[-1])
    first = {name: value[:, 0] if name in BY_TOKEN else value for name, value in flat.items()}
    assert_matches(update(before[:, 0], first), y[:, 0])


def test_read_and_write_slots_in_a_strided_pool(any_device, oracle):
    state, layer = make(any_device, 4)
    store = torch.stack([state, state], 1)
    before, pool, wide = store.clone(), store[:, 1], state.new_zeros(4, HEADS, 2 * SIZE)
    out = wide[..., :SIZE]
    assert update(pool, layer, state_batch_indices=[7, -1, 2, 3], dst_state_batch_indices=[0, 5, 2, -1], out=out) is out
    starts = state[7], torch.zeros_like(state[0]), state[2], state[3]
    results = [oracle(start, layer, [row]) for row, start in enumerate(starts)]
    assert_matches(out, torch.cat([outputs for outputs, _ in results]))
    assert_pool(pool, state, {0: results[0][1][0], 2: results[2][1][0]})
    assert torch.equal(store[:, 0], before[:, 0]) and not wide[..., SIZE:].any()


def test_padding_may_name_a_real_slot(any_device, oracle):
    state, layer = make(any_device, 2)
    before = state.clone()
    y = update(state, layer, state_batch_indices=torch.tensor([0, 4], device=any_device), pad_slot_id=0)
    assert_matches(y[:1], oracle(torch.zeros_like(state[0]), layer, [0])[0])
    assert_pool(state, before, {4: oracle(before[4], layer, [1])[1][0]})


@pytest.mark.parametrize("disabled", [False, True])
def test_intermediate_states(any_device, oracle, disabled):
    state, layer = make(any_device, 3, 3)
    before, buffer = state.clone(), state.new_zeros(3, 4, HEADS, SIZE, WIDTH)
    options = dict(intermediate_states_buffer=buffer, intermediate_state_indices=[2, 0, -1], cache_steps=4)
    y = update(state, layer, state_batch_indices=[5, -1, 1], disable_state_update=disabled, **options)
    starts = before[5], torch.zeros_like(state[0]), before[1]
    results = [oracle(start, layer, [(row, token) for token in range(3)]) for row, start in enumerate(starts)]
    assert_matches(y, torch.stack([outputs for outputs, _ in results]))
    assert_matches(buffer[2, :3], results[0][1])
    assert not buffer[:2].any() and not buffer[2, 3].any()
    assert_pool(state, before, {} if disabled else {5: results[0][1][-1], 1: results[2][1][-1]})


def test_buffer_rows_default_to_the_slots_read(any_device, oracle):
    state, layer = make(any_device, 1)
    before, buffer = state.clone(), state.new_zeros(3, 1, HEADS, SIZE, WIDTH)
    update(state, layer, state_batch_indices=[2], intermediate_states_buffer=buffer)
    assert_matches(buffer[2], oracle(before[2], layer, [0])[1])
    assert not buffer[:2].any()


@pytest.mark.parametrize("targets", [None, [[8, -1, 0], [3, 4, 5], [7, 6, 6]]], ids=["in place", "elsewhere"])
def test_packed_drafts_start_from_the_accepted_column(any_device, oracle, targets):
    state, layer = make(any_device, 6)
    before, sources = state.clone(), [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    options = dict(num_accepted_tokens=[3, 2, 0], cu_seqlens=[0, 3, 3, 4], cache_steps=3, out=layer["x"].clone())
    y = update(state, layer, state_batch_indices=sources, dst_state_batch_indices=targets, **options)
    (first, first_states), (last, last_states) = oracle(before[2], layer, range(3)), oracle(before[6], layer, [3])
    assert_matches(y[:4], torch.cat([first, last]))
    assert not y[4:].any()
    targets = targets or sources
    assert_pool(state, before, dict(zip(targets[0], first_states, strict=True)) | {targets[2][0]: last_states[0]})


def test_packed_sequences_keep_their_last_state(any_device, oracle):
    lengths = 7, 0, 2
    state, layer = make(any_device, sum(lengths))
    before, y = state.clone(), update(state, layer, cu_seqlens=list(accumulate(lengths, initial=0)))
    (first, first_states), (last, last_states) = oracle(before[0], layer, range(7)), oracle(before[2], layer, [7, 8])
    assert_matches(y, torch.cat([first, last]))
    assert_pool(state, before, {0: first_states[-1], 2: last_states[-1]})


@pytest.mark.parametrize("tokens", [(0,), (2, 0)])
def test_no_tokens(any_device, tokens):
    state, layer = make(any_device, *tokens)
    before = state.clone()
    assert update(state, layer).shape == (*tokens, HEADS, SIZE) and torch.equal(state, before)


@pytest.mark.gpu
def test_a_slot_past_32_bits(oracle):
    state, layer = make("cuda", 1, dtype=torch.float16, sizes=(2, 80, 128, 1), slots=2)
    pool = state.new_empty(2**31 + state[0].numel()).as_strided(state.shape, (2**31, *state.stride()[1:]))
    pool.copy_(state)
    update(pool, layer, state_batch_indices=[1])
    assert_pool(pool, state, {1: oracle(state[1], layer, [0])[1][0]})


SLOT_PAIRS = dict(state_batch_indices=[0, 1], dst_state_batch_indices=[0, 1])
DRAFTS = dict(state_batch_indices=[[0, -1], [1, 2]], num_accepted_tokens=[1, 1], cu_seqlens=[0, 1, 2])
KEPT = dict(state_batch_indices=[0, 1], intermediate_state_indices=[0, 1])
# The first sequence is sound, and the second is not.
BAD_INDICES = [
    ((2,), SLOT_PAIRS, "state_batch_indices", [0, SLOTS]),
    ((2,), SLOT_PAIRS, "state_batch_indices", [0, -2]),
    ((2,), SLOT_PAIRS, "dst_state_batch_indices", [0, 2**31 - 1]),
    ((2,), DRAFTS, "num_accepted_tokens", [1, 3]),
    ((2,), DRAFTS | dict(num_accepted_tokens=[1, 2]), "state_batch_indices", [[0, -1], [SLOTS, 2]]),
    ((2,), DRAFTS, "cu_seqlens", [0, 1, 3]),
    ((2,), DRAFTS, "cu_seqlens", [0, 1, 2**31 - 1]),
    ((4,), DRAFTS, "cu_seqlens", [0, 1, 4]),
    ((2, 2), KEPT, "intermediate_state_indices", [0, 2]),
]


def bad_call(device, tokens, options, name, value):
    state, layer = make(device, *tokens)
    if options is KEPT:
        layer["intermediate_states_buffer"] = state.new_zeros(2, 2, HEADS, SIZE, WIDTH)
    return state, state.clone(), lambda: update(state, layer, **options | {name: value})


@pytest.mark.parametrize("case", BAD_INDICES)
def test_a_bad_index_on_the_device_gives_nan_and_is_reported(kernel_device, case):
    state, before, call = bad_call(kernel_device, *case)
    y = call()
    with pytest.raises(ValueError, match=f"selective_state_update: {case[2]}"):
        fi_core.check_errors(wait=True)
    assert y[0].isfinite().all() and y[1:].isnan().all()
    assert not torch.equal(state[0], before[0]) and torch.equal(state[1:], before[1:])


@pytest.mark.parametrize("case", BAD_INDICES)
def test_a_bad_index_on_the_cpu_raises_before_any_write(case):
    state, before, call = bad_call("cpu", *case)
    with pytest.raises(ValueError, match=f"^{case[2]} "):
        call()
    assert torch.equal(state, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(x=torch.ones(2, 3, HEADS, SIZE + 1)), "x has shape"),
        (dict(cu_seqlens=[0, 1, 2]), "x has shape .* 3 dimensions"),
        (dict(dt=torch.ones(2, 3, HEADS)), "dt has shape"),
        (dict(A=torch.ones(HEADS, WIDTH, SIZE)), "A has shape"),
        (dict(B=torch.ones(2, 3, 3, WIDTH)), "B has 3 groups"),
        (dict(C=torch.ones(2, 3, 1, WIDTH)), "C has shape"),
        (dict(z=torch.ones(2, 3, HEADS, SIZE).int()), "z has dtype"),
        (dict(out=torch.ones(2, 3, HEADS, SIZE).half()), "out has dtype"),
        (dict(state_batch_indices=[0]), "state_batch_indices has shape"),
        (dict(state_batch_indices=[[0, 1], [2, 3]]), "3 or more"),
        (dict(dst_state_batch_indices=[[0], [1]]), "dst_state_batch_indices has shape"),
        (dict(state_batch_indices=[0, 1], num_accepted_tokens=[1, 1]), "needs 2-D state_batch_indices"),
        (dict(intermediate_state_indices=[0, 1]), "needs intermediate_states_buffer"),
        (dict(intermediate_states_buffer=torch.ones(2, 2, HEADS, SIZE, WIDTH)), "2 rows of 3 steps"),
        (dict(intermediate_states_buffer=torch.ones(2, 3, HEADS, SIZE, WIDTH), cache_steps=4), "buffer has shape"),
        (dict(cache_steps=-1), "cache_steps is -1"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        update(*make("cpu", 2, 3), **options)


def test_a_pool_without_indices_needs_a_slot_for_each_row():
    with pytest.raises(ValueError, match="state has 1 slots, but needs 2"):
        update(*make("cpu", 2, slots=1))


@pytest.mark.parametrize("name", ["state_scale", "intermediate_state_scales", "rand_seed", "philox_rounds"])
def test_quantised_and_randomly_rounded_states_are_refused(name):
    with pytest.raises(NotImplementedError, match=name):
        update(*make("cpu", 1), **{name: 5 if name == "philox_rounds" else torch.ones(1)})


def test_expanded_parameters_choose_the_kernel_with_one_exponential():
    with fi_core.dry_run("h100") as specs:
        for per_head, batch in (True, 1), (True, 5), (False, 1):
            update(*make("meta", batch, per_head=per_head))
    assert [spec.constants["PER_HEAD"] for spec in specs] == [True, False]
