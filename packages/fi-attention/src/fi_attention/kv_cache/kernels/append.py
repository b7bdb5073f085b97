import triton
import triton.language as tl

from fi_attention.kv_cache.kernels.slots import find_slot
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
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
):
    token = tl.program_id(0)
    latent_columns, rope_columns = tl.arange(0, LATENT), tl.arange(0, ROPE)
    in_latent, in_rope = latent_columns < ckv.shape[1], rope_columns < kpe.shape[1]
    wait_for_inputs()
    latent = tl.load(at(ckv, (token, latent_columns)), in_latent)
    rope = tl.load(at(kpe, (token, rope_columns)), in_rope)
    page, slot, has_slot = find_slot(
        token, True, batch_indices, positions, kv_indices, kv_indptr, ckv_cache.shape[0], ckv_cache.shape[1], errors
    )
    width = has_slot.to(tl.int32) * (16 * (LATENT + ROPE))  # a multiple of 16 keeps the stores wide
    tl.store(at(ckv_cache, (page, slot, latent_columns)), latent, in_latent & (latent_columns < width))
    tl.store(at(kpe_cache, (page, slot, rope_columns)), rope, in_rope & (rope_columns < width))
