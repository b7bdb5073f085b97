"""The index tables of a plan: checking them, and bringing them to the device without waiting for it.

A plan runs at every step of an engine, so the checks keep to NumPy's cheapest calls: `argmin` and `count_nonzero` cost
a fifth of `min` and `any` on short arrays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fi_attention.gqa.batch import Batch
from fi_core.checks import INDICES, check_tensor

# Tables, and the caller's names for them, travel in the order of `Batch`. One that a wrapper lacks has no name.
Q_INDPTR, KV_INDPTR, PAGE_IDS, LAST_PAGE_LEN = range(4)
Names = tuple[str, str, str, str]
Tables = Sequence[torch.Tensor | None]
HostTables = dict[int, NDArray[Any]]

# The driver stages a pageable copy of up to this size before it returns; a larger one waits for the stream.
_STAGED_BYTES = 64 * 1024


def _check_lengths(names: Names, tables: Tables) -> list[int]:
    lengths = [
        check_tensor(name, table, INDICES, 1)[0] if name else 0 for name, table in zip(names, tables, strict=True)
    ]
    entries = lengths[KV_INDPTR]
    if entries == 0:
        raise ValueError(f"{names[KV_INDPTR]} is empty, but needs one entry more than there are requests")
    for role, needed in (Q_INDPTR, entries), (LAST_PAGE_LEN, entries - 1):
        if names[role] and lengths[role] != needed:
            raise ValueError(
                f"{names[role]} has {lengths[role]} entries, but needs {needed} for the {entries - 1} requests "
                f"of {names[KV_INDPTR]}"
            )
    return lengths


def _check_rising(name: str, indptr: NDArray[Any]) -> None:
    if indptr[0] < 0:
        raise ValueError(f"{name} starts at {indptr[0]}, but must not be negative")
    if np.count_nonzero(falls := indptr[1:] < indptr[:-1]):
        at = falls.argmax()
        raise ValueError(f"{name} falls from {indptr[at]} to {indptr[at + 1]} at request {at}, but must never fall")


def _check_values(names: Names, host: HostTables, page_id_count: int, page_size: int, has_unused_pages: bool) -> None:
    if (q_indptr := host.get(Q_INDPTR)) is not None:
        if q_indptr[0]:
            raise ValueError(f"{names[Q_INDPTR]} starts at {q_indptr[0]}, but must start at 0")
        _check_rising(names[Q_INDPTR], q_indptr)
    # The entries of the other two tables count only where kv_indptr gives them to a request.
    if (kv_indptr := host.get(KV_INDPTR)) is None:
        return
    _check_rising(names[KV_INDPTR], kv_indptr)
    if names[PAGE_IDS] and kv_indptr[-1] > page_id_count:
        raise ValueError(
            f"{names[KV_INDPTR]} ends at {kv_indptr[-1]}, but must stay within the {page_id_count} entries "
            f"of {names[PAGE_IDS]}"
        )
    # Engines free the pages that a window has left behind, and may list more than a length needs.
    if not has_unused_pages and (page_ids := host.get(PAGE_IDS)) is not None:
        owned = page_ids[kv_indptr[0] : kv_indptr[-1]]
        if len(owned) and owned[at := owned.argmin()] < 0:
            raise ValueError(f"{names[PAGE_IDS]}[{kv_indptr[0] + at}] is {owned[at]}, but must not be negative")
    last = host.get(LAST_PAGE_LEN)
    if last is not None and len(last) and (last[last.argmin()] < 0 or last[last.argmax()] > page_size):
        wrong = ((last < 0) | (last > page_size)) & (kv_indptr[1:] > kv_indptr[:-1])
        if wrong[at := wrong.argmax()]:
            raise ValueError(f"{names[LAST_PAGE_LEN]}[{at}] is {last[at]}, but must be from 0 to {page_size}")


def check_token_lengths(host: HostTables, page_size: int) -> None:
    """For tables with `kv_len_arr` in place of `last_page_len`. The ids of the pages that it leaves unused are free."""
    if KV_INDPTR not in host or LAST_PAGE_LEN not in host:
        return
    kv_indptr, lengths = host[KV_INDPTR].astype(np.int64), host[LAST_PAGE_LEN]
    room = (kv_indptr[1:] - kv_indptr[:-1]) * page_size
    if np.count_nonzero(wrong := (lengths < 0) | (lengths > room)):
        at = wrong.argmax()
        raise ValueError(f"kv_len_arr[{at}] is {lengths[at]}, but must be from 0 to its pages' room, {room[at]}")
    owned = host[PAGE_IDS][kv_indptr[0] : kv_indptr[-1]] if PAGE_IDS in host else lengths[:0]
    if len(owned) and owned[owned.argmin()] < 0:
        places = kv_indptr[0] + np.flatnonzero(owned < 0)
        requests = np.searchsorted(kv_indptr, places, "right") - 1
        if len(used := places[(places - kv_indptr[requests]) * page_size < lengths[requests]]):
            raise ValueError(f"kv_indices[{used[0]}] is {host[PAGE_IDS][used[0]]}, but must not be negative")


def with_last_page_len(host: HostTables, page_size: int) -> HostTables | None:
    """Those checked tables in their usual form, or None unless the host can see that no request has a spare page."""
    if KV_INDPTR not in host or LAST_PAGE_LEN not in host:
        return None
    kv_indptr, lengths = host[KV_INDPTR].astype(np.int64), host[LAST_PAGE_LEN]
    last = lengths - (kv_indptr[1:] - kv_indptr[:-1] - 1) * page_size
    return None if np.count_nonzero(last < 1) else host | {LAST_PAGE_LEN: last.astype(lengths.dtype)}


def upload(arrays: list[NDArray[Any]], device: torch.device) -> Sequence[torch.Tensor]:
    """One copy, from memory of our own: the caller may reuse the arrays at once, even pinned ones."""
    packed = np.concatenate(arrays)
    staged = torch.from_numpy(packed)
    if packed.nbytes > _STAGED_BYTES and device.type == "cuda":
        staged = staged.pin_memory()
    return staged.to(device, non_blocking=True).split_with_sizes(list(map(len, arrays)))


def on_device(name: str, vector: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A vector on the host is uploaded, and one on `device` is kept by reference."""
    if vector.is_cpu:
        return upload([vector.numpy()], device)[0]
    _check_device(name, vector, device)
    return vector


