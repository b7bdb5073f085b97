"""The values of products, from the reference, the interpreter and the GPU."""

import itertools
import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import fi_core
import fi_gemm
from fi_core.testing import assert_matches
from gemm_cases import (
    BF16,
    BYTE_BLOCKS,
    FP8_FORMATS,
    FP16,
    FP32,
    UNTOUCHED,
    Form,
    Problem,
    Side,
    only_triton,
    round_up,
    runnable,
)
from gemm_forms import (
    BATCHED,
    FP8_BLOCKS,
    INDPTR,
    LARGE,
    LONG,
    MASKED,
    MIDDLING,
    MXFP4,
    OPTIONS,
    PLAIN,
    PREPARED,
    RAGGED,
    SMALL,
    TALL,
    TALLER,
    TINY,
    WIDENED,
)

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")  # the interpreter, on NaN inputs

FORMATS = (*FP8_FORMATS, *BYTE_BLOCKS)
ROWS = 33  # wherever their number is not the subject


def shapes(form, device):
    """N and K, off every grid that the form allows."""
    small = (96 if form.w.is_shuffled else 144, 160)
    large = [(2880, 2880), (576, 2880), (2880, 576), (2848, 2912), (544, 2848), (2848, 608), (64, 7168)]
    step = 128 if form.w.is_blocked else 1
    return [(n, round_up(k, step)) for n, k in [small, *large * (device.type == "cuda")]]


def check(form, rows, device):
    for m, (n, k) in itertools.product(rows, shapes(form, device)):
        Problem(form, m, n, k, device).check()


def check_one_kernel(form, rows, device, first_shape=0):
    """A GPU takes the most rows with one shape, and then only those other sizes that need no further build."""
    if device.type != "cuda":
        return check(form, rows, device)
    built, sizes = None, shapes(form, device)
    for m, (n, k) in itertools.product(rows[::-1], sizes[first_shape:] + sizes[:first_shape]):
        problem = Problem(form, m, n, k, device)
        with fi_core.dry_run(fi_core.card_of(device)) as specs:
            problem.run()
        built = set(specs) if built is None else built
        if built.issuperset(specs):
            problem.check()


def pairs_of_formats():
    for x, w in itertools.product((None, *FORMATS), repeat=2):
        if x is None or w in (FP8_FORMATS if "128" in x else FORMATS):
            yield Form(Side(x), Side(w))


def pairs_of_layouts():
    for format, (x, w) in itertools.product(BYTE_BLOCKS, [("128x4", "8x4"), ("8x4", "128x4")]):
        yield Form(Side(format, x), Side(format, w))


@pytest.mark.parametrize("form", [*pairs_of_formats(), *pairs_of_layouts()], ids=str)
def test_every_pair_of_formats(form, any_device):
    check_one_kernel(form, [ROWS], any_device)


@pytest.mark.parametrize(("form", "rows"), OPTIONS, ids=[str(form) for form, _ in OPTIONS])
def test_options(form, rows, any_device):
    check_one_kernel(form, rows, any_device, first_shape=1 + OPTIONS.index((form, rows)) % 3)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "rows"), OPTIONS[::2], ids=[str(form) for form, _ in OPTIONS[::2]])
def test_options_in_the_general_kernel(form, rows):
    device = torch.device("cuda")
    with only_triton():
        for n, k in shapes(form, device)[:3]:
            Problem(form, rows[-1], n, k, device).check()


@pytest.mark.parametrize("form", [PLAIN, MXFP4, FP8_BLOCKS], ids=str)
@pytest.mark.parametrize("rows", [(0, *TINY), SMALL, MIDDLING, TALL, TALLER, LARGE], ids=str)
def test_every_number_of_rows(form, rows, any_device):
    check(form, rows, any_device)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [PLAIN, MXFP4, FP8_BLOCKS], ids=str)
def test_thousands_of_rows(form):
    check_one_kernel(form, [1100, 2500, 4099], torch.device("cuda"), first_shape=1)


@pytest.mark.parametrize(
    ("form", "n", "k"),
    [(PLAIN, 1, 8), (PLAIN, 67, 131), (PLAIN, 3, 1), (FP8_BLOCKS, 131, 129), (FP8_BLOCKS, 8, 16), (MXFP4, 5, 32)]
    + [(Form(w=Side("nvfp4"), **PREPARED), 72, 80), (Form(activation="silu", bias=BF16, **PREPARED), 70, 72)],
    ids=str,
)
def test_odd_sizes(form, n, k, any_device):
    Problem(form, 7 if form.activation else ROWS, n, k, any_device).check()


