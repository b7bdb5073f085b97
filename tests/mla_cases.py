"""Awkward inputs for latent attention. The tables and the oracle are those of `attention_cases`, with one KV head."""

import copy

import torch
from torch import bfloat16, float16, int64

from attention_cases import E4M3, E5M2, POISON, Case, Config, _dirty_scratch, _surrounded, offsets
from fi_attention import Batch, latent_attention

LATENT_SIZES = {576: 512, 320: 256, 512: 512}
# How q and the cache are passed: as one tensor, as two views of it, or as two tensors with their own strides.
PARTS = ("whole", "views", "separate")


def latent_config(form, heads, page_size, size, dtype=bfloat16, queries=None, **fields):
    """`form` is "csr", "lens" (the same with kv_lens), "table" or "slots". `queries` takes the place of q_indptr."""
    fields |= {"v_size": LATENT_SIZES[size], "q_indptr": queries is None and form != "slots", "queries": queries or 1}
    return Config(form, heads, page_size, size, dtype, **fields)


DECODE = latent_config("csr", 16, 64, 576, queries=1)
WIDE_DECODE = latent_config("table", 128, 64, 576, queries=1)
SMALL_DECODE = latent_config("table", 32, 16, 320, queries=1, index=int64)
PREFILL = latent_config("lens", 16, 16, 576, float16)
ONE_HEAD = latent_config("csr", 1, 1, 576, float16, sinks=True)
SMALL_PAGES = latent_config("lens", 7, 4, 576, index=int64, lse=False)
FP8_DRAFTS = latent_config("table", 16, 64, 576, queries=2, kv_dtype=E4M3)
DENSE_CONFIGS = [
    PREFILL,
    DECODE,
    SMALL_DECODE,
    ONE_HEAD,
    FP8_DRAFTS,
    WIDE_DECODE,
    latent_config("lens", 20, 1, 320, float16, kv_dtype=E5M2, sinks=True),
    SMALL_PAGES,
    latent_config("csr", 40, 48, 512, float16, queries=3, out_dtype=E4M3, sinks=True),
    latent_config("table", 99, 48, 320, float16, device_scales=True, sinks=True),
    latent_config("table", 5, 16, 512, E4M3, out_dtype=float16),
    latent_config("csr", 64, 4, 576, E4M3, out_dtype=bfloat16, device_scales=True),
]
SPARSE = latent_config("slots", 128, 64, 576)
SMALL_SPARSE = latent_config("slots", 16, 1, 320, float16, index=int64, sinks=True)
SPARSE_CONFIGS = [
    SMALL_SPARSE,
    SPARSE,
    latent_config("slots", 11, 48, 576, kv_dtype=E4M3),
    latent_config("slots", 8, 16, 512, float16, lse=False),
]
CONFIGS = DENSE_CONFIGS + SPARSE_CONFIGS


def with_spare_pages(case):
    """The batch of a case with a page table, by `kv_indptr` and `kv_lens`. Odd requests own a junk page too."""
    table, page_size = case.batch.page_ids, case.config.page_size
    counts = [min(-(-length // page_size) + turn % 2, table.shape[1]) for turn, length in enumerate(case.kv_lens)]
    owned = torch.arange(table.shape[1]) < torch.tensor(counts, dtype=int64)[:, None]
    page_ids = case._table(torch.cat([table.cpu()[owned], table.cpu()[~owned]]))
    return Batch.paged(case._table(offsets(counts)), page_ids, q_indptr=case.batch.q_indptr, kv_lens=case.batch.kv_lens)


class LatentCase(Case):
    """`q` and `cache` are whole tensors, and `inputs()` gives them in the form that `parts` names.

    With slots, each query is a request, whose keys lie among padding in a row of `width` entries. An FP8 cache has a
    `rope_scale`. A negative `scale` makes Hopper use the general kernel.
    """

    def __init__(self, config, q_lens, kv_lens, device, *, parts="whole", width=None, **options):
        super().__init__(config, q_lens, kv_lens, device, kv_heads=1, **options)
        self.parts, self.cache, self.slots, self.v = parts, self.k[:, :, 0], None, None
        self.rope_scale = 1.5 if self.kv_dtype.itemsize == 1 else 1.0
        if config.form == "lens":
            self.batch = with_spare_pages(self)
        elif config.form == "slots":
            self.batch, self.slots = None, self._slots(max(kv_lens, default=0) + 5 if width is None else width)

    def store(self, keys, values=None):
        """Give the requests these `[keys, 1, size]`, which follow each other with no gaps."""
        self.keys = keys.to(self.kv_dtype)
        self.k[self._places], self.values = self.keys, self.keys[..., : self.v_size]

    def _slots(self, width):
        """The padding of a row is anywhere, at its start or at its end, in turn."""
        page, offset = self._places
        slots = torch.full((len(self.kv_lens), width), -1)
        for turn, own in enumerate((page * self.config.page_size + offset).cpu().split(self.kv_lens)):
            order = (torch.randperm(width), torch.arange(width).flip(0), torch.arange(width))[turn % 3]
            slots[turn, order[: len(own)]] = own
        return self._table(slots)

    def copy_tables_from(self, other):
        if self.slots is None:
            super().copy_tables_from(other)
        else:
            self.slots.copy_(other.slots)

    def inputs(self):
        def pair(whole):
            views = whole[..., : self.v_size], whole[..., self.v_size :]
            return views if self.parts == "views" else tuple(self._nans(x.dtype, *x.shape).copy_(x) for x in views)

        return (self.q, self.cache) if self.parts == "whole" else (pair(self.q), pair(self.cache))

    def expected(self, **options):
        scaled = copy.copy(self)
        scaled.keys = self.keys.float()
        scaled.keys[..., self.v_size :] *= self.rope_scale
        return Case.expected(scaled, **options)

    def options(self, causal=False, scale=None, out_scale=1.0):
        """The keywords of `latent_attention`, but for its outputs."""
        given = super().options(causal, self.config.size**-0.5 if scale is None else scale, out_scale)
        shared = {name: given[name] for name in ("sinks", "scale", "out_scale", "out_dtype")}
        # Each query of a sparse case is its request's last.
        return shared | {"causal": causal and self.slots is None, "slots": self.slots, "rope_scale": self.rope_scale}

    def call(self, **options):
        return latent_attention(*self.inputs(), self.batch, **options)

    def run(self, **options):
        """Make the call with poisoned outputs, and make sure that it writes nothing around them."""
        shape, poison = (len(self.q), self.heads, self.v_size), max(POISON, torch.finfo(self.out_dtype).min)
        out, around_out = _surrounded(shape, poison, self.out_dtype, self.device, self.layout)
        lse, around_lse = _surrounded(shape[:2], poison, torch.float32, self.device, self.layout)
        options = self.options(**options) | {"out": out, "lse": lse if self.config.lse else None}
        with _dirty_scratch():
            returned = self.call(**options)
        assert returned is out
        results = out.clone(), lse.clone() if self.config.lse else None
        for inside, whole in (out, around_out), (lse, around_lse):
            inside.fill_(poison)
            assert (whole.float() == poison).all(), "memory around an output was written"
        return results


def small_case(config, device, **options):
    """Requests with no queries, with no keys, with more queries than keys, and with several tiles of keys."""
    queries = max(70 // config.group, 2)
    if not config.q_indptr:
        return LatentCase(config, config.queries, [150, 0, 1, 48], device, **options)
    return LatentCase(config, [queries, 0, 1, 3], [queries + 75, 7, 0, 2], device, padding=1, **options)
