"""The options of `attention`, alone and together, on cases small enough for Triton's interpreter."""

import importlib
import math
from types import SimpleNamespace

import pytest
import torch

from attention_cases import (
    DECODE,
    E4M3,
    E5M2,
    LAYOUTS,
    PREFILL,
    RAGGED,
    SINGLE,
    SMALL_PAGES,
    TABLE_DECODE,
    VARIANTS,
    Case,
    on_any_device,
    on_kernels,
    same_bits,
    small_case,
    variants,
)
from fi_attention import Mask, attention
from fi_core.testing import assert_matches

CPU = torch.device("cpu")
FP8_CACHES = variants(lambda c: (c.kv_dtype or c.dtype) in (E4M3, E5M2))
WITH_SINKS = variants(lambda c: c.sinks)
ALONE = [
    *({"kv_dtype": dtype} for dtype in (E4M3, E5M2)),
    *({"out_dtype": dtype} for dtype in (E4M3, torch.bfloat16, torch.float32)),
    *({"mask": mask} for mask in ("packed", "tree", "blocks", "q_offsets", "kv_offsets", "offsets")),
    *({flag: True} for flag in ("soft_cap", "sinks", "device_scales", "batch_invariant")),
    {"dtype": E4M3},
]


def has_wide_output(config):
    return (config.out_dtype or config.dtype) is not E4M3


def tiny_case(config, device, **options):
    return Case.fitted(config, [9, 2], [70, 1], device, kv_heads=1, **options)


@pytest.mark.parametrize("option", ALONE, ids=str)
def test_the_reference_with_each_option_alone(option):
    for config in DECODE._replace(queries=3), PREFILL, RAGGED:
        small_case(config._replace(**option), CPU).check()
    Case(SINGLE._replace(**option), 11, [30], CPU).check(causal=True)


@on_any_device(VARIANTS, interpret_every=2)
def test_options_together(config, any_device):
    turn = config.group + config.size // 32
    case = small_case(config, any_device, kv_heads=1, layout=LAYOUTS[turn % 3], window=(None, 40)[turn % 2])
    case.check(causal=turn % 3 == 0)


@on_any_device(variants(lambda c: c.mask == "tree" and c.sinks and not c.q_indptr))
def test_options_on_misaligned_views(config, any_device):
    small_case(config, any_device, layout="misaligned", window=40).check()


def check_against_transformers(model, case):
    eager = importlib.import_module(f"transformers.models.{model}.modeling_{model}").eager_attention_forward
    module = SimpleNamespace(num_key_value_groups=case.config.group, training=False, sinks=case.sinks)
    q, k, v = (x.double().transpose(0, 1)[None] for x in (case.q, case.keys, case.values))
    visible = case.visible(0, causal=True)
    mask = torch.where(visible, 0, -math.inf)[None, None]
    exact, _ = eager(module, q, k, v, mask, scaling=case.config.size**-0.5, softcap=case.soft_cap)
    exact = exact[0].masked_fill(~visible.any(1)[:, None, None], 0)
    assert_matches(case.run(causal=True)[0], exact, case.expected(causal=True).usual_out)


@on_any_device(variants(lambda c: c.sinks and not c.soft_cap and has_wide_output(c)))
def test_sinks_match_gpt_oss(config, any_device):
    check_against_transformers("gpt_oss", Case.fitted(config, [20], [150], any_device, window=127))


@on_any_device(variants(lambda c: c.soft_cap and not c.sinks and has_wide_output(c)))
def test_a_soft_cap_matches_gemma_2(config, any_device):
    check_against_transformers("gemma2", Case.fitted(config, [20], [150], any_device))


@on_any_device(variants(lambda c: c.soft_cap))
@pytest.mark.parametrize(("soft_cap", "scale"), [(50.0, 3.0), (50.0, 0.01), (1e4, None), (0.01, None)])
def test_soft_caps_far_above_and_below_the_scores(config, soft_cap, scale, any_device):
    tiny_case(config, any_device, soft_cap=soft_cap).check(scale=scale)


