"""RoPE with FP8 output, with a cache write, and after a norm."""

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import fi_core
from fi_attention import (
    append_paged_kv_cache,
    get_cache_slots,
    mla_rope_quantize_fp8,
    rope_and_cache,
    rope_quantize_fp8,
    rope_quantize_fp8_append_paged_kv_cache,
)
from fi_core.testing import assert_matches
from test_rope import MAX_POSITION, cos_sin, exact, fused_projection
from views import sixteen_bit

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PAGES, PAGE_SIZE, UNWRITTEN = 40, 3, 2.0


def new_cache(device, dtype, *row):
    return torch.full((PAGES, PAGE_SIZE, *row), UNWRITTEN, device=device).to(dtype)


def saturated(values, dtype):
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)


def assert_holds(cache, slots, rows):
    """`rows` are in their slots, but for those at -1, and every other slot is as it was."""
    kept, slots = slots >= 0, slots[slots >= 0]
    held = cache.float().flatten(0, 1)
    assert_matches(held[slots].to(cache.dtype), saturated(rows, cache.dtype)[kept])
    assert (held.index_fill(0, slots, UNWRITTEN) == UNWRITTEN).all()


def layer(device, tokens, q_heads=9, k_heads=3, size=64):
    positions, *qkv = fused_projection(device, tokens, q_heads, k_heads, size)
    slots = torch.randperm(PAGES * PAGE_SIZE, device=device)[:tokens]
    slots[1:2] = -1
    return *(x.unflatten(1, (-1, size)) for x in qkv), positions, slots


def normed(x, module, weight):
    norm = module(len(weight), eps=1e-5).to(x.device)
    norm.weight.data = weight.float()
    return norm(x.float()).detach()


@pytest.mark.parametrize(
    ("tokens", "shape", "rotary", "is_neox", "norm", "cache_dtype", "layout"),
    [
        (70, (9, 3, 64), 64, True, None, None, "NHD"),
        (3, (16, 8, 128), 128, True, Qwen3RMSNorm, None, "HND"),
        (3, (4, 2, 256), 64, True, Gemma3RMSNorm, E4M3, "NHD"),
        (5, (5, 5, 80), 20, False, Qwen3RMSNorm, E5M2, "HND"),
        (3, (2, 1, 3), 2, True, Qwen3RMSNorm, torch.float32, "NHD"),
    ],
)
def test_the_fusion_matches_transformers(tokens, shape, rotary, is_neox, norm, cache_dtype, layout, any_device):
    q, k, v, positions, slots = layer(any_device, tokens, *shape)
    size, table, before = shape[2], cos_sin(rotary, any_device), [x.clone() for x in (q, k, v)]
    options, inputs = dict(is_neox=is_neox, kv_layout=layout, k_scale=0.005, v_scale=3.0), (q, k)
    if norm:
        weights = [torch.randn(size, dtype=q.dtype, device=any_device) for _ in range(2)]
        options |= dict(q_norm=weights[0], k_norm=weights[1], eps=1e-5, weight_offset=float(norm is Gemma3RMSNorm))
        inputs = [normed(x, norm, weight) for x, weight in zip(inputs, weights, strict=True)]
    new_q, new_k = (exact(positions, x, size, table, is_neox) for x in inputs)

    for in_place in False, True:
        cache = [new_cache(any_device, cache_dtype or q.dtype, *k.shape[1:]) for _ in range(2)]
        if layout == "HND":
            cache = [x.transpose(1, 2).contiguous() for x in cache]
        assert all(map(torch.equal, (q, k, v), before))
        out = rope_and_cache(
            q, k, v, positions, table, cache, slots, **options, **dict(out=q, k_out=k) if in_place else {}
        )
        assert (out is q) == in_place
        assert_matches(out, new_q)
        for pages, rows in zip(cache, (new_k / 0.005, v.double() / 3), strict=True):
            assert_holds(pages.transpose(1, 2) if layout == "HND" else pages, slots, rows)
    assert_matches(k, new_k)
    assert torch.equal(v, before[2]) and (~v._base.isnan()).sum() == sum(x.numel() for x in before)


