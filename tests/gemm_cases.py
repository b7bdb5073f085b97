"""Products with known results. Operands are decoded here, from the formats' definitions, and multiplied in float64.

All memory round an input holds bytes of 255, which are NaN in every format but FP4.
"""

import itertools
import math
from typing import NamedTuple

import torch

import fi_core
import fi_gemm
from fi_core.gpu import Gpu, gpu_finder, redirect
from fi_core.sizes import round_up
from fi_core.testing import assert_matches
from fi_gemm.parts import as_given

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8_FORMATS, BYTE_BLOCKS = ("fp8", "fp8_1x128", "fp8_128x128"), {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
UNTOUCHED = 0.375


def minifloats(exponent_bits, fraction_bits):
    """The value of each code, if none were set aside for infinity or NaN."""
    sizes = [
        (min(exponent, 1) + fraction / 2**fraction_bits) * 2.0 ** (max(exponent, 1) + 1 - 2 ** (exponent_bits - 1))
        for exponent in range(2**exponent_bits)
        for fraction in range(2**fraction_bits)
    ]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64)


VALUES = {"e2m1": minifloats(2, 1), E4M3: minifloats(4, 3), E5M2: minifloats(5, 2)}
VALUES["ue8m0"] = torch.tensor([2.0 ** (code - 127) for code in range(255)] + [math.nan], dtype=torch.float64)
VALUES[E4M3][[127, 255]] = math.nan
VALUES[E5M2].view(2, 128)[:, 124:] *= torch.tensor([math.inf, math.nan, math.nan, math.nan])


def decode(codes, kind):
    return VALUES[kind].to(codes.device)[codes.view(torch.uint8).long()]


