"""What only a GPU can show of the products: races, graphs, memory and huge offsets."""

import contextlib
import itertools

import pytest
import torch

import fi_core
import fi_gemm
from fi_core.gpu import redirect
from fi_core.testing import assert_matches
from fi_gemm.matmul import hopper, schedule
from gemm_cases import BF16, FP16, UNTOUCHED, Form, Problem, Side, only_triton
from gemm_forms import FP8_BLOCKS, MASKED, MXFP4, PLAIN, RAGGED, WIDENED

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.mark.parametrize("form", [PLAIN, MXFP4, FP8_BLOCKS], ids=str)
@pytest.mark.parametrize("m", [1, 33, 1100])
def test_the_same_inputs_give_the_same_bits(form, m):
    problem = Problem(form, m, 576, 7168, CUDA, is_summable=False)
    first, *others = (problem.call() for _ in range(30))
    assert first.isfinite().all() and all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("form", [Form(bias=BF16, activation="silu"), MXFP4._replace(dtype=FP16)], ids=str)
@pytest.mark.parametrize("tokens", [160, 192, 224])
def test_tiles_of_a_middle_height_take_any_last_tile(form, tokens, monkeypatch):
    def choose(card, operands, sizes):
        return next(tiling for tiling in schedule.tilings(card, operands) if tiling.tokens == tokens), 1

    monkeypatch.setattr(schedule, "choose", choose)
    monkeypatch.setattr(hopper, "_schedule", hopper._schedule.__wrapped__)
    for last in 1, 64, 65, tokens // 2, tokens // 2 + 1, 128, 129, tokens - 1, tokens:
        Problem(form, 3 * tokens + last, 5760, 608, CUDA).check()


@pytest.mark.parametrize("grouping", [None, "indptr", "counts"])
@pytest.mark.parametrize(("start", "row_stride", "pitch"), [(0, 1, 4200), (1, 1, 4200), (0, 1, 4201), (0, 2, 8400)])
def test_scales_of_adjacent_rows_with_any_alignment(grouping, start, row_stride, pitch):
    """Where a tile's scales start and end on 16 bytes, one copy brings them. Tiles of both kinds alternate."""
    sizes = {None: None, "indptr": [2, 1028, 0, 517, 3, 1300, 4, 1000], "counts": [4094, 0, 260, 4]}[grouping]
    problem = Problem(FP8_BLOCKS._replace(grouping=grouping), 4094, 2056, 1168, CUDA, sizes)
    scales = problem.x.scales
    strides = (scales.shape[-1] * pitch, row_stride, pitch)[-scales.ndim :]
    store = torch.full((4 * scales.shape[-1] * pitch,), torch.nan, device=CUDA)
    moved = store.as_strided(scales.shape, strides, start).copy_(scales)
    problem.x = fi_gemm.Quantized("fp8_1x128", problem.x.data, moved)
    problem.check()


def test_a_chain_of_products_waits_for_each_result():
    problem = Problem(MXFP4, 7, 2880, 2880, CUDA)

    def chain(wait):
        x = problem.x
        for _ in range(12):
            x = fi_gemm.linear(x, problem.w)
            wait()
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert expected.isfinite().all() and torch.equal(result, expected)


def test_a_weight_may_be_used_as_soon_as_it_is_prepared():
    problems = [Problem(MXFP4._replace(is_prepared=False), 7, 2880, 2880, CUDA) for _ in range(4)]
    fi_gemm.linear(problems[0].x, fi_gemm.prepare(problems[0].w))
    torch.cuda._sleep(20_000_000)  # so that the kernels are all queued before any runs
    results = [fi_gemm.linear(problem.x, fi_gemm.prepare(problem.w)) for problem in problems]
    for problem, result in zip(problems, results, strict=True):
        assert_matches(result, problem.exact())


@pytest.mark.parametrize("form", [RAGGED, MASKED], ids=str)
def test_one_graph_serves_any_group_sizes(form):
    problem = Problem(form, 40, 576, 576, CUDA, [40] * 4)
    out, graph = problem.call(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        problem.call(out=out)
    for sizes in [40, 0, 1, 33], [0, 0, 0, 0], [0, 40, 40, 17], [0, 0, 160, 0]:
        if form.grouping == "counts":
            sizes = table = [min(size, 40) for size in sizes]
            problem.rows = [(group, slice(size)) for group, size in enumerate(sizes)]
        else:
            table = list(itertools.accumulate(sizes, initial=2))
            problem.rows = [slice(*bounds) for bounds in itertools.pairwise(table)]
        problem.tables[form.grouping].copy_(torch.tensor(table))
        out.fill_(UNTOUCHED)
        graph.replay()
        assert_matches(out, problem.exact())


@pytest.mark.parametrize(
    ("form", "m"),
    [
        (Form(Side("nvfp4", "8x4"), Side("nvfp4", "128x4")), 9000),
        (WIDENED, 1800),
        (MXFP4, 1),
    ],
    ids=str,
)
def test_scratch_stays_under_64_mb(form, m):
    problem = Problem(form, m, 8192 if m == 1 else 128, 8192, CUDA)
    out = torch.full(problem.out_shape, UNTOUCHED, dtype=problem.out_dtype, device=CUDA)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    problem.call(out=out)
    assert torch.cuda.max_memory_allocated() - before < 64e6
    assert_matches(out, problem.exact())


def spread_out(tensor):
    """A copy whose first axis reaches past 2^31 elements."""
    strides = (2**31 // (len(tensor) - 1) // 256 * 256 + 256, *tensor.contiguous().stride()[1:])
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=CUDA).copy_(tensor)


@pytest.mark.parametrize("form", [Form(w=Side("mxfp4")), MASKED], ids=str)
@pytest.mark.parametrize("name", ["x", "w", "out"])
@pytest.mark.parametrize("route", [contextlib.nullcontext, only_triton], ids=["usual", "general"])
def test_offsets_past_2_to_the_31(form, name, route):
    problem = Problem(form, 33, 64, 256, CUDA)
    out = torch.full(problem.out_shape, UNTOUCHED, dtype=problem.out_dtype, device=CUDA)
    if name == "out":
        out = spread_out(out)
    elif isinstance(operand := getattr(problem, name), torch.Tensor):
        setattr(problem, name, spread_out(operand))
    else:
        setattr(problem, name, fi_gemm.Quantized(operand.format, spread_out(operand.data), operand.scales))
    with route():
        assert_matches(problem.call(out=out), problem.exact())


@pytest.mark.parametrize("has_bias", [False, True])
def test_other_cards_leave_small_plain_products_to_cublas(has_bias):
    x, w, bias = (torch.randn(shape, dtype=torch.bfloat16, device=CUDA) for shape in [(5, 7168), (256, 7168), (256,)])
    exact = x.double() @ w.double().T + bias * has_bias
    gpu = fi_core.Gpu(fi_core.CARDS["b200"])
    with redirect(lambda _: gpu):
        assert_matches(fi_gemm.linear(x, w, bias if has_bias else None), exact)