def test_a_key_norm_alone_and_values_of_another_size(any_device):
    q, k, v, positions, slots = layer(any_device, 3)
    v, table, weight = v[..., :24], cos_sin(64, any_device), torch.randn(64, device=any_device)
    cache = [new_cache(any_device, q.dtype, 3, size) for size in (64, 24)]
    out = rope_and_cache(q, k, v, positions, table, cache, slots, k_norm=weight, eps=1e-5)
    assert_matches(out, exact(positions, q, 64, table))
    assert_holds(cache[0], slots, exact(positions, normed(k, Qwen3RMSNorm, weight), 64, table))
    assert_holds(cache[1], slots, v.double())


def test_the_fusion_takes_no_tokens(any_device):
    q, k, v, positions, slots = layer(any_device, 0)
    cache = [new_cache(any_device, q.dtype, 3, 64) for _ in range(2)]
    assert rope_and_cache(q, k, v, positions, cos_sin(64, any_device), cache, slots).shape == (0, 9, 64)
    assert all((x == UNWRITTEN).all() for x in cache)


@pytest.mark.parametrize(
    ("name", "value"),
    [("slots", -2), ("slots", PAGES * PAGE_SIZE), ("slots", 2**32), ("positions", MAX_POSITION), ("positions", -1)],
)
def test_the_fused_kernel_skips_and_reports_a_bad_index(name, value, kernel_device):
    q, k, v, positions, slots = layer(kernel_device, 4)
    table, cache = cos_sin(64, kernel_device), [new_cache(kernel_device, q.dtype, 3, 64) for _ in range(2)]
    new_q, new_k = (exact(positions, x, 64, table) for x in (q, k))
    dict(slots=slots, positions=positions)[name][2] = value
    out = rope_and_cache(q, k, v, positions, table, cache, slots)
    with pytest.raises(ValueError, match=f"rope_and_cache: {name}"):
        fi_core.check_errors(wait=True)
    if name == "slots":
        slots[2] = -1
    else:
        new_q[2] = new_k[2] = torch.nan
    assert_matches(out, new_q)
    assert_holds(cache[0], slots, new_k)
    assert_holds(cache[1], slots, v.double())


@pytest.mark.gpu
def test_a_page_past_2_to_the_32_elements():
    device, pages = torch.device("cuda"), 2**32 // (PAGE_SIZE * 3 * 64) + 2
    q, k, v, positions, slots = layer(device, 1)
    table, far = cos_sin(64, device), torch.empty(pages, PAGE_SIZE, 3, 64, dtype=q.dtype, device=device)
    rope_and_cache(q, k, v, positions, table, (far[1:], far[:-1]), slots.fill_((pages - 2) * PAGE_SIZE))
    assert_matches(far[-1, :1], exact(positions, k, 64, table))
    assert torch.equal(far[-2, :1], v)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(q=torch.ones(2, 4, 6)), r"q has shape \(2, 4, 6\)"),
        (dict(k=torch.ones(2, 1, 8)), r"k has shape \(2, 1, 8\)"),
        (dict(v=torch.ones(3, 2, 8)), r"v has shape \(3, 2, 8\)"),
        (dict(slots=torch.tensor([0, 12])), "slots holds 12"),
        (dict(slots=torch.tensor([0, -2])), "slots holds -2"),
        (dict(positions=torch.tensor([0, MAX_POSITION])), f"positions holds {MAX_POSITION}"),
        (dict(cos_sin_cache=torch.ones(4, 10)), "cos_sin_cache has 10 columns"),
        (dict(q_norm=torch.ones(4, 8)), r"q_norm has shape \(4, 8\)"),
        (dict(k_scale=0.0), "k_scale is 0.0"),
        (dict(k_out=torch.ones(2, 2, 8).half()), "k_out has dtype torch.float16"),
        (dict(paged_kv_cache=torch.zeros(3, 2, 4, 2, 8, dtype=torch.uint8)), "paged_kv_cache has dtype torch.uint8"),
    ],
)
def test_bad_arguments_of_the_fusion_write_nothing(change, message):
    q, k, cache = torch.ones(2, 4, 8), torch.ones(2, 2, 8), torch.zeros(3, 2, 4, 2, 8)
    good = dict(q=q, k=k, v=k, positions=torch.arange(2), cos_sin_cache=cos_sin(8, "cpu"), slots=torch.arange(2))
    with pytest.raises(ValueError, match=message):
        rope_and_cache(**good | dict(paged_kv_cache=cache, out=q) | change)
    assert not cache.any() and (q == 1).all()


