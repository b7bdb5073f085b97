"""Sends a piece to cuBLAS, Hopper's kernel or the general one."""

import torch

from fi_core import Gpu
from fi_gemm.matmul import general, hopper
from fi_gemm.matmul.piece import Piece

# Beyond both, cuBLAS has more shapes of tile with which to fill its last wave.
_FEW_ROWS, _FEW_RESULTS = 128, 1 << 19


def multiply(gpu: Gpu, piece: Piece) -> None:
    if piece.w_format is None and _suits_cublas(piece):
        gpu.run_torch(_multiply_by_cublas, piece)
    elif not (gpu.card.arch == 90 and hopper.multiply(gpu, piece)):
        general.multiply(gpu, piece)


def _suits_cublas(piece: Piece) -> bool:
    x, w, out, bias = piece.x, piece.w, piece.out, piece.bias
    if x.shape[-2] <= _FEW_ROWS or out.numel() <= _FEW_RESULTS or piece.is_listed or piece.batch_invariant:
        return False
    is_plain = w.ndim == x.ndim and not (piece.w_order or piece.activation) and all(map(_is_blas_matrix, (x, w, out)))
    return is_plain and out.dtype is x.dtype and (bias is None or (bias.dtype is x.dtype and x.ndim == 2))


def _is_blas_matrix(tensor: torch.Tensor) -> bool:
    """Whether its rows or its columns are contiguous and apart. torch would copy any other."""
    (rows, columns), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


@torch.no_grad()
def _multiply_by_cublas(piece: Piece) -> None:
    if piece.bias is None:
        torch.matmul(piece.x, piece.w.mT, out=piece.out)
    else:
        torch.addmm(piece.bias, piece.x, piece.w.mT, out=piece.out)


def choose_tile_rows(gpu: Gpu, piece: Piece) -> int:
    """For the list of `piece.tiles`, which may be any tensor until then. Other pieces with those rows can share it."""
    return (gpu.card.arch == 90 and hopper.choose_tile_rows(gpu, piece)) or general.choose_tile_rows(piece)
