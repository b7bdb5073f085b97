"""The same calls through FlashInfer and through this library, which must give them the same meaning.

Each library's result is held against the exact one, so that their rounding errors do not add up.
"""

import math

import pytest
import torch

import fi_attention
from attention_cases import E4M3, Case, offsets
from fi_core.testing import assert_matches
from mla_adapter_cases import LatentCase, planned_wrapper
from wrapper_cases import CONFIGS, CUDA, WRAPPERS, flat_mask, inputs_of, plan, tables_of

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["fi_attention", "flashinfer"])
def library(request):
    flashinfer = pytest.importorskip("flashinfer")
    return flashinfer if request.param == "flashinfer" else fi_attention


def workspace():
    return torch.zeros(2**28, dtype=torch.uint8, device=CUDA)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=CUDA)


def plain_case(kind, q_lens=(40, 1, 130), kv_lens=(70, 33, 900), window=None, **changes):
    """A case that FlashInfer takes: no NaN, no unused table entries, and offsets that start at 0."""
    config = CONFIGS[kind]._replace(dtype=torch.bfloat16, **changes)
    case = Case(config, 1 if kind == "decode" else q_lens, kv_lens, CUDA, layout="dense")
    case.window = window  # set late, so that no page is freed
    case.k, case.v = (x.float().nan_to_num(0).to(x.dtype) for x in (case.k, case.v))
    used = slice(*case.batch.kv_indptr[[0, -1]].tolist())
    case.batch = case.batch._replace(kv_indptr=case.batch.kv_indptr - used.start)
    if kind == "ragged":
        case.k, case.v = case.k[used].clone(), case.v[used].clone()
    else:
        case.batch = case.batch._replace(page_ids=case.batch.page_ids[used].clone())
    return case


def planned(library, kind, case, backend="fa2", **options):
    hints = {"use_tensor_cores": True} if kind == "decode" else {}
    wrapper = getattr(library, WRAPPERS[kind].__name__)(workspace(), backend=backend, **hints)
    plan(wrapper, case, tables_of(case), **options)
    return wrapper


def check(library, expected, out, lse=None):
    """FlashInfer's LSE sums weights that it has rounded to 16 bits, so it is only held to that precision."""
    if library is fi_attention:
        return expected.check(out, lse)
    expected.check(out)
    if lse is not None:
        assert_matches(lse.bfloat16(), expected.lse)


@pytest.mark.parametrize("window", [None, 50])
def test_decode(library, window):
    case = plain_case("decode", window=window)
    results = planned(library, "decode", case, sm_scale=0.05).run(*inputs_of(case), return_lse=True)
    check(library, case.expected(scale=0.05), *results)


@pytest.mark.parametrize("kind", ["paged", "ragged"])
@pytest.mark.parametrize("backend", ["fa2", "fa3"])
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 50)])
def test_prefill(library, kind, backend, causal, window):
    case = plain_case(kind, window=window)
    results = planned(library, kind, case, backend, causal=causal).run(*inputs_of(case), return_lse=True)
    check(library, case.expected(causal), *results)


def test_lse_base_and_layout(library):
    case = plain_case("paged")
    out, lse = planned(library, "paged", case).run(*inputs_of(case), return_lse=True, lse_base="ln", lse_layout="HN")
    check(library, case.expected(), out, lse.T / torch.tensor(2.0).log().item())


@pytest.mark.parametrize("kind", ["decode", "paged"])
def test_an_fp8_cache(library, kind):
    case = plain_case(kind, kv_dtype=E4M3)
    out = planned(library, kind, case).run(*inputs_of(case), k_scale=0.25, v_scale=0.5)
    check(library, case.expected(scale=128**-0.5 / 4, out_scale=0.5), out)


def test_a_custom_mask(library):
    case = plain_case("paged", mask="packed")
    for allowed in case.allowed:
        allowed[:, 0] = True  # FlashInfer does not give 0 for a row that sees no key
    wrapper = planned(library, "paged", case, custom_mask=flat_mask(case).cuda(), causal=True)
    check(library, case.expected(), *wrapper.run(*inputs_of(case), return_lse=True))


def test_forward_replaces_the_plans_settings(library):
    case = plain_case("paged")
    results = planned(library, "paged", case).forward_return_lse(*inputs_of(case), causal=True, sm_scale=0.05)
    check(library, case.expected(True, 0.05), *results)


def test_cascade(library):
    case = plain_case("paged", kv_lens=(96, 96, 240))
    for tensor in case.keys, case.values:
        tensor[96:128] = tensor[192:224] = tensor[:32].clone()
    q_indptr, indptr, indices, last_page_len = tables_of(case)
    first_two = (indptr[:-1, None] + torch.arange(2, device=CUDA)).flatten()
    is_own = torch.ones_like(indices, dtype=torch.bool).index_fill_(0, first_two, False)
    lists = (
        [ints([0, len(case.q)]), q_indptr],
        [ints([0, 2]), ints(offsets([4, 4, 13]))],
        [indices[:2].clone(), indices[is_own]],
        [ints([16]), last_page_len],
    )
    wrapper = library.MultiLevelCascadeAttentionWrapper(2, workspace())
    plan(wrapper, case, lists, causal=True)
    check(library, case.expected(causal=True), wrapper.run(*inputs_of(case)))


def test_xqa(library):
    case = plain_case("decode")
    indptr, indices, _ = tables_of(case)
    table = torch.nn.utils.rnn.pad_sequence(indices.split(indptr.diff().tolist()), batch_first=True)
    table = torch.nn.functional.pad(table, (0, 64 - table.shape[1]))
    decode = (library if library is fi_attention else library.decode).xqa_batch_decode_with_kv_cache
    out = decode(*inputs_of(case), workspace(), table, ints(case.kv_lens), 1024, bmm1_scale=0.05)
    check(library, case.expected(scale=0.05), out)


@pytest.mark.parametrize("q_lens", [1, (40, 1, 3)], ids=str)
@pytest.mark.parametrize(("causal", "base_e"), [(False, False), (True, True)])
def test_mla(library, q_lens, causal, base_e):
    case = LatentCase(CUDA, q_lens, (70, 33, 900), spare=0.0)
    wrapper = planned_wrapper(case, causal, library, backend="fa3")
    out, lse = wrapper.run(*case.parts(), return_lse=True, return_lse_base_on_e=base_e)
    check(library, case.expected(case.seen(causal)), out, lse / math.log(2) if base_e else lse)


def test_merge_state(library):
    v, s = torch.randn(2, 7, 8, 128, device=CUDA).bfloat16(), 4 * torch.randn(2, 7, 8, device=CUDA)
    total = s.double().exp2().sum(0)
    out, lse = library.merge_state(v[0], s[0], v[1], s[1])
    assert_matches(out, (s.double().exp2()[..., None] * v.double()).sum(0) / total[..., None])
    assert_matches(lse, total.log2())


@pytest.mark.parametrize("bitorder", ["big", "little"])
def test_packing(bitorder):
    flashinfer = pytest.importorskip("flashinfer")
    x, indptr = torch.rand(1003, device=CUDA) < 0.5, ints([0, 13, 13, 500, 1003])
    assert torch.equal(fi_attention.packbits(x, bitorder), flashinfer.packbits(x, bitorder))
    ours, theirs = (library.segment_packbits(x, indptr, bitorder) for library in (fi_attention, flashinfer))
    assert [part.tolist() for part in ours] == [part.tolist() for part in theirs]