@pytest.mark.parametrize("form", [OPTIONS[0][0], MXFP4, FP8_BLOCKS, WIDENED], ids=str)
@pytest.mark.parametrize("sizes", [(0, 64, 64), (7, 0, 64), (7, 64, 0)], ids=["M", "N", "K"])
def test_empty_sizes(form, sizes, any_device):
    Problem(form, *sizes, any_device).check()


@pytest.mark.parametrize(
    ("form", "out"),
    [
        (Form(Side(arrangement="misaligned")), "aligned"),
        (Form(w=Side("nvfp4", arrangement="misaligned")), "misaligned"),
        (Form(Side(arrangement="transposed")), "transposed"),
        (Form(w=Side(arrangement="transposed"), activation="silu", **INDPTR), "aligned"),
        (Form(Side("fp8"), Side("fp8_128x128", arrangement="transposed")), "aligned"),
        (Form(w=Side("mxfp4", arrangement="transposed")), "aligned"),
    ],
    ids=str,
)
def test_any_strides(form, out, any_device):
    Problem(form, ROWS, 96, 160, any_device).check(out)


@pytest.mark.parametrize("form", [RAGGED, MASKED, WIDENED], ids=str)
@pytest.mark.parametrize("sizes", [[], [0], [0, 0, 0], [0, 0, 40, 0], [33] * 4, [40, 0, 1] * 23], ids=len)
def test_empty_and_many_groups(form, sizes, any_device):
    Problem(form, 40, 16, 32, any_device, sizes).check()


def test_thousands_of_groups_of_which_few_have_rows(any_device):
    sizes = [0] * 2100
    sizes[0], sizes[1023], sizes[1024], sizes[-1] = 3, 600, 1, 17
    Problem(RAGGED, 0, 8, 8, any_device, sizes).check()


@pytest.mark.parametrize(
    "form", [WIDENED, Form(Side("nvfp4", "8x4"), Side("nvfp4")), OPTIONS[19][0], OPTIONS[28][0]], ids=str
)
def test_rows_widened_in_pieces(form, kernel_device, monkeypatch):
    monkeypatch.setattr("fi_gemm.matmul.launch._WIDENED_BYTES", 2 * 64 * 70)
    Problem(form, 150 if form.grouping != "indptr" else 50, 32, 64, kernel_device).check()


@pytest.mark.parametrize("shape", [(), (2, 0), (3, 11), (3, 1, 11)], ids=str)
def test_leading_axes(shape, any_device):
    problem = Problem(PLAIN, math.prod(shape), 24, 64, any_device)
    x, exact = problem.x.reshape(*shape, 64), problem.exact().view(*shape, 24)
    assert_matches(fi_gemm.linear(x, problem.w), exact)
    if len(shape) > 1:
        out = x.new_empty(exact.transpose(0, 1).shape).transpose(0, 1)
        assert fi_gemm.linear(x.transpose(0, 1).contiguous().transpose(0, 1), problem.w, out=out) is out
        assert_matches(out, exact)


@pytest.mark.parametrize(
    "side",
    [Side("fp8_128x128"), Side("fp8_1x128"), Side("mxfp8", "128x4"), Side("nvfp4", "8x4", is_folded=True)],
    ids=str,
)
def test_leading_axes_of_quantised_rows(side, any_device):
    x = Problem(Form(side, Side("fp8"), **BATCHED), 17, 8, 160, any_device, is_summable=True)
    w = Problem(Form(w=Side("fp8")), 1, 24, 160, any_device, is_summable=True)
    assert_matches(fi_gemm.linear(x.x, w.w, out_dtype=runnable(BF16, any_device)), x.x_values @ w.w_values.T)


@pytest.mark.parametrize("form", [FP8_BLOCKS, Form(Side("fp8"), Side("fp8"))], ids=str)
def test_long_fp8_sums_keep_their_digits(form, any_device):
    """Positive terms, each of which a sum of 14 bits would soon drop."""

    def make_positive(data, scales):
        data.view(torch.uint8).bitwise_and_(127)

    k = 16384 if any_device.type == "cuda" else 1024
    Problem(form, ROWS, 64, k, any_device, edit_x=make_positive, edit_w=make_positive, is_summable=False).check()