def _check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or on {device}")


def check_tables(
    names: Names, tables: Tables, page_size: int, device: torch.device, buffers: Batch | None, has_unused_pages: bool
) -> HostTables:
    """Check all that can be checked without waiting, and that the tables fit any buffers. Returns those on the host."""
    lengths = _check_lengths(names, tables)
    host: HostTables = {}
    for role, table in enumerate(tables):
        if table is None:
            continue
        if table.is_cpu:
            host[role] = table.numpy()
        elif table.device != device:  # spares a call
            _check_device(names[role], table, device)
    if host:
        _check_values(names, host, lengths[PAGE_IDS], page_size, has_unused_pages)
    if buffers is not None:
        if (requests := lengths[KV_INDPTR] - 1) != buffers.requests:
            raise ValueError(
                f"{names[KV_INDPTR]} has {requests} requests, but the graph's buffers fix them at {buffers.requests}"
            )
        if buffers.page_ids is not None and (count := lengths[PAGE_IDS]) > (room := buffers.page_ids.numel()):
            raise ValueError(f"{names[PAGE_IDS]} has {count} entries, but the graph's buffer holds {room}")
    return host


def load_batch(tables: Tables, host: HostTables, device: torch.device) -> Batch:
    """The batch of checked tables, with copies on `device` in place of those on the host."""
    loaded: list[Any] = list(tables)
    if host:
        for role, table in zip(host, upload(list(host.values()), device), strict=True):
            loaded[role] = table
    return Batch(loaded[KV_INDPTR].numel() - 1, *loaded)


def shares_equally(q_indptr: NDArray[Any]) -> bool:
    if len(q_indptr) < 2 or q_indptr[-1] != int(q_indptr[1]) * (len(q_indptr) - 1):
        return False
    return not np.count_nonzero(q_indptr[1:] - q_indptr[:-1] != q_indptr[1])


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def check_buffer(name: str, buffer: object, device: torch.device) -> None:
    """Refuse a graph-mode buffer that is missing or on another device."""
    if buffer is None:
        raise ValueError(f"{name} is None, but use_cuda_graph=True needs a tensor")
    if isinstance(buffer, torch.Tensor) and buffer.device != device:
        raise ValueError(f"{name} is on {buffer.device}, but must be on {device} with the workspace")


def batch_of_buffers(names: Names, buffers: Tables, device: torch.device) -> Batch:
    """The batch that reads a graph-mode wrapper's buffers, whatever they come to hold."""
    for name, buffer in zip(names, buffers, strict=True):
        if name:
            check_buffer(name, buffer, device)
    return Batch(_check_lengths(names, buffers)[KV_INDPTR] - 1, *buffers)


def fill_buffer(buffer: torch.Tensor, table: torch.Tensor) -> None:
    """Copy a table into a graph-mode buffer of the same shape."""
    # Narrowing must not wrap a bad index into a good one.
    buffer.copy_(table.clamp(-(2**31), 2**31 - 1) if table.itemsize > buffer.itemsize else table)


def fill_buffers(buffers: Batch, batch: Batch) -> None:
    if batch.page_ids is not None and buffers.page_ids is not None:
        buffers = buffers._replace(page_ids=buffers.page_ids[: batch.page_ids.numel()])
    for buffer, table in zip(buffers[1:], batch[1:], strict=True):
        if buffer is not None and table is not None:
            fill_buffer(buffer, table)
