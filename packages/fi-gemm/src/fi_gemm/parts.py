"""What fi-moe builds on. It is not for applications: it changes together with fi-moe."""

from fi_gemm.matmul.piece import MULTIPLIED_AS_FP8, Piece, Shaping, most_tiles
from fi_gemm.matmul.reference import grouped_matmul
from fi_gemm.matmul.routes import choose_tile_rows, multiply
from fi_gemm.matmul.weights import Prepared, as_given
from fi_gemm.quantize.launch import quantize_rows, widen

__all__ = [
    "MULTIPLIED_AS_FP8",
    "Piece",
    "Prepared",
    "Shaping",
    "as_given",
    "choose_tile_rows",
    "grouped_matmul",
    "most_tiles",
    "multiply",
    "quantize_rows",
    "widen",
]
