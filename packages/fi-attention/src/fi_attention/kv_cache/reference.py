import torch


def _require(name: str, values: torch.Tensor, is_valid: torch.Tensor, need: str) -> None:
    if not is_valid.all():
        raise ValueError(f"{name} holds {int(values[~is_valid][0])}, but needs {need}")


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
    requests = len(kv_indptr) - 1
    tokens = batch_indices != -1
    request, position = batch_indices[tokens], positions[tokens]
    _require("batch_indices", request, (request >= 0) & (request < requests), f"-1 or one of {requests} requests")
    first, end = kv_indptr[request], kv_indptr[request + 1]
    _require("kv_indptr", first, (first >= 0) & (first <= end), "entries that rise from 0")
    _require("kv_indptr", end, end <= len(kv_indices), f"entries up to {len(kv_indices)}, the length of kv_indices")
    nth_page = position // page_size
    _require("positions", position, (position >= 0) & (nth_page < end - first), "a position in its request's pages")
    page = kv_indices[first + nth_page]
    _require("kv_indices", page, (page >= 0) & (page < pages), f"one of {pages} pages")
    k_cache[page, position % page_size] = append_key[tokens]
    v_cache[page, position % page_size] = append_value[tokens]
    return k_cache, v_cache


def locate_tokens(
    append_indptr: torch.Tensor, seq_lens: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    token = torch.arange(len(positions), device=positions.device)
    request = torch.searchsorted(append_indptr.contiguous(), token, right=True) - 1
    owned = (request >= 0) & (request < len(seq_lens))
    position = torch.zeros_like(token)
    position[owned] = token[owned] + (seq_lens - append_indptr[1:])[request[owned]]
    return request.where(owned, -1), position
