"""Awkward inputs for attention, and an oracle that shares no code with the library."""

import contextlib
import itertools
import math
from typing import NamedTuple

import torch
from torch import bfloat16, int64
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fi_attention import Batch, attention
from fi_core.testing import assert_matches

# Not NaN, which is the right result for some rows.
POISON = -4096.0
# "dense" is contiguous. The others are views with NaN around every row; in "head_major" the cache is HND.
LAYOUTS = ("gaps", "head_major", "dense")


class Config(NamedTuple):
    """All that decides which kernels are compiled. Tests share few of these, and vary the rest freely."""

    form: str  # "ragged", "csr", "table", or "single" for no batch
    group: int
    page_size: int | None
    size: int
    dtype: torch.dtype = torch.float16
    index: torch.dtype = torch.int32
    lse: bool = True
    v_size: int | None = None
    q_indptr: bool = True

    def __str__(self):
        parts = (
            self.form,
            "varied" if self.q_indptr else "equal",
            f"g{self.group}",
            self.page_size and f"p{self.page_size}",
            f"d{self.size}" + (f"v{self.v_size}" if self.v_size else ""),
            str(self.dtype).removeprefix("torch."),
            self.index is int64 and "int64",
            self.lse and "lse",
        )
        return "-".join(filter(None, parts))


DECODE = Config("csr", 4, 16, 128, q_indptr=False)
TABLE_DECODE = Config("table", 5, 16, 128, index=int64, q_indptr=False)
PREFILL = Config("csr", 4, 16, 128)
TABLE_PREFILL = Config("table", 5, 48, 64, index=int64)
RAGGED = Config("ragged", 4, None, 128)
SMALL_PAGES = Config("csr", 3, 3, 64, index=int64)
SINGLE = Config("single", 4, None, 128, q_indptr=False)

DECODE_CONFIGS = [
    DECODE,
    TABLE_DECODE,
    *(
        config._replace(q_indptr=False)
        for config in [
            Config("csr", 1, 1, 64, bfloat16, lse=False),
            Config("csr", 3, 3, 64, index=int64),
            Config("csr", 8, 48, 128, bfloat16),
            Config("csr", 7, 256, 256, bfloat16, int64, lse=False),
            Config("table", 16, 8, 64, bfloat16, lse=False),
            Config("table", 130, 3, 72),
            Config("table", 6, 1, 512, bfloat16),
            Config("ragged", 7, None, 128, bfloat16),
            Config("ragged", 256, None, 64, index=int64, lse=False),
            Config("ragged", 1, None, 192, v_size=128),
        ]
    ),
]
# Those that the Hopper prefill kernel serves.
HOPPER_CONFIGS = [
    PREFILL,
    TABLE_PREFILL,
    RAGGED,
    Config("csr", 3, 8, 64, bfloat16, int64, lse=False),
    Config("csr", 7, 48, 128, bfloat16),
    Config("csr", 1, 256, 64),
    Config("csr", 130, 16, 64, bfloat16),
    Config("table", 8, 256, 128, bfloat16, lse=False),
    Config("table", 16, 8, 128),
    Config("ragged", 1, None, 128, bfloat16, int64, lse=False),
    Config("ragged", 7, None, 64, bfloat16),
    SMALL_PAGES,
    Config("table", 8, 1, 128, bfloat16, lse=False),
    Config("ragged", 1, None, 192, bfloat16, v_size=128),
    Config("table", 2, 12, 192, v_size=128),
    Config("csr", 4, 16, 256, bfloat16, lse=False),
    Config("csr", 2, 1, 256),
]
PREFILL_CONFIGS = [
    *HOPPER_CONFIGS,
    Config("ragged", 5, None, 72),
    Config("csr", 4, 16, 224, bfloat16, lse=False),
    Config("table", 24, 16, 512),
]


def offsets(lengths, start=0):
    return list(itertools.accumulate(lengths, initial=start))


def _surrounded(shape, fill, dtype, device, layout):
    """A view of `shape`, and the larger tensor of `fill` that it lies in."""
    rows, *middle, width = shape
    gap, margin = {"dense": (0, 0), "misaligned": (1, 1)}.get(layout, (1, 8))
    whole_shape = (rows + 2, *(size + gap for size in middle), width + 2 * margin)
    whole = torch.full(whole_shape, fill, dtype=dtype, device=device)
    return whole[(slice(1, rows + 1), *map(slice, middle), slice(margin, margin + width))], whole


