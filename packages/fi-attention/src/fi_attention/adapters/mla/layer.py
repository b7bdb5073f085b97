"""What the plan of an MLA wrapper expects of its queries and cache."""

import functools
from typing import NamedTuple

import torch

from fi_attention.adapters.options import DType, as_dtype
from fi_attention.gqa.arguments import CACHE_DTYPES, ROW_DTYPES
from fi_attention.mla.dimensions import check_latent_sizes
from fi_core.checks import FP8S, check_integer, check_tensor


class Layer(NamedTuple):
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    heads: int
    page_size: int
    latent: int
    rope: int


@functools.lru_cache(typed=True)  # an engine repeats these arguments at every step
def planned_layer(
    num_heads: int, page_size: int, q_name: str, q_type: DType, kv_type: DType = None, **sizes: int
) -> Layer:
    """`q_name` is the caller's name for `q_type`, and `sizes` holds the latent and rope sizes under theirs."""
    q_dtype = as_dtype(q_name, q_type, torch.bfloat16, ROW_DTYPES)
    kv_dtype = as_dtype("kv_data_type", kv_type, q_dtype, CACHE_DTYPES[q_dtype])
    latent, rope = (check_integer(name, size) for name, size in sizes.items())
    check_latent_sizes(" and ".join(sizes), latent, rope)
    heads, page_size = check_integer("num_heads", num_heads, 1), check_integer("page_size", page_size, 1)
    return Layer(q_dtype, kv_dtype, heads, page_size, latent, rope)


def check_planned(name: str, tensor: torch.Tensor, dtype: torch.dtype, sizes: tuple[int, int], *ranks: int) -> None:
    shape = tuple(check_tensor(name, tensor, (dtype,), *ranks))
    if shape[-2:] != sizes:
        raise ValueError(f"{name} has shape {shape}, but the plan needs it to end in {sizes}")


def result_dtype(q_dtype: torch.dtype) -> torch.dtype:
    """Of an output that the caller neither gave nor described."""
    return torch.bfloat16 if q_dtype in FP8S else q_dtype
