"""Sends a piece to cuBLAS, Hopper's kernel or the general one."""

import torch

from fi_core import Gpu
from fi_gemm.matmul import general, hopper
from fi_gemm.matmul.piece import Piece

# Beyond both, cuBLAS has more shapes of tile with which to fill its last wave.
_FEW_ROWS, _FEW_RESULTS = 128, 1 << 19
_MOST_FP32_RESULTS = 1 << 23
_inference_mode = torch._C._InferenceMode  # what `torch.inference_mode` enters, at half its cost


def multiply(gpu: Gpu, piece: Piece) -> None:
    """Run a piece on cuBLAS, Hopper's kernel or the general one, whichever suits it."""
    is_hopper, out = gpu.card.arch == 90, piece.out
    is_large = out.numel() > _FEW_RESULTS and out.shape[-2] > _FEW_ROWS
    if is_large and _suits_cublas(piece):
        gpu.run_torch(_multiply_by_cublas, piece)
    elif not is_hopper and out.ndim == 2 and out.numel() <= _MOST_FP32_RESULTS and _suits_cublas(piece):
        gpu.run_torch(_multiply_by_cublas_in_fp32, piece)  # the general kernel cannot split K
    elif not (is_hopper and hopper.multiply(gpu, piece)):
        general.multiply(gpu, piece)


def _suits_cublas(piece: Piece) -> bool:
    x, w, out, bias = piece.x, piece.w, piece.out, piece.bias
    if piece.w_format or piece.w_order or piece.activation or piece.is_listed or piece.batch_invariant:
        return False
    rank, dtype = x.ndim, x.dtype
    is_plain = w.ndim == rank and _is_blas_matrix(x) and _is_blas_matrix(w) and _is_blas_matrix(out)
    return is_plain and out.dtype is dtype and (bias is None or (bias.dtype is dtype and rank == 2))


def _is_blas_matrix(tensor: torch.Tensor) -> bool:
    """Whether its rows or its columns are contiguous and apart. torch would copy any other."""
    if tensor.is_contiguous():
        return True
    (rows, columns), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _multiply_by_cublas(piece: Piece) -> None:
    with _inference_mode(True):
        if piece.x.ndim == 2:
            torch.nn.functional.linear(piece.x, piece.w, piece.bias, out=piece.out)  # type: ignore[call-arg]
        else:
            torch.bmm(piece.x, piece.w.mT, out=piece.out)


def _multiply_by_cublas_in_fp32(piece: Piece) -> None:
    """Asked for 16 bits, cuBLAS may also add the parts of K in 16 bits."""
    with _inference_mode(True), torch.autocast("cuda", enabled=False):
        sums = torch.mm(piece.x, piece.w.mT, out_dtype=torch.float32)
        torch.add(sums, 0 if piece.bias is None else piece.bias, out=piece.out)


def choose_tile_rows(gpu: Gpu, piece: Piece) -> int:
    """For the list of `piece.tiles`, which may be any tensor until then. Other pieces with those rows can share it."""
    return (gpu.card.arch == 90 and hopper.choose_tile_rows(gpu, piece)) or general.choose_tile_rows(piece)
