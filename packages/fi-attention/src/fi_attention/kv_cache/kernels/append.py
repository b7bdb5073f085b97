import triton
import triton.language as tl

from fi_attention.kv_cache.kernels.slots import find_slot, read_place, slot_at
from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def append(
    key,
    value,
    batch_indices,
    positions,
    kv_indices,
    kv_indptr,
    k_cache,
    v_cache,
    errors,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    token = tl.program_id(0)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    in_key = (heads < key.shape[1]) & (columns < key.shape[2])
    in_value = (heads < value.shape[1]) & (columns < value.shape[2])
    wait_for_inputs()
    # Loaded first, so that they arrive during the chain of index loads.
    k = tl.load(at(key, (token, heads, columns)), in_key)
    v = tl.load(at(value, (token, heads, columns)), in_value)
    page, slot, has_slot = find_slot(
        token, True, batch_indices, positions, kv_indices, kv_indptr, k_cache.shape[0], k_cache.shape[1], errors
    )
    is_written = heads < tl.where(has_slot, key.shape[1], 0)
    tl.store(at(k_cache, (page, slot, heads, columns)), k, in_key & is_written)
    tl.store(at(v_cache, (page, slot, heads, columns)), v, in_value & is_written)


@triton.jit
def _load_runs(rows, token, is_token, RUN: tl.constexpr):
    """A tile for each run of columns. All have one layout, in which a thread serves one token."""
    runs = ()
    for start in tl.static_range(0, rows.shape[1], RUN):
        columns = start + tl.arange(0, RUN)[None, :]
        runs += (tl.load(at(rows, (token, columns)), is_token & (columns < rows.shape[1])),)
    return runs


@triton.jit
def _store_runs(cache, page, slot, runs, has_slot, RUN: tl.constexpr):
    for run in tl.static_range(len(runs)):
        columns = run * RUN + tl.arange(0, RUN)[None, :]
        tl.store(at(cache, (page, slot, columns)), runs[run], has_slot & (columns < cache.shape[2]))


@triton.jit
def append_latent(
    ckv,
    kpe,
    batch_indices,
    positions,
    kv_indices,
    kv_indptr,
    ckv_cache,
    kpe_cache,
    errors,
    TOKENS: tl.constexpr,
    RUN: tl.constexpr,
):
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    is_token = token < ckv.shape[0]
    wait_for_inputs()
    request, position = read_place(token, is_token, batch_indices, positions)
    latent, rope = _load_runs(ckv, token, is_token, RUN), _load_runs(kpe, token, is_token, RUN)
    tl.debug_barrier()  # or ptxas would start those loads only at the end of the chain of index loads
    pages = ckv_cache.shape[0]
    page, slot, has_slot = slot_at(request, position, kv_indices, kv_indptr, pages, ckv_cache.shape[1], errors)
    _store_runs(ckv_cache, page, slot, latent, has_slot, RUN)
    _store_runs(kpe_cache, page, slot, rope, has_slot, RUN)
