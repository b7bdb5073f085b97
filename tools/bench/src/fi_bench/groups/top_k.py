"""Top-k, and the transforms with which sparse attention chooses its keys."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fi_bench.row import (
    Call,
    Check,
    Inputs,
    Row,
    draw_dtype,
    draw_size,
    dtype_label,
    ours_and_flashinfer,
    random_inputs,
)

GROUP = "top-k"
BF16, FP32 = torch.bfloat16, torch.float32


def _label(rows: int, width: int, k: int, dtype: torch.dtype) -> str:
    return f"k{k} {rows}x{width}" + ("" if dtype is FP32 else f" {dtype_label(dtype)}")


def _check_indices(scores: Tensor, k: int, indices: Tensor) -> None:
    """Any order passes, and any choice among ties."""
    assert indices.shape == (len(scores), k), f"the indices have shape {tuple(indices.shape)}"
    assert ((indices >= 0) & (indices < scores.shape[1])).all(), "an index is outside the row"
    assert (indices.sort().values.diff() > 0).all(), "an index is repeated"
    chosen = scores.gather(1, indices.long()).sort(descending=True).values
    assert torch.equal(chosen, scores.topk(k).values), "the chosen scores are not the largest"


def top_k(rows: int, width: int, k: int, dtype: torch.dtype = FP32, is_sorted: bool = False) -> Row:
    def check(scores: Tensor, output: tuple[Tensor, Tensor]) -> None:
        values, indices = output
        _check_indices(scores, k, indices)
        assert torch.equal(values, scores.gather(1, indices)), "a value is not the one at its index"
        assert not is_sorted or (values.diff() <= 0).all(), "the values are not sorted"

    return Row(
        group=GROUP,
        name=f"top_k {_label(rows, width, k, dtype)}" + " sorted" * is_sorted,
        make_inputs=random_inputs(dtype, (rows, width)),
        expect=lambda scores: partial(check, scores),
        **ours_and_flashinfer("fi_core.ops", lambda library, device: partial(library.top_k, k=k, sorted=is_sorted)),
        nbytes=rows * (width * dtype.itemsize + k * (dtype.itemsize + 8)),
    )


def transform(rows: int, width: int, k: int = 2048, dtype: torch.dtype = FP32, page_size: int | None = None) -> Row:
    """Into pages of `page_size`, or else a ragged cache. The rows fill from all to three quarters of the width."""
    step = width // (4 * rows)

    def make_inputs(device: torch.device) -> Inputs:
        numbers = torch.arange(rows, dtype=torch.int32, device=device)
        if page_size:
            places = torch.rand(rows, -(-width // page_size), device=device).argsort().int()
        else:
            places = numbers * width
        return torch.randn(rows, width, dtype=dtype, device=device), places, width - numbers * step

    def setup(library: Any, device: torch.device) -> Call:
        if page_size:
            return partial(library.top_k_page_table_transform, k=k, page_size=page_size)
        return partial(library.top_k_ragged_transform, k=k)

    def expect(scores: Tensor, places: Tensor, lengths: Tensor) -> Check:
        scores = scores.masked_fill(torch.arange(width, device=scores.device) >= lengths[:, None], -torch.inf)

        def check(slots: Tensor) -> None:
            if not page_size:
                return _check_indices(scores, k, slots - places[:, None])
            assert ((slots >= 0) & (slots < places.shape[1] * page_size)).all(), "a slot is outside the pages"
            columns = places.argsort().gather(1, slots.long() // page_size)
            _check_indices(scores, k, columns * page_size + slots % page_size)

        return check

    return Row(
        group=GROUP,
        name=(f"top_k into page{page_size}" if page_size else "top_k into ragged")
        + f" {_label(rows, width, k, dtype)}",
        make_inputs=make_inputs,
        expect=expect,
        **ours_and_flashinfer("fi_core.ops", setup),
        nbytes=sum(width - row * step for row in range(rows)) * dtype.itemsize + rows * k * (8 if page_size else 4),
    )


def rows() -> list[Row]:
    sizes = (1, 131072), (4, 8192), (64, 32768), (256, 131072), (2048, 8192)
    return [
        *(top_k(count, 131072, k) for count in (1, 64) for k in (50, 2048)),
        *(top_k(count, 131072, k, BF16) for count, k in [(1, 2048), (256, 50), (256, 2048)]),
        top_k(1024, 8192, 50),
        top_k(1, 131072, 50, is_sorted=True),
        top_k(4, 32768, 2048, is_sorted=True),
        top_k(256, 32768, 2048, is_sorted=True),
        top_k(64, 32768, 2048, BF16, is_sorted=True),
        *(transform(*size) for size in sizes),
        *(transform(*size, page_size=1) for size in sizes),
        transform(64, 65536, dtype=BF16, page_size=64),
    ]


def _draw(rng: random.Random) -> Row:
    width, dtype = draw_size(rng, 4096, 163840), FP32 if rng.random() < 0.6 else draw_dtype(rng)
    count = draw_size(rng, 1, 2**25 // width)
    forms: list[Callable[..., Row]] = [top_k, partial(top_k, is_sorted=True), transform]
    forms += [partial(transform, page_size=rng.choice([1, 64]))]
    return rng.choice(forms)(count, width, rng.choice([50, 256, 1024, 2048, 2048]), dtype)


DRAWS = [_draw]