@on_any_device([DECODE, PREFILL, TABLE_DECODE, RAGGED, SMALL_PAGES], interpret_every=4)
@pytest.mark.parametrize("window", [0, 1, 16, 69, 2**40])
def test_windows(config, window, any_device):
    case = tiny_case(config, any_device, window=window)
    case.check(causal=True)
    case.check(causal=False)


@pytest.mark.parametrize(("config", "q_len", "kv_len"), [(PREFILL, 300, 4096), (RAGGED, 1024, 1024)], ids=str)
def test_a_window_has_no_right_edge(config, q_len, kv_len, device):
    shrink = 1 if device.type == "cuda" else 8  # the reference has no tiles to cross
    Case(config, [q_len // shrink], [kv_len // shrink], device, window=333 // shrink).check(causal=False)


@on_any_device([PREFILL, DECODE._replace(queries=4), RAGGED], interpret_every=3)
def test_a_window_over_split_keys(config, any_device):
    Case.fitted(config, [4], [4096], any_device, kv_heads=1, window=1111).check(causal=False)


@on_any_device(variants(lambda c: c.has_blocks))
@pytest.mark.parametrize("block", [1, 3, 4, 32, 256, 2**29])
def test_block_sizes(config, block, any_device):
    queries = 300 if any_device.type == "cuda" else 12
    Case.fitted(config, [queries, 9], [queries + 250, 2], any_device, kv_heads=1, block=block).check()


@on_any_device([DECODE._replace(queries=4), PREFILL, RAGGED], interpret_every=2)
def test_blocks_of_one_are_the_causal_rule_bit_for_bit(config, any_device):
    case = small_case(config, any_device, kv_heads=1)
    causal = case.run(causal=True)
    case.mask = Mask.blocks(1)
    assert same_bits(case.run(), causal)


@on_any_device(variants(lambda c: c.lse and (c.mask or c.sinks)))
def test_rows_that_see_no_key_give_zero_and_their_sinks(config, any_device):
    case = Case.fitted(config, [8, 2, 7], [3, 0, 20], any_device, kv_heads=1)
    blind = ~torch.cat([case.visible(request, causal=True).any(1) for request in range(3)])
    out, lse = case.run(causal=True)
    sinks = torch.full_like(lse[0], -math.inf) if case.sinks is None else case.sinks
    assert blind.any() and (out.float()[blind] == 0).all()
    assert_matches(lse[blind], (sinks.double() / math.log(2)).expand_as(lse[blind]))


@on_any_device(WITH_SINKS)
@pytest.mark.parametrize("sink", [200.0, -200.0, -math.inf])
def test_sinks_far_from_the_scores(config, sink, any_device):
    case = Case.fitted(config, [9, 2], [70, 0], any_device, kv_heads=1)
    case.sinks[::2] = sink
    case.check()


@on_any_device(WITH_SINKS)
def test_a_sink_counts_once_over_many_splits(config, any_device):
    kv_len = 30_000 if any_device.type == "cuda" else 1100
    case = Case.fitted(config, [2], [kv_len], any_device, kv_heads=1)
    case.sinks.fill_(math.log(kv_len) + 1)  # about as heavy as all the keys
    case.check(out_scale=16.0)


@on_any_device(FP8_CACHES, interpret_every=12)
def test_the_scales_of_an_fp8_cache(config, any_device):
    case = tiny_case(config, any_device)
    case.store(case.keys.float() / 0.25, case.values.float() / 0.5)
    case.check(scale=0.25 * config.size**-0.5, out_scale=0.5)


# On the host, such a scale sends prefill to another kernel. So few configs without device scales build that.
@on_any_device(variants(lambda c: c.device_scales or (c.kv_dtype is E4M3 and not (c.mask or c.sinks))))
@pytest.mark.parametrize(("scale", "out_scale"), [(0.0, -2.0), (-0.1, 0.5), (0.1, 0.0)])
def test_zero_and_negative_scales(config, scale, out_scale, any_device):
    tiny_case(config, any_device).check(causal=True, scale=scale, out_scale=out_scale)


@on_any_device(variants(lambda c: not c.soft_cap and not c.sinks))
def test_very_negative_scores_are_not_masked_ones(config, any_device):
    case = Case.fitted(config, [3, 40], [1, 1], any_device, kv_heads=1)
    case.q.fill_(64)
    case.store(torch.full_like(case.keys, -64), torch.ones_like(case.values))
    expected, (out, lse) = case.expected(), case.run()
    assert torch.equal(out.double(), expected.out)
    expected.check(out, lse)


each_bf16_over_fp8 = pytest.mark.parametrize("config", [c for c in FP8_CACHES if c.dtype is torch.bfloat16], ids=str)


@each_bf16_over_fp8
@pytest.mark.parametrize("factor", [2.0**60, 2.0**-60], ids=["huge", "tiny"])
def test_bf16_queries_outside_the_range_of_fp16(config, factor, device):
    case = small_case(config, device)
    case.q *= factor
    case.check(scale=config.size**-0.5 / factor)


@each_bf16_over_fp8
def test_a_huge_query_costs_the_other_rows_no_precision(config, device):
    case = small_case(config, device)
    expected = case.expected()
    case.q[0, 0] *= 2.0**30
    out = case.run()[0].flatten(0, 1)
    assert_matches(out[1:], expected.out.flatten(0, 1)[1:], expected.usual_out.flatten(0, 1)[1:])


def finite_codes(case, count):
    codes = torch.arange(256, device=case.device).byte().view(case.kv_dtype).float()
    return codes[codes.isfinite()].repeat(count // 200 + 1)[:count]


def one_key_each(config, requests, kv_heads, device, queries=7):
    case = Case.fitted(config, queries, [1] * requests, device, kv_heads=kv_heads)
    if config.sinks:
        case.sinks.fill_(-math.inf)
    return case


@on_any_device([config for config in FP8_CACHES if has_wide_output(config)])
def test_every_finite_fp8_value_comes_out_exactly(config, any_device):
    case = one_key_each(config, 4, 1, any_device)
    case.store(case.keys, finite_codes(case, case.values.numel()).view_as(case.values))
    assert torch.equal(case.run()[0].double(), case.expected().out)


@pytest.mark.parametrize("config", [c for c in FP8_CACHES if c.lse and not c.soft_cap], ids=str)
def test_every_finite_fp8_key_gives_its_score(config, device):
    case = one_key_each(config, 32, 8, device, queries=7 if device.type == "cuda" else 1)
    case.q.fill_(1)
    case.store(finite_codes(case, 256).view(32, 8, 1).expand_as(case.keys), case.values)
    results = case.run(scale=1 / config.size)[1], case.expected(scale=1 / config.size).lse
    # Each score is judged beside a 1, and not beside the largest of all.
    assert_matches(*(torch.stack([lse, torch.ones_like(lse)], -1) for lse in results))


@on_any_device(variants(lambda c: not has_wide_output(c)))
def test_an_e4m3_output_saturates(config, any_device):
    case = Case.fitted(config, [9, 2], [70, 5], any_device)
    out, lse = case.run(out_scale=3000.0)
    assert (out.float().min(), out.float().max()) == (-448, 448)
    case.expected(out_scale=3000.0).check(out, lse)


@pytest.mark.parametrize("config", variants(lambda c: c.lse and E4M3 in (c.dtype, c.out_dtype)), ids=str)
def test_the_output_is_made_in_out_dtype_or_else_in_that_of_q(config, device):
    case = small_case(config, device)
    out, lse = attention(case.q, case.k, case.v, case.batch, return_lse=True, **case.options())
    assert out.dtype is case.out_dtype
    case.expected().check(out, lse)
    options = case.options() | {"out_dtype": None, "out": torch.zeros_like(out)}
    assert same_bits(attention(case.q, case.k, case.v, case.batch, return_lse=True, **options), (out, lse))


@on_any_device(variants(lambda c: c.batch_invariant))
def test_batch_invariance(config, any_device):
    """A long decode, a prefill and a short decode: alone, each would get other splits or tiles than among the rest.

    On Hopper the whole batch goes through the planner, and its small parts do not.
    """
    q_lens, kv_lens = [1, 20, 2], [700, 90, 5]
    if any_device.type == "cuda":
        q_lens, kv_lens = [1, 300, 2, 40, *[1] * 200], [20_000, 900, 5, 7000, *range(100, 300)]
    case = Case.fitted(config, q_lens, kv_lens, any_device, kv_heads=1)
    whole = case.run(causal=True)
    case.expected(causal=True).check(*whole)
    for first, end in (0, 1), (1, 2), (2, 3), (0, 3), (1, len(kv_lens)):
        rows = slice(case.rows_of(first).start, case.rows_of(end - 1).stop)
        assert same_bits(case.part(first, end).run(causal=True), [result[rows] for result in whole]), (first, end)


def spoiled(config, name, device):
    """A case with a bad entry for each request but the second and the fourth."""
    case = Case.fitted(config, [10, 3, 10, 2, 5], [20, 100, 5, 30, 9], device, kv_heads=1)
    table = getattr(case.mask, name.removeprefix("mask_"))
    table[0], table[2] = -1, 2**32 + 1 if config.index is torch.int64 else 2**31 - 1
    # Too far by one: the last mask ends with its tensor.
    table[4] = table[4] + 1 if name == "mask_indptr" else 2**29 + 1
    return case


def with_narrow_tree(config, device):
    """A case and its requests whose queries outnumber the bits of a row."""
    case = Case.fitted(config, [8, 9, 1], [20, 100, 5], device, kv_heads=1)
    case.mask = Mask.tree(case.mask.bits[:, :-1])
    return case, [1] if config.q_indptr else [0, 1, 2]


MASK_TABLES = {
    "packed": ["mask_indptr"],
    "q_offsets": ["q_offsets"],
    "kv_offsets": ["kv_offsets"],
    "offsets": ["q_offsets", "kv_offsets"],
}


@on_kernels(variants(lambda c: c.mask in MASK_TABLES), interpret_every=4)
def test_bad_entries_in_a_masks_tables(config, kernel_device):
    for name in MASK_TABLES[config.mask]:
        spoiled(config, name, kernel_device).check_fault(name, [0, 2, 4])


@on_kernels(variants(lambda c: c.mask == "tree"), interpret_every=3)
def test_a_tree_mask_that_is_too_narrow(config, kernel_device):
    case, requests = with_narrow_tree(config, kernel_device)
    case.check_fault("mask_bits", requests)


def test_a_single_requests_mask_that_is_too_short(kernel_device):
    case = Case(SINGLE._replace(mask="packed"), 9, [33], kernel_device, kv_heads=1)
    case.check()
    case.mask = Mask.packed(case.mask.bits[:-1])
    case.check_fault("mask_bits", [0])


@on_kernels([DECODE, PREFILL], interpret_every=1)
def test_the_first_page_in_a_window_is_checked(config, kernel_device):
    case = Case(config, 1, [100, 20], kernel_device, kv_heads=1, window=20)
    case.batch.page_ids[1 + 79 // 16] = -1  # the window starts at the last key of this page
    case.check_fault("page_ids", [0])


@pytest.mark.parametrize("mask", MASK_TABLES)
def test_the_reference_refuses_each_bad_entry_at_once(mask):
    for name in MASK_TABLES[mask]:
        for request in 0, 2, 4:
            with pytest.raises(ValueError, match=f"^{name}"):
                spoiled(PREFILL._replace(mask=mask), name, CPU).part(request, request + 1).run()


def test_the_reference_refuses_too_few_bits_at_once():
    short = Case(SINGLE._replace(mask="packed"), 9, [33], CPU)
    short.mask = Mask.packed(short.mask.bits[:-1])
    for case in short, with_narrow_tree(PREFILL._replace(mask="tree"), CPU)[0]:
        with pytest.raises(ValueError, match="^mask_bits"):
            case.run()
