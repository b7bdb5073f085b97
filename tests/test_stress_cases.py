"""Hard inputs, at sizes and through entry points that the families' own tests leave out."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fi_core
from attention_cases import E4M3, POISON, SINGLE, TABLE_DECODE, Case
from fi_attention import Batch
from fi_core import ops
from fi_core.cards import card_of
from fi_core.examples import Inputs, compare
from fi_core.gpu import Gpu, redirect
from fi_core.jit import builder
from fi_core.testing import assert_matches
from runtime_support import EXAMPLES, Sandbox, needs_compilers, run_in_fresh_process, tiny_spec
from stress_support import bits
from wrapper_cases import CPU, CUDA, each_kind, make_case, planned, run


@pytest.mark.parametrize(("heads", "kv_heads"), [(40, 8), (24, 4), (28, 4), (64, 4)])
def test_decoding_odd_groups_of_heads_with_default_options(heads, kv_heads, device):
    case = make_case("decode", device, changes={"group": heads // kv_heads}, kv_heads=kv_heads)
    case.expected().check(*run(planned("decode", case), case))


@pytest.mark.gpu
@pytest.mark.parametrize(("q_len", "kv_len"), [(300, 4096), (1024, 1024)])
def test_one_request_with_a_window_and_no_causal_mask(q_len, kv_len):
    """The more SMs a card claims, the more finely the keys are split."""
    case, card = Case(SINGLE, q_len, [kv_len], CUDA, kv_heads=2, window=333), card_of(CUDA)
    expected = case.expected(causal=False)
    for share in 1, 2, 3, 8:
        gpu = Gpu(card._replace(sm_count=card.sm_count // share))
        with redirect(lambda _, gpu=gpu: gpu):
            results = case.run(causal=False)
        expected.check(*results)


def test_the_unused_pages_that_a_table_lists_may_hold_nan(any_device):
    lengths = [32, 64, 96, 48]
    case = Case(TABLE_DECODE, 1, lengths, any_device, kv_heads=1)
    is_used = torch.arange(128, device=any_device) < case.batch.kv_lens[:, None]
    cache = case.q.new_full((2, 4, 128, 1, 128), torch.nan)
    cache[0][is_used], cache[1][is_used] = case.keys, case.values
    case.k, case.v = cache.view(2, 32, 16, 1, 128)
    case.batch = Batch.from_table(torch.arange(32, device=any_device).view(4, 8), case.batch.kv_lens)
    case.check()


@each_kind
def test_a_query_cut_from_a_wider_tensor_gives_the_bits_of_a_packed_copy(kind, any_device):
    case = make_case(kind, any_device, [9, 3], [40, 70], kv_heads=1, layout="dense")
    wrapper = planned(kind, case)
    packed, _ = run(wrapper, case)
    wide_q, wide_out = (case.q.new_full((*case.q.shape[:2], 256), fill) for fill in (torch.nan, POISON))
    case.q = wide_q[..., :128].copy_(case.q)
    made, _ = run(wrapper, case)
    run(wrapper, case, out=wide_out[..., :128])
    assert torch.equal(made, packed) and torch.equal(wide_out[..., :128], packed)
    assert (wide_out[..., 128:] == POISON).all()


@each_kind
def test_the_wrappers_bring_an_fp8_caches_scales_to_the_kernels(kind, kernel_device):
    case = make_case(kind, kernel_device, [9, 3], [40, 70], {"kv_dtype": E4M3}, kv_heads=1)
    results = run(planned(kind, case), case, k_scale=0.25, v_scale=0.5)
    case.expected(scale=128**-0.5 / 4, out_scale=0.5).check(*results)


@each_kind
def test_a_cap_given_only_to_run_is_refused(kind):
    case = make_case(kind, CPU)
    wrapper = planned(kind, case)
    with pytest.raises(TypeError, match="logits_soft_cap"):
        run(wrapper, case, logits_soft_cap=3.0)


def _returned(norm):
    return lambda x, residual, weight: [norm(x, weight)]


def _in_place(norm):
    def call(x, residual, weight):
        norm(x, residual, weight)
        return [x, residual]

    return call


def _to_fp8(x, residual, weight):
    out = torch.empty_like(x, dtype=E4M3)
    ops.rmsnorm_quant(out, x, weight, 0.05)
    return [out]


def _added_to_fp8(x, residual, weight):
    out = torch.empty_like(x, dtype=E4M3)
    ops.fused_add_rmsnorm_quant(out, x, residual, weight, 0.05)
    return [out, residual]


NORMS = {
    "Gemma": _returned(ops.gemma_rmsnorm),
    "SiLU": _returned(ops.fused_rmsnorm_silu),
    "add and Gemma": _in_place(ops.gemma_fused_add_rmsnorm),
    "FP8": _to_fp8,
    "add and FP8": _added_to_fp8,
}


def test_the_last_rows_of_the_other_norms(device):
    rows = 175_000 if device.type == "cuda" else 9  # just past 2^31 elements
    weight = torch.randn(12_288, dtype=torch.float16, device=device)
    for norm in NORMS.values():  # they take turns, since each needs 13 GB
        x, residual = (torch.randn(rows, 12_288, dtype=torch.float16, device=device) for _ in range(2))
        expected = norm(x[-4:].to(CPU, torch.float32), residual[-4:].to(CPU, torch.float32), weight.cpu().float())
        last_rows = [result[-4:].cpu() for result in norm(x, residual, weight)]
        del x, residual
        for actual, exact in zip(last_rows, expected, strict=True):
            assert_matches(actual, exact)


def _print_an_fp8_product():
    example = EXAMPLES["gemm: gemm_fp8_nt_groupwise"]
    comparison = compare(example, CUDA)
    assert comparison.specs and comparison.error_ratio <= 1
    print("bits:", bits(example(Inputs(CUDA))()).tolist())


@pytest.mark.gpu
def test_eight_processes_build_one_fp8_product_in_an_empty_cache(tmp_path):
    def product(_):
        output = run_in_fresh_process(_print_an_fp8_product, FLASHINFER_WORKSPACE_BASE=tmp_path, FI_CORE_BUNDLES="")
        assert "slower general kernels" not in output
        return next(line for line in output.splitlines() if line.startswith("bits:"))

    with ThreadPoolExecutor(8) as threads:
        products = set(threads.map(product, range(8)))
    assert len(products) == 1


@needs_compilers
def test_two_threads_that_find_the_cache_unwritable_keep_each_others_kernels(tmp_path, monkeypatch):
    cache = Sandbox(tmp_path, monkeypatch).cache
    cache.parent.write_text("")
    run_workers, failing, first_is_built = builder._run_workers, threading.Barrier(2, timeout=300), threading.Event()

    def fail_together(specs, folder):
        if folder == cache:
            failing.wait()
            if specs[0].arch == 80:
                first_is_built.wait()
        run_workers(specs, folder)

    def build(arch):
        try:
            return fi_core.build([tiny_spec(arch)])[0]
        finally:
            first_is_built.set()

    monkeypatch.setattr(builder, "_run_workers", fail_together)
    with pytest.warns(RuntimeWarning, match="cannot write kernels"), ThreadPoolExecutor(2) as threads:
        entries = list(threads.map(build, [90, 80]))
    assert [entry.library.exists() for entry in entries] == [True, True]