def parts(device, k_heads, rotary, nope, tokens=5):
    """The four parts as views of whole heads. MLA's `k_heads` is ()."""
    q, k = (torch.randn(tokens, *x, rotary + nope, dtype=sixteen_bit(device), device=device) for x in ((5,), k_heads))
    return q[..., :rotary], k[..., :rotary], q[..., rotary:], k[..., rotary:]


def scaled_parts(inputs, table, positions, is_neox):
    """With scales of 0.5 for queries, and 300 for keys, which e4m3 cannot always hold."""
    rotated = [exact(positions, x, table.shape[1], table, is_neox) for x in inputs[:2]]
    return [x.double() * scale for x, scale in zip([*rotated, *inputs[2:]], (0.5, 300) * 2, strict=True)]


each_form = pytest.mark.parametrize(
    ("k_heads", "rotary", "nope", "is_neox", "dtype"),
    [((), 64, 512, False, E4M3), ((2,), 32, 96, True, E4M3), ((3,), 6, 0, True, E5M2)],
    ids=["MLA", "GQA", "no nope"],
)


@each_form
def test_fp8_output_matches_transformers(k_heads, rotary, nope, is_neox, dtype, any_device):
    inputs, table = parts(any_device, k_heads, rotary, nope), cos_sin(rotary, any_device)
    positions = torch.randint(MAX_POSITION, (5,), device=any_device)
    arguments = *inputs[:2], *(inputs[2:] if nope else (None, None)), table, positions, is_neox
    outs = rope_quantize_fp8(*arguments, dtype, 0.5, 300)
    for out, expected in zip(outs, scaled_parts(inputs, table, positions, is_neox), strict=True):
        assert out.dtype == dtype
        assert_matches(out, saturated(expected, dtype))

    given = torch.empty_like(outs[1])  # it settles the dtype of the others
    again = mla_rope_quantize_fp8(*arguments, quant_scale_q=0.5, quant_scale_kv=300, k_rope_out=given)
    assert again[1] is given and all(torch.equal(x.float(), y.float()) for x, y in zip(again, outs, strict=True))


def lookup(device):
    """`kv_indices`, `kv_indptr`, `batch_indices` and `positions` of five tokens, and the slots that they name."""
    tables = [7, 2, 39, 0], [0, 3, 3, 4], [0, 0, -1, 2, 0], [2, 3, 99, 1, 8], [23, 6, -1, 1, 119]
    return [torch.tensor(x, device=device) for x in tables]


def append_fp8(device, k_heads, rotary, nope, is_neox, dtype, spoil=lambda tables: None):
    inputs, table = parts(device, k_heads, rotary, nope), cos_sin(rotary, device)
    pos_ids, (*tables, slots) = torch.randint(MAX_POSITION, (5,), device=device), lookup(device)
    q_rope, k_rope, q_nope, k_nope = scaled_parts(inputs, table, pos_ids, is_neox)
    v = torch.randn(5, *k_heads, rotary + nope, dtype=inputs[0].dtype, device=device) if k_heads else None
    rows = (torch.cat([k_rope, k_nope], 2), 300 * v.double()) if k_heads else (k_nope, k_rope)
    cache = [new_cache(device, dtype, *x.shape[1:]) for x in rows]
    spoil(dict(zip(("kv_indices", "kv_indptr", "batch_indices", "positions", "slots"), (*tables, slots), strict=True)))
    outs = rope_quantize_fp8_append_paged_kv_cache(
        *inputs, v, table, pos_ids, cache, *tables, is_neox, dtype, 0.5, 300, PAGE_SIZE
    )
    for out, expected in zip(outs, (q_rope, q_nope), strict=True):
        assert_matches(out, expected)
    for pages, expected in zip(cache, rows, strict=True):
        assert_holds(pages, slots, expected)


