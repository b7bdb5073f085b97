import math

import pytest
import torch

import fi_core
from fi_core.ops import TopKTieBreak, top_k, top_k_page_table_transform, top_k_ragged_transform
from views import sixteen_bit, view_in_nans

each_tie_break = pytest.mark.parametrize("tie_break", [TopKTieBreak.SMALL, TopKTieBreak.LARGE], ids=["small", "large"])
# On Hopper, only a view with gaps between its columns reaches the general kernel.
each_layout = pytest.mark.parametrize("layout", ["packed", "odd rows", "strided"])
SPECIALS = torch.tensor([math.nan, -math.inf, math.inf, 0.0, -0.0, 1e-7, -1e-7, 1.0, -1.0])


def laid_out(scores, layout, device):
    scores = scores.to(device)
    if layout == "strided":
        return scores.repeat_interleave(2, 1)[:, ::2]
    return scores if layout == "packed" else view_in_nans(scores, margin=1)


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def awkward_scores(width):
    """A row of each kind: distinct, tied, constant, special, mostly NaN, rising, falling and a few steps apart."""
    rising = torch.linspace(-4, 4, width)
    return torch.stack(
        [
            torch.randn(width),
            torch.randint(-2, 3, (width,)).float(),
            torch.full((width,), -2.5),
            SPECIALS[torch.randint(len(SPECIALS), (width,))],
            torch.randn(width).where(torch.rand(width) < 0.005, SPECIALS[torch.randint(2, (width,))]),
            rising,
            -rising,
            1 + torch.randint(300, (width,)) * 2.0**-23,
        ]
    )


def rank_of(score):
    return -math.inf if math.isnan(score) else score


def best_of(scores, k, tie_break=TopKTieBreak.SMALL):
    """By Python's sort: the winners in order of index."""
    side = -1 if tie_break == TopKTieBreak.LARGE else 1
    return sorted(sorted(range(len(scores)), key=lambda j: (-rank_of(scores[j]), side * j))[:k])


def best_of_spans(scores, starts, lengths, k, tie_break=TopKTieBreak.SMALL):
    spans = zip(scores.tolist(), starts, lengths, strict=True)
    return [best_of(row[start : start + length], k, tie_break) for row, start, length in spans]


def padded(rows, k):
    return [row + [-1] * (k - len(row)) for row in rows]


def assert_own_values(scores, values, indices):
    assert (values.dtype, indices.dtype) == (scores.dtype, torch.int64)
    own = scores.gather(1, indices)
    torch.testing.assert_close(values, own, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values.signbit()[own == 0], own.signbit()[own == 0])


@each_layout
@pytest.mark.parametrize(
    ("width", "k", "tie_break"), [(1, 1, 0), (37, 37, 2), (99, 1, 2), (2500, 50, 1), (4099, 1500, 2)]
)
def test_top_k_equals_a_stable_sort(any_device, layout, tie_break, width, k):
    scores = laid_out(awkward_scores(width), layout, any_device)
    values, indices = top_k(scores, k, tie_break=tie_break)
    assert indices.tolist() == [best_of(row, k, tie_break) for row in scores.tolist()]
    assert_own_values(scores, values, indices)


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize(("k", "tie_break"), [(50, 0), (64, 2), (1100, 1), (4100, 0)])
def test_sorted_results_fall_and_keep_the_order_of_ties(any_device, bits, k, tie_break):
    scores = awkward_scores(k + 300)[:5].to(any_device, sixteen_bit(any_device) if bits == 16 else torch.float32)
    values, indices = top_k(scores, k, sorted=True, tie_break=tie_break)
    for row, found in zip(scores.tolist(), indices.tolist(), strict=True):
        assert found == sorted(best_of(row, k, tie_break), key=lambda j: -rank_of(row[j]))
    assert_own_values(scores, values, indices)


