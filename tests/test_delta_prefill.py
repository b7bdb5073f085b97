"""The gated delta rule's prefill, against transformers' functions."""

import contextlib
import inspect
import math
from itertools import accumulate, pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fi_core
from fi_attention import chunk_gated_delta_rule, gated_delta_prefill, gated_delta_rule_decode_pretranspose
from fi_attention.delta_prefill import launch
from fi_attention.delta_prefill.schedule import UNSPLIT, Heads, schedule
from fi_core.testing import assert_matches

qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
RECURRENT, CHUNKED = map(inspect.unwrap, (qwen.torch_recurrent_gated_delta_rule, qwen.torch_chunk_gated_delta_rule))
SMALL, FUSED, FULL = Heads(1, 1, 2, 32, 64), Heads(1, 1, 2, 128, 128), Heads(8, 8, 8, 128, 128)


class Problem:
    def __init__(self, device, lengths, heads=SMALL, dtype=torch.float16, normalize=False):
        self.device, self.dtype, self.normalize = device, dtype, normalize
        self.bounds, tokens = list(accumulate(lengths, initial=0)), sum(lengths)
        q, k = (torch.randn(tokens, count, heads.key_size) for count in (heads.q, heads.k))
        if not normalize:
            q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
        self.q, self.k, self.v = (x.to(device, dtype) for x in (q, k, torch.randn(tokens, heads.v, heads.value_size)))
        self.g, self.beta = torch.rand(2, tokens, heads.total).to(device)
        self.g = torch.exp(-self.g / 16)
        self.state = self.states(len(lengths))
        self.cu_seqlens = self.indices(*self.bounds)

    def indices(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def states(self, count):
        return torch.randn(count, self.g.shape[1], self.v.shape[2], self.k.shape[2]).to(self.device)

    def run(self, **options):
        usual = dict(q=self.q, k=self.k, v=self.v, g=self.g, beta=self.beta, cu_seqlens=self.cu_seqlens)
        usual |= dict(initial_state=self.state, output_final_state=True, use_qk_l2norm_in_kernel=self.normalize)
        return chunk_gated_delta_rule(**(usual | options))

    def oracle(self, function, first, end, state):
        q, k, v = (
            x[first:end].float().repeat_interleave(len(state) // x.shape[1], 1) for x in (self.q, self.k, self.v)
        )
        out, state = function(
            *(x[None] for x in (q, k, v, self.g[first:end].log(), self.beta[first:end])),
            initial_state=state.mT[None].float(), output_final_state=True, use_qk_l2norm_in_kernel=self.normalize,
        )  # fmt: skip
        return out[0], state[0].mT

    def rounded(self, first, end, state):
        """The baseline: the recurrence in PyTorch, with every tensor in the dtype under test."""
        q, k, v = (x[first:end].repeat_interleave(len(state) // x.shape[1], 1) for x in (self.q, self.k, self.v))
        if self.normalize:
            q, k = (torch.nn.functional.normalize(x.float(), dim=-1).to(self.dtype) for x in (q, k))
        state, outputs = state.to(self.dtype), []
        for token, (g, beta) in enumerate(zip(self.g[first:end], self.beta[first:end], strict=True)):
            state = state * g[:, None, None].to(self.dtype)
            written = beta[:, None].to(self.dtype) * (v[token] - (state * k[token, :, None]).sum(-1))
            state = state + written[:, :, None] * k[token, :, None]
            outputs.append((state * q[token, :, None]).sum(-1) * q.shape[2] ** -0.5)
        return torch.stack(outputs), state

    def check_span(self, first, end, initial, out=None, final=None, function=RECURRENT):
        exact, baseline = self.oracle(function, first, end, initial), self.rounded(first, end, initial)
        if out is not None:
            assert_matches(out[first:end], exact[0], baseline[0])
        if final is not None:
            assert_matches(final.to(self.dtype), exact[1], baseline[1])

    def check(self, out, finals, function=RECURRENT):
        for (first, end), initial, final in zip(pairwise(self.bounds), self.state, finals, strict=True):
            if first == end:
                assert torch.equal(final, initial)
            else:
                self.check_span(first, end, initial, out, final, function)


@pytest.fixture(params=[SMALL, pytest.param(FUSED, marks=pytest.mark.gpu)], ids=["general", "fused"])
def heads(request):
    """Hopper has a kernel of its own for size 128."""
    return request.param


@pytest.fixture
def split(monkeypatch):
    """Segments of 64 tokens, which the schedule would choose only for long sequences."""

    def in_segments(card, heads, tokens, sequences, is_fused):
        return schedule(card, heads, tokens, sequences, is_fused)._replace(step=64, segments=tokens // 64 + sequences)

    monkeypatch.setattr(launch, "schedule", in_segments)


@pytest.fixture(params=["whole", "split"])
def either_schedule(request):
    if request.param == "split":
        request.getfixturevalue("split")


@contextlib.contextmanager
def reports(argument):
    yield
    with pytest.raises(ValueError, match=f"gated_delta_prefill: {argument}"):
        fi_core.check_errors(wait=True)


@pytest.mark.parametrize("function", [RECURRENT, CHUNKED], ids=["recurrent", "chunked"])
def test_packed_sequences_of_any_length(any_device, heads, function):
    problem = Problem(any_device, [0, 130, 1, 0, 64, 63, 0], heads)
    problem.check(*problem.run(), function)


@pytest.mark.parametrize("heads", [Heads(4, 2, 1, 40, 24), Heads(1, 1, 4, 16, 16)], ids=["more queries", "tiny"])
def test_grouped_heads_odd_sizes_and_norms(any_device, heads):
    problem = Problem(any_device, [70, 5], heads, normalize=True)
    problem.check(*problem.run())


def test_gates_of_zero_and_one(any_device, heads, either_schedule):
    problem = Problem(any_device, [200], heads)
    problem.g = problem.g.where(torch.rand(200, 2).to(any_device) < 0.5, 1.0)
    problem.g[[0, 63, 64, 100, 199], 0] = problem.g[130:180, 0] = 0
    problem.beta[::3], problem.beta[1::7] = 0, 1
    problem.check(*problem.run())


def test_keys_that_are_nearly_equal(kernel_device, heads):
    problem = Problem(kernel_device, [128], heads)
    problem.k = torch.nn.functional.normalize(problem.k[:1].float() + problem.k.float() / 2, dim=-1).half()
    problem.g, problem.beta = torch.ones_like(problem.g), torch.ones_like(problem.beta)
    problem.check(*problem.run())


def test_a_split_forgets_nothing(kernel_device, heads, split):
    problem = Problem(kernel_device, [3, 260, 0, 128], heads)
    problem.g, problem.beta = torch.ones_like(problem.g), problem.beta / 50
    state = problem.state.clone()
    problem.check(*problem.run(initial_state=state, output_state=state))


def test_defaults_and_padding_rows(any_device, heads):
    problem = Problem(any_device, [20, 70], heads)
    problem.g, problem.beta, problem.state = torch.ones_like(problem.g), torch.ones_like(problem.g), 0 * problem.state
    out = torch.full_like(problem.v, math.nan)
    tokens = problem.q, problem.k, problem.v
    assert chunk_gated_delta_rule(*tokens, scale=0.0, cu_seqlens=problem.indices(0, 20), output=out) is out
    problem.check_span(0, 20, problem.state[0], out)
    assert not out[20:].any()


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_tokens(any_device, heads, lengths):
    problem = Problem(any_device, lengths, heads)
    out, final = problem.run()
    assert out.shape == (0, 2, heads.value_size) and torch.equal(final, problem.state)


def test_a_strided_pool_is_updated_in_place(any_device, heads):
    problem = Problem(any_device, [70, 0, 9, 5], heads)
    storage = problem.states(10)
    before, pool = storage.clone(), storage[::2]
    tokens = problem.q, problem.k, problem.v, problem.g, problem.beta, problem.cu_seqlens
    out = gated_delta_prefill(*tokens, pool, slots=problem.indices(3, 1, 0, -1), normalize=False)
    problem.check_span(0, 70, before[6], out, pool[3])
    problem.check_span(70, 79, before[0], out, pool[0])
    problem.check_span(79, 84, 0 * before[0], out)
    untouched = [1, 2, 3, 4, 5, 7, 8, 9]
    assert torch.equal(storage[untouched], before[untouched])


def pool_options(problem, pool, reads=(0, 0, -1, 1), writes=(2, 3, 4, -1), starts=(0, 2, 2, 3), saves=(5, -1, 6)):
    return dict(
        initial_state=pool, output_state=pool, state_indices=problem.indices(*reads),
        output_state_indices=problem.indices(*writes), state_checkpoints=pool, checkpoint_every_n_tokens=64,
        checkpoint_cu_starts=problem.indices(*starts), checkpoint_state_indices=problem.indices(*saves),
    )  # fmt: skip


def test_write_slots_and_checkpoint_slots(any_device, heads, either_schedule):
    problem = Problem(any_device, [140, 0, 64, 5], heads)
    pool = problem.states(8)
    before = pool.clone()
    out, _ = problem.run(**pool_options(problem, pool))
    problem.check_span(0, 140, before[0], out, pool[2])
    problem.check_span(0, 64, before[0], final=pool[5])
    problem.check_span(140, 204, 0 * before[0], out, pool[4])
    problem.check_span(204, 209, before[1], out)
    assert torch.equal(pool[6], pool[4]) and torch.equal(pool[[0, 1, 3, 7]], before[[0, 1, 3, 7]])


def test_checkpoints_in_rows(any_device, heads, either_schedule):
    problem = Problem(any_device, [100, 260], heads)
    saved, starts = torch.zeros_like(problem.states(3)).half(), problem.indices(0, 0, 2)
    problem.check(*problem.run(state_checkpoints=saved, checkpoint_cu_starts=starts, checkpoint_every_n_tokens=128))
    for row in range(2):
        problem.check_span(100, 228 + 128 * row, problem.state[1], final=saved[row])
    assert not saved[2].any()


BAD_INDICES = [
    ("slots", dict(reads=(8, 0, -1, 1))),
    ("write_slots", dict(writes=(-2, 3, 4, -1))),
    ("checkpoint_starts", dict(starts=(3, 2, 2, 3))),
    ("checkpoint_slots", dict(saves=(8, -1, 6))),
]


@pytest.mark.parametrize(("argument", "change"), BAD_INDICES)
def test_a_bad_index_spoils_only_its_sequence(kernel_device, heads, argument, change):
    problem = Problem(kernel_device, [140, 0, 64, 5], heads)
    storage = problem.states(10)
    before = storage.clone()
    with reports(argument):
        out, pool = problem.run(**pool_options(problem, storage[1:9], **change))
    assert out[:140].isfinite().all() if "checkpoint" in argument else out[:140].isnan().all()
    problem.check_span(140, 204, 0 * before[0], out, pool[4])
    assert torch.equal(storage[[0, 1, 2, 4, 8, 9]], before[[0, 1, 2, 4, 8, 9]])


@pytest.mark.parametrize(("argument", "change"), BAD_INDICES)
def test_the_cpu_refuses_a_bad_index_before_writing(argument, change):
    problem = Problem("cpu", [140, 0, 64, 5])
    pool = problem.states(8)
    before = pool.clone()
    with pytest.raises(ValueError, match=f"^{argument} holds"):
        problem.run(**pool_options(problem, pool, **change))
    assert torch.equal(pool, before)


@pytest.mark.parametrize("bounds", [(0, 90, 80), (0, 10, 500), (-5, 10, 100), (1, 10, 100)])
def test_bad_lengths_make_everything_nan(kernel_device, heads, either_schedule, bounds):
    problem = Problem(kernel_device, [30, 70], heads)
    with reports("cu_seqlens"):
        out, final = problem.run(cu_seqlens=problem.indices(*bounds))
    assert out.isnan().all() and final.isnan().all()


def test_a_prefill_and_steps_equal_a_longer_prefill(any_device, heads):
    problem = Problem(any_device, [70], heads, normalize=True)
    a, b = torch.randn(2, 70, 2).to(any_device, torch.float16)
    rates, bias = torch.randn(2, 2).to(any_device) - 1
    problem.g, problem.beta = torch.exp(-rates.exp() * torch.nn.functional.softplus(a + bias)), b.float().sigmoid()

    def prefill(length):
        tokens, state = (x[:length] for x in (problem.q, problem.k, problem.v, a, b)), problem.state.clone()
        return gated_delta_prefill(*tokens, problem.indices(0, length), state, A_log=rates, dt_bias=bias), state

    out, state = prefill(67)
    for token in range(67, 70):
        q, k, v, a_now, b_now = (x[None, token : token + 1] for x in (problem.q, problem.k, problem.v, a, b))
        out = torch.cat([out, gated_delta_rule_decode_pretranspose(q, k, v, state, rates, a_now, bias, b_now)[0][0]])
    problem.check(out, state)
    problem.check(*prefill(70))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1], ids=["fused", "misaligned"])
def test_views_of_one_projection_with_nan_after_the_last_sequence(dtype, offset, either_schedule):
    problem = Problem("cuda", [130, 0, 450], Heads(2, 2, 4, 128, 128), dtype, normalize=True)
    projected = torch.full((600, 9 * 128), math.nan, dtype=dtype, device="cuda")[:, offset:][:, :1024].view(600, 8, 128)
    projected[:580] = torch.cat([problem.q, problem.k, problem.v], 1)
    q, k, v = projected.split([2, 2, 4], 1)
    g, beta = (torch.nn.functional.pad(x, (0, 0, 0, 20), value=math.nan) for x in (problem.g, problem.beta))
    out, final = problem.run(q=q, k=k, v=v, g=g, beta=beta)
    problem.check(out, final)
    assert not out[580:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[300, 0, 77], [70] * 20], ids=["few", "many"])
def test_a_models_sizes(lengths):
    problem = Problem("cuda", lengths, FULL, torch.bfloat16)
    problem.check(*problem.run())


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[32768], [32768] + [0] * 200], ids=["split", "whole"])
def test_error_does_not_grow_over_32k_tokens(lengths):
    problem = Problem("cuda", lengths, FULL, torch.bfloat16)
    problem.g[:, :4] = 1  # these heads never forget, and the first hardly writes
    problem.beta[:, 0] /= 1000
    out, final = problem.run()
    exact, exact_final = problem.oracle(CHUNKED, 0, 32768, problem.state[0])
    errors, sizes = (x.unflatten(0, (16, -1)).square().sum((1, 3)).sqrt() for x in (out - exact, exact))
    assert (errors / sizes).max() < torch.finfo(torch.bfloat16).eps
    assert ((errors / sizes)[-1] < 1.5 * (errors / sizes)[0]).all()
    assert (final[0] - exact_final).norm() < torch.finfo(torch.bfloat16).eps * exact_final.norm()