@each_form
def test_fp8_append_matches_transformers(k_heads, rotary, nope, is_neox, dtype, any_device):
    append_fp8(any_device, k_heads, rotary, nope, is_neox, dtype)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("batch_indices", 3, 3), ("positions", 3, 3), ("kv_indices", 3, 40), ("kv_indptr", 3, 5)],
)
def test_fp8_append_skips_and_reports_a_bad_index(name, index, value, kernel_device):
    def spoil(tables):
        tables[name][index], tables["slots"][3] = value, -1

    append_fp8(kernel_device, (2,), 32, 96, True, E4M3, spoil)
    with pytest.raises(ValueError, match=f"rope_quantize_append: {name}"):
        fi_core.check_errors(wait=True)


def test_a_bad_pos_id_makes_only_its_rotated_rows_nan(kernel_device):
    pos_ids = torch.tensor([0, 1, MAX_POSITION, 3, 4], device=kernel_device)
    outs = rope_quantize_fp8(*parts(kernel_device, (2,), 32, 96), cos_sin(32, kernel_device), pos_ids)
    with pytest.raises(ValueError, match="rope_quantize: pos_ids"):
        fi_core.check_errors(wait=True)
    assert [x.float().isnan().flatten(1).sum(1).tolist() for x in outs[1::2]] == [[0, 0, 64, 0, 0], [0] * 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(k_nope=None), r"k_nope has shape \(5, 2, 0\)"),
        (dict(cos_sin_cache=torch.ones(9, 4)), "cos_sin_cache has 4 columns"),
        (dict(q_rope=torch.ones(5, 4, 0), k_rope=torch.ones(5, 2, 0)), "q_rope has shape .* even and not 0"),
        (dict(pos_ids=torch.full((5,), 70)), "pos_ids holds 70"),
        (dict(quantize_dtype=torch.int8), "quantize_dtype.* is torch.int8"),
        (dict(quantize_dtype=E5M2), "paged_kv_cache has dtype torch.float8_e4m3fn"),
        (dict(page_size=16), "page_size is 16"),
        (dict(kv_layout="HND"), "paged_kv_cache has 3 key heads"),
        (dict(k_rope=torch.ones(5, 8), k_nope=torch.ones(5, 8)), "v is given"),
        (dict(k_rope=torch.ones(5, 8), k_nope=torch.ones(5, 8), v=None), "paged_kv_cache's ckv has shape"),
    ],
)
def test_bad_arguments_of_the_fp8_append(change, message):
    cpu, names = (
        torch.device("cpu"),
        ["q_rope", "k_rope", "q_nope", "k_nope", "kv_indices", "kv_indptr", "batch_indices", "positions"],
    )
    good = dict(zip(names, (*parts(cpu, (2,), 8, 8), *lookup(cpu)), strict=False), v=torch.ones(5, 2, 16))
    good |= dict(cos_sin_cache=cos_sin(8, cpu), pos_ids=torch.arange(5), page_size=PAGE_SIZE)
    with pytest.raises(ValueError, match=message):
        rope_quantize_fp8_append_paged_kv_cache(paged_kv_cache=[new_cache(cpu, E4M3, 2, 16)] * 2, **good | change)


def test_slots_are_where_append_writes(any_device):
    kv_indices, kv_indptr, batch_indices, positions, expected = lookup(any_device)
    slots = get_cache_slots(batch_indices, positions, kv_indices, kv_indptr, PAGE_SIZE)
    assert slots.dtype == torch.int64 and torch.equal(slots, expected)
    rows, cache = torch.randn(5, 1, 8), [new_cache("cpu", torch.float32, 1, 8) for _ in range(2)]
    tables = [x.cpu() for x in (batch_indices, positions, kv_indices, kv_indptr)]
    append_paged_kv_cache(rows, rows, *tables[:2], cache, *tables[2:], torch.ones(3, dtype=torch.int32))
    assert_holds(cache[0], slots.cpu(), rows)


def test_a_token_outside_its_pages_gets_no_slot(kernel_device):
    kv_indices, kv_indptr, batch_indices, positions, expected = lookup(kernel_device)
    positions[3], expected[3] = PAGE_SIZE, -1
    assert torch.equal(get_cache_slots(batch_indices, positions, kv_indices, kv_indptr, PAGE_SIZE), expected)
    with pytest.raises(ValueError, match="get_cache_slots: positions"):
        fi_core.check_errors(wait=True)
