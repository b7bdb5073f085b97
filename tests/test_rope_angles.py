"""The forms of RoPE that compute their angles."""

import math

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

import fi_attention
from fi_attention import apply_llama31_rope_pos_ids, apply_rope, apply_rope_inplace, apply_rope_pos_ids
from fi_core.testing import assert_matches
from views import assert_margin_untouched, view_in_nans

FAR = [0, 1, 8191, 100_003, 131_071, 1_000_003, 2**31 - 1, -7]
LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)


def heads(tokens, device, size=64):
    """fp32, whose tolerance an angle's error of 1e-5 would break."""
    return [view_in_nans(torch.randn(tokens, count, size, device=device)) for count in (5, 2)]


def exact(x, positions, frequencies, interleave=False):
    """A product of complex numbers in fp64."""
    x, half = x.double().cpu(), len(frequencies)
    turn = torch.exp(1j * torch.outer(positions.cpu().double(), torch.tensor(frequencies, dtype=torch.float64)))
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleave else (slice(half), slice(half, 2 * half))
    )
    turned = torch.complex(x[..., first], x[..., second]) * turn[:, None]
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def plain(size, theta=1e4, scale=1):
    return [theta ** (-i / size) / scale for i in range(0, size, 2)]


def by_wavelength(frequency, scale, low, high, context):
    """Llama 3.1's rule, case by case."""
    wavelength = math.tau / frequency
    if wavelength < context / high:
        return frequency
    if wavelength > context / low:
        return frequency / scale
    smooth = (context / wavelength - low) / (high - low)
    return (1 - smooth) * frequency / scale + smooth * frequency


@pytest.mark.parametrize(("size", "rotary", "interleave"), [(64, 64, False), (80, 20, True), (3, 2, False)])
def test_far_positions_match_fp64(size, rotary, interleave, any_device):
    positions, tensors = torch.tensor(FAR, device=any_device), heads(len(FAR), any_device, size)
    results = apply_rope_pos_ids(*tensors, positions, rotary, interleave, rope_scale=2.5, rope_theta=1e6)
    for x, result in zip(tensors, results, strict=True):
        assert_matches(result, exact(x, positions, plain(rotary, 1e6, 2.5), interleave))


@pytest.mark.parametrize("settings", [(8, 1, 4, 8192), (32, 0.5, 2, 1000), (16, 1, 1, 8192)])
def test_llama31_at_far_positions_matches_fp64(settings, any_device):
    positions, tensors = torch.tensor(FAR, device=any_device), heads(len(FAR), any_device)
    results = apply_llama31_rope_pos_ids(*tensors, positions, None, False, settings[0], 5e5, *settings[1:])
    for x, result in zip(tensors, results, strict=True):
        assert_matches(result, exact(x, positions, [by_wavelength(f, *settings) for f in plain(64, 5e5)]))


@pytest.mark.parametrize(
    ("rotate", "parameters"),
    [
        (apply_rope_pos_ids, dict(rope_type="default", rope_theta=1e4)),
        (apply_llama31_rope_pos_ids, dict(rope_type="llama3", rope_theta=5e5, **LLAMA3)),
    ],
)
def test_matches_transformers_up_to_its_fp32_angles(rotate, parameters, any_device):
    positions, (q, k) = torch.tensor(FAR[:5], device=any_device), heads(5, any_device)
    config = LlamaConfig(head_dim=64, max_position_embeddings=131_072, rope_parameters=parameters)
    embedding = llama.LlamaRotaryEmbedding(config).to(any_device)
    theirs = llama.apply_rotary_pos_emb(q[None], k[None], *embedding(q, positions[None]), unsqueeze_dim=2)
    # Its frequencies and its angles are each rounded a few times.
    angle_error = (4 + 4 * torch.outer(positions, embedding.inv_freq)) * torch.finfo(torch.float32).eps
    for x, ours, (expected,) in zip((q, k), rotate(q, k, positions), theirs, strict=True):
        distance = torch.hypot(*(ours - expected).chunk(2, -1))
        assert (distance <= (angle_error[:, None] + 2**-19) * torch.hypot(*x.chunk(2, -1))).all()


