import functools

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.checks import MAX_HEADS, MAX_HELD, check_size
from fi_core.jit.spec import View
from fi_core.sizes import ceil_div, next_power_of_2

_KERNELS = "fi_attention.kv_cache.kernels"
_TILE = 1024
_TOKENS_TO_LOCATE = 128
# Eight threads copy a latent token, a cache line at a time. So 8,192 tokens fit on an H100 at once.
_LATENT_TOKENS, _RUN_BYTES, _LATENT_WARPS = 8, 128, 2


def _index_views(names: str, dtypes: tuple[torch.dtype, ...]) -> dict[str, View]:
    return {name: view(dtype, None, aligned=False) for name, dtype in zip(names.split(), dtypes, strict=True)}


@functools.cache
def _choose_append(
    arch: int, dtype: torch.dtype, page_size: int, heads: int, k_size: int, v_size: int, *index_dtypes: torch.dtype
) -> tuple[Spec, int]:
    """The kernel, and how many programs share a token."""
    check_size("append_key", heads, "heads", MAX_HEADS)
    check_size("append_key", k_size, "features in a head", MAX_HELD)
    check_size("append_value", v_size, "features in a head", MAX_HELD)
    width = next_power_of_2(max(k_size, v_size))
    tile_heads = min(next_power_of_2(heads), max(_TILE // width, 1))
    spec = Spec(
        f"{_KERNELS}.append:append",
        arch,
        dict(
            key=view(dtype, None, heads, k_size),
            value=view(dtype, None, heads, v_size),
            **_index_views("batch_indices positions kv_indices kv_indptr", index_dtypes),
            k_cache=view(dtype, None, page_size, heads, k_size),
            v_cache=view(dtype, None, page_size, heads, v_size),
            errors="int64",
        ),
        constants=dict(HEADS=tile_heads, WIDTH=width),
        options=dict(num_warps=min(ceil_div(tile_heads * width, 256), 4)),
    )
    return spec, ceil_div(heads, tile_heads)


def append(
    gpu: Gpu,
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
) -> None:
    if k_cache.itemsize == 1:  # not every card has FP8 types, and a copy needs none
        append_key, append_value, k_cache, v_cache = (
            x.view(torch.uint8) for x in (append_key, append_value, k_cache, v_cache)
        )
    tokens, heads, k_size = append_key.shape
    _, page_size, _, v_size = v_cache.shape
    index_dtypes = batch_indices.dtype, positions.dtype, kv_indices.dtype, kv_indptr.dtype
    spec, programs = _choose_append(gpu.card.arch, k_cache.dtype, page_size, heads, k_size, v_size, *index_dtypes)
    indices = batch_indices, positions, kv_indices, kv_indptr
    errors = gpu.error_record("append_paged_kv_cache")
    gpu.launch(spec, (tokens, programs, 1), append_key, append_value, *indices, k_cache, v_cache, errors)


@functools.cache
def _choose_append_latent(
    arch: int, dtype: torch.dtype, page_size: int, latent: int, rope: int, *index_dtypes: torch.dtype
) -> Spec:
    check_size("append_ckv", latent, "columns", MAX_HELD)
    check_size("append_kpe", rope, "columns", MAX_HELD)
    return Spec(
        f"{_KERNELS}.append:append_latent",
        arch,
        dict(
            ckv=view(dtype, None, latent),
            kpe=view(dtype, None, rope),
            **_index_views("batch_indices positions kv_indices kv_indptr", index_dtypes),
            ckv_cache=view(dtype, None, page_size, latent),
            kpe_cache=view(dtype, None, page_size, rope),
            errors="int64",
        ),
        constants=dict(TOKENS=_LATENT_TOKENS, RUN=_RUN_BYTES // dtype.itemsize),
        options=dict(num_warps=_LATENT_WARPS),
    )


def append_latent(
    gpu: Gpu,
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
) -> None:
    tokens, rope = append_kpe.shape
    _, page_size, latent = ckv_cache.shape
    index_dtypes = batch_indices.dtype, positions.dtype, kv_indices.dtype, kv_indptr.dtype
    spec = _choose_append_latent(gpu.card.arch, ckv_cache.dtype, page_size, latent, rope, *index_dtypes)
    indices = batch_indices, positions, kv_indices, kv_indptr
    errors = gpu.error_record("append_paged_mla_kv_cache")
    grid = (ceil_div(tokens, _LATENT_TOKENS), 1, 1)
    gpu.launch(spec, grid, append_ckv, append_kpe, *indices, ckv_cache, kpe_cache, errors)


@functools.cache
def _choose_locate(arch: int, *dtypes: torch.dtype) -> Spec:
    arguments = _index_views("append_indptr seq_lens batch_indices positions", dtypes)
    return Spec(f"{_KERNELS}.slots:locate_tokens", arch, arguments, constants=dict(TOKENS=_TOKENS_TO_LOCATE))


def locate_tokens(gpu: Gpu, append_indptr: Tensor, seq_lens: Tensor, batch_indices: Tensor, positions: Tensor) -> None:
    spec = _choose_locate(gpu.card.arch, append_indptr.dtype, seq_lens.dtype, batch_indices.dtype, positions.dtype)
    grid = (ceil_div(positions.numel(), _TOKENS_TO_LOCATE), 1, 1)
    gpu.launch(spec, grid, append_indptr, seq_lens, batch_indices, positions)


@functools.cache
def _choose_slots(arch: int, page_size: int, *dtypes: torch.dtype) -> Spec:
    arguments = _index_views("batch_indices positions kv_indices kv_indptr slots", dtypes)
    constants = dict(PAGE_SIZE=page_size, TOKENS=_TOKENS_TO_LOCATE)
    return Spec(f"{_KERNELS}.slots:number_slots", arch, {**arguments, "errors": "int64"}, constants)


def number_slots(
    gpu: Gpu,
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    page_size: int,
    slots: Tensor,
) -> None:
    tensors = batch_indices, positions, kv_indices, kv_indptr, slots
    spec = _choose_slots(gpu.card.arch, page_size, *(x.dtype for x in tensors))
    grid = (ceil_div(slots.numel(), _TOKENS_TO_LOCATE), 1, 1)
    gpu.launch(spec, grid, *tensors, gpu.error_record("get_cache_slots"))
