"""Batches over a latent cache, what PyTorch makes of them, and their translation for each of FlashInfer's names."""

import math
from functools import partial

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

import fi_attention
from attention_cases import Expected, offsets
from views import sixteen_bit

SIZES = [(512, 64), (256, 64), (512, 0)]
HEADS, PAGE_SIZE, SCALE = 16, 64, 0.07
E4M3 = torch.float8_e4m3fn


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


class LatentCase:
    """Each request owns shuffled pages, one more than the longest needs. Slots that hold no token hold `spare`."""

    def __init__(
        self, device, q_lens=(3, 1, 2), kv_lens=(70, 33, 128), sizes=SIZES[0], page_size=PAGE_SIZE, heads=HEADS,
        dtype=None, kv_dtype=None, spare=math.nan,
    ):  # fmt: skip
        self.device, self.page_size, self.heads = torch.device(device), page_size, heads
        self.latent, self.rope = sizes
        self.q_lens, self.kv_lens = [q_lens] * len(kv_lens) if isinstance(q_lens, int) else q_lens, kv_lens
        dtype = dtype or sixteen_bit(self.device)
        self.q = torch.randn(sum(self.q_lens), heads, sum(sizes)).to(device, dtype)
        each = -(-max(kv_lens) // page_size) + 1
        table = torch.randperm(len(kv_lens) * each, dtype=torch.int32).view(-1, each)
        slots = (table[..., None] * page_size + torch.arange(page_size)).flatten(1)
        self.slots = [row[:length] for row, length in zip(slots, kv_lens, strict=True)]
        cache = torch.full((slots.numel(), sum(sizes)), spare)
        cache[torch.cat(self.slots)] = torch.randn(sum(kv_lens), sum(sizes))
        self.cache = cache.view(-1, page_size, sum(sizes)).to(device, kv_dtype or dtype)
        self.table, self.lengths = table.to(device), ints(kv_lens, device)
        self.q_indptr = ints(offsets(self.q_lens), device)

    def tables(self, device=None, spare_pages=True):
        """The four of the wrapper's plan."""
        owned = torch.arange(self.table.shape[1], device=self.device) * self.page_size < self.lengths[:, None]
        owned |= spare_pages
        tables = self.q_indptr, ints(offsets(owned.sum(1).tolist())), self.table[owned], self.lengths
        return [x.to(device or self.device, copy=True) for x in tables]

    def layer(self, causal=True):
        """The rest of the wrapper's plan."""
        return self.heads, self.latent, self.rope, self.page_size, causal, SCALE, self.q.dtype, self.cache.dtype

    def parts(self):
        return [part for x in (self.q, self.cache) for part in x.split([self.latent, self.rope], -1)]

    def by_request(self, rows):
        return rows.unflatten(0, (len(self.kv_lens), -1))

    def seen(self, causal=True):
        """Each query's slots."""
        return [
            slots[: max(len(slots) - later, 0)] if causal else slots
            for slots, queries in zip(self.slots, self.q_lens, strict=True)
            for later in reversed(range(queries))
        ]

    def chosen(self, top_k):
        """Up to `top_k` slots for each query, from anywhere in its request, padded with -1."""
        lists = [slots[torch.randperm(len(slots))[:top_k]] for slots in self.seen(causal=False)]
        return torch.stack([pad(x, (0, top_k - len(x)), value=-1) for x in lists]).to(self.device, torch.int32)

    def expected(self, seen=None, scale=SCALE, out_scale=1.0, sinks=None, cache_scales=(1.0, 1.0)):
        """PyTorch's attention in fp64 on the CPU, and a plain eager run in the precision under test."""
        usual = torch.bfloat16 if self.q.dtype is E4M3 else self.q.dtype
        factors = torch.tensor([cache_scales[0]] * self.latent + [cache_scales[1]] * self.rope)
        cache, results = self.cache.cpu().flatten(0, 1).double() * factors, []
        for q, slots in zip(self.q.cpu().double(), self.seen() if seen is None else seen, strict=True):
            # A sink is one more key, of zeros, whose score comes from the bias alone.
            k = pad(cache[slots[slots >= 0].cpu()], (0, 0, 0, 1))
            v, bias = k[:, : self.latent], q.new_zeros(self.heads, len(k))
            bias[:, -1] = -math.inf if sinks is None else sinks.cpu()
            scores = [(q.to(x) @ k.to(x).T) * scale + bias.to(x) for x in (torch.float64, torch.float32, usual)]
            out = scaled_dot_product_attention(q[None], k[None], v[None], bias, scale=scale)[0]
            usual_out = scores[2].softmax(-1).nan_to_num(0) @ v.to(usual)
            lse, usual_lse = (x.logsumexp(-1) / math.log(2) for x in scores[:2])
            results.append((out * out_scale, lse, usual_out * out_scale, usual_lse))
        return Expected(*(torch.stack(x).double() for x in zip(*results, strict=True)))


def planned_wrapper(case, causal=True, library=fi_attention, **options):
    workspace = torch.zeros(0 if library is fi_attention else 2**27, dtype=torch.uint8, device=case.device)
    wrapper = library.BatchMLAPagedAttentionWrapper(workspace, **options)
    wrapper.plan(*case.tables(spare_pages=library is fi_attention), *case.layer(causal))  # FlashInfer refuses them
    return wrapper


def _function(function, case, **options):
    query = case.q if "cum_seq_lens_q" in options else case.by_request(case.q)
    arguments = dict(
        query=query, kv_cache=case.cache, workspace_buffer=None, qk_nope_head_dim=128, kv_lora_rank=case.latent,
        qk_rope_head_dim=case.rope, block_tables=case.table, seq_lens=case.lengths, max_seq_len=max(case.kv_lens),
        bmm1_scale=SCALE,
    )  # fmt: skip
    return partial(function, **arguments | options)


trtllm = partial(_function, fi_attention.trtllm_batch_decode_with_kv_cache_mla)
xqa_batch = partial(_function, fi_attention.xqa_batch_decode_with_kv_cache_mla)


def wrapper(case, **options):
    parts = dict(zip(("q_nope", "q_pe", "ckv_cache", "kpe_cache"), case.parts(), strict=True))
    return partial(planned_wrapper(case).run, **parts | options)


def cute_dsl(case, out_dtype=None, **options):
    planned = fi_attention.BatchMLADecodeCuteDSLWrapper(None)
    planned.plan(case.latent, case.rope, case.heads, case.page_size, case.q.dtype, out_dtype)
    arguments = dict(
        q=case.by_request(case.q), kv_cache=case.cache, block_tables=case.table, seq_lens=case.lengths,
        max_seq_len=max(case.kv_lens), softmax_scale=SCALE,
    )  # fmt: skip
    return partial(planned.run, **arguments | options)


def xqa(case, **options):
    q = case.by_request(case.q)
    output = q.new_empty(*q.shape[:-1], case.latent, dtype=torch.bfloat16 if q.dtype is E4M3 else q.dtype)
    arguments = dict(
        q=q, k_cache=case.cache, v_cache=case.cache, page_table=case.table, seq_lens=case.lengths[:, None],
        output=output, workspace_buffer=None, semaphores=None, page_size=case.page_size, q_scale=SCALE,
    )  # fmt: skip
    return partial(fi_attention.xqa_mla, **arguments | options)


def rows_of(call):
    """Run a bound call, and return its output as `[tokens, heads, latent]`."""
    result = call()
    return (call.keywords["output"] if result is None else result).flatten(0, -3)
