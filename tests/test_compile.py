"""Every example's kernels compile for real, with no GPU."""

import functools

import pytest

import fi_core
from fi_core.examples import specs_of
from fi_core.jit import builder
from runtime_support import EXAMPLES, needs_compilers

pytestmark = needs_compilers


@functools.cache
def entries_for(card):
    return fi_core.build(dict.fromkeys(spec for example in EXAMPLES.values() for spec in specs_of(example, card)))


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