@contextlib.contextmanager
def _dirty_scratch():
    """In this mode `torch.empty` fills its result with NaN, or with the largest integer."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


def _eager(q, k, v, visible, scale):
    scores = (q @ k.mT * scale).masked_fill(~visible, -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True) / math.log(2)


class Expected(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    usual_out: torch.Tensor
    usual_lse: torch.Tensor

    def check(self, out, lse=None):
        assert_matches(out, self.out, self.usual_out)
        if lse is not None:
            assert lse.shape == self.lse.shape
            assert_matches(lse.flatten(), self.lse.flatten(), self.usual_lse.flatten())


class Case:
    """A random batch in which all memory that is not input holds NaN, and all unused table entries are out of range.

    `q_lens` may be one number for all requests. `padding` adds query rows that no request owns. `room` fixes the number
    of pages (or ragged keys) and the size of the page tables, so that one case can be copied over another.
    """

    def __init__(self, config, q_lens, kv_lens, device, *, kv_heads=2, padding=0, layout="gaps", room=None):
        self.config, self.device, self.layout = config, device, layout
        self.q_lens = [q_lens] * len(kv_lens) if isinstance(q_lens, int) else list(q_lens)
        self.kv_lens = list(kv_lens)
        self.kv_heads = kv_heads if config.group < 100 else 1
        self.heads, self.v_size = self.kv_heads * config.group, config.v_size or config.size

        tokens = sum(self.q_lens)
        self.q = self._nans(tokens + padding, self.heads, config.size)
        self.q[:tokens] = 2 * self._random(tokens, self.heads, config.size)
        self.keys = self._random(sum(kv_lens), self.kv_heads, config.size)
        self.values = self._random(sum(kv_lens), self.kv_heads, self.v_size)
        q_indptr = self._table(offsets(self.q_lens)) if config.q_indptr else None
        slots, places, self.batch = (self._paged if config.page_size else self._unpaged)(q_indptr, room)
        self.k, self.v = (self._cache(slots, size) for size in (config.size, self.v_size))
        self.k[places], self.v[places] = self.keys, self.values

    def _random(self, *shape):
        return torch.randn(shape, device=self.device).to(self.config.dtype)

    def _nans(self, *shape):
        return _surrounded(shape, math.nan, self.config.dtype, self.device, self.layout)[0]

    def _cache(self, slots, size):
        if self.layout == "head_major":
            return self._nans(*slots[:-1], self.kv_heads, slots[-1], size).transpose(-2, -3)
        return self._nans(*slots, self.kv_heads, size)

    def _table(self, values):
        table = torch.as_tensor(values).to(self.device, self.config.index)
        return table if self.layout == "dense" else torch.stack([table, torch.full_like(table, 2**30)], -1)[..., 0]

    def _unpaged(self, q_indptr, room):
        total = sum(self.kv_lens)
        if self.config.form == "single":
            return (total,), slice(None), None
        batch = Batch.ragged(self._table(offsets(self.kv_lens, start=3)), q_indptr)
        return (room or total + 8,), slice(3, 3 + total), batch

    def _paged(self, q_indptr, room):
        page_size, lengths = self.config.page_size, torch.tensor(self.kv_lens, dtype=int64)
        counts = -(-lengths // page_size)
        pages = room or int(counts.sum()) + 3
        # Page 0 stays unused: it is what a masked load of a page id gives.
        owned = (1 + torch.randperm(pages - 1))[: int(counts.sum())]
        filled = torch.full((len(owned),), page_size)
        last_page_len = torch.where(counts > 0, lengths - (counts - 1) * page_size, 1)
        filled[counts.cumsum(0)[counts > 0] - 1] = last_page_len[counts > 0]
        page, slot = (torch.arange(page_size) < filled[:, None]).nonzero(as_tuple=True)

        def junk(*shape):
            return torch.tensor([-1, pages, 2**31 - 1, -(2**31)])[torch.randint(4, shape)]

        if self.config.form == "csr":
            page_ids = torch.cat([junk(1), owned, junk(pages - len(owned))])
            tables = (offsets(counts.tolist(), start=1), page_ids, last_page_len)
            batch = Batch.paged(*map(self._table, tables), q_indptr)
        else:
            page_table = junk(len(counts), room or max(counts.tolist(), default=0) + 1)
            page_table[torch.arange(page_table.shape[1]) < counts[:, None]] = owned
            batch = Batch.from_table(self._table(page_table), self._table(lengths), q_indptr)
        return (pages, page_size), (owned[page].to(self.device), slot.to(self.device)), batch

    def rows_of(self, request):
        return slice(*offsets(self.q_lens)[request : request + 2])

    def copy_data_from(self, other):
        for name in "qkv":
            getattr(self, name).copy_(getattr(other, name))

    def copy_tables_from(self, other):
        for mine, theirs in zip(self.batch[1:], other.batch[1:], strict=True):
            if mine is not None:
                mine.copy_(theirs)

    def expected(self, causal=False, scale=None, out_scale=1.0):
        """PyTorch's attention in fp64, one request at a time, and plain eager runs in the precision under test."""
        group, size = self.config.group, self.config.size
        scale = size**-0.5 if scale is None else scale
        results = [
            torch.full((len(self.q), self.heads, width), fill, dtype=torch.float64, device=self.device)
            for width, fill in [(self.v_size, 0.0), (1, -math.inf)] * 2
        ]
        ends = zip(offsets(self.q_lens)[1:], offsets(self.kv_lens)[1:], strict=True)
        for q_len, kv_len, (q_end, kv_end) in zip(self.q_lens, self.kv_lens, ends, strict=True):
            k, v = (x[kv_end - kv_len : kv_end].transpose(0, 1) for x in (self.keys, self.values))
            seeing = min(q_len, kv_len) if causal or kv_len == 0 else q_len
            step = max(2**26 // (self.heads * max(kv_len, 1)), 1)
            for first in range(q_end - seeing, q_end, step):
                end = min(first + step, q_end)
                # A KV head's queries are (token, head in the group) pairs.
                q = self.q[first:end].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
                position = torch.arange(first * group, end * group, device=self.device) // group - q_end + kv_len
                visible = (torch.arange(kv_len, device=self.device) <= position[:, None]) | (not causal)
                wide = q.double(), k.double(), v.double()
                with sdpa_kernel(SDPBackend.MATH):
                    out = scaled_dot_product_attention(*wide, attn_mask=visible, scale=scale)
                parts = (
                    out * out_scale,
                    _eager(*wide, visible, scale)[1],
                    _eager(q, k, v, visible, scale)[0] * out_scale,
                    _eager(q.float(), k.float(), v.float(), visible, scale)[1],
                )
                for result, part in zip(results, parts, strict=True):
                    result[first:end] = part.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
        out, lse, usual_out, usual_lse = results
        return Expected(out, lse[..., 0], usual_out, usual_lse[..., 0])

    def run(self, **options):
        """Call `attention` with poisoned outputs, and make sure that it writes nothing around them."""
        shape = (len(self.q), self.heads, self.v_size)
        out, around_out = _surrounded(shape, POISON, self.config.dtype, self.device, self.layout)
        lse, around_lse = _surrounded(shape[:2], POISON, torch.float32, self.device, self.layout)
        with _dirty_scratch():
            returned = attention(
                self.q, self.k, self.v, self.batch, out=out, lse=lse if self.config.lse else None, **options
            )
        assert returned is out
        results = out.clone(), lse.clone() if self.config.lse else None
        for inside, whole in (out, around_out), (lse, around_lse):
            inside.fill_(POISON)
            assert (whole == POISON).all(), "memory around an output was written"
        return results

    def check(self, **options):
        try:
            self.expected(**options).check(*self.run(**options))
        except AssertionError as error:
            error.add_note(f"{self.config}, {self.layout}, {self.kv_heads} KV heads, {len(self.q)} rows, {options}")
            error.add_note(f"q_lens {self.q_lens[:40]}, kv_lens {self.kv_lens[:40]}")
            raise
