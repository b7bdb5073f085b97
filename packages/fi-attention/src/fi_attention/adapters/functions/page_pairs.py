"""Tables with one entry for a page's keys and another for its values, where our kernels take one id for both."""

import torch
from torch import Tensor

from fi_core.checks import INDICES, check_tensor


def _compare(block_tables: Tensor, k: Tensor, v: Tensor) -> Tensor:
    distance, page_bytes = v.data_ptr() - k.data_ptr(), k.shape[1:].numel() * k.itemsize
    pages, rest = divmod(distance, page_bytes or 1)
    if rest or abs(pages) > torch.iinfo(block_tables.dtype).max:
        raise ValueError(
            f"block_tables counts V's pages from K's address, but V starts {distance} bytes from it, "
            f"which is no {block_tables.dtype} number of {page_bytes}-byte pages"
        )
    k_ids, v_ids = block_tables.unbind(1)
    return k_ids.where(v_ids == k_ids + pages, -1).contiguous()


# Addresses exist only at run time, so torch.compile must not look inside.
_opaque_compare = torch.library.custom_op("fi::shared_page_ids", _compare, mutates_args=())
_opaque_compare.register_fake(lambda block_tables, k, v: block_tables.new_empty(block_tables.shape[::2]))


def shared_page_ids(block_tables: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """K's ids, with -1 where V's id is not that of the same page. A kernel reports such an entry if it needs it.

    Both ids in `[requests, 2, max_pages]` count pages from K's address.
    """
    if (shape := check_tensor("block_tables", block_tables, INDICES, 3))[1] != 2:
        raise ValueError(f"block_tables has shape {tuple(shape)}, but needs K's ids and V's on axis 1")
    if k.shape != v.shape or not (k.is_contiguous() and v.is_contiguous()):
        raise ValueError(
            f"the cache has shapes {tuple(k.shape)} and {tuple(v.shape)} with strides {k.stride()} and {v.stride()}, "
            "but block_tables with ids for K and V needs two contiguous tensors of one shape"
        )
    ids: Tensor = (_opaque_compare if torch.compiler.is_compiling() else _compare)(block_tables, k, v)
    return ids
