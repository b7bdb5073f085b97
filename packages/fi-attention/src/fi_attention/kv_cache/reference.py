import torch


def require(name: str, values: torch.Tensor, is_valid: torch.Tensor, need: str) -> None:
    if not is_valid.all():
        raise ValueError(f"{name} holds {int(values[~is_valid][0])}, but needs {need}")


def number_slots(
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    page_size: int,
) -> torch.Tensor:
    requests = len(kv_indptr) - 1
    tokens = batch_indices != -1
    request, position = batch_indices[tokens], positions[tokens]
    require("batch_indices", request, (request >= 0) & (request < requests), f"-1 or one of {requests} requests")
    first, end = kv_indptr[request], kv_indptr[request + 1]
    require("kv_indptr", first, (first >= 0) & (first <= end), "entries that rise from 0")
    require("kv_indptr", end, end <= len(kv_indices), f"entries up to {len(kv_indices)}, the length of kv_indices")
    nth_page = position // page_size
    require("positions", position, (position >= 0) & (nth_page < end - first), "a position in its request's pages")
    page = kv_indices[first + nth_page].long()
    require("kv_indices", page, (page >= 0) & (page < 2**31 - 1), "a page id")
    slots = torch.full_like(batch_indices, -1, dtype=torch.int64)
    slots[tokens] = page * page_size + position % page_size
    return slots


def write_slots(
    key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    pages, page_size = k_cache.shape[:2]
    require("slots", slots, (slots >= -1) & (slots // page_size < pages), f"-1 or one of {pages * page_size} slots")
    tokens = slots != -1
    page, place = slots[tokens] // page_size, slots[tokens] % page_size
    k_cache[page, place], v_cache[page, place] = key[tokens], value[tokens]
    return k_cache, v_cache


def append(
    append_key: torch.Tensor,
    append_value: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    pages, page_size = k_cache.shape[:2]
    slots = number_slots(batch_indices, positions, kv_indices, kv_indptr, page_size)
    require("kv_indices", slots // page_size, slots // page_size < pages, f"one of {pages} pages")
    return write_slots(append_key, append_value, slots, k_cache, v_cache)


def append_latent(
    append_ckv: torch.Tensor,
    append_kpe: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    ckv_cache: torch.Tensor,
    kpe_cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    return append(append_ckv, append_kpe, batch_indices, positions, kv_indices, kv_indptr, ckv_cache, kpe_cache)


def locate_tokens(
    append_indptr: torch.Tensor, seq_lens: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    token = torch.arange(len(positions), device=positions.device)
    request = torch.searchsorted(append_indptr.contiguous(), token, right=True) - 1
    owned = (request >= 0) & (request < len(seq_lens))
    position = torch.zeros_like(token)
    position[owned] = token[owned] + (seq_lens - append_indptr[1:])[request[owned]]
    return request.where(owned, -1), position
