"""Awkward inputs for attention, and an oracle that shares no code with the library."""

import contextlib
import copy
import itertools
import math
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import bfloat16, float16, int64
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import fi_core
from fi_attention import Batch, Mask, attention
from fi_core.testing import assert_matches
from stress_support import plain_scratch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Not NaN, which is the right result for some rows.
POISON = -4096.0
# "dense" is contiguous. The others are views with NaN around every row; in "head_major" the cache is HND.
LAYOUTS = ("gaps", "head_major", "dense")
# The share of set bits in each row of a mask, in turn. Some rows see no key, and some none in a whole tile.
_DENSITIES = (0.5, 0.9, 0.0, 0.01, 0.5, 1.0, 0.2)


class Config(NamedTuple):
    """All that decides which kernels are compiled. Tests share few of these, and vary the rest freely."""

    form: str  # "ragged", "csr", "table", or "single" for no batch
    group: int
    page_size: int | None
    size: int
    dtype: torch.dtype = float16  # of q, and of k, v and out unless they have their own
    index: torch.dtype = torch.int32
    lse: bool = True
    v_size: int | None = None
    q_indptr: bool = True
    queries: int = 1  # of each request without q_indptr; with the group, it decides the height of a tile
    kv_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    mask: str | None = None  # "packed", "tree", "blocks", or blocks with "q_offsets", "kv_offsets" or both "offsets"
    soft_cap: bool = False
    sinks: bool = False
    device_scales: bool = False
    batch_invariant: bool = False
    idle: int = 0  # empty requests after the given ones

    @property
    def has_blocks(self):
        return self.mask not in (None, "packed", "tree")

    def planned(self):
        """With this many requests, the Hopper kernel takes even a small batch from the planner."""
        return self._replace(idle=32)

    def for_kernels(self):
        """With no GPU they run in Triton's interpreter, which has no bf16."""
        if torch.cuda.is_available():
            return self
        return self._replace(**{name: float16 for name, value in self._asdict().items() if value is bfloat16})

    def __str__(self):
        dtypes = {"": self.dtype, "kv_": self.kv_dtype, "out_": self.out_dtype}
        parts = (
            self.form,
            "varied" if self.q_indptr else "equal",
            self.queries > 1 and f"q{self.queries}",
            f"g{self.group}",
            self.page_size and f"p{self.page_size}",
            f"d{self.size}" + (f"v{self.v_size}" if self.v_size else ""),
            *(dtype and role + re.sub("torch.(float8_)?", "", str(dtype)) for role, dtype in dtypes.items()),
            self.index is int64 and "int64",
            self.mask,
            *(flag for flag in ("lse", "soft_cap", "sinks", "device_scales", "batch_invariant") if getattr(self, flag)),
            self.idle and "planned",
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
            Config("csr", 3, 3, 64, index=int64),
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
    Config("csr", 130, 16, 64, bfloat16),
    Config("table", 8, 256, 128, bfloat16, lse=False),
    Config("table", 16, 8, 128),
    SMALL_PAGES,
    Config("table", 8, 1, 128, bfloat16, lse=False),
    Config("ragged", 1, None, 192, bfloat16, v_size=128),
    Config("table", 2, 12, 192, v_size=128),
    Config("csr", 2, 1, 256),
]
PREFILL_CONFIGS = [*HOPPER_CONFIGS, Config("table", 24, 16, 512)]


def _config(form, group, page_size, size, dtypes, flags="", queries=None, **fields):
    """`dtypes` names those of q, of k and v, and of out. `flags` names the mask, and the fields that are true."""
    names = {"fp16": float16, "bf16": bfloat16, "e4m3": E4M3, "e5m2": E5M2}
    q, kv, out = (names[name] for name in dtypes.split())
    fields |= {"kv_dtype": None if kv is q else kv, "out_dtype": None if out is q else out}
    fields |= dict((flag, True) if flag in Config._fields else ("mask", flag) for flag in flags.split())
    return Config(form, group, page_size, size, q, q_indptr=queries is None, queries=queries or 1, **fields)


