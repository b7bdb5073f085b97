"""Every example's kernels compile for real, with no GPU."""

import functools
import os

import pytest
import torch

import fi_core
from fi_attention import Batch, attention
from fi_core.examples import specs_of
from fi_core.jit import builder
from runtime_support import EXAMPLES, needs_compilers

pytestmark = needs_compilers


@functools.cache
def entries_for(card):
    specs = dict.fromkeys(spec for example in EXAMPLES.values() for spec in specs_of(example, card))
    if card != "h100" and os.environ.get("CI"):  # all of a card's variants take over 20 minutes of one core
        return fi_core.build({spec.kernel: spec for spec in reversed(specs)}.values())
    return fi_core.build(specs)


@pytest.mark.parametrize("card", ["a100", "h100", "b200"])
def test_every_kernel_compiles_and_fits_the_card(card):
    entries, limits = entries_for(card), fi_core.CARDS[card]
    assert {entry.spec.arch for entry in entries} == {limits.arch}
    general = [entry for entry in entries if entry.spec.compiler == "triton"]
    assert 0 < max(entry.shared_bytes for entry in general) <= limits.shared_bytes
    assert all((entry.shared_bytes or 0) <= limits.shared_bytes for entry in entries)
    assert card == "h100" or general == entries


def test_hopper_gets_its_own_kernels():
    if failure := builder.import_failure("cutlass.cute"):
        pytest.skip(f"needs CuTe DSL: {failure}")
    assert any(entry.spec.compiler == "cute" for entry in entries_for("h100"))


def test_no_kernel_spills_on_hopper():
    spilling = [entry for entry in entries_for("h100") if entry.spilled_bytes]
    assert not spilling, "\n".join(f"{entry.spilled_bytes} bytes in {entry.spec.json}" for entry in spilling)


def attention_entries(card, size, page_size, q_len):
    slots = (4096,) if page_size is None else (4096, page_size)
    q, k = (torch.empty(*shape, size, dtype=torch.bfloat16, device="meta") for shape in [(q_len, 8), (*slots, 2)])
    indptr = torch.empty(2, dtype=torch.int32, device="meta")
    batch = Batch.ragged(indptr) if page_size is None else Batch.paged(indptr, indptr, indptr[1:])
    with fi_core.dry_run(card) as specs:
        attention(q, k, k, batch, return_lse=True)
    return fi_core.build(spec for spec in specs if spec.name not in ("plan_pieces", "merge_splits"))


@pytest.mark.parametrize(("size", "page_size"), [(256, None), (512, 16)])
def test_wide_heads_fit_the_smallest_card(size, page_size):
    [entry] = attention_entries("a10", size, page_size, q_len=500)
    assert entry.shared_bytes <= fi_core.CARDS["a10"].shared_bytes


@pytest.mark.parametrize(("size", "page_size", "tall_rows"), [(64, 16, 192), (64, 8, 192), (256, 1, 128)])
@pytest.mark.parametrize("is_tall", [False, True], ids=["short", "tall"])
def test_the_tightest_prefill_kernels_do_not_spill(size, page_size, tall_rows, is_tall):
    [entry] = attention_entries("h100", size, page_size, q_len=5000 if is_tall else 50)
    assert (entry.spec.name, entry.spec.constants["rows"]) == ("PrefillAttention", tall_rows if is_tall else 64)
    assert entry.spilled_bytes == 0


@pytest.mark.parametrize(("size", "q_len", "most_bytes"), [(128, 4, 0), (256, 1, 32)])
def test_the_tightest_decode_kernels_spill_no_more_than_is_known(size, q_len, most_bytes):
    [entry] = attention_entries("h100", size, 16, q_len)
    assert entry.spec.name == "DecodeAttention"
    assert entry.spilled_bytes <= most_bytes
