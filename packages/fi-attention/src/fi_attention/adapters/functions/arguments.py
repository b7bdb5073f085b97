"""What the functions share: their caches, tables, masks and scales in the terms of `attention`."""

import torch
from torch import Tensor

from fi_attention.adapters.options import DType, as_dtype
from fi_attention.adapters.tables import upload
from fi_attention.gqa.arguments import ROW_DTYPES
from fi_attention.gqa.batch import Batch
from fi_attention.gqa.mask import Mask
from fi_attention.kv_cache.layout import PagedCache, split_cache
from fi_core.callers import with_origin
from fi_core.checks import INDICES, check_integer, check_shape, check_tensor

_COUNTS = (*INDICES, torch.uint32)


def paged_cache(kv_cache: PagedCache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """`split_cache` for reading only, where one tensor with size 1 on axis 1 is both the keys and the values."""
    if isinstance(kv_cache, Tensor) and kv_layout in ("HND", "NHD"):
        shape = kv_cache.shape
        if len(shape) == 5 and 1 <= shape[1] <= 2:
            parts = (kv_cache.transpose(2, 3) if kv_layout == "HND" else kv_cache).unbind(1)
            return parts[0], parts[-1]
    return split_cache(kv_cache, kv_layout)


def counts(name: str, value: Tensor | None, entries: int | None = None) -> Tensor:
    """Lengths or offsets as a signed vector. They may be uint32, and may have further axes of size 1."""
    shape = check_tensor(name, value, _COUNTS)
    assert value is not None
    if not shape or (entries is not None and shape[0] != entries) or (len(shape) > 1 and value.numel() != shape[0]):
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs ({'n' if entries is None else entries},)")
    if value.dtype is torch.uint32:
        value = value.view(torch.int32)
    return value if len(shape) == 1 else value.view(-1)


def beside(q: Tensor, lengths: Tensor | None) -> Tensor | None:
    """cuDNN's lengths may be on the host. Under capture they stay there and are refused: a graph would go stale."""
    if not (isinstance(lengths, Tensor) and lengths.is_cpu and isinstance(q, Tensor)) or q.is_cpu:
        return lengths
    is_captured = q.is_cuda and torch.cuda.is_current_stream_capturing()
    return lengths if is_captured else upload([lengths.reshape(-1).numpy()], q.device)[0]


def table_batch(
    names: tuple[str, str, str], table: Tensor | None, kv_lens: Tensor | None, q_indptr: Tensor | None = None
) -> Batch:
    """`Batch.from_table`, whose errors use the caller's `names`."""
    requests, _ = check_tensor(names[0], table, INDICES, 2)
    q_indptr = None if q_indptr is None else counts(names[2], q_indptr, requests + 1)
    return Batch(requests, q_indptr, None, table, None, counts(names[1], kv_lens, requests))


def check_equal_queries(name: str, q: Tensor, requests: int, q_len_per_req: int | None) -> None:
    rows, _, _ = check_tensor(name, q, ROW_DTYPES, 3)
    if rows != requests * check_integer("q_len_per_req", q_len_per_req):
        need = f"q_len_per_req, {q_len_per_req}, for each of {requests}"
        raise ValueError(f"{with_origin(name, q)} has {rows} rows, but needs {need}")


def check_restated(name: str, value: object, actual: object, source: str) -> None:
    """Refuse an argument that repeats a fact about `source` and gets it wrong."""
    if value != actual:
        raise ValueError(f"{name} is {value}, but {source} has {actual}")


def tree_mask(mask: Tensor) -> Mask:
    """XQA's words are little-endian, so their bytes are in the order of `Mask.tree`."""
    check_tensor("mask", mask, (torch.uint16, torch.int16), 2, 3)
    return Mask.tree(mask.view(torch.uint8).flatten(0, -2))


def out_dtype_of(name: str, dtype: DType) -> torch.dtype | None:
    if dtype == "nvfp4":
        raise NotImplementedError(f"{name} is 'nvfp4', but only 16-bit and FP8 outputs are implemented")
    return None if dtype is None else as_dtype(name, dtype, torch.float16, ROW_DTYPES)


def output_rows(name: str, out: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """A view of an output with one axis for all rows, or None if its requests have gaps between them."""
    check_shape(name, out, ROW_DTYPES, shape)
    if len(shape) > 3 and min(shape[0], shape[-3]) > 1 and out.stride(0) != shape[-3] * out.stride(-3):
        return None
    return out.flatten(0, -3)