@pytest.mark.parametrize(("rows", "width", "k"), [(1, 131072, 2048), (9, 61, 7)])
def test_top_k_equals_torchs(any_device, rows, width, k):
    scores = (torch.randperm(rows * width).view(rows, width) - 700.0).to(any_device)
    torch.testing.assert_close(top_k(scores, k, sorted=True), tuple(scores.topk(k)), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["packed", "strided"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "width", "k"), [(8, 131072, 2048), (3000, 61, 7), (8, 1_000_003, 4096)])
def test_long_rows_and_many_short_ones(layout, dtype, rows, width, k):
    scores = laid_out(awkward_scores(rows * width // 8).view(rows, width).to(dtype), layout, "cuda")
    ranks = scores.float().nan_to_num(-math.inf, math.inf, -math.inf) + 0.0
    values, indices = top_k(scores, k, sorted=True)
    assert torch.equal(indices, ranks.argsort(dim=1, descending=True, stable=True)[:, :k])
    assert torch.equal(ranks.gather(1, indices), ranks.topk(k).values)
    assert_own_values(scores, values, indices)


STARTS, LENGTHS = [0, 1, 7, 3, 333, 2300, 2299, 130], [2300, 2299, 101, 2100, 1500, 0, 1, 100]


@each_layout
@each_tie_break
def test_the_ragged_transform_offsets_each_span(any_device, layout, tie_break):
    scores, offsets, k = awkward_scores(2300), [5, 0, 2**30, 17, 1, 2, 3, 4], 100
    vectors = (ints(x, any_device) for x in (offsets, LENGTHS))
    out = top_k_ragged_transform(
        laid_out(scores, layout, any_device), *vectors, k, tie_break=tie_break, row_starts=ints(STARTS, any_device)
    )
    best = best_of_spans(scores, STARTS, LENGTHS, k, tie_break)
    assert out.dtype == torch.int32
    assert out.tolist() == padded([[j + offset for j in row] for row, offset in zip(best, offsets, strict=True)], k)


@pytest.mark.parametrize("layout", ["packed", "strided"])
@pytest.mark.parametrize(("page_size", "table_starts"), [(1, None), (64, [0, 9, 1, 0, 2, 9999, 2299, 5]), (3, [1] * 8)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_the_paged_transform_looks_up_each_span(any_device, layout, page_size, table_starts, dtype):
    scores, table, k = awkward_scores(2300), torch.randperm(3 * 2300).view(3, 2300).tolist(), 100
    requests = [2, 2, 0, 1, 0, 1, 2, 0]
    outputs = torch.full((2, 8, k + 2), -7, dtype=torch.int32, device=any_device)
    out, raw = outputs[:, :, 1:-1]
    returned = top_k_page_table_transform(
        laid_out(scores, layout, any_device),
        *(ints(x, any_device, dtype) for x in (table, LENGTHS)),
        k,
        ints(requests, any_device, dtype),
        row_starts=ints(STARTS, any_device, dtype),
        page_table_row_starts=table_starts and ints(table_starts, any_device, dtype),
        page_size=page_size,
        out=out,
        out_raw_indices=raw,
    )
    best = best_of_spans(scores, STARTS, LENGTHS, k)
    slots = [
        [table[request][first + j // page_size] * page_size + j % page_size for j in row]
        for row, request, first in zip(best, requests, table_starts or STARTS, strict=True)
    ]
    assert returned is out and (out.tolist(), raw.tolist()) == (padded(slots, k), padded(best, k))
    assert (outputs[:, :, [0, -1]] == -7).all()


def test_short_rows_are_taken_whole_even_if_k_exceeds_the_width(any_device):
    scores, table = torch.randn(3, 5, device=any_device), ints([[4, 1, 9], [0, 0, 0], [7, 2, 3]], any_device)
    lengths, k = ints([5, 0, 2], any_device), 2100
    paged = top_k_page_table_transform(scores, table, lengths, k, page_size=2)
    assert paged.tolist() == padded([[8, 9, 2, 3, 18], [], [14, 15]], k)
    assert top_k_ragged_transform(scores, lengths, lengths, k).tolist() == padded([[5, 6, 7, 8, 9], [], [2, 3]], k)


@pytest.mark.parametrize(("rows", "width", "k"), [(0, 9, 3), (2, 9, 0), (2, 0, 0)])
def test_empty_inputs(any_device, rows, width, k):
    scores, zeros = torch.randn(rows, width, device=any_device), ints([0] * rows, any_device)
    assert [x.shape for x in top_k(scores, k, sorted=True)] == [(rows, k)] * 2
    assert top_k_ragged_transform(scores, zeros, zeros, 3).tolist() == [[-1] * 3] * rows
    assert top_k_page_table_transform(scores, zeros[:, None][:, :0], zeros, 3).tolist() == [[-1] * 3] * rows


def paged_with(device, layout="packed", **second_row):
    """The first row is sound. Each row's winners are its last three scores."""
    given = dict(lengths=8, row_to_batch=1, row_starts=0, page_table_row_starts=0)
    vectors = {name: ints([value, second_row.get(name, value)], device, torch.int64) for name, value in given.items()}
    scores, table = laid_out(torch.arange(16.0).view(2, 8), layout, device), torch.arange(16, device=device).view(2, 8)
    raw = torch.empty(2, 3, dtype=torch.int32, device=device)
    return top_k_page_table_transform(scores, table, k=3, **vectors, out_raw_indices=raw).tolist()


BAD_INDICES = [
    (dict(lengths=-1), "lengths", "lengths", [-1] * 3),
    (dict(lengths=2**32 + 4), "lengths", "lengths", [-1] * 3),
    (dict(row_starts=1), "lengths", "lengths", [-1] * 3),
    (dict(row_starts=-1), "row_starts", "starts", [-1] * 3),
    (dict(row_to_batch=2), "row_to_batch", "table_rows", [-1] * 3),
    (dict(row_to_batch=-1), "row_to_batch", "table_rows", [-1] * 3),
    (dict(page_table_row_starts=1), "a column of src_page_table", "page_table", [14, 15, -1]),
    (dict(page_table_row_starts=-6), "a column of src_page_table", "page_table", [-1, 8, 9]),
]


@pytest.mark.parametrize(("bad", "name"), [case[:2] for case in BAD_INDICES], ids=str)
def test_a_bad_index_is_refused_on_the_cpu(bad, name):
    with pytest.raises(ValueError, match=f"{name} is .* for row 1"):
        paged_with("cpu", **bad)


@pytest.mark.parametrize("layout", ["packed", "strided"])
@pytest.mark.parametrize(("bad", "name", "result"), [(case[0], *case[2:]) for case in BAD_INDICES], ids=str)
def test_a_bad_index_is_reported_by_the_kernel(kernel_device, layout, bad, name, result):
    assert paged_with(kernel_device, layout, **bad) == [[13, 14, 15], result]
    with pytest.raises(ValueError, match=f"select: {name}"):
        fi_core.check_errors(wait=True)


def near_the_end_of_int32(device, layout, name, value, dtype):
    """The first row ends on the largest int32. Each row's winners are its last three scores, in one page of 4."""
    scores, lengths = laid_out(torch.arange(16.0).view(2, 8), layout, device), ints([8, 8], device)
    if name == "offsets":
        return top_k_ragged_transform(scores, ints([2**31 - 8, value], device, dtype), lengths, 3).tolist()
    table = ints([[2**30, 2**29 - 1], [0, value]], device, dtype)  # no winner lies in the first page
    return top_k_page_table_transform(scores, table, lengths, 3, page_size=4).tolist()


each_result_past_int32 = pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("offsets", 2**31 - 7, torch.int32),
        *(("offsets", value, torch.int64) for value in (2**32, 2**63 - 1, -(2**31) - 9)),
        *(("page_table", value, torch.int32) for value in (2**29, 2**30, -(2**29) - 1)),
        *(("page_table", value, torch.int64) for value in (2**29, 2**32 + 1, 2**62)),
    ],
    ids=str,
)


@each_result_past_int32
def test_a_result_past_int32_is_refused_on_the_cpu(name, value, dtype):
    with pytest.raises(ValueError, match=f"{name} is {value} for row 1, but .* must fit int32"):
        near_the_end_of_int32("cpu", "packed", name, value, dtype)


@pytest.mark.parametrize("layout", ["packed", "strided"])
@each_result_past_int32
def test_a_result_past_int32_is_reported_by_the_kernel(kernel_device, layout, name, value, dtype):
    result = near_the_end_of_int32(kernel_device, layout, name, value, dtype)
    with pytest.raises(ValueError, match=f"select: {name}"):
        fi_core.check_errors(wait=True)
    assert result == [[2**31 - 3, 2**31 - 2, 2**31 - 1], [-1] * 3]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("name", "value"), [("offsets", -4), ("page_table", 0), ("page_table", -1)])
def test_a_result_that_just_fits_int32_is_no_error(any_device, name, value, dtype):
    result = near_the_end_of_int32(any_device, "packed", name, value, dtype)
    fi_core.check_errors(wait=True)
    assert result == [[2**31 - 3, 2**31 - 2, 2**31 - 1], [-3, -2, -1] if value == -1 else [1, 2, 3]]


@pytest.mark.gpu
def test_one_graph_serves_any_lengths():
    scores, lengths = torch.randn(2, 9000, device="cuda"), ints([1, 1], "cuda")
    offsets, graph = torch.zeros_like(lengths), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = top_k_ragged_transform(scores, offsets, lengths, 2048)
    for sizes in ([9000, 0], [2049, 2047]):
        lengths.copy_(torch.tensor(sizes))
        graph.replay()
        assert out.tolist() == padded(best_of_spans(scores, [0, 0], sizes, 2048), 2048)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2])
def test_rows_past_2_to_the_31(step):
    scores = torch.empty(2**31 + 2000, dtype=torch.bfloat16, device="cuda").as_strided((3, 1000), (2**30, step))
    scores.copy_(torch.randn(3, 1000))
    assert torch.equal(top_k(scores, 50, sorted=True)[0], scores.contiguous().topk(50).values)


X, V, TABLE = torch.zeros(2, 8), torch.zeros(2, dtype=torch.int32), torch.zeros(2, 8, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: top_k(X, 9), ValueError, "k is 9, but must be from 0 to 8"),
        (lambda: top_k(X, 2.0), TypeError, "k is a float"),
        (lambda: top_k(X[0], 2), ValueError, "input has shape"),
        (lambda: top_k(TABLE, 2), ValueError, "input has dtype"),
        (lambda: top_k(X, 2, tie_break=3), ValueError, "tie_break is 3"),
        (lambda: top_k_ragged_transform(X, V, V, -1), ValueError, "k is -1"),
        (lambda: top_k_ragged_transform(X, V, V, 2**31), ValueError, "k is 2147483648"),
        (lambda: top_k_ragged_transform(X, None, V, 2), TypeError, "offsets is a NoneType"),
        (lambda: top_k_ragged_transform(X, V, V[:1], 2), ValueError, "lengths has shape"),
        (lambda: top_k_ragged_transform(X, V, V, 2, row_starts=V.float()), ValueError, "row_starts has dtype"),
        (lambda: top_k_page_table_transform(X, TABLE[:1], V, 2), ValueError, "needs 2 rows, or row_to_batch"),
        (lambda: top_k_page_table_transform(X, TABLE, V, 2, page_size=0), ValueError, "page_size is 0"),
        (lambda: top_k_page_table_transform(X, TABLE, V, 2, out=TABLE), ValueError, "out has shape"),
        (lambda: top_k_page_table_transform(X, TABLE, V, 8, out_raw_indices=X), ValueError, "out_raw_indices has"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