# Every kernel meets every option, and each of its head sizes and page forms meets FP8, bits, blocks, caps and sinks.
DECODE_VARIANTS = [
    _config("csr", 4, 16, 64, "fp16 e4m3 fp16", "sinks device_scales", queries=1),
    _config("csr", 1, 1, 64, "bf16 e5m2 e4m3", "packed", queries=5),
    _config("table", 2, 3, 64, "bf16 bf16 fp16", "tree soft_cap", queries=8, lse=False),
    _config("ragged", 5, None, 64, "e4m3 e4m3 bf16", "blocks", queries=3, index=int64),
    _config("csr", 4, 16, 128, "bf16 e4m3 bf16", queries=1),
    _config("csr", 2, 1, 128, "fp16 e5m2 fp16", "tree sinks", queries=4),
    _config("table", 4, 16, 128, "fp16 fp16 fp16", "packed soft_cap sinks device_scales", queries=4, index=int64),
    _config("csr", 3, 48, 128, "e4m3 e5m2 e4m3", "blocks soft_cap", queries=4),
    _config("table", 2, 16, 256, "e4m3 e4m3 fp16", "tree soft_cap device_scales", queries=3),
    _config("ragged", 1, None, 256, "fp16 fp16 e4m3", "blocks sinks", queries=8),
    _config("csr", 4, 3, 256, "bf16 e4m3 bf16", "packed sinks", queries=2),
    _config("csr", 2, 16, 128, "fp16 fp16 fp16", "offsets", queries=4),
]
HOPPER_VARIANTS = [
    _config("ragged", 7, None, 64, "bf16 e4m3 bf16", "packed soft_cap"),
    _config("csr", 8, 16, 64, "bf16 bf16 e4m3", "offsets sinks", index=int64),
    _config("table", 3, 1, 64, "e4m3 e5m2 fp16", "tree device_scales"),
    _config("ragged", 4, None, 128, "fp16 fp16 fp16", "blocks batch_invariant"),
    _config("ragged", 1, None, 128, "e4m3 e4m3 e4m3", "tree sinks"),
    _config("csr", 4, 16, 128, "bf16 e4m3 bf16"),
    _config("csr", 4, 16, 128, "fp16 fp16 fp16", "packed soft_cap sinks device_scales"),
    _config("csr", 4, 16, 128, "fp16 e4m3 fp16", "sinks batch_invariant", queries=1),
    _config("table", 8, 3, 128, "bf16 e5m2 fp16", "kv_offsets soft_cap", lse=False),
    _config("ragged", 1, None, 192, "e4m3 e4m3 bf16", "q_offsets device_scales", v_size=128),
    _config("table", 2, 16, 192, "fp16 e5m2 e4m3", "packed sinks", v_size=128),
    _config("csr", 4, 3, 192, "bf16 bf16 bf16", "tree soft_cap batch_invariant", v_size=128),
    _config("ragged", 2, None, 256, "fp16 e5m2 bf16", "sinks soft_cap"),
    _config("csr", 4, 16, 256, "bf16 bf16 bf16", "offsets device_scales", lse=False),
    _config("csr", 2, 1, 256, "bf16 e4m3 e4m3", "packed batch_invariant"),
]
GENERAL_VARIANTS = [
    _config("ragged", 5, None, 72, "fp16 e4m3 e4m3", "offsets soft_cap device_scales"),
    _config("csr", 4, 16, 224, "bf16 e5m2 fp16", "packed sinks batch_invariant", index=int64),
    _config("table", 3, 3, 96, "e4m3 e4m3 bf16", "tree soft_cap sinks", queries=5),
    _config("table", 24, 16, 512, "bf16 e4m3 bf16", "blocks"),
]
VARIANTS = DECODE_VARIANTS + HOPPER_VARIANTS + GENERAL_VARIANTS
# Lengths on each side of the sizes of pages and tiles.
EDGES = [0, 1, 2, 15, 16, 17, 47, 48, 49, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 383, 385, 513]


