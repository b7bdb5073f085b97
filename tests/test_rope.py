import pytest
import torch
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gptj import modeling_gptj as gptj

import fi_core
from fi_attention import apply_rope_with_cos_sin_cache, apply_rope_with_cos_sin_cache_inplace
from fi_core.testing import assert_matches
from views import assert_margin_untouched, sixteen_bit, view_in_nans

MAX_POSITION = 50


def cos_sin(rotary_size, device):
    angles = torch.outer(torch.arange(MAX_POSITION), 1e4 ** -(torch.arange(0, rotary_size, 2) / rotary_size))
    return view_in_nans(torch.cat([angles.cos(), angles.sin()], 1).to(device))


def exact(positions, tensor, head_size, cache, is_neox=True):
    """What transformers' GPT-NeoX and GPT-J, which gave the two pairings their names, make of `tensor`."""
    heads = tensor.double().reshape(1, len(positions), -1, head_size)
    cos, sin = cache[None, positions].double().chunk(2, -1)
    if is_neox:
        rotated, _ = neox.apply_rotary_pos_emb(heads, heads, cos.tile(2), sin.tile(2), unsqueeze_dim=2)
    else:
        size = cache.shape[1]
        rotated = torch.cat([gptj.apply_rotary_pos_emb(heads[..., :size], sin, cos), heads[..., size:]], -1)
    return rotated.reshape(tensor.shape)


def fused_projection(device, tokens, q_heads=9, k_heads=3, head_size=64):
    """Positions, then query, key and value as slices of one tensor, as an engine has them."""
    qkv = torch.randn(tokens, (q_heads + 2 * k_heads) * head_size, dtype=sixteen_bit(device), device=device)
    widths = [heads * head_size for heads in (q_heads, k_heads, k_heads)]
    return torch.randint(MAX_POSITION, (tokens,), device=device), *view_in_nans(qkv).split(widths, 1)


@pytest.mark.parametrize(
    ("q_heads", "k_heads", "head_size", "rotary_size", "is_neox"),
    [
        (9, 3, 64, 64, True),
        (20, 4, 128, 128, False),
        (5, 5, 80, 20, True),
        (3, 1, 96, 24, False),
        (2, 1, 3, 2, True),
    ],
)
def test_both_forms_match_transformers(q_heads, k_heads, head_size, rotary_size, is_neox, any_device):
    positions, q, k, v = fused_projection(any_device, 3, q_heads, k_heads, head_size)
    cache, before = cos_sin(rotary_size, any_device), [x.clone() for x in (q, k, v)]
    new = apply_rope_with_cos_sin_cache(positions, q, k, head_size, cache, is_neox)
    assert all(map(torch.equal, (q, k, v), before))
    assert apply_rope_with_cos_sin_cache_inplace(positions, q, k, head_size, cache, is_neox) is None
    for original, returned, overwritten in zip(before, new, (q, k), strict=False):
        assert_matches(returned, exact(positions, original, head_size, cache, is_neox))
        assert torch.equal(overwritten, returned)
    assert torch.equal(v, before[2])
    assert (~v._base.isnan()).sum() == sum(x.numel() for x in before)


def test_misaligned_fp32_heads_on_their_own_axis_with_int32_positions(any_device):
    q, k = (view_in_nans(torch.randn(4, heads, 32, device=any_device), margin=1) for heads in (6, 2))
    positions = torch.randint(MAX_POSITION, (8,), dtype=torch.int32, device=any_device)[::2]
    cache = cos_sin(32, any_device)
    expected = [exact(positions, x, 32, cache) for x in (q, k)]
    apply_rope_with_cos_sin_cache_inplace(positions, q, k, 32, cache)
    for actual, wanted in zip((q, k), expected, strict=True):
        assert_matches(actual, wanted)
        assert_margin_untouched(actual)


def test_no_tokens(any_device):
    positions, q, k, _ = fused_projection(any_device, 0)
    new_q, new_k = apply_rope_with_cos_sin_cache(positions, q, k, 64, cos_sin(64, any_device))
    assert (new_q.shape, new_k.shape) == (q.shape, k.shape)


@pytest.mark.parametrize("position", [-1, MAX_POSITION, 2**32])
def test_kernel_turns_the_row_of_a_bad_position_to_nan(position, kernel_device):
    positions, q, k, _ = fused_projection(kernel_device, 3, 5, 5, 80)
    cache = cos_sin(20, kernel_device)
    expected = [exact(positions, x, 80, cache) for x in (q, k)]
    positions[1] = position
    apply_rope_with_cos_sin_cache_inplace(positions, q, k, 80, cache)
    with pytest.raises(ValueError, match="rope: positions"):
        fi_core.check_errors(wait=True)
    for actual, wanted in zip((q, k), expected, strict=True):
        wanted[1] = torch.nan
        assert_matches(actual, wanted)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    tokens, device = 2**22, torch.device("cuda")
    q, k = (torch.randn(tokens, heads * 64, dtype=torch.bfloat16, device=device) for heads in (9, 3))
    positions, cache = torch.randint(MAX_POSITION, (tokens,), device=device), cos_sin(64, device)
    expected = exact(positions[-4:], q[-4:], 64, cache)
    apply_rope_with_cos_sin_cache_inplace(positions, q, k, 64, cache)
    assert_matches(q[-4:], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(positions=torch.tensor([0, -1])), "positions holds -1"),
        (dict(positions=torch.tensor([0, MAX_POSITION])), f"positions holds {MAX_POSITION}"),
        (dict(positions=torch.zeros(2)), "positions has dtype torch.float32"),
        (dict(query=torch.ones(3, 16)), r"query has shape \(3, 16\)"),
        (dict(key=torch.ones(2, 12)), r"key has shape \(2, 12\)"),
        (dict(key=torch.ones(2, 2, 4)), r"key has shape \(2, 2, 4\)"),
        (dict(head_size=4), "cos_sin_cache has 8 columns"),
        (dict(cos_sin_cache=torch.ones(4, 3)), "cos_sin_cache has 3 columns"),
    ],
)
def test_bad_arguments(change, message):
    good = dict(positions=torch.arange(2), query=torch.ones(2, 16), key=torch.ones(2, 8), head_size=8)
    with pytest.raises(ValueError, match=message):
        apply_rope_with_cos_sin_cache(**good | dict(cos_sin_cache=cos_sin(8, "cpu")) | change)