class Allocations(TorchDispatchMode):
    """Adds up the bytes of the tensors that a block makes."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.total += result.nbytes if "empty" in function.name() else 0
        return result


@pytest.mark.parametrize("card", ["a100", "h100"])
@pytest.mark.parametrize("heads", [SMALL, FULL, Heads(1, 1, 16, 32, 32), Heads(2, 2, 16, 128, 128)])
@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (500, 500), (8192, 1), (32768, 8), (10**6, 1000)])
def test_scratch_is_under_twice_the_inputs(card, heads, tokens, sequences):
    shapes = (heads.q, heads.key_size), (heads.k, heads.key_size), (heads.v, heads.value_size)
    q, k, v = (torch.empty(tokens, *shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    cu_seqlens, output = torch.empty(sequences + 1, dtype=torch.int32, device="meta"), torch.empty_like(v)
    with fi_core.dry_run(card), Allocations() as allocated:
        chunk_gated_delta_rule(q, k, v, cu_seqlens=cu_seqlens, output=output)
    fixed = 256  # room to read a whole chunk of factors from the last token
    assert 0 < allocated.total < 2 * (q.nbytes + k.nbytes + v.nbytes) + fixed


@pytest.mark.parametrize("is_fused", [False, True])
def test_only_long_sequences_with_few_heads_are_split(is_fused):
    shapes = [(32768, 1), (512, 1), (32768, 64)]
    steps = [schedule(fi_core.CARDS["h100"], FULL, *shape, is_fused).step for shape in shapes]
    assert [step != UNSPLIT for step in steps] == [True, False, False]


@pytest.mark.parametrize(
    ("error", "argument", "options"),
    [
        (TypeError, "cu_seqlens", dict(cu_seqlens=None)),
        (ValueError, "q", dict(q=torch.zeros(4, 1, 32))),
        (ValueError, "k", dict(k=torch.zeros(4, 3, 32).half())),
        (ValueError, "g", dict(g=torch.zeros(4, 1))),
        (ValueError, "initial_state", dict(initial_state=torch.zeros(1, 2, 32, 64))),
        (NotImplementedError, "output_state", dict(output_state=torch.zeros(1, 2, 64, 32).to(torch.float8_e5m2))),
        (ValueError, "output_state", dict(state_indices=torch.tensor([0]))),
        (ValueError, "state_indices", dict(output_state_indices=torch.tensor([0]))),
        (ValueError, "checkpoint_every_n_tokens", dict(checkpoint_every_n_tokens=32)),
        (ValueError, "checkpoint_every_n_tokens", dict(state_checkpoints=torch.zeros(1, 2, 64, 32))),
        (ValueError, "state_checkpoints", dict(checkpoint_every_n_tokens=64)),
    ],
)
def test_mistakes_name_their_argument(error, argument, options):
    with pytest.raises(error, match=f"^{argument} "):
        Problem("cpu", [4]).run(**options)
