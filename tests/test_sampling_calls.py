"""Seeds, indices and argument checks of the samplers. test_sampling.py has what they draw."""

import pytest
import torch

import fi_core
import fi_trace
from fi_core import ops
from fi_core.ops import top_k_top_p_sampling_from_logits as sample
from fi_core.ops.sampling.reference import philox
from sampling_cases import MEDIUM, NAN, SMALL, ignore_numpy_warnings, on_cpu_backend, padded

pytestmark = ignore_numpy_warnings


def test_philox_gives_the_published_answer():
    """The last Philox 4x32-10 vector that Random123 ships, whose input is the digits of pi."""
    counter = torch.tensor([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344])
    words = philox(torch.tensor(0x299F31D0_A4093822), counter.unbind())
    assert words.tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_gaps_between_rows_and_between_columns(any_device):
    wide = torch.randn(2, 2 * SMALL + 1, device=any_device)
    rows = torch.tensor([0, 1], dtype=torch.int32, device=any_device)
    for logits, k in ((wide[:, :SMALL], 2), (wide[:, 1::2], 500)):
        assert torch.equal(sample(logits, k, 1.0, rows, seed=3), sample(logits.contiguous(), k, 1.0, rows, seed=3))


def test_settings_follow_the_draw_if_their_length_fits_and_else_the_row(any_device):
    logits = padded([[0, 0.1, 0], [0, 0, 0.1]], any_device)
    rows = torch.tensor([1, 0] * 5, device=any_device)
    p = torch.tensor(1.0, device=any_device)

    def tokens(k):
        drawn = sample(logits, torch.tensor(k, device=any_device), p, rows, seed=1)
        assert drawn.dtype == torch.int64
        return drawn.tolist()

    greedy, free = tokens([1]), tokens([3])
    assert greedy == [2, 1] * 5 and greedy[::2] != free[::2] and greedy[1::2] != free[1::2]
    assert tokens([1, 3]) == [(free if i % 2 == 0 else greedy)[i] for i in range(10)]
    assert tokens([1] * 5 + [3] * 5) == greedy[:5] + free[5:]


def test_a_row_follows_its_own_seed_and_offset(any_device):
    logits = torch.zeros(4, MEDIUM, device=any_device)

    def tokens(seeds, offsets):
        seed, offset = (torch.tensor(x, device=any_device) for x in (seeds, offsets))
        return sample(logits, 0, 1.0, seed=seed, offset=offset).tolist()

    first = tokens([1, 2, 3, 3], [0, 0, 0, 2**32])
    assert len(set(first)) == 4
    assert tokens([3, 3, 2, 1], [2**32, 0, 0, 0]) == first[::-1]
    assert [a == b for a, b in zip(tokens([1, 5, 6, 7], [0] * 4), first, strict=True)] == [True, False, False, False]
    assert tokens([3], [0, 2**32, 2**32, 0]) == [first[2], first[3], first[3], first[2]]
    shared = tokens([-1], [7])
    assert len(set(shared)) == 4
    assert on_cpu_backend(sample, logits, 0, 1.0, seed=2**64 - 1, offset=7).tolist() == shared


def test_generators_advance_and_repeat(device):
    logits = torch.zeros(32, SMALL, device=device)
    generator = torch.Generator(device)
    for options, reseed in ((dict(generator=generator), generator.manual_seed), ({}, torch.manual_seed)):
        reseed(5)
        first, second = sample(logits, 0, 1.0, **options), sample(logits, 0, 1.0, **options)
        reseed(5)
        assert torch.equal(sample(logits, 0, 1.0, **options), first)
        assert first.dtype == torch.int32 and len(first.unique()) > 1 and not torch.equal(first, second)


