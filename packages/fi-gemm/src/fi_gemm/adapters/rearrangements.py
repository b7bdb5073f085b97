"""The orders and layouts in which FlashInfer's products take their weights and scales."""

from typing import Any

import torch
from torch import Tensor

from fi_core.api import flashinfer_api, public
from fi_core.checks import check_integer, check_tensor
from fi_gemm.quantize.operators import rearrange
from fi_gemm.quantize.reference import row_order

_SCALES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.bfloat16)


def _rows(name: str, matrix: Tensor, multiple: int) -> int:
    if not isinstance(matrix, Tensor):
        raise TypeError(f"{name} is a {type(matrix).__name__}, but must be a tensor")
    if matrix.ndim != 2 or len(matrix) % multiple:
        rows = f" and a multiple of {multiple} rows" * (multiple > 1)
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}, but needs 2 dimensions{rows}")
    return len(matrix)


def shuffle_order(name: str, matrix: Tensor, epilogue_tile_m: int) -> str:
    """The order for this tile, if `matrix` can take it."""
    group = 16 if check_integer("epilogue_tile_m", epilogue_tile_m, 1) % 128 else 32
    _rows(name, matrix, group)
    return "shuffle16" if group == 16 else "shuffle32"


def _blocks(name: str, matrix: Tensor, size: int) -> Tensor:
    """A view shaped `[K / size, M, size]`."""
    rows, width = _rows(name, matrix, 1), matrix.shape[1]
    if width % size:
        raise ValueError(f"{name} has {width} columns, but needs a multiple of {size}")
    return matrix.view(rows, width // size, size).transpose(0, 1)


@public
def block_scale_interleave(unswizzled_sf: Tensor) -> Tensor:
    """Linear scales `[M, C]` or `[E, M, C]` as flat 128x4 tiles, each matrix padded with zeros."""
    rank = len(check_tensor("unswizzled_sf", unswizzled_sf, _SCALES, 2, 3))
    return rearrange(unswizzled_sf if rank == 3 else unswizzled_sf[None], None, "128x4").flatten()


nvfp4_block_scale_interleave = block_scale_interleave


@public
def reorder_rows_for_gated_act_gemm(x: Tensor) -> Tensor:
    """Interleave the rows of the two halves of a matrix."""
    _rows("x", x, 2)
    return rearrange(x[None], "interleave")[0]


@public
def shuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """Of each 8n rows, move row r to r % n * 8 + r // n. n is 4 if the tile is a multiple of 128, and otherwise 2."""
    order = shuffle_order("input_tensor", input_tensor, epilogue_tile_m)
    return rearrange(input_tensor[None], order)[0]


@public
def shuffle_matrix_sf_a(input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16) -> Tensor:
    """Shuffle the rows of linear scales, and return them as flat 128x4 tiles. The block size makes no difference."""
    check_tensor("input_tensor", input_tensor, _SCALES)
    order = shuffle_order("input_tensor", input_tensor, epilogue_tile_m)
    return rearrange(input_tensor[None], order, "128x4").flatten()


@public
def convert_to_block_layout(input_tensor: Tensor, blockK: int) -> Tensor:  # noqa: N803
    """`[M, K]` as `[K / blockK, M, blockK]`."""
    return rearrange(_blocks("input_tensor", input_tensor, check_integer("blockK", blockK, 1)), None)


@public
def prepare_low_latency_gemm_weights(w: Tensor, permutation_indices_cache: dict[Any, Tensor]) -> Tensor:
    """An `[N, K]` weight as `mm_fp8` takes it: shuffled, in blocks of 128 columns. It needs no cached indices."""
    order = shuffle_order("w", w, 128)
    return rearrange(_blocks("w", w, 128), order)


def _indices(memo: dict[Any, Tensor], name: str, weight: Tensor, tile: int, is_gated: bool) -> Tensor:
    order = shuffle_order(name, weight, tile)
    rows, device = len(weight), weight.device
    if (key := (rows, order, is_gated, device)) not in memo:
        memo[key] = row_order(rows, "interleave" if is_gated else None, device)[row_order(rows, order, device)]
    return memo[key]


@flashinfer_api
def get_w2_permute_indices_with_cache(
    _cache_permute_indices: dict[Any, Tensor],
    dst_w2_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
) -> Tensor:
    """The indices that shuffle this weight, or its scales, as `new = old[indices]`."""
    return _indices(_cache_permute_indices, "dst_w2_weight", dst_w2_weight, epilogue_tile_m, False)


@flashinfer_api
def _maybe_get_cached_w3_w1_permute_indices(
    _cache_permute_indices: dict[Any, Tensor],
    dst_w3_w1_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool = True,
) -> Tensor:
    """The indices that interleave a gated weight, or its scales, and then shuffle it."""
    return _indices(_cache_permute_indices, "dst_w3_w1_weight", dst_w3_w1_weight, epilogue_tile_m, is_gated_act_gemm)
