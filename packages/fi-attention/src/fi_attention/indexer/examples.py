"""Example calls of the indexer."""

from functools import partial
from itertools import accumulate

import torch

from fi_attention.gqa.batch import Batch
from fi_attention.indexer import append_index_keys, select_slots
from fi_core.examples import Bound, Example, Inputs

_HEADS, _SIZE, _PAGE_SIZE, _PAGES_EACH = 64, 128, 64, 40
_KV_LENS = (2500, 17, 0, 2049)


def _whole_numbers(make: Inputs, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    """Their sums are exact in any order, so every backend ranks the keys alike."""
    return make.normal(*shape, dtype=torch.float32).round().to(dtype)


def _cache(make: Inputs, pages: int) -> torch.Tensor:
    keys = _whole_numbers(make, pages, _PAGE_SIZE * _SIZE, dtype=torch.float8_e4m3fn)
    scales = _whole_numbers(make, pages, _PAGE_SIZE, dtype=torch.float32).abs() + 1
    return torch.cat([keys.view(torch.int8), scales.view(torch.int8)], 1).view(pages, _PAGE_SIZE, 1, -1)


def _select(make: Inputs, q_lens: tuple[int, ...] | None = None) -> Bound:
    tokens, pages = sum(q_lens) if q_lens else len(_KV_LENS), len(_KV_LENS) * _PAGES_EACH
    q = _whole_numbers(make, tokens, _HEADS, _SIZE, dtype=torch.float8_e4m3fn)
    weights = _whole_numbers(make, tokens, _HEADS, dtype=torch.float32)
    q_indptr = make.indices(accumulate(q_lens, initial=0)) if q_lens else None
    batch = Batch.from_table(make.permutation(pages).view(-1, _PAGES_EACH), make.indices(_KV_LENS), q_indptr)
    return partial(select_slots, q, _cache(make, pages), weights, batch, 2048)


def _append(make: Inputs) -> Bound:
    return partial(append_index_keys, make.normal(70, _SIZE), make.permutation(3 * _PAGE_SIZE)[:70], _cache(make, 3))


EXAMPLES: dict[str, Example] = {
    "indexer, decode": _select,
    "indexer, prefill": partial(_select, q_lens=(5, 17, 0, 3)),
    "index cache write": _append,
}
