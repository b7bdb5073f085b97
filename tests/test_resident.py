"""Which calls reach Hopper's cluster kernels, and that their clusters hold the rows. Values are tested elsewhere."""

import pytest
import torch

import fi_core
from fi_core import ops
from fi_core.ops.resident.kernels.layout import GROUP, MOST_BLOCKS, MOST_STEPS, MOST_WARPS, SM_WARPS, Layout
from fi_core.ops.resident.schedule import cluster_for
from fi_core.sizes import ceil_div
from runtime_support import needs_compilers

H100 = fi_core.CARDS["h100"]


@pytest.mark.parametrize(("itemsize", "has_mask"), [(2, False), (2, True), (4, False), (4, True)])
@pytest.mark.parametrize("width", [0, 1, 257, 8192, 49_155, 151_936, 262_144, 400_000])
def test_a_cluster_holds_its_row(width, itemsize, has_mask):
    groups = ceil_div(width, GROUP)
    for rows in 1, 7, 64, 100_000:
        layout = Layout(*cluster_for(H100, rows, groups, itemsize, has_mask), itemsize, has_mask)
        steps = ceil_div(groups, layout.warps)
        assert layout.blocks <= MOST_BLOCKS and layout.block_warps <= SM_WARPS and layout.warps <= MOST_WARPS
        assert steps <= MOST_STEPS and layout.shared_bytes(steps) <= H100.shared_bytes


def kernels_of(scores, card="h100"):
    with fi_core.dry_run(card) as specs:
        ops.sample(scores, top_k=1, seed=0), ops.softmax(scores), ops.top_k(scores, 1)
    return specs


@needs_compilers
def test_no_width_or_batch_needs_more_than_two_builds():
    shapes = [(rows, width) for rows in (1, 33, 5000) for width in (1, 1000, 50_257, 420_000)]
    specs = {spec for shape in shapes for spec in kernels_of(torch.empty(shape, device="meta"))}
    assert sorted(spec.name for spec in specs) == sorted(["Sample", "Filter", "Select"] * 2)


@pytest.mark.parametrize(("card", "width", "step"), [("a100", 1000, 1), ("h100", 500_000, 1), ("h100", 1000, 2)])
def test_the_general_kernels_serve_the_rest(card, width, step):
    specs = kernels_of(torch.empty(2, width, device="meta")[:, ::step], card)
    assert {spec.name for spec in specs} == {"sample", "filter_rows", "choose"}