def test_a_compiled_call_draws_afresh(device):
    compiled = torch.compile(lambda x: sample(x, 0, 1.0, check_nan=True), fullgraph=True, backend="aot_eager")
    logits = torch.zeros(32, SMALL, device=device)
    assert not torch.equal(compiled(logits), compiled(logits))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh():
    logits = torch.zeros(32, SMALL, device="cuda")
    sample(logits, 0, 1.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sample(logits, 0, 1.0)
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert not torch.equal(tokens, first)


def test_nothing_to_draw(any_device):
    logits = torch.zeros(2, SMALL, device=any_device)
    assert sample(logits[:0], 5, 0.9).shape == (0,)
    assert sample(logits, 5, 0.9, torch.zeros(0, dtype=torch.int32, device=any_device)).shape == (0,)


@pytest.mark.parametrize("row", [-1, 2])
def test_kernel_gives_token_0_for_a_bad_index(row, kernel_device):
    rows = torch.tensor([1, row, 0], dtype=torch.int32, device=kernel_device)
    assert sample(padded([[0, 99], [0, 0, 99]], kernel_device), 5, 0.9, rows, seed=0).tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="sample: indices"):
        fi_core.check_errors(wait=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(logits=torch.zeros(8)), ValueError, r"logits has shape \(8,\)"),
        (dict(logits=torch.zeros(2, 0)), ValueError, "at least one column"),
        (dict(top_k=2.5), TypeError, "top_k is a float, but must be an int or a tensor"),
        (dict(top_k=torch.ones(2)), ValueError, "top_k has dtype torch.float32"),
        (dict(top_p=torch.ones(3)), ValueError, "top_p has 3 values, but needs 2 or 1"),
        (dict(top_p=1.5), ValueError, "top_p is 1.5"),
        (dict(top_p=NAN), ValueError, "top_p is nan"),
        (dict(top_p=None), TypeError, "top_p is a NoneType"),
        (dict(generator=3), TypeError, "generator is a int, but must be a torch.Generator"),
        (dict(indices=torch.tensor([0, 2])), ValueError, "indices holds 2"),
        (dict(indices=torch.tensor([0, 1, 0]), seed=torch.arange(2)), ValueError, "seed has 2 values"),
        (dict(filter_apply_order="top_p_first"), ValueError, "filter_apply_order is 'top_p_first'"),
        (dict(offset=2**64), ValueError, "offset is 18446744073709551616"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        sample(**dict(logits=torch.zeros(2, 8), top_k=2, top_p=0.9) | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(temperature=-0.5), ValueError, "temperature is -0.5, but must be from 0 to 1e38"),
        (dict(temperature=1e40), ValueError, r"temperature is 1e\+40"),
        (dict(temperature=NAN), ValueError, "temperature is nan"),
        (dict(temperature=torch.ones(2, 1)), ValueError, r"temperature has shape \(2, 1\)"),
        (dict(min_p=1.5), ValueError, "min_p is 1.5"),
        (dict(joint="joint"), TypeError, "joint is a str"),
        (dict(mask=torch.ones(2, 40, dtype=torch.bool)), ValueError, "mask has dtype torch.bool"),
        (dict(mask=torch.ones(2, 1, dtype=torch.int32)), ValueError, r"mask has shape \(2, 1\), but needs \(2, 2\)"),
    ],
)
def test_bad_arguments_of_the_whole_step(change, error, message):
    with pytest.raises(error, match=message):
        ops.sample(torch.zeros(2, 40), **change)


@pytest.mark.parametrize(
    ("function", "options", "name"),
    [
        (ops.top_k_sampling_from_probs, dict(top_k=3), "top_k_sampling_from_probs_v9_seeded"),
        (ops.top_p_sampling_from_probs, dict(top_p=torch.ones(2)), "top_p_sampling_from_probs_v9_seeded_top_ps"),
        (ops.top_k_top_p_sampling_from_probs, dict(top_k=3, top_p=0.5), "top_k_top_p_sampling_from_probs_v9_seeded"),
        (ops.sampling_from_probs, dict(return_valid=True), "sampling_from_probs_v9_seeded_valid"),
    ],
)
def test_definitions_do_not_take_the_names_of_the_seedless_ones(function, options, name):
    assert fi_trace.fi_trace(function, probs=torch.ones(2, 9), seed=1, **options)["name"] == name