def real_values(format, data, scales):
    """From data and linear scales."""
    if format is None:
        return data.double()
    if format.endswith("fp4"):
        values = decode(torch.stack([data % 16, data // 16], -1).flatten(-2), "e2m1")
    else:
        values = decode(data, data.dtype)
    if scales is None:
        return values
    scales = decode(scales, E4M3 if format == "nvfp4" else "ue8m0") if format in BYTE_BLOCKS else scales.double()
    rows, columns = (torch.arange(size, device=data.device) for size in values.shape[-2:])
    rows = rows // 128 if format == "fp8_128x128" else rows
    return values * scales[..., rows[:, None], columns // BYTE_BLOCKS.get(format, 128)]


def surrounded(values, arrangement="aligned"):
    """A copy, as a view into bytes of 255: "aligned" or "misaligned" rows, "transposed", or "contiguous"."""
    if values is None:
        return None
    if arrangement == "transposed":
        return surrounded(values.mT).mT
    if arrangement == "contiguous":
        return surrounded(values.flatten()).view(values.shape)
    *outer, width = values.shape
    margin = 1 if arrangement == "misaligned" else 16
    shape = (*(size + 2 for size in outer), (round_up(width, 16) + 2 * margin) * values.itemsize)
    whole = torch.full(shape, 255, dtype=torch.uint8, device=values.device).view(values.dtype)
    return whole[(*[slice(1, -1)] * len(outer), slice(margin, margin + width))].copy_(values)


def tiled(scales, layout, indptr=None):
    """Linear scales at the offsets that `layout` defines."""
    *groups, height, width = scales.shape
    rows, columns = (torch.arange(size, device=scales.device) for size in (height, width))
    if layout == "128x4_groups":
        bounds, rows = list(enumerate(itertools.pairwise(indptr))), torch.zeros_like(rows)
        for group, (start, end) in bounds:
            rows[start:end] = (start + 127 * group) // 128 * 128 + torch.arange(end - start)
        scales, rows = scales[indptr[0] : indptr[-1]], rows[indptr[0] : indptr[-1]]
        height = (height + 127 * max(len(bounds), 1)) // 128 * 128
    m, c, width = rows[:, None], columns, round_up(width, 4)
    if layout == "8x4":
        height, offsets = round_up(height, 8), m // 8 * 8 * width + c // 4 * 32 + m % 8 * 4 + c % 4
    else:
        height = round_up(height, 128)
        offsets = m // 128 * 128 * width + c // 4 * 512 + m % 32 * 16 + m % 128 // 32 * 4 + c % 4
    flat = scales.new_full((*groups, height * width), 255)
    flat[..., offsets] = scales
    return surrounded(flat.view(*groups, height, width), "contiguous")


def random_codes(format, shape, dtype, size, is_summable, device):
    """Data and linear scales, for values of about `size`. Summable ones have so few digits that no sum is rounded."""
    *groups, rows, depth = shape
    values = (torch.randint(-7, 8, shape, device=device) / 4) if is_summable else torch.randn(shape, device=device)
    if format in (None, "fp8"):
        return (values * size).to(dtype), None
    data = values.to(dtype)
    if format.endswith("fp4"):
        data, size = torch.randint(256, (*groups, rows, depth // 2), dtype=torch.uint8, device=device), size / 2
    rows, block = math.ceil(rows / 128) if format == "fp8_128x128" else rows, BYTE_BLOCKS.get(format, 128)
    shape = (*groups, rows, math.ceil(depth / block))
    if format.startswith("mx"):
        return data, torch.randint(-2, 1, shape, device=device).add(127 + round(math.log2(size))).to(torch.uint8)
    scales = size * (torch.randint(2, 6, shape, device=device) / 4 if is_summable else torch.rand(shape, device=device))
    return data, scales.to(E4M3).view(torch.uint8) if format == "nvfp4" else scales


class Side(NamedTuple):
    """How one operand is stored."""

    format: str | None = None
    layout: str = "linear"
    factor: str | None = None  # "one", "groups" or "rows"
    fp8: torch.dtype = E4M3
    arrangement: str = "aligned"
    is_folded: bool = False  # one tiled matrix of scales for all groups
    is_shuffled: bool = False
    is_blocked: bool = False


class Form(NamedTuple):
    """Everything about a product but its sizes."""

    x: Side = Side()
    w: Side = Side()
    is_prepared: bool = False
    grouping: str | None = None  # "batched", "counts" or "indptr"
    has_ids: bool = False
    bias: torch.dtype | None = None
    activation: str | None = None
    dtype: torch.dtype = BF16  # of plain operands
    out: torch.dtype | None = None
    index: torch.dtype = torch.int32

    def __str__(self):
        def words(value, usual):
            for name, mine, other in zip(value._fields, value, usual, strict=True):
                if isinstance(mine, Side):
                    yield "_".join([name, *words(mine, other)])
                elif mine != other:
                    yield name.split("_")[-1] if mine is True else str(mine).replace("torch.", f"{name}_")

        return "-".join(words(self, Form()))


def runnable(dtype, device):
    """Triton's interpreter rounds bf16 wrongly."""
    is_interpreted = device.type == "cpu" and gpu_finder.get()(torch.empty(0)) is not None
    return FP16 if dtype is BF16 and is_interpreted else dtype


class _WithoutCute(Gpu):
    def has(self, spec):
        return False


def only_triton():
    """Run on the GPU as if it had no kernels of its own."""
    gpu = _WithoutCute(fi_core.card_of("cuda"))
    return redirect(lambda _: gpu)


def shuffle(tensor, axis, group=32):
    old, n = torch.arange(tensor.shape[axis], device=tensor.device), group // 8
    new = old // group * group + old % n * 8 + old % group // n
    return tensor.float().index_select(axis, new.argsort()).to(tensor.dtype)


def stored(side, data, scales, indptr=None):
    """The operand as the library takes it, and its values."""
    values, factor = real_values(side.format, data, scales), None
    if side.factor:
        shape = {"one": (), "groups": (len(data), 1, 1), "rows": (*data.shape[:-1], 1)}[side.factor]
        factor = torch.rand(shape, device=data.device) + 0.5
        values, factor = values * factor, factor.flatten() if side.factor == "groups" else factor
    if side.is_shuffled:
        data, scales = shuffle(data, -2), scales if scales is None else shuffle(scales, -2)
        factor = shuffle(factor, -2) if side.factor == "rows" else factor
    if side.layout != "linear":
        scales = tiled(scales.flatten(0, -2) if side.is_folded else scales, side.layout, indptr)
    else:
        scales = surrounded(scales, "transposed" if side.format == "fp8_1x128" else side.arrangement)
    data = surrounded(data, side.arrangement)
    operand = fi_gemm.Quantized(side.format, data, scales, factor, side.layout) if side.format else data
    if side.is_shuffled or side.is_blocked:
        if side.is_blocked:
            data = surrounded(data.unflatten(-1, (-1, 128 // data.itemsize)).transpose(-3, -2), "contiguous")
        operand = as_given(operand)._replace(data=data, order="shuffled" if side.is_shuffled else None)
    return operand, values


def tile_list(sizes, tile_rows):
    """The tiles of adjacent groups of those sizes, each with the weight of its own number."""
    starts = itertools.accumulate(sizes, initial=0)
    tiles = [
        (group, group, start + skipped, min(size - skipped, tile_rows))
        for group, (start, size) in enumerate(zip(starts, sizes, strict=False))
        for skipped in range(0, size, tile_rows)
    ]
    return torch.tensor([(len(tiles), 0, 0, 0), *tiles], dtype=torch.int32)


def spoil(format, data, scales, unused):
    """Rows or matrices that no group uses must not matter."""
    data.view(torch.uint8)[unused] = 255
    if format in BYTE_BLOCKS or format == "fp8_1x128":
        scales[unused] = 255 if format in BYTE_BLOCKS else math.nan


def activate(y, activation):
    if activation is None:
        return y
    gate, value = y[..., : y.shape[-1] // 2], y[..., y.shape[-1] // 2 :]
    if activation == "silu":
        return gate / (1 + (-gate).exp()) * value
    curve = (
        (gate / 2**0.5).erf() if activation == "gelu" else ((2 / math.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()
    )
    return gate * (1 + curve) / 2 * value


class Problem:
    """A product of that form, with groups of `m` rows on average unless `sizes` are given.

    `edit(data, scales)` may change either operand's codes. `is_summable` overrides the choice of inputs.
    """

    def __init__(self, form, m, n, k, device, sizes=None, edit_x=None, edit_w=None, is_summable=None):
        self.form, self.device, plain = form, device, runnable(form.dtype, device)
        self.out_dtype = runnable(form.out or (BF16 if form.x.format else plain), device)
        if is_summable is None:
            # Tensor cores truncate their sums: to about 14 bits for FP8, and by more than fp32 results would allow.
            is_summable = self.out_dtype is FP32 or (form.x.format in FP8_FORMATS and form.w.format in FP8_FORMATS)
        x_shape, indptr = self._divide_rows(m, k, sizes)
        w_shape = (len(self.ids) + form.has_ids, n, k) if form.grouping else (n, k)

        def codes(side, shape, size, unused, edit):
            data, scales = random_codes(
                side.format, shape, side.fp8 if side.format else plain, size, is_summable, device
            )
            if unused is not None and data.numel():
                spoil(side.format, data, scales, unused)
            if edit:
                edit(data, scales)
            return data, scales

        is_free = torch.ones(x_shape[:-1], dtype=torch.bool, device=device)
        for rows in self.rows:
            is_free[rows] = False
        w_size = 2.0 ** -min(max(k, 1).bit_length() // 2, 6)
        self.x, self.x_values = stored(form.x, *codes(form.x, x_shape, 1, is_free, edit_x), indptr)
        self.w, self.w_values = stored(form.w, *codes(form.w, w_shape, w_size, 0 if form.has_ids else None, edit_w))
        self.w = fi_gemm.prepare(self.w) if form.is_prepared else self.w
        self.bias_values = torch.randn(w_shape[:-1], device=device).to(runnable(form.bias or FP32, device))
        self.bias = form.bias and surrounded(shuffle(self.bias_values, -1) if form.w.is_shuffled else self.bias_values)
        self.out_shape = (*x_shape[:-1], n // 2 if form.activation else n)

    def _divide_rows(self, m, k, sizes):
        form, self.tables, shape, indptr = self.form, {}, (m, k), None
        if form.grouping == "indptr":
            sizes = [max(2 * m - 3, 0), 0, m, min(m, 1), max(2 * m - 3, 0)] if sizes is None else sizes
            indptr = self.tables["indptr"] = list(itertools.accumulate(sizes, initial=2))
            self.rows, shape = [slice(*bounds) for bounds in itertools.pairwise(indptr)], (indptr[-1] + 3, k)
        elif form.grouping:
            sizes = ([m, 0, m // 2] if form.grouping == "counts" else [m, m]) if sizes is None else sizes
            self.rows, shape = [(group, slice(size)) for group, size in enumerate(sizes)], (len(sizes), m, k)
            self.tables |= {"counts": sizes} if form.grouping == "counts" else {}
        else:
            self.rows = [slice(m)]
        self.ids = list(range(len(self.rows)))
        if form.has_ids:  # the last weight serves twice, and the first is spoilt
            self.ids = self.tables["weight_ids"] = [len(self.ids) - max(group - 1, 0) for group in self.ids]
        self.tables = {name: torch.tensor(x, dtype=form.index, device=self.device) for name, x in self.tables.items()}
        return shape, indptr

    def exact(self):
        result = self.x_values.new_full(self.out_shape, UNTOUCHED)
        for rows, weight in zip(self.rows, self.ids, strict=True):
            which = weight if self.form.grouping else ...
            y = self.x_values[rows] @ self.w_values[which].T
            result[rows] = activate(y + self.bias_values[which] if self.form.bias else y, self.form.activation)
        return result

    def call(self, **options):
        function = fi_gemm.grouped_linear if self.form.grouping else fi_gemm.linear
        return function(self.x, self.w, self.bias, activation=self.form.activation, **self.tables | options)

    def run(self, arrangement="aligned", **options):
        """Into a view, round which nothing may change."""
        out = surrounded(self.x_values.new_full(self.out_shape, UNTOUCHED, dtype=self.out_dtype), arrangement)
        assert self.call(out=out, **options) is out
        result = out.clone()
        out.view({2: torch.int16, 4: torch.int32}[out.itemsize]).fill_(-1)
        assert (out.new_empty(0, dtype=torch.uint8).set_(out.untyped_storage()) == 255).all()
        return result

    def check(self, arrangement="aligned", **options):
        assert_matches(self.run(arrangement, **options), self.exact())