@pytest.mark.parametrize("form", [MXFP4, *(Form(w=Side(format)) for format in ("fp8", *BYTE_BLOCKS))], ids=str)
def test_every_code_is_widened_exactly(form, any_device):
    def count(data, scales):
        codes = torch.arange(data.numel(), device=any_device).view(data.shape) % 256
        is_fp8 = data.dtype is not torch.uint8
        data.view(torch.uint8).copy_(codes.where(codes % 128 != 127, 0) if is_fp8 else codes)
        if form.w.format == "nvfp4":
            scales.copy_(torch.arange(scales.numel()).view(scales.shape) % 127)

    def pick_columns(data, scales):
        data.copy_(torch.eye(64))

    problem = Problem(form, 64, 64, 64, any_device, edit_x=pick_columns, edit_w=count)
    assert torch.equal(problem.run().double(), problem.exact())


@pytest.mark.parametrize("form", [MXFP4, Form(w=Side("mxfp4")), Form(w=Side("mxfp8"))], ids=str)
@pytest.mark.parametrize("code", [2, 30, 128, 129, 200, 245])
def test_extreme_scales(form, code, any_device):
    """A bf16 x partly makes up for them. With an fp16 x, fp32 holds the result."""
    is_fp16 = runnable(BF16, any_device) is FP16

    def extreme(data, scales):
        scales[:] = code - 2 * (torch.arange(scales.shape[-1]) % 2) * (code > 2)
        if code < 30:  # so that no weight is subnormal in bf16
            data.view(torch.uint8).bitwise_and_(0xCF).bitwise_or_(0x40)

    def make_up(data, scales):
        data *= 1 if is_fp16 else 2.0 ** ((127 - code) // 2)

    form = form._replace(out=FP32) if is_fp16 else form
    problem = Problem(form, ROWS, 64, 128, any_device, edit_x=make_up, edit_w=extreme)
    assert problem.exact().float().isfinite().all()
    problem.check()


def test_fp16_rows_meet_weights_that_fp16_cannot_hold(any_device):
    def huge_and_tiny(data, scales):
        scales[::2], scales[1::2] = 127 + 40, 127 - 40

    problem = Problem(OPTIONS[23][0], 17, 64, 128, any_device, edit_w=huge_and_tiny)
    assert_matches(problem.run().T, problem.exact().T)  # each column to its own precision


@pytest.mark.parametrize(("least", "fits"), [(104, True), (103, False)])
def test_fp16_rows_meet_every_code_at_every_scale_that_fp16_holds(least, fits, any_device):
    def count(data, scales):
        data.view(torch.uint8).copy_(torch.arange(data.numel()).view(data.shape) % 256)
        scales.copy_((least + torch.arange(scales.numel()) // 16).clamp(max=128).view(scales.shape))
        data.view(torch.uint8)[-1], scales[-1] = 0x88, 0  # zeros may have any scale

    def pick_columns(data, scales):
        data.copy_(torch.eye(64))

    problem = Problem(MXFP4._replace(dtype=FP16, out=FP32), 64, 256, 64, any_device, edit_x=pick_columns, edit_w=count)
    assert problem.w.fits_fp16 is fits
    assert torch.equal(problem.run().double(), problem.exact())


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_a_fake_weight_is_prepared_but_not_taken_to_fit_fp16():
    with FakeTensorMode():
        data, scales = (torch.empty(64, size, dtype=torch.uint8) for size in (32, 2))
        weight = fi_gemm.prepare(fi_gemm.Quantized("mxfp4", data, scales))
    assert weight.shape == (64, 64) and not weight.fits_fp16


@pytest.mark.parametrize("form", [MXFP4, FP8_BLOCKS, *(Form(w=Side(format)) for format in BYTE_BLOCKS)], ids=str)
def test_a_nan_scale_spoils_only_its_columns(form, any_device):
    def spoil(data, scales):
        scales[1, -1] = 255 if scales.dtype is torch.uint8 else math.nan

    problem = Problem(form, ROWS, 144, 160, any_device, edit_w=spoil)
    assert 0 < problem.exact().isnan().all(0).sum() < 144
    problem.check()


@pytest.mark.parametrize("form", [PLAIN, MXFP4, FP8_BLOCKS, RAGGED, WIDENED], ids=str)
def test_a_nan_row_reaches_no_other(form, any_device):
    def spoil(data, scales):
        data[8::9, 5] = math.nan

    problem = Problem(form, ROWS, 72, 160, any_device, edit_x=spoil)
    assert 0 < problem.exact().isnan().all(1).sum() < len(problem.exact())
    problem.check()


@pytest.mark.parametrize("form", [PLAIN, MXFP4, FP8_BLOCKS], ids=str)
def test_a_row_has_the_same_bits_in_any_batch(form, any_device):
    n, k, sizes = (576, 2880, (1, 7, 33, 129, 1100)) if any_device.type == "cuda" else (24, 288, (1, 20, 70))
    problem = Problem(form, sizes[-1], n, k, any_device, is_summable=False)
    whole = problem.run(batch_invariant=True)
    for rows in (slice(start, start + size) for size in sizes[:-1] for start in (0, 5)):
        x = problem.x
        x = fi_gemm.Quantized(x.format, x.data[rows], x.scales[rows]) if form.x.format else x[rows]
        assert torch.equal(fi_gemm.linear(x, problem.w, out_dtype=whole.dtype, batch_invariant=True), whole[rows])
    Problem(form, sizes[-2], n, k, any_device).check(batch_invariant=True)


@pytest.mark.parametrize(("k", "gap"), [(256, 1), (257, 7)])
def test_a_lone_row_of_a_view_has_the_bits_of_its_batch(k, gap, any_device):
    x, w = (torch.randn(shape, dtype=torch.float16, device=any_device) for shape in [(8, k + 1), (64, k + gap)])
    x, w = x[:, :k], w[:, :k] if gap > 1 else w[:, :k].contiguous()
    whole, lone = (fi_gemm.linear(rows, w, activation="gelu", batch_invariant=True) for rows in (x, x[:1]))
    assert torch.equal(lone, whole[:1])


def test_one_weight_may_be_broadcast_to_every_matrix(any_device):
    x, w = (torch.randn(shape, dtype=torch.float16, device=any_device) for shape in [(3, 5, 128), (72, 128)])
    assert_matches(fi_gemm.grouped_linear(x, w.expand(3, -1, -1)), x.double() @ w.double().T)


def test_a_row_has_the_same_bits_among_any_groups(any_device):
    n, k = (576, 2880) if any_device.type == "cuda" else (24, 160)
    problem = Problem(RAGGED, 0, n, k, any_device, [3, 150, 40])
    whole, weight = problem.run(batch_invariant=True), problem.tables["weight_ids"][1:2]
    alone = fi_gemm.grouped_linear(
        problem.x[9:11], problem.w, indptr=weight.new_tensor([0, 2]), weight_ids=weight, batch_invariant=True
    )
    assert torch.equal(alone, whole[9:11])


@pytest.mark.parametrize(
    ("form", "table", "place", "value"),
    [
        *((RAGGED, "weight_ids", 1, value) for value in (-1, 4, 2**31 - 1)),
        *((MASKED, "counts", 1, value) for value in (-1, ROWS + 1, -(2**31))),
        *((RAGGED, "indptr", *change) for change in [(0, -1), (2, 1), (3, 2**31 - 1), (1, -(2**31))]),
        (RAGGED._replace(**LONG), "weight_ids", 1, 2**32),
        (RAGGED._replace(**LONG), "indptr", 3, 2**32 + 101),
        (WIDENED, "indptr", 1, 10**6),
    ],
    ids=str,
)
def test_bad_indices(form, table, place, value, any_device, request):
    problem = Problem(form, ROWS, 24, 64, any_device, [ROWS] * 3)
    problem.tables[table][place] = value
    if request.node.callspec.params["any_device"] == "reference":
        with pytest.raises(ValueError, match=f"^{table} gives group"):
            problem.run()
        return
    exact = problem.exact()
    exact[... if table == "indptr" else problem.rows[place]] = math.nan
    assert_matches(problem.run(), exact)
    with pytest.raises(ValueError, match=f"grouped_matmul: {table}"):
        fi_core.check_errors(wait=True)


def test_a_bad_indptr_far_down_spoils_every_row(kernel_device):
    problem = Problem(RAGGED, 0, 8, 8, kernel_device, [1] * 70)
    problem.tables["indptr"][66] = 0
    assert problem.run().isnan().all()
    with pytest.raises(ValueError, match="grouped_matmul: indptr"):
        fi_core.check_errors(wait=True)


def test_an_empty_group_needs_no_weight(any_device):
    problem = Problem(RAGGED, 0, 24, 64, any_device, [50, 0, 50])
    problem.tables["weight_ids"][1] = -1
    result = problem.run()
    assert_matches(result, problem.exact())
    assert (result[:2] == UNTOUCHED).all() and (result[-3:] == UNTOUCHED).all()


@pytest.mark.parametrize("shift", [0, 8, 192], ids=["same", "shifted", "beside"])
def test_out_may_share_memory_with_x(shift, any_device):
    problem = Problem(PLAIN, 40, 192, 192, any_device)
    memory = problem.x.new_zeros(40, 384)
    x, out = memory[:, :192].copy_(problem.x), memory[:, shift : shift + 192]
    assert_matches(fi_gemm.linear(x, problem.w, out=out), problem.exact())
