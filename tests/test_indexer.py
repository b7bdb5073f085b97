import math
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

import fi_core
from fi_attention import Batch, append_index_keys, latent_attention, select_slots
from fi_attention.indexer import launch
from fi_attention.indexer.examples import EXAMPLES
from fi_core.examples import Inputs, specs_of
from fi_core.testing import assert_matches
from runtime_support import needs_compilers

FP8 = torch.float8_e4m3fn
NAN_BYTE = 0xFF  # in e4m3, and four times over in fp32
# Hopper's FP8 products keep about 13 bits of their sums, so scores this close may swap.
TOLERANCE = 2**-9


def ints(values, device="cpu", dtype=torch.int32):
    return torch.tensor(list(values), dtype=dtype, device=device)


class Case:
    """Requests on shuffled pages, with NaN in every unused slot. It builds the cache without the library."""

    def __init__(self, kv_lens, q_lens=None, *, heads=16, size=32, page_size=64, padding=0):
        self.kv_lens, self.q_lens, self.page_size = kv_lens, q_lens or [1] * len(kv_lens), page_size
        counts = [-(-length // page_size) for length in kv_lens]
        pages, tokens = sum(counts) + 1, sum(self.q_lens) + padding
        self.pages = torch.randperm(pages, dtype=torch.int32)[1:].split(counts)
        self.q, self.weights = torch.randn(tokens, heads, size).to(FP8), torch.randn(tokens, heads)
        self.keys, self.scales = torch.randn(pages * page_size, size).to(FP8), torch.rand(pages * page_size) + 0.5
        unused = torch.ones(pages * page_size, dtype=torch.bool)
        for request, length in enumerate(kv_lens):
            unused[self.slots(request, length)] = False
        parts = self.keys.view(torch.uint8), self.scales[:, None].view(torch.uint8)
        parts = [part.masked_fill(unused[:, None], NAN_BYTE).view(pages, -1) for part in parts]
        self.cache = torch.cat(parts, 1).view(pages, page_size, size + 4)

    def slots(self, request, count):
        keys = torch.arange(count)
        return self.pages[request][keys // self.page_size].long() * self.page_size + keys % self.page_size

    def batch(self, device, form="table", dtype=torch.int32):
        is_equal = len(self.q) == len(self.q_lens) * min(self.q_lens)
        q_indptr = None if is_equal else ints(accumulate(self.q_lens, initial=0), device, dtype)
        lengths = ints(self.kv_lens, device, dtype)
        if form == "table":
            table = torch.nn.utils.rnn.pad_sequence(self.pages, batch_first=True, padding_value=-7)
            return Batch.from_table(table.to(device, dtype), lengths, q_indptr)
        tables = (
            ints(accumulate(map(len, self.pages), initial=0), device, dtype),
            torch.cat(self.pages).to(device, dtype),
        )
        if form == "lens":
            return Batch.paged(*tables, q_indptr=q_indptr, kv_lens=lengths)
        return Batch.paged(*tables, (lengths - 1) % self.page_size + 1, q_indptr)

    def inputs(self, device):
        return self.q.to(device), self.cache.to(device), self.weights.to(device)

    def select(self, device, top_k, batch=None, **options):
        return select_slots(*self.inputs(device), batch or self.batch(device), top_k, **options)

    def check(self, out, failed=()):
        """Compares the scores of the slots, so that ties are free. The `failed` rows must be all padding."""
        lengths = enumerate(zip(self.q_lens, self.kv_lens, strict=True))
        views = [(request, max(kv - q + 1 + i, 0)) for request, (q, kv) in lengths for i in range(q)]
        assert out.dtype is torch.int32 and len(out) == len(self.q) and (out[len(views) :] == -1).all()
        for row, ((request, seen), found) in enumerate(zip(views, out.cpu(), strict=False)):
            slots = self.slots(request, 0 if row in failed else seen)
            products = self.keys.double()[slots] @ self.q[row].double().T
            scores = (products.relu() * self.weights[row]).sum(1) * self.scales[slots]
            assert_selects_the_best(found, slots, scores)


def assert_selects_the_best(found, slots, scores):
    count, is_chosen = min(len(found), len(slots)), torch.isin(slots, found)
    assert found.tolist() == slots[is_chosen].tolist() + [-1] * (len(found) - count)
    if count < len(slots):
        assert scores[is_chosen].min() >= scores[~is_chosen].max() - TOLERANCE * scores.abs().max()


def raises_now_or_later(name, call):
    """The reference raises at once, and gives None. A kernel records the error, and gives its result."""
    result = None
    with pytest.raises(ValueError, match=name):
        result = call()
        fi_core.check_errors(wait=True)
    return result


@pytest.mark.parametrize(
    ("kv_lens", "q_lens", "padding"),
    [
        pytest.param([700, 0, 39, 40, 41, 128, 129], None, 0, id="decode"),
        pytest.param([300, 2, 41], [3, 3, 3], 0, id="drafts"),
        pytest.param([45, 200, 0, 50, 131], [9, 0, 2, 1, 6], 3, id="prefill"),
        pytest.param([0, 0], None, 0, id="no keys"),
    ],
)
def test_selects_the_best_keys(kv_lens, q_lens, padding, any_device):
    case = Case(kv_lens, q_lens, padding=padding)
    case.check(case.select(any_device, 40))


@pytest.mark.parametrize(
    ("heads", "size", "page_size", "q_lens"),
    [(64, 128, 64, None), (64, 128, 64, [3, 2]), (5, 64, 1, None), (128, 128, 24, [2, 2]), (32, 128, 128, [5, 5])],
)
def test_any_heads_and_page_size(heads, size, page_size, q_lens, any_device):
    case = Case([333, 70], q_lens, heads=heads, size=size, page_size=page_size)
    case.check(case.select(any_device, 32))


@pytest.mark.parametrize(("form", "dtype"), [("last", torch.int32), ("lens", torch.int32), ("table", torch.int64)])
def test_every_form_of_batch(form, dtype, any_device):
    case = Case([150, 0, 64, 200], [2, 1, 0, 3], padding=1)
    case.check(case.select(any_device, 20, case.batch(any_device, form, dtype)))


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_lens", "q_lens"), [([70000, 2048, 2049, 9000], None), ([5000, 2100], [33, 70])])
def test_deepseeks_sizes(kv_lens, q_lens):
    case = Case(kv_lens, q_lens, heads=64, size=128)
    case.check(case.select("cuda", 2048))


def test_more_requests_than_a_block_reads_at_once(kernel_device):
    case = Case([0] * 600 + [70], [0] * 600 + [2])
    case.check(case.select(kernel_device, 8))


def test_queries_go_in_pieces_that_fit_the_scratch(kernel_device, monkeypatch):
    case = Case([100, 128], [4, 3])
    whole = case.select(kernel_device, 16)
    monkeypatch.setattr(launch, "_SCRATCH_WORDS", 3 * 131)
    monkeypatch.setattr(launch, "_choose", launch._choose.__wrapped__)  # or its cache would keep the other size
    in_pieces = case.select(kernel_device, 16)
    assert torch.equal(in_pieces, whole)
    case.check(whole)


@pytest.mark.parametrize("pages", [2560, 2**22])
def test_scratch_stays_under_128_mb(pages, monkeypatch):
    sizes, scratch = [], fi_core.Gpu.scratch

    def counted(*arguments, **options):
        made = scratch(*arguments, **options)
        sizes.append(made.nbytes)
        return made

    monkeypatch.setattr(fi_core.Gpu, "scratch", counted)
    with torch.device("meta"), fi_core.dry_run("h100"):
        q, cache = torch.empty(1000, 64, 128, dtype=FP8), torch.empty(pages, 64, 132, dtype=torch.uint8)
        batch = Batch.from_table(torch.empty(1, pages, dtype=torch.int32), torch.empty(1, dtype=torch.int32))
        select_slots(q, cache, torch.empty(1000, 64), batch, 2048)
    assert 0 < sum(sizes) < 128e6


def test_the_earlier_of_equal_keys_wins(any_device):
    case = Case([200])
    case.weights.zero_()
    out = case.select(any_device, 70)
    assert out[0].tolist() == case.slots(0, 70).tolist()


def test_a_key_that_holds_nan_ranks_last(any_device):
    case = Case([64])
    [page] = case.pages[0]
    case.cache[page].flatten()[5 * 32] = NAN_BYTE
    out = case.select(any_device, 63)
    assert out[0].tolist() == [page * 64 + key for key in range(64) if key != 5]


def test_views(any_device):
    case = Case([150, 90])
    q, cache, weights = case.inputs(any_device)
    layers = torch.stack([cache, cache], 1).view(torch.int8)
    wide = torch.full((2, 30), 7, dtype=torch.int32, device=any_device)
    fused, out = torch.cat([q.view(torch.uint8)] * 2, 2).view(FP8), wide[:, 3:23]
    returned = select_slots(
        fused[..., 32:], layers[:, 1, :, None], weights.T.contiguous().T, case.batch(any_device), 20, out=out
    )
    assert returned is out and (wide[:, :3] == 7).all() and (wide[:, 23:] == 7).all()
    case.check(out)


def test_empty_calls(any_device):
    case = Case([70])
    q, cache, weights = case.inputs(any_device)
    no_queries = select_slots(q[:0], cache, weights[:0], case.batch(any_device), 8)
    no_slots = case.select(any_device, 0)
    table, lengths = case.batch(any_device).page_ids[:0], ints([], any_device)
    no_requests = case.select(any_device, 3, Batch.from_table(table, lengths, ints([0], any_device)))
    assert (no_queries.shape, no_slots.shape, no_requests.tolist()) == ((0, 8), (1, 0), [[-1] * 3])


@pytest.mark.parametrize(
    ("form", "name", "index", "value", "failed"),
    [
        ("table", "page_ids", (0, 1), -1, [0, 1, 2]),
        ("table", "page_ids", (0, 2), 2**31 - 1, [2]),  # only its last query sees that page
        ("table", "page_ids", (1, 0), 5, [3]),  # too short to be scored
        ("table", "kv_lens", 0, 193, [0, 1, 2]),
        ("table", "kv_lens", 1, -1, [3]),
        ("table", "q_indptr", 1, 5, [0, 1, 2, 3]),
        ("table", "q_indptr", 0, 1, [0, 1, 2, 3]),
        ("last", "kv_indptr", 2, 2**30, [3]),
        ("last", "last_page_len", 0, 65, [0, 1, 2]),
    ],
)
def test_a_bad_index_pads_its_rows_and_is_reported(form, name, index, value, failed, any_device):
    case = Case([129, 10], [3, 1])
    batch = case.batch(any_device, form)
    getattr(batch, name)[index] = value
    if (out := raises_now_or_later(name, lambda: case.select(any_device, 16, batch))) is not None:
        case.check(out, failed)


def test_max_kv_len_is_held_to(any_device):
    case = Case([100, 101])
    case.check(case.select(any_device, 16, max_kv_len=101))
    out = raises_now_or_later("max_kv_len", lambda: case.select(any_device, 16, max_kv_len=100))
    if out is not None:
        case.check(out, failed=[1])


@pytest.mark.gpu
def test_one_graph_serves_any_lengths():
    case = Case([3000, 3000, 3000], [2, 1, 3])
    inputs, batch, graph = case.inputs("cuda"), case.batch("cuda"), torch.cuda.CUDAGraph()
    select_slots(*inputs, batch, 100)
    with torch.cuda.graph(graph):
        out = select_slots(*inputs, batch, 100)
    for case.kv_lens, case.q_lens in ([3000, 5, 101], [1, 4, 1]), ([0, 2999, 640], [0, 3, 1]):
        batch.kv_lens.copy_(ints(case.kv_lens))
        batch.q_indptr.copy_(ints(accumulate(case.q_lens, initial=0)))
        graph.replay()
        case.check(out)


@pytest.mark.gpu
def test_pages_past_2_to_the_31_bytes():
    case, first = Case([200], heads=64, size=128), 2**31 // (64 * 132) + 1
    (q, own, weights), batch = case.inputs("cuda"), case.batch("cuda")
    cache = own.new_empty(first + len(own), *own.shape[1:])
    cache[first:] = own
    case.check(select_slots(q, cache, weights, batch._replace(page_ids=batch.page_ids + first), 50) - first * 64)


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        (lambda x: {"q": x.q.half()}, ValueError, "q has dtype torch.float16"),
        (lambda x: {"q": x.q[..., :24]}, ValueError, r"q has shape \(2, 16, 24\).*\(32, 64, 128\)"),
        (lambda x: {"q": x.q[:, :0]}, ValueError, "1 to 128 heads"),
        (lambda x: {"cache": x.cache[..., :32]}, ValueError, r"cache has shape \(3, 64, 32\).*\(2, 16, 32\)"),
        (lambda x: {"cache": x.cache[:, ::2]}, ValueError, "pages must be contiguous"),
        (lambda x: {"weights": x.weights[:1]}, ValueError, "weights has shape"),
        (lambda x: {"q": x.q[:1], "weights": x.weights[:1]}, ValueError, "same number for each of 2"),
        (lambda x: {"batch": None}, TypeError, "must be a Batch"),
        (lambda x: {"batch": Batch.ragged(ints([0, 1, 2]))}, ValueError, "batch has no pages"),
        (lambda x: {"top_k": -1}, ValueError, "top_k is -1"),
        (lambda x: {"max_kv_len": 2**25}, ValueError, "max_kv_len is"),
        (lambda x: {"out": torch.empty(2, 4, dtype=torch.int64)}, ValueError, "out has dtype"),
    ],
)
def test_bad_arguments_are_refused(change, error, complaint):
    case = Case([5, 5])
    arguments = dict(q=case.q, cache=case.cache, weights=case.weights, batch=case.batch("cpu"), top_k=4)
    with pytest.raises(error, match=complaint):
        select_slots(**arguments | change(case))


def test_scales_off_their_alignment_are_refused(kernel_device):
    cache = torch.zeros(1 + 4 * 36, dtype=torch.uint8, device=kernel_device)[1:].view(1, 4, 36)
    with pytest.raises(ValueError, match="cache has offset 1"):
        append_index_keys(torch.ones(1, 32, device=kernel_device), ints([0], kernel_device), cache)


def stored(cache):
    """Each slot's key and scale."""
    pages, size = cache.cpu().flatten(1), cache.shape[-1] - 4
    keys, scales = (part.clone() for part in pages.split(cache.shape[1] * size, 1))
    return keys.view(FP8).view(-1, size).float(), scales.flatten().view(torch.float32)


@pytest.mark.parametrize(("size", "page_size", "dtype"), [(128, 64, torch.float16), (32, 3, torch.float32)])
@pytest.mark.filterwarnings("ignore:divide by zero")  # the interpreter, on a key of zeros
def test_append_quantises_and_writes_only_its_slots(size, page_size, dtype, any_device):
    keys = (torch.randn(21, size) * torch.logspace(-3, 3, 21)[:, None]).to(dtype)
    keys[3], keys[4, 7] = 0, math.inf
    slots = torch.randperm(8 * page_size)[:21].index_fill(0, torch.tensor([0, 9]), -1)
    cache = torch.randint(100, (8, page_size, size + 4), dtype=torch.uint8).to(any_device)
    (expected, expected_scales), written = stored(cache), slots >= 0
    append_index_keys(keys.to(any_device), slots.to(any_device), cache)

    scales = keys.float().abs().amax(1).nan_to_num(posinf=math.nan) / 448
    values = (keys.float() / scales[:, None]).to(FP8).float().where(scales[:, None] != 0, 0)
    expected[slots[written]], expected_scales[slots[written]] = values[written], scales[written]
    torch.testing.assert_close(stored(cache), (expected, expected_scales), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("slot", [-2, 128])
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_append_skips_and_reports_a_bad_slot(slot, any_device):
    pool = torch.zeros(4, 64, 132, dtype=torch.uint8, device=any_device)
    keys, slots = torch.ones(1, 128, dtype=torch.float16, device=any_device), ints([slot], any_device, torch.int64)
    raises_now_or_later("slots", lambda: append_index_keys(keys, slots, pool[1:3]))
    assert not pool.any()


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_agrees_with_transformers(any_device, monkeypatch):
    modeling = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")
    if not hasattr(modeling, "select_indexer_tokens"):
        pytest.skip("this transformers is too old: its indexer takes a mask, not counts of tokens")
    tokens, heads, size, top_k = 70, 16, 32, 24
    sizes = dict(index_n_heads=heads, index_head_dim=size, index_topk=top_k, qk_rope_head_dim=size)
    indexer = modeling.DeepseekV32Indexer(SimpleNamespace(hidden_size=48, q_lora_rank=40, **sizes), 0)
    rotate, seen = modeling.apply_rotary_pos_emb, {}

    def rotate_and_round(*arguments, **options):
        """The module scores in fp32, so it is given the values that FP8 holds."""
        q, k = rotate(*arguments, **options)
        q_scales, k_scales = (x.abs().amax(-1, keepdim=True) / 448 for x in (q, k))
        seen.update(q=(q / q_scales).to(FP8)[0], q_scales=q_scales[0, :, :, 0], keys=k[0, :, 0])
        return (q / q_scales).to(FP8).float() * q_scales, (k / k_scales).to(FP8).float() * k_scales

    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", rotate_and_round)
    hidden, angles = torch.randn(1, tokens, 48), torch.randn(1, tokens, size // 2).repeat(1, 1, 2)
    counts = torch.arange(tokens + 1)[None]
    [theirs] = indexer(hidden, torch.randn(1, tokens, 40), (angles.cos(), angles.sin()), counts)

    cache = torch.zeros(2, 64, size + 4, dtype=torch.uint8, device=any_device)
    slots = (torch.arange(tokens) + 64) % 128
    append_index_keys(seen["keys"].to(any_device), slots.to(any_device), cache)
    weights = indexer.weights_proj(hidden)[0].detach() * seen["q_scales"]
    batch = Batch.from_table(ints([[1, 0]], any_device), ints([tokens], any_device))
    ours = select_slots(seen["q"].to(any_device), cache, weights.to(any_device), batch, top_k).cpu()

    keys, scales = stored(cache)
    for token, chosen in enumerate(theirs.long()):
        chosen, own = chosen[(chosen >= 0) & (chosen <= token)], slots[: token + 1]
        scores = weights[token] @ (seen["q"][token].float() @ keys[own].T).relu() * scales[own]
        found = scores[torch.isin(own, ours[token])].sort().values
        torch.testing.assert_close(found, scores[chosen].sort().values, rtol=0, atol=TOLERANCE * scores.abs().max())


def test_selecting_every_key_gives_dense_attention():
    case = Case([30, 7], [4, 2], page_size=16)
    q, cache, batch = torch.randn(6, 2, 320).half(), torch.randn(len(case.cache), 16, 320).half(), case.batch("cpu")
    sparse = latent_attention(q, cache, slots=case.select("cpu", 32), scale=0.1)
    assert_matches(sparse, latent_attention(q, cache, batch, scale=0.1, causal=True).float())


def test_the_definition_is_the_canonical_one():
    call = EXAMPLES["indexer, decode"](Inputs("meta"))
    definition = select_slots.fi_trace(**dict(zip(("q", "cache", "weights", "batch", "top_k"), call.args, strict=True)))
    assert (definition["name"], definition["op_type"]) == ("dsa_topk_indexer_fp8_h64_d128_topk2048_ps64", "dsa_paged")
    tensors = definition["inputs"] | definition["outputs"]
    assert [(name, x["dtype"], *x["shape"]) for name, x in tensors.items()] == [
        ("q_index_fp8", "float8_e4m3fn", "batch_size", "num_index_heads", "index_head_dim"),
        ("k_index_cache_fp8", "int8", "num_pages", "page_size", "kv_cache_num_heads", "head_dim_with_scale"),
        ("weights", "float32", "batch_size", "num_index_heads"),
        ("seq_lens", "int32", "batch_size"),
        ("block_table", "int32", "batch_size", "max_num_pages"),
        ("topk_indices", "int32", "batch_size", "topk"),
    ]


@needs_compilers
@pytest.mark.parametrize("example", ["indexer, decode", "indexer, prefill"])
def test_keys_are_loaded_ahead_of_their_products(example):
    """Triton falls back to plain loads without a word, and then keeps no buffers for them."""
    [entry] = fi_core.build(specs_of(EXAMPLES[example], "h100")[:1])
    tile, queries = 64 * 128, entry.spec.constants["QUERIES"] * 64 * 128
    assert entry.shared_bytes >= queries + 3 * tile