def variants(condition):
    return [config for config in VARIANTS if condition(config)]


def planned(configs):
    """A twin for each config whose small batches would never meet the planner on Hopper."""
    return [config.planned() for config in configs if config.q_indptr and config in HOPPER_CONFIGS + HOPPER_VARIANTS]


def _kernel_runs(configs, interpret_every, *others):
    """Every config runs on a GPU, with and without the planner. The interpreter is slow, so it gets only some."""
    for turn, config in enumerate([*configs, *planned(configs)]):
        marks = [pytest.mark.gpu] if turn % interpret_every or config.idle else []
        yield pytest.param(config.for_kernels(), *others, id=f"kernels-{config}", marks=marks)


def on_kernels(configs, interpret_every):
    """Gives a test with the fixture `kernel_device` each `config`."""
    return pytest.mark.parametrize("config", list(_kernel_runs(configs, interpret_every)))


def on_any_device(configs, interpret_every=8):
    """Gives a test with the fixture `any_device` each `config`."""
    runs = [pytest.param(config, "reference", id=f"reference-{config}") for config in configs]
    runs += _kernel_runs(configs, interpret_every, "kernels")
    return pytest.mark.parametrize(("config", "any_device"), runs, indirect=["any_device"])


def random_lengths(draw, count, longest):
    return [draw.choice(EDGES) if draw.random() < 0.3 else int(longest ** draw.random()) for _ in range(count)]


def offsets(lengths, start=0):
    return list(itertools.accumulate(lengths, initial=start))


