"""What only experts ask of a product: their own tile list, gathered rows, pairings, shuffles and shaping."""

from typing import NamedTuple

import pytest
import torch

import fi_core
import fi_gemm
from fi_core.gpu import gpu_finder
from fi_core.jit import builder
from fi_core.testing import assert_matches
from fi_gemm.parts import Piece, Shaping, as_given, choose_tile_rows, most_tiles, multiply
from gemm_cases import (
    BF16,
    E4M3,
    FP16,
    UNTOUCHED,
    only_triton,
    random_codes,
    real_values,
    runnable,
    shuffle,
    spoil,
    surrounded,
    tile_list,
    tiled,
)

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")  # the interpreter, on NaN inputs

TILE_ROWS = (8, 16, 32, 64, 128, 256, 288)
GARBAGE = 2**30
CURVES = {
    "silu": lambda gate, alpha: gate * torch.sigmoid(alpha * gate),
    "gelu": lambda gate, _: torch.nn.functional.gelu(gate),
    "gelu_tanh": lambda gate, _: torch.nn.functional.gelu(gate, approximate="tanh"),
    "relu2": lambda gate, _: gate.relu() ** 2,
}


class Form(NamedTuple):
    x: str | None = None
    w: str | None = None
    activation: str | None = "silu"
    pairing: str = "up_first"
    order: str | None = None  # "packed" weights are prepared
    is_blocked: bool = False
    is_gathered: bool = True
    has_terms: bool = False  # a bias, and a factor for each row if the weight is quantised
    shaping: tuple[str, ...] = ()
    dtype: torch.dtype = BF16


