"""The steps round the experts' products: the sort, the weighted sum, and the launcher's pieces."""

import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fi_core
import fi_gemm
import fi_moe
from fi_core.gpu import gpu_finder
from fi_core.testing import assert_matches
from fi_gemm.parts import most_tiles
from fi_moe.experts import slots
from gemm_cases import BF16, E4M3, FP32, runnable, surrounded, tile_list

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero) encountered")  # in unused rows

UNWRITTEN = -7
ROUTINGS = {
    "even": lambda shape, first, experts: torch.randint(first, first + experts, shape),
    "foreign": lambda shape, first, experts: torch.randint(-1, first + 2 * experts, shape),
    "first_only": lambda shape, first, experts: torch.full(shape, first),
    "last_only": lambda shape, first, experts: torch.full(shape, first + experts - 1),
    "extreme": lambda shape, first, experts: torch.tensor([-(2**31), 2**31 - 1, -1])[torch.randint(3, shape)],
}


def check_sort(ids, first, experts, tile_rows, first_row=0):
    count, top_k = ids.numel(), ids.shape[1]
    local = ids.flatten().cpu().long() - first
    local = local.where((local >= 0) & (local < experts), experts)
    sizes = local.bincount(minlength=experts + 1)[:experts].tolist()
    order, listed = local.argsort(stable=True)[: sum(sizes)], tile_list(sizes, tile_rows)
    listed[0, 2], listed[0, 3] = sum(sizes), UNWRITTEN

    def unwritten(*shape):
        return torch.full(shape, UNWRITTEN, dtype=torch.int32, device=ids.device)

    slot_rows, row_ids = unwritten(count + top_k), unwritten(count + 1)
    tiles = unwritten(2 + most_tiles(count, experts, True, tile_rows), 4)
    outputs = slot_rows[:count].view(ids.shape), row_ids[:-1], tiles[:-1]
    slots.sort(gpu_finder.get()(ids), ids, first, experts, tile_rows, first_row, *outputs)
    rows = torch.full((count,), -1).index_put((order,), first_row + torch.arange(len(order)))
    for actual, expected in (slot_rows, rows), (row_ids, order // top_k), (tiles, listed):
        assert_matches(actual[: len(expected)], expected)
        assert (actual[len(expected) :] == UNWRITTEN).all()


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("top_k", "first", "experts"), [(8, 0, 128), (3, 10, 5)])
def test_the_sort_is_stable(routing, top_k, first, experts, kernel_device):
    larger = [100, 256, 512, 513, 1400, 8192, 16001] if kernel_device.type == "cuda" else []
    for tokens, tile_rows in zip([1, 16, 45, *larger], [8, 8, 288, 256, 32, 8, 64, 128, 288, 8], strict=False):
        ids = ROUTINGS[routing]((tokens, top_k), first, experts).to(kernel_device, torch.int32)
        check_sort(ids, first, experts, tile_rows)


@pytest.mark.parametrize("routing", ["foreign", "last_only"])
@pytest.mark.parametrize("sorter", [slots.Sorter(32, 128, 4), slots.Sorter(32, 0, 1)], ids=["counting", "counted"])
def test_a_sort_of_several_steps(routing, sorter, kernel_device, monkeypatch):
    monkeypatch.setattr(slots, "MIDDLING", sorter)
    check_sort(ROUTINGS[routing]((50, 6), 0, 1024).to(kernel_device, torch.int32), 0, 1024, 8)


def test_the_sort_reads_long_ids_with_any_strides(kernel_device):
    ids = ROUTINGS["foreign"]((4, 9), 3, 32).to(kernel_device).T
    ids[2] += 2**32
    check_sort(ids, 3, 32, 8, first_row=1000)


@pytest.mark.parametrize(
    ("top_k", "width", "weights_dtype", "arrangement"),
    [(8, 2880, FP32, "aligned"), (1, 64, BF16, "aligned"), (3, 131, FP32, "misaligned")],
)
def test_the_sum_skips_slots_without_a_row(top_k, width, weights_dtype, arrangement, kernel_device):
    device, dtype = kernel_device, runnable(BF16, kernel_device)
    for tokens in (2, 7, 1000)[: 3 if device.type == "cuda" else 2]:
        slot_rows = 1 + torch.randperm(tokens * top_k, device=device, dtype=torch.int32).view(tokens, top_k)
        slot_rows[0] = slot_rows.view(-1)[2::5] = -1
        is_local, results = slot_rows >= 0, torch.full((1 + tokens * top_k, width), torch.nan, device=device).to(dtype)
        results[slot_rows[is_local]] = torch.randn(int(is_local.sum()), width, device=device).to(dtype)
        weights = (
            torch.rand(tokens, top_k, device=device).where(is_local, torch.nan).to(runnable(weights_dtype, device))
        )
        out = surrounded(results.new_full((tokens, width), torch.nan), arrangement)
        slots.combine(gpu_finder.get()(out), surrounded(results), slot_rows, weights, out)
        assert_matches(out, (results[slot_rows].double() * weights[..., None]).where(is_local[..., None], 0).sum(1))
        assert not out[0].any()


def small_layer(hidden_format, w_format, device, tokens=7, top_k=2):
    """The arguments of `moe`, for a rank that holds experts 2 to 4."""

    def random(format, *shape):
        values = (torch.randn(shape, device=device) * (1 if len(shape) == 2 else 0.1)).to(runnable(BF16, device))
        layout = "128x4" if format == "mxfp8" else "linear"
        return fi_gemm.quantize(values, format, layout=layout) if format else values

    experts = fi_moe.prepare_experts(random(w_format, 3, 256, 256), random(w_format, 3, 256, 128), first_expert=2)
    routing = torch.randint(1, 6, (tokens, top_k), device=device), torch.rand(tokens, top_k, device=device)
    return random(hidden_format, tokens, 256), routing, experts


@pytest.mark.parametrize(
    "formats", [(None, None), (None, "fp8_128x128"), ("fp8_1x128", "fp8_128x128"), ("mxfp8", "mxfp4")], ids=str
)
def test_pieces_of_tokens_change_no_bit(formats, kernel_device, monkeypatch):
    layer = small_layer(*formats, kernel_device)

    def results():
        rows, slot_rows = fi_moe.expert_rows(*layer, batch_invariant=True)
        return fi_moe.moe(*layer, batch_invariant=True), rows[slot_rows[slot_rows >= 0]], slot_rows >= 0

    whole = results()
    monkeypatch.setattr(slots, "MOST_SLOTS", 6)
    assert whole[0].any() and all(map(torch.equal, results(), whole))


class PeakMemory(TorchFunctionMode):
    now = peak = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "empty" in function.__name__:
            self.add(result.nbytes)
            weakref.finalize(result, self.add, -result.nbytes)
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize("w_format", [None, "fp8_128x128"])
def test_scratch_stays_under_1_gb(w_format):
    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def weight(*shape):
        scales = empty(32, shape[0] // 128, shape[1] // 128, dtype=FP32)
        return fi_gemm.Quantized(w_format, empty(32, *shape, dtype=E4M3), scales) if w_format else empty(32, *shape)

    tokens, experts = 100_000, fi_moe.prepare_experts(weight(4096, 7168), weight(7168, 2048))
    hidden, routing = empty(tokens, 7168), (empty(tokens, 8, dtype=torch.int32), empty(tokens, 8, dtype=FP32))
    with fi_core.dry_run("a100"), PeakMemory() as memory:
        fi_moe.moe(hidden, routing, experts, out=hidden)
    assert 0.5e9 < memory.peak < 1e9