def _surrounded(shape, fill, dtype, device, layout):
    """A view of `shape`, and the larger tensor of `fill` that it lies in."""
    rows, *middle, width = shape
    gap, margin = {"dense": (0, 0), "misaligned": (1, 1)}.get(layout, (1, max(8, 16 // dtype.itemsize)))
    whole_shape = (rows + 2, *(size + gap for size in middle), width + 2 * margin)
    whole = torch.full(whole_shape, fill, dtype=dtype, device=device)
    return whole[(slice(1, rows + 1), *map(slice, middle), slice(margin, margin + width))], whole


@contextlib.contextmanager
def _dirty_scratch():
    """In this mode `torch.empty` fills its result with NaN, or with the largest integer."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        with plain_scratch():
            yield
    finally:
        torch.set_deterministic_debug_mode(previous)


def _capped(scores, soft_cap):
    return scores if soft_cap is None else soft_cap * (scores / soft_cap).tanh()


def _eager(q, k, v, bias, scale, soft_cap):
    scores = _capped(q @ k.mT * scale, soft_cap) + bias.to(q.dtype)
    weights = scores.softmax(-1).masked_fill(bias == -math.inf, 0)
    return weights @ v, scores.logsumexp(-1, keepdim=True) / math.log(2)


def _pytorch(q, k, v, bias, scale, soft_cap):
    if soft_cap is not None:
        scores = q @ k.mT * scale
        bias = bias + (_capped(scores, soft_cap) - scores)
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)


def _at_odd_address(flags, device):
    """Rows of bools as bytes, with random bytes on each side."""
    packed = torch.from_numpy(np.packbits(flags.numpy(), -1, bitorder="little"))
    whole = torch.randint(256, (*packed.shape[:-1], packed.shape[-1] + 4), dtype=torch.uint8, device=device)
    return whole[..., 1:-3].copy_(packed)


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
    of pages (or ragged keys) and the size of the tables and masks, so that one case can be copied over another. `block`
    and `soft_cap` apply where the config has them. A mask of blocks takes the place of `causal`.
    """

    @classmethod
    def fitted(cls, config, q_lens, kv_lens, device, padding=0, **options):
        """For a config of any form. One without q_indptr keeps its own number of queries, and so its kernels."""
        if config.q_indptr:
            return cls(config, q_lens, kv_lens, device, padding=padding, **options)
        return cls(config, config.queries, kv_lens, device, **options)

    def __init__(
        self, config, q_lens, kv_lens, device, *,
        kv_heads=2, padding=0, layout="gaps", room=None, window=None, block=4, soft_cap=3.0,
    ):  # fmt: skip
        self.config, self.device, self.layout = config, device, layout
        self.q_lens = [q_lens] * len(kv_lens) if isinstance(q_lens, int) else list(q_lens)
        self.q_lens += [0] * config.idle
        self.kv_lens = kv_lens = [*kv_lens, *[0] * config.idle]
        self.kv_heads = kv_heads if config.group < 100 else 1
        self.heads, self.v_size = self.kv_heads * config.group, config.v_size or config.size
        self.kv_dtype, self.out_dtype = config.kv_dtype or config.dtype, config.out_dtype or config.dtype
        self.window, self.block = window, block if config.has_blocks else None
        self.soft_cap = soft_cap if config.soft_cap else None

        tokens = sum(self.q_lens)
        self.q = self._nans(config.dtype, tokens + padding, self.heads, config.size)
        self.q[:tokens] = self._random(config.dtype, tokens, self.heads, config.size, deviation=2)
        self.keys = self._random(self.kv_dtype, sum(kv_lens), self.kv_heads, config.size)
        self.values = self._random(self.kv_dtype, sum(kv_lens), self.kv_heads, self.v_size)
        self.sinks = self._floats(self.heads).normal_(4, 3) if config.sinks else None
        self.scales = self._floats(2) if config.device_scales else None

        # Each request's first positions, and its dense mask if it has bits.
        self.kv_offsets, self.q_offsets = self._positions()
        self.allowed = [None] * len(kv_lens)
        masks = {None: lambda _: None, "packed": self._packed_mask, "tree": self._tree_mask}
        self.mask = masks.get(config.mask, self._block_mask)(room)

        q_indptr = self._table(offsets(self.q_lens)) if config.q_indptr else None
        self._stored = slice(None)  # the keys that the cache still holds
        slots, self._places, self.batch = (self._paged if config.page_size else self._unpaged)(q_indptr, room)
        self.k, self.v = (self._cache(slots, size) for size in (config.size, self.v_size))
        self.store(self.keys, self.values)

    def store(self, keys, values):
        """Give the requests these keys and values, which follow each other with no gaps."""
        self.keys, self.values = keys.to(self.kv_dtype), values.to(self.kv_dtype)
        self.k[self._places], self.v[self._places] = self.keys[self._stored], self.values[self._stored]

    def _random(self, dtype, *shape, deviation=1):
        return (deviation * torch.randn(shape, device=self.device)).to(dtype)

    def _nans(self, dtype, *shape):
        return _surrounded(shape, math.nan, dtype, self.device, self.layout)[0]

    def _floats(self, count):
        return self._nans(torch.float32, count, 1)[:, 0]

    def _cache(self, slots, size):
        if self.layout == "head_major":
            return self._nans(self.kv_dtype, *slots[:-1], self.kv_heads, slots[-1], size).transpose(-2, -3)
        return self._nans(self.kv_dtype, *slots, self.kv_heads, size)

    def _table(self, values):
        table = torch.as_tensor(values).to(self.device, self.config.index)
        return table if self.layout == "dense" else torch.stack([table, torch.full_like(table, 2**30)], -1)[..., 0]

    def _positions(self):
        """Offsets that are given reach their limit, and move the queries off the end of the keys."""
        q_lens, kv_lens = torch.tensor([self.q_lens, self.kv_lens], dtype=int64)
        turn = torch.arange(len(kv_lens)) + torch.randint(20, ())
        kv_offsets = torch.tensor([7, 0, 2**29, 1001])[turn % 4] * (self.config.mask in ("kv_offsets", "offsets"))
        q_offsets = kv_offsets + kv_lens - q_lens
        if self.config.mask in ("q_offsets", "offsets"):
            kv_offsets = torch.minimum(kv_offsets, 2**29 - kv_lens)
            q_offsets = (kv_offsets + kv_lens - q_lens + torch.tensor([0, -5, 3, -70, 40])[turn % 5]).clamp(0, 2**29)
        return kv_offsets.tolist(), q_offsets.tolist()

    def _block_mask(self, room):
        given = (name for name in ("q_offsets", "kv_offsets") if self.config.mask in (name, "offsets"))
        return Mask.blocks(self.block, **{name: self._table(getattr(self, name)) for name in given})

    def _random_flags(self, first_row, rows, columns):
        densities = torch.tensor(_DENSITIES)[torch.arange(first_row, first_row + rows) % len(_DENSITIES)]
        return torch.rand(rows, columns) < densities[:, None]

    def _packed_mask(self, room):
        """Some requests have a byte of junk before them. The last ends with the tensor, unless there is `room`."""
        is_single, parts, starts, end = self.config.form == "single", [], [], 0
        for request, shape in enumerate(zip(self.q_lens, self.kv_lens, strict=True)):
            is_idle = request >= len(self.q_lens) - self.config.idle
            flags, gap = self._random_flags(request, *shape), int(request % 2 == 0 and not (is_single or is_idle))
            self.allowed[request] = flags.to(self.device)
            parts += [torch.rand(8 * gap) < 0.5, flags.flatten(), torch.rand(-flags.numel() % 8) < 0.5]
            starts.append(end + gap)
            end += gap + math.ceil(flags.numel() / 8)
        spare = len(self.q) * room * (self.config.page_size or 1) // 8 + 2 * len(starts) - end if room else 0
        bits = _at_odd_address(torch.cat([*parts, torch.rand(8 * spare) < 0.5]), self.device)
        return Mask.packed(bits, None if is_single else self._table([*starts, end]))

    def _tree_mask(self, room):
        width = len(self.q) if room else max(self.q_lens, default=0)
        flags = self._random_flags(0, len(self.q), 8 * math.ceil(width / 8))
        for request, (q_len, kv_len) in enumerate(zip(self.q_lens, self.kv_lens, strict=True)):
            drafts = flags[self.rows_of(request), :q_len]
            prefix = torch.ones(q_len, kv_len, dtype=torch.bool)
            self.allowed[request] = torch.cat([prefix, drafts], 1)[:, q_len:].to(self.device)
        return Mask.tree(_at_odd_address(flags, self.device))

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

        places = owned[page].to(self.device), slot.to(self.device)
        if self.window is not None:
            # As an engine does, free the pages that lie wholly before the window of a request's first query.
            oldest = torch.tensor(self.q_offsets) - torch.tensor(self.kv_offsets) - self.window
            page_in_request = torch.arange(len(owned)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
            is_freed = (page_in_request + 1) * page_size <= oldest.repeat_interleave(counts)
            self._stored = ~is_freed[page].to(self.device)
            places = tuple(index[self._stored] for index in places)
            owned = torch.where(is_freed, junk(len(owned)), owned)

        if self.config.form == "csr":
            page_ids = torch.cat([junk(1), owned, junk(pages - len(owned))])
            tables = (offsets(counts.tolist(), start=1), page_ids, last_page_len)
            batch = Batch.paged(*map(self._table, tables), q_indptr)
        else:
            page_table = junk(len(counts), room or max(counts.tolist(), default=0) + 1)
            page_table[torch.arange(page_table.shape[1]) < counts[:, None]] = owned
            batch = Batch.from_table(self._table(page_table), self._table(lengths), q_indptr)
        return (pages, page_size), places, batch

    def rows_of(self, request):
        return slice(*offsets(self.q_lens)[request : request + 2])

    def part(self, first, end):
        """Only these requests, over the same memory. It can be run, but has no oracle."""
        part, starts = copy.copy(self), offsets(self.q_lens)
        rows, entries, bounds = slice(starts[first], starts[end]), slice(first, end), slice(first, end + 1)

        def cut(tables, **cuts):
            given = {name: getattr(tables, name) for name in cuts}
            return tables._replace(**{name: x[cuts[name]] for name, x in given.items() if x is not None})

        q_indptr = self._table(offsets(self.q_lens[entries])) if self.config.q_indptr else None
        pages = entries if self.config.form == "table" else slice(None)
        batch = cut(self.batch, kv_indptr=bounds, page_ids=pages, last_page_len=entries, kv_lens=entries)
        part.q, part.batch = self.q[rows], batch._replace(requests=end - first, q_indptr=q_indptr)
        bits = rows if self.config.mask == "tree" else slice(None)
        part.mask = self.mask and cut(self.mask, q_offsets=entries, kv_offsets=entries, bits=bits, indptr=bounds)
        return part

    def copy_data_from(self, other):
        for name in "q", "k", "v", "sinks":
            if getattr(self, name) is not None:
                getattr(self, name).copy_(getattr(other, name))

    def copy_tables_from(self, other):
        for mine, theirs in zip((*self.batch, *(self.mask or ())), (*other.batch, *(other.mask or ())), strict=True):
            if isinstance(mine, torch.Tensor):
                mine.copy_(theirs)

    def visible(self, request, causal, rows=slice(None)):
        """The request's dense `[queries, keys]` mask."""
        query = self.q_offsets[request] + torch.arange(self.q_lens[request], device=self.device)[rows, None]
        key = self.kv_offsets[request] + torch.arange(self.kv_lens[request], device=self.device)
        visible = query // self.block >= key // self.block if self.block else (query >= key) | (not causal)
        if self.window is not None:
            visible &= key >= query - self.window
        return visible if self.allowed[request] is None else visible & self.allowed[request][rows]

    def expected(self, causal=False, scale=None, out_scale=1.0):
        """PyTorch's attention in fp64, one request at a time, and plain eager runs in the precision under test."""
        group, size = self.config.group, self.config.size
        rule = size**-0.5 if scale is None else scale, self.soft_cap
        usual = bfloat16 if self.config.dtype is E4M3 else self.config.dtype
        results = [
            torch.full((len(self.q), self.heads, width), fill, dtype=torch.float64, device=self.device)
            for width, fill in [(self.v_size, 0.0), (1, -math.inf)] * 2
        ]
        sinks = torch.full((self.heads,), -math.inf, device=self.device) if self.sinks is None else self.sinks
        spans = (itertools.pairwise(offsets(lengths)) for lengths in (self.q_lens, self.kv_lens))
        for request, ((q_start, q_end), keys) in enumerate(zip(*spans, strict=True)):
            # A sink is one more key, of zeros, whose score comes from the bias alone.
            k, v = (pad(x[slice(*keys)].double().transpose(0, 1), (0, 0, 0, 1)) for x in (self.keys, self.values))
            step = max(2**24 // (self.heads * k.shape[1]), 1)
            for first in range(q_start, q_end, step):
                end = min(first + step, q_end)
                # A KV head's queries are (token, head in the group) pairs.
                q = self.q[first:end].double().unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
                visible = self.visible(request, causal, slice(first - q_start, end - q_start))
                bias = q.new_empty(self.kv_heads, end - first, group, k.shape[1])
                bias[..., :-1], bias[..., -1] = torch.where(visible, 0, -math.inf)[:, None], sinks.view(-1, 1, group)
                bias = bias.flatten(1, 2)
                parts = (
                    _pytorch(q, k, v, bias, *rule) * out_scale,
                    _eager(q, k, v, bias, *rule)[1],
                    _eager(q.to(usual), k.to(usual), v.to(usual), bias, *rule)[0] * out_scale,
                    _eager(q.float(), k.float(), v.float(), bias, *rule)[1],
                )
                for result, part in zip(results, parts, strict=True):
                    result[first:end] = part.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
        out, lse, usual_out, usual_lse = results
        if self.out_dtype is E4M3:
            out, usual_out = out.clamp(-448, 448), usual_out.clamp(-448, 448)
        return Expected(out, lse[..., 0], usual_out.to(self.out_dtype).double(), usual_lse[..., 0])

    def options(self, causal=False, scale=None, out_scale=1.0):
        """The keywords of `attention`, but for its outputs. Scales on the device are always the same two tensors."""
        if self.scales is not None:
            self.scales.copy_(torch.tensor([self.config.size**-0.5 if scale is None else scale, out_scale]))
            scale, out_scale = self.scales[:1], self.scales[1]
        return dict(
            causal=causal and not self.block, window=self.window, mask=self.mask, soft_cap=self.soft_cap,
            sinks=self.sinks, scale=scale, out_scale=out_scale, batch_invariant=self.config.batch_invariant,
            out_dtype=self.config.out_dtype,
        )  # fmt: skip

    def run(self, **options):
        """Call `attention` with poisoned outputs, and make sure that it writes nothing around them."""
        shape, poison = (len(self.q), self.heads, self.v_size), max(POISON, torch.finfo(self.out_dtype).min)
        out, around_out = _surrounded(shape, poison, self.out_dtype, self.device, self.layout)
        lse, around_lse = _surrounded(shape[:2], poison, torch.float32, self.device, self.layout)
        options = self.options(**options) | {"out": out, "lse": lse if self.config.lse else None}
        with _dirty_scratch():
            returned = attention(self.q, self.k, self.v, self.batch, **options)
        assert returned is out
        results = out.clone(), lse.clone() if self.config.lse else None
        for inside, whole in (out, around_out), (lse, around_lse):
            inside.fill_(poison)
            assert (whole.float() == poison).all(), "memory around an output was written"
        return results

    def check(self, **options):
        try:
            self.expected(**options).check(*self.run(**options))
        except AssertionError as error:
            error.add_note(f"{self.config}, {self.layout}, {self.kv_heads} KV heads, {len(self.q)} rows, {options}")
            error.add_note(f"window {self.window}, block {self.block}, soft cap {self.soft_cap}")
            error.add_note(f"q_lens {self.q_lens[:40]}, kv_lens {self.kv_lens[:40]}")
            raise

    def check_fault(self, name, requests):
        """The kernels must give these requests NaN and the others their results, and then blame the argument `name`."""
        expected = self.expected()
        for request in requests:
            expected.out[self.rows_of(request)] = expected.lse[self.rows_of(request)] = math.nan
        results = self.run()
        with pytest.raises(ValueError, match=rf"attention: {name}\b"):
            fi_core.check_errors(wait=True)
        expected.check(*results)


def small_case(config, device, **options):
    """Requests with no queries, with no keys, with more queries than keys, and with several tiles of keys."""
    if not config.q_indptr:
        return Case(config, config.queries, [150, 0, 1, 48], device, **options)
    queries = 2 if config.group > 100 else 140 // config.group
    return Case(config, [queries, 0, 1, 3], [queries + 45, 7, 0, 2], device, padding=1, **options)


def skewed_case(config, device, **options):
    """Its long request is split by keys and merged."""
    return Case.fitted(config, [60, 200, 1], [20_000, 200, 900], device, **options)


def one_wave_case(config, device, requests=3, **options):
    """Split like `skewed_case`, but with so few tiles that Hopper needs no planner for up to 31 requests."""
    q_lens, kv_lens = ([2, 0, 1] * 11)[:requests], [20_000, *range(requests - 2), 700]
    return Case.fitted(config, q_lens, kv_lens, device, kv_heads=1, padding=3, **options)


def same_bits(results, others):
    """Whether two pairs of an output and an LSE are equal."""
    return all(x is y or torch.equal(x.float(), y.float()) for x, y in zip(results, others, strict=True))