def pair_up(y, pairing):
    """The gates and their values."""
    run = {"up_32": 32, "up_1": 1}.get(pairing, y.shape[-1] // 2)
    first, second = (half.flatten(-2) for half in y.unflatten(-1, (y.shape[-1] // (2 * run), 2, run)).unbind(-2))
    return (first, second) if pairing == "gate_first" else (second, first)


def activate(y, form, alpha=1, beta=0, limit=torch.inf, gate_factor=1, out_factor=1):
    if form.activation is None:
        return out_factor * y
    gate, up = (y, None) if form.activation == "relu2" else pair_up(y, form.pairing)
    curve = out_factor * CURVES[form.activation](gate_factor * gate.clamp(max=limit), alpha)
    return curve if up is None else curve * (up.clamp(-limit, limit) + beta)


def random_weights(form, shape, dtype, device):
    """The fields of a piece that hold them, their values, and the bias before any shuffle."""
    size = 2.0 ** -min(shape[-1].bit_length() // 2, 6)
    data, scales = random_codes(form.w, shape, E4M3 if form.w else dtype, size, form.x is not None, device)
    values, factor, bias = real_values(form.w, data, scales), None, torch.randn(shape[:2], device=device)
    if form.has_terms and form.w:
        factor = torch.rand(*shape[:2], 1, device=device) + 0.5
        values = values * factor

    def moved(tensor):
        group = {"shuffled": 32, "shuffled_64": 16}.get(form.order)
        return tensor if tensor is None or group is None else shuffle(tensor, 1, group)

    data, layout = moved(data), "linear"
    if scales is not None and scales.dtype is torch.uint8:
        scales, layout = tiled(moved(scales), "128x4"), "128x4"
    weight = fi_gemm.Quantized(form.w, data, scales, moved(factor), layout) if form.w else data
    w = fi_gemm.prepare(weight) if form.order == "packed" else as_given(weight)
    data = w.data.unflatten(-1, (-1, 128 // data.itemsize)).transpose(1, 2) if form.is_blocked else w.data
    fields = dict(w=surrounded(data, "contiguous"), w_scales=w.scales, w_factor=w.factor, w_format=form.w)
    fields |= dict(w_layout=w.layout, w_order=form.order, bias=moved(bias) if form.has_terms else None)
    return fields, values, bias * form.has_terms


def make_piece(form, tile_rows, n, k, device, arrangement="aligned", sizes=None):
    """A piece, by default with an empty expert, a partial tile, a full one, and several; and what `out` must become."""
    sizes, dtype = sizes or [1, 0, tile_rows, 2 * tile_rows + 3, tile_rows - 1, 0], runnable(form.dtype, device)
    used, experts = sum(sizes), len(sizes)
    rows = used + 5
    tiles = torch.full((1 + most_tiles(rows, experts, True, tile_rows), 4), GARBAGE, dtype=torch.int32, device=device)
    listed = tile_list(sizes, tile_rows)
    tiles[: len(listed)] = listed
    row_ids = torch.randint(1, 40, (rows,), device=device) if form.is_gathered else torch.arange(rows, device=device)
    row_ids[used:] = GARBAGE

    x_shape = (40 if form.is_gathered else rows, k)
    x, x_scales = random_codes(form.x, x_shape, E4M3 if form.x else dtype, 1, form.x is not None, device)
    spoil(form.x, x, x_scales, 0 if form.is_gathered else slice(used, None))
    x_factor = torch.rand(experts, device=device) + 0.5 if form.x == "fp8" else None
    weights, values, bias = random_weights(form, (experts, n, k), dtype, device)
    shaping = {name: torch.rand(1 if name == "beta" else experts, device=device) + 0.5 for name in form.shaping}

    results = []
    for expert, chosen in enumerate(real_values(form.x, x, x_scales)[row_ids[:used]].split(sizes)):
        y = chosen @ values[expert].T * (1 if x_factor is None else x_factor[expert]) + bias[expert]
        results.append(activate(y, form, **{name: x.expand(experts)[expert].item() for name, x in shaping.items()}))
    exact = torch.nn.functional.pad(torch.cat(results), (0, 0, 0, rows - used), value=UNTOUCHED)
    piece = Piece(
        surrounded(x, arrangement), out=surrounded(torch.full_like(exact, UNTOUCHED, dtype=dtype)), x_scales=x_scales,
        x_factor=x_factor, x_format=form.x, **weights, activation=form.activation, all_rows=used, tiles=tiles,
        tile_rows=tile_rows, row_ids=row_ids.int() if form.is_gathered else None, pairing=form.pairing,
        shaping=Shaping(**shaping),
    )  # fmt: skip
    return piece, exact


def check(piece, exact):
    multiply(gpu_finder.get()(piece.x), piece)
    assert_matches(piece.out, exact)


def shape(form, device):
    """N and K, off every grid that the form allows."""
    is_coarse, is_large = form.w == "fp8_128x128" or form.is_blocked, device.type == "cuda"
    return (128 if is_coarse else 192) + 1280 * is_large, (256 if is_coarse else 160) + 1280 * is_large


DOWN = dict(activation=None, is_gathered=False)
TRTLLM, GPT_OSS = dict(pairing="up_1", order="shuffled"), dict(has_terms=True, shaping=("alpha", "beta", "limit"))
FP8_BLOCKS, FP8 = ("fp8_1x128", "fp8_128x128"), ("fp8", "fp8")
CASES = {
    **{f"plain-{rows}": (Form(), rows) for rows in TILE_ROWS},
    **{f"down-{rows}": (Form(**DOWN), rows) for rows in (8, 256, 288)},
    **{f"fp8_blocks-{rows}": (Form(*FP8_BLOCKS), rows) for rows in (16, 128, 256)},
    **{f"mxfp4-{rows}": (Form(w="mxfp4", order="packed", **GPT_OSS), rows) for rows in (8, 128, 192)},
    "mxfp4_down-192": (Form(w="mxfp4", order="packed", **DOWN), 192),
    **{f"blocked-{rows}": (Form(**TRTLLM, is_blocked=True), rows) for rows in (16, 256, 288)},
    **{f"blocked_down-{rows}": (Form(**DOWN, order="shuffled", is_blocked=True), rows) for rows in (32, 128, 288)},
    **{f"shuffled_64-{rows}": (Form(*FP8_BLOCKS, order="shuffled_64", is_blocked=True), rows) for rows in (8, 128)},
    "shuffled_64_down": (Form(*FP8_BLOCKS, **DOWN, order="shuffled_64", has_terms=True), 256),
    "fp8": (Form(*FP8, **TRTLLM, shaping=("gate_factor", "out_factor")), 32),
    "fp8_gelu": (Form(*FP8, "gelu", **TRTLLM, has_terms=True, shaping=("gate_factor",)), 128),
    "fp8_relu2": (Form(*FP8, "relu2", order="shuffled", shaping=("gate_factor", "out_factor")), 64),
    "fp8_row_scales": (Form("fp8_1x128", "fp8", **TRTLLM), 64),
    "mxfp8": (Form(w="mxfp8", **TRTLLM), 16),
    "mxfp4_shuffled": (Form(w="mxfp4", **TRTLLM, **GPT_OSS), 256),
    "nvfp4": (Form(w="nvfp4", **TRTLLM, has_terms=True, shaping=Shaping._fields), 32),
    "nvfp4_down": (Form(w="nvfp4", **DOWN, order="shuffled", has_terms=True, shaping=("out_factor",)), 64),
    "up_32": (Form(pairing="up_32", **GPT_OSS), 8),
    "up_32_gelu_tanh": (Form(activation="gelu_tanh", pairing="up_32", dtype=FP16), 128),
    "gate_first_shuffled": (Form(pairing="gate_first", order="shuffled", has_terms=True), 64),
    "relu2": (Form(activation="relu2", has_terms=True, shaping=("limit",), dtype=FP16), 256),
    "relu2-288": (Form(activation="relu2", has_terms=True, dtype=FP16), 288),
    "up_32-288": (Form(pairing="up_32", **GPT_OSS), 288),
}


@pytest.mark.parametrize(("form", "tile_rows"), CASES.values(), ids=CASES)
def test_products_of_experts(form, tile_rows, kernel_device):
    check(*make_piece(form, tile_rows, *shape(form, kernel_device), kernel_device))


@pytest.mark.parametrize(("form", "tile_rows"), CASES.values(), ids=CASES)
def test_hopper_has_a_kernel_for_each(form, tile_rows):
    if failure := builder.import_failure("cutlass.cute"):
        pytest.skip(f"needs CuTe DSL: {failure}")
    piece, _ = make_piece(form, tile_rows, 256, 256, torch.device("cpu"))
    with fi_core.dry_run("h100") as specs:
        multiply(gpu_finder.get()(piece.x), piece)
    assert [spec.compiler for spec in specs] == ["cute"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain-288", "down-288"])
@pytest.mark.parametrize(("n", "k"), [(16, 8), (1168, 424)])
def test_the_tallest_tiles_take_every_count_of_rows(name, n, k):
    check(*make_piece(*CASES[name], n, k, torch.device("cuda"), sizes=list(range(291))))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["plain-8", "down-288", "fp8_blocks-256", "shuffled_64-128", "nvfp4", "up_32", "relu2"]
)
def test_the_general_kernel_on_a_gpu(name):
    (form, tile_rows), device = CASES[name], torch.device("cuda")
    with only_triton():
        check(*make_piece(form, tile_rows, *shape(form, device), device))


@pytest.mark.parametrize("tile_rows", [8, 256, 288])
def test_a_misaligned_view_takes_any_list(tile_rows, kernel_device):
    check(*make_piece(Form(), tile_rows, 192, 160, kernel_device, "misaligned"))


@pytest.mark.parametrize("name", ["up_32", "relu2"])
def test_a_limit_does_not_hide_nan(name, kernel_device):
    piece, exact = make_piece(*CASES[name], *shape(Form(), kernel_device), kernel_device)
    piece.row_ids[0], exact[0] = 0, torch.nan
    check(piece, exact)


@pytest.mark.parametrize("card", ["a100", "h100"])
def test_tiles_are_chosen_for_the_likely_rows(card):
    x, w, out = (
        torch.empty(shape, dtype=BF16, device="meta") for shape in [(8192, 2048), (8, 2048, 2048), (8192, 2048)]
    )
    with fi_core.dry_run(card):
        gpu = gpu_finder.get()(x)
        few, many = (choose_tile_rows(gpu, Piece(x, w, out, tiles=x, all_rows=rows)) for rows in (16, 8192))
    assert few <= 32 and many >= 128


@pytest.mark.parametrize(
    ("mean", "width", "w_format", "is_roomy"),
    [
        (256, 1536, None, True),
        (128, 1536, None, False),
        (512, 1536, None, False),
        (256, 384, None, False),
        (256, 1536, "fp8", False),
    ],
)
def test_tiles_of_288_rows_are_for_wide_16_bit_experts_of_about_256(mean, width, w_format, is_roomy):
    if failure := builder.import_failure("cutlass.cute"):
        pytest.skip(f"needs CuTe DSL: {failure}")
    rows = 128 * mean
    x, out = (torch.empty(rows, columns, dtype=BF16, device="meta") for columns in (2048, width))
    w = torch.empty(128, width, 2048, dtype=E4M3 if w_format else BF16, device="meta")
    piece = Piece(x, w, out, w_format=w_format, tiles=x, row_ids=x, all_rows=rows)
    with fi_core.dry_run("h100"):
        assert (choose_tile_rows(gpu_finder.get()(x), piece) == 288) == is_roomy