@pytest.mark.parametrize("name", ["apply_rope", "apply_llama31_rope"])
@pytest.mark.parametrize("lengths", [[1] * 4, [0, 9, 0, 0, 1, 3, 0]])
def test_all_four_forms_agree(name, lengths, any_device):
    offsets = torch.randint(200_000, (len(lengths),), device=any_device)
    indptr = torch.tensor([0, *lengths], device=any_device).cumsum(0)
    positions = torch.cat([x + torch.arange(n, device=any_device) for x, n in zip(offsets, lengths, strict=True)])
    tensors = heads(len(positions), any_device)
    expected = getattr(fi_attention, f"{name}_pos_ids")(*tensors, positions)
    results = [getattr(fi_attention, name)(*tensors, indptr, offsets)]
    for suffix, where in ("_inplace", (indptr, offsets)), ("_pos_ids_inplace", (positions,)):
        results.append([view_in_nans(x) for x in tensors])
        assert getattr(fi_attention, name + suffix)(*results[-1], *where) is None
        assert_margin_untouched(results[-1][0])
    for result in results:
        assert_matches(torch.cat(tuple(result), 1), torch.cat(expected, 1))


@pytest.mark.parametrize(("indptr", "positions"), [([1, 3], [0, 9, 10, 0]), ([0], [0] * 4), ([0, 99], [9, 10, 11, 12])])
def test_tokens_of_no_request_keep_their_values(indptr, positions, any_device):
    tensors, indptr = heads(4, any_device), torch.tensor(indptr, device=any_device)
    results = apply_rope(*tensors, indptr, torch.full_like(indptr[1:], 9))
    for x, result in zip(tensors, results, strict=True):
        assert_matches(result, exact(x, torch.tensor(positions), plain(64)))


def test_a_wild_indptr_reads_nothing_foreign(kernel_device):
    q, k = heads(6, kernel_device)
    indptr = torch.tensor([2**40, -5, 4, 2, -(2**40)], device=kernel_device)
    apply_rope_inplace(q, k, indptr, torch.arange(4, device=kernel_device))
    assert q.isfinite().all() and k.isfinite().all()
    assert_margin_untouched(q)


def test_no_tokens_and_no_key_heads(any_device):
    (q, k), positions = heads(3, any_device), torch.arange(3, device=any_device)
    assert [x.shape for x in apply_rope_pos_ids(q[:0], k[:0], positions[:0])] == [(0, 5, 64), (0, 2, 64)]
    assert_matches(apply_rope_pos_ids(q, k[:, :0], positions)[0], exact(q, positions, plain(64)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(k=torch.ones(2, 1, 4)), r"k has shape \(2, 1, 4\)"),
        (dict(q=torch.ones(2, 16)), r"q has shape \(2, 16\)"),
        (dict(indptr=torch.arange(3)), r"indptr has shape \(3,\)"),
        (dict(offsets=torch.zeros(1)), "offsets has dtype torch.float32"),
        (dict(rotary_dim=3), "rotary_dim is 3"),
        (dict(rotary_dim=10), "rotary_dim is 10"),
        (dict(rope_scale=0), "rope_scale is 0"),
        (dict(rope_theta=math.nan), "rope_theta is nan"),
        (dict(low_freq_factor=5), "high_freq_factor is 4"),
        (dict(old_context_len=0), "old_context_len is 0"),
    ],
)
def test_bad_arguments(change, message):
    good = dict(q=torch.ones(2, 2, 8), k=torch.ones(2, 1, 8), indptr=torch.tensor([0, 2]), offsets=torch.tensor([5]))
    with pytest.raises(ValueError, match=message):
        fi_attention.apply_llama31_rope(**good | change)
