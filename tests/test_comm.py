"""fi_core.comm. Each `check_` function runs on every rank of a job; the tests at the end need only one process."""

import datetime
import itertools
import os
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

import fi_core
import fi_trace
from comm_ranks import COLLECTIVE_SECONDS, run_on_ranks, run_python
from fi_attention import attention, merge_states
from fi_core.comm import (
    QuantizationSFLayout,
    allreduce_fusion,
    create_allreduce_fusion_workspace,
    decode_cp_a2a_alltoall,
)
from fi_core.formats import linear_scales
from fi_core.testing import assert_matches, interpret
from fi_moe import moe, prepare_experts, route
from fi_trace.dataset import Dataset
from fi_trace.replay import replay
from norm_cases import assert_fp4_blocks, assert_guard_untouched, assert_rounded, guarded, round_fp8
from views import assert_margin_untouched, view_in_nans

ROWS, WIDTH, EPS = 5, 96, 0.25
E4M3 = torch.float8_e4m3fn
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


class Layer:
    """Every rank's term, in eighths, which sum exactly in any order."""

    def __init__(self, device, dtype=torch.float16, rows=ROWS, group=None):
        self.workspace = create_allreduce_fusion_workspace(group=group)
        terms = (torch.randint(-16, 17, (self.workspace.world_size + 1, rows, WIDTH)) / 8).to(device, dtype)
        self.input, self.residual = terms[self.workspace.rank].clone(), terms[-1].clone()
        self.weight = torch.randn(WIDTH).to(device, dtype)
        self.sum, self.new_residual = terms[:-1].sum(0), terms.sum(0)

    def norm(self, weight_bias=0.0):
        return rms_norm(self.new_residual.double(), (WIDTH,), self.weight.double() + weight_bias, EPS)

    def call(self, pattern, **options):
        norm = dict(residual_in=self.residual, rms_gamma=self.weight, rms_eps=EPS) if pattern else {}
        return allreduce_fusion(self.input, self.workspace, pattern, **norm | options)


def check_the_sum(device):
    dtypes = torch.bfloat16, torch.float16, torch.float32
    for dtype, rows, fp32_acc in itertools.product(dtypes, (0, ROWS), (False, True)):
        layer = Layer(device, dtype, rows)
        before = layer.input.clone()
        assert_equal(layer.call(0, fp32_acc=fp32_acc), layer.sum)
        assert_equal(layer.input, before)
        result = layer.call(0, fp32_acc=fp32_acc, output=layer.input)
        assert result is layer.input
        assert_equal(result, layer.sum)


def check_fp32_acc_rounds_once(device):
    workspace = create_allreduce_fusion_workspace()
    terms = torch.randint(-255, 256, (workspace.world_size, 64, WIDTH)).to(device, torch.bfloat16)
    exact = terms.float().sum(0).bfloat16()
    call = partial(allreduce_fusion, terms[workspace.rank], workspace)
    assert_equal(call(0, fp32_acc=True), exact)
    residual = torch.zeros_like(exact)
    call(1, fp32_acc=True, residual_in=residual, residual_out=residual, rms_gamma=exact[0])
    assert_equal(residual, exact)
    in_16_bits = call(0)
    assert workspace.world_size < 3 or not torch.equal(in_16_bits, exact)


def check_the_norm_into_any_outputs(device):
    places = None, "new", "input", "residual", "a view of residual"
    for residual_place, norm_place in itertools.product(places, places):
        if any(name in str(residual_place) and name in str(norm_place) for name in ("input", "residual")):
            continue
        layer = Layer(device)
        inputs = {"input": layer.input, "residual": layer.residual}
        before = {name: x.clone() for name, x in inputs.items()}
        residual_out, norm_out = (
            (inputs | {"new": torch.empty_like(layer.input), "a view of residual": layer.residual[:]}).get(place)
            for place in (residual_place, norm_place)
        )
        result = layer.call(1, residual_out=residual_out, norm_out=norm_out)
        assert_matches(result, layer.norm())
        assert norm_out is None or result is norm_out
        if residual_out is not None:
            assert_equal(residual_out, layer.new_residual)
        for name in inputs:
            if name not in f"{residual_place} {norm_place}":
                assert_equal(inputs[name], before[name])


def check_a_residual_that_is_a_view_of_the_input(device):
    layer = Layer(device)
    exact = rms_norm((layer.sum + layer.input).double(), (WIDTH,), layer.weight.double(), EPS)
    assert_matches(layer.call(1, residual_in=layer.input[:], norm_out=layer.input), exact)


def check_the_weight_bias(device):
    layer = Layer(device)
    for weight_bias in 1.0, -0.5:
        assert_matches(layer.call(1, weight_bias=weight_bias), layer.norm(weight_bias))


def check_fp8(device):
    layer = Layer(device)
    before, residual_out = layer.input.clone(), torch.empty_like(layer.input)
    result = layer.call(2, scale_factor=0.01, residual_out=residual_out, norm_out=layer.input)  # as vLLM passes it
    assert_rounded(result, layer.norm() / 0.01, round_fp8)
    assert_equal(residual_out, layer.new_residual)
    assert_equal(layer.input, before)
    out = guarded(device, E4M3, ROWS, WIDTH)
    result = layer.call(2, scale_factor=torch.tensor(0.25, device=device), quant_out=out, weight_bias=1.0)
    assert result is out
    assert_rounded(out, layer.norm(1.0) / 0.25, round_fp8)
    assert_guard_untouched(out)


def check_fp4(device):
    layer = Layer(device)
    data, scales = guarded(device, torch.uint8, ROWS, WIDTH // 2), guarded(device, E4M3, ROWS, WIDTH // 16)
    result = layer.call(3, quant_out=data, scale_out=scales, scale_factor=3.0, layout_code=QuantizationSFLayout.LINEAR)
    assert result is data
    assert_fp4_blocks(data, scales, 3 * layer.norm(), 16)
    assert_guard_untouched(data, scales)
    words = torch.full((129, 2), -1, dtype=torch.int32, device=device)
    result = layer.call(3, scale_out=words, scale_factor=torch.tensor([3.0], device=device))
    scales = linear_scales(words[:128].view(torch.uint8), (ROWS, WIDTH), "nvfp4", "128x4")
    assert_fp4_blocks(result, scales.view(E4M3), 3 * layer.norm(), 16)
    assert (words[128] == -1).all()


def check_views(device):
    layer = Layer(device)
    layer.input, layer.residual = view_in_nans(layer.input, 1), layer.residual.T.contiguous().T
    output, residual_out = (view_in_nans(torch.zeros_like(layer.sum)) for _ in range(2))
    layer.call(0, output=output)
    layer.call(1, residual_out=residual_out, norm_out=layer.input)
    assert_equal([output, residual_out], [layer.sum, layer.new_residual])
    assert_matches(layer.input, layer.norm())
    for view in output, residual_out, layer.input:
        assert_margin_untouched(view)


def exchange(partial_o, stats, **options):
    return decode_cp_a2a_alltoall(partial_o, stats, None, dist.get_rank(), dist.get_world_size(), **options)


def check_the_exchange(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    for outer, stats_size in ((), 2), ((0,), 2), ((3,), 1), ((2, 3), 4):
        o = torch.randn(size, *outer, size, 6).to(device, torch.bfloat16)
        stats = torch.randn(size, *outer, size, stats_size).to(device)
        expected = [x[..., rank, :].movedim(0, -2).clone() for x in (o, stats)]
        assert_equal(list(exchange(o[rank], stats[rank])), expected)
        views = view_in_nans(o[rank], 1), view_in_nans(stats[rank], 1)
        received = exchange(*views, out=views)
        assert received[0] is views[0] and received[1] is views[1]
        assert_equal(list(views), expected)
        for view in views:
            assert_margin_untouched(view)


def check_the_launchers(device):
    """What a GPU would run, with gloo and Triton's interpreter standing in."""
    os.environ["TRITON_INTERPRET"] = "1"
    with interpret():
        for check in check_the_sum, check_the_exchange, check_views, check_fp4:
            check(device)


def check_groups_of_some_ranks(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    groups = [dist.new_group(list(range(parity, size, 2))) for parity in range(2)]
    torch.manual_seed(rank % 2)
    layer = Layer(device, group=groups[rank % 2])
    assert (layer.workspace.world_size, layer.workspace.rank) == (size // 2, rank // 2)
    assert_equal(layer.call(0), layer.sum)
    mine = torch.full((size // 2, 2), float(rank), device=device)
    received, _ = decode_cp_a2a_alltoall(mine.half(), mine, None, rank // 2, size // 2, group=groups[rank % 2])
    assert received[:, 0].tolist() == list(range(rank % 2, size, 2))
    with pytest.raises(TypeError, match="must be a ProcessGroup that has this process"):
        create_allreduce_fusion_workspace(group=groups[1 - rank % 2])


def check_one_ranks_refused_or_dry_calls_send_nothing(device):
    layer, size = Layer(device), dist.get_world_size()
    if dist.get_rank() == 0:
        for pattern, options, error, message in mistakes(device):
            with pytest.raises(error, match=message):
                layer.call(pattern, **options)
        with pytest.raises(ValueError, match=f"world_size is 7, but the group has {size} ranks"):
            create_allreduce_fusion_workspace(world_size=7)
        with pytest.raises(ValueError, match="cp_rank is 1, but this process is rank 0"):
            decode_cp_a2a_alltoall(torch.ones(size, 2), torch.ones(size, 2), None, 1, size, group=dist.group.WORLD)
        with fi_core.dry_run("h100"):
            layer.call(1)
        definition = allreduce_fusion.fi_trace(input=layer.input, workspace=layer.workspace, pattern=0)
        assert definition["name"] == f"all_reduce_h{WIDTH}_ws{size}_fp16"
    assert_equal(layer.call(0), layer.sum)


def every_collective(layer, partial_o, stats):
    residual = layer.residual.clone()
    scales = torch.zeros(128, 8, dtype=torch.uint8, device=residual.device)
    x = layer.call(0) + 1
    allreduce_fusion(
        x, layer.workspace, 1, norm_out=x, residual_in=residual, residual_out=residual, rms_gamma=layer.weight
    )
    codes = layer.call(2, scale_factor=0.5, fp32_acc=True), layer.call(3, scale_factor=2.0, scale_out=scales)
    return [x, residual, scales, *(code.view(torch.uint8) for code in codes), *exchange(partial_o, stats)]


def new_arguments(device):
    o, stats = (torch.randn(3, dist.get_world_size(), width).to(device) + dist.get_rank() for width in (8, 2))
    return Layer(device), o.half(), stats


def check_torch_compile(device):
    arguments = new_arguments(device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"  # Inductor's C++ takes a minute to build
    compiled = torch.compile(every_collective, fullgraph=True, dynamic=True, backend=backend)
    assert_equal(compiled(*arguments), every_collective(*arguments))


def check_a_cuda_graph(device):
    layer, o, stats = new_arguments(device)
    every_collective(layer, o, stats)  # NCCL connects at its first use
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = every_collective(layer, o, stats)
    for _ in range(3):
        for x in layer.input, o, stats:
            x += 1
        graph.replay()
        assert_equal(results, every_collective(layer, o, stats))


def check_a_recording_replays_on_one_process(device):
    layer, o, stats = new_arguments(device)
    size = dist.get_world_size()
    with tempfile.TemporaryDirectory() as folder:
        with fi_trace.record(folder):
            result = layer.call(1, rms_eps=1e-6, fp32_acc=True)
            exchange(o, stats)
        assert_equal(result, layer.call(1, rms_eps=1e-6, fp32_acc=True))
        dataset = Dataset(folder)
        assert {workload.definition["name"] for workload in dataset.workloads()} == {
            f"all_reduce_h{WIDTH}_ws{size}_fp16_fp32_acc",
            f"fused_add_rmsnorm_h{WIDTH}_fp16",
            f"decode_cp_a2a_alltoall_d8_s2_ws{size}_fp16",
        }
        if dist.get_rank() == 0:  # a replay that communicated would find nobody
            statuses = [replay(dataset, workload, device)["status"] for workload in dataset.workloads()]
            assert statuses == ["PASSED"] * 3
    assert_equal(layer.call(0), layer.sum)


def check_expert_shares_sum_to_the_layer(device):
    dtype, experts = torch.float32 if device.type == "cpu" else torch.bfloat16, 8
    w1, w2 = ((torch.randn(experts, rows, 128) / 11).to(device, dtype) for rows in (256, 128))
    hidden, logits = (torch.randn(9, width).to(device, dtype) for width in (128, experts))
    routing, count = route(logits, top_k=3), experts // dist.get_world_size()
    first = dist.get_rank() * count
    share = prepare_experts(
        w1[first : first + count], w2[first : first + count], first_expert=first, total_experts=experts
    )
    total = allreduce_fusion(moe(hidden, routing, share), create_allreduce_fusion_workspace(), 0)

    def layer(dtype):
        up, gate = torch.einsum("tkih,th->tki", w1.to(dtype)[routing.ids], hidden.to(dtype)).chunk(2, -1)
        results = torch.einsum("tkhi,tki->tkh", w2.to(dtype)[routing.ids], silu(gate) * up)
        return (results * routing.weights.to(dtype)[..., None]).sum(1)

    assert_matches(total, layer(torch.float64), layer(dtype))


def check_sharded_keys_merge_to_the_attention(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    dtype, tokens, heads = torch.bfloat16, 3, 8
    for keys in 37, 1:  # with one key, the other ranks have none
        q, k, v = (torch.randn(rows, heads, 64).to(device, dtype) for rows in (tokens, keys, keys))
        o, lse = attention(q, k[rank::size].clone(), v[rank::size].clone(), return_lse=True)
        o, lse = exchange(*(x.unflatten(1, (size, -1)).transpose(1, 2) for x in (o, lse[..., None])))
        merged, _ = merge_states(o.transpose(1, 2), lse[..., 0].transpose(1, 2))
        mine = [x.transpose(0, 1).chunk(size)[rank] for x in (q, k, v)]
        exact = scaled_dot_product_attention(*(x.double() for x in mine))
        in_16_bits = (mine[0] @ mine[1].mT / 8).softmax(-1) @ mine[2]
        assert_matches(merged.transpose(0, 1), exact, in_16_bits)


def check_the_manuals_examples(device):
    page, names = Path(__file__).parents[1] / "docs/distributed.md", {}
    examples = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    with mock.patch.object(dist, "init_process_group"):
        exec(examples, names)
    size = dist.get_world_size()
    assert (names["residual"] == 1 + sum(range(size))).all()
    whole = attention(names["q"].float(), names["keys"].float(), names["values"].float())
    assert_matches(names["out"], whole.chunk(size, 1)[dist.get_rank()])


def check_a_stalled_rank_ends_in_an_error(device):
    group = dist.new_group(timeout=datetime.timedelta(seconds=COLLECTIVE_SECONDS))
    dist.barrier(group)
    group.set_timeout(datetime.timedelta(seconds=1))  # only now: ranks may be slower than this to connect
    layer = Layer(device, group=group)
    if dist.get_rank() != 1:
        with pytest.raises(RuntimeError):
            layer.call(1)
    dist.barrier()


def check_a_dead_rank_ends_in_an_error(device):
    layer, o, stats = new_arguments(device)
    groups = [dist.new_group() for _ in range(2)]
    for group in groups:
        dist.barrier(group)
    if dist.get_rank() == 1:
        return  # this is the job's last check, so the process now exits, with no goodbye to its peers
    layer.workspace, start = create_allreduce_fusion_workspace(group=groups[0]), time.monotonic()
    with pytest.raises(RuntimeError):
        exchange(o, stats, group=groups[1])
    with pytest.raises(RuntimeError):
        layer.call(1)
    assert time.monotonic() - start < COLLECTIVE_SECONDS / 2


CHECKS = [
    check_the_sum,
    check_fp32_acc_rounds_once,
    check_the_norm_into_any_outputs,
    check_a_residual_that_is_a_view_of_the_input,
    check_the_weight_bias,
    check_fp8,
    check_fp4,
    check_views,
    check_the_exchange,
    check_one_ranks_refused_or_dry_calls_send_nothing,
    check_a_recording_replays_on_one_process,
    check_expert_shares_sum_to_the_layer,
    check_sharded_keys_merge_to_the_attention,
]


@pytest.mark.parametrize("size", [2, 4])
def test_on_gloo(size):
    slow = [check_the_launchers, check_torch_compile] if size == 2 else []
    faults = [check_a_stalled_rank_ends_in_an_error, check_a_dead_rank_ends_in_an_error]
    run_on_ranks([*CHECKS, check_groups_of_some_ranks, check_the_manuals_examples, *slow, *faults], size)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_on_nccl(size):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    run_on_ranks([*CHECKS, check_a_cuda_graph, check_torch_compile], size, "cuda")


# One process


def mistakes(device):
    x = torch.ones(ROWS, WIDTH, dtype=torch.float16, device=device)
    scales, elsewhere = torch.zeros(128, 8, dtype=torch.uint8, device=device), x.to("meta")
    fp4 = dict(scale_out=scales, scale_factor=1.0)
    return [
        (4, {}, NotImplementedError, "pattern is 4, but only patterns 0 to 3"),
        (15, {}, ValueError, "pattern is 15"),
        (0, dict(residual_in=x), ValueError, "residual_in was given, but pattern 0"),
        (0, dict(output=x[1:]), ValueError, "output has shape"),
        (0, dict(output=elsewhere), ValueError, "output is on meta"),
        (1, dict(output=x), ValueError, "output was given, but pattern 1"),
        (1, dict(scale_factor=2.0), ValueError, "scale_factor was given"),
        (1, dict(shared_expert_output=x), ValueError, "shared_expert_output was given"),
        (1, dict(residual_in=None), TypeError, "residual_in is a NoneType"),
        (1, dict(residual_out=x.float()), ValueError, "residual_out has dtype"),
        (1, dict(rms_gamma=x[0, 1:]), ValueError, "rms_gamma has shape"),
        (1, dict(rms_gamma=elsewhere[0]), ValueError, "rms_gamma is on meta"),
        (1, dict(rms_eps=None), TypeError, "rms_eps is a NoneType"),
        (1, dict(norm_out=x, residual_out=x), ValueError, "norm_out is also residual_out"),
        (1, dict(norm_out=x, residual_out=x[:]), ValueError, "norm_out is also residual_out"),
        (2, {}, TypeError, "scale_factor is a NoneType"),
        (2, dict(scale_factor=0.0), ValueError, "scale_factor is 0.0"),
        (2, dict(scale_factor=x[0].float()), ValueError, "scale_factor has shape"),
        (2, dict(scale_factor=1.0, quant_out=x), ValueError, "quant_out has dtype"),
        (2, fp4, ValueError, "scale_out was given"),
        (3, dict(scale_factor=1.0), TypeError, "scale_out is a NoneType"),
        (3, fp4 | dict(scale_out=scales[1:]), ValueError, "needs 1024 contiguous bytes"),
        (3, fp4 | dict(layout_code=1), NotImplementedError, "SWIZZLED_8x4"),
        (3, fp4 | dict(layout_code=3), ValueError, "layout_code is 3"),
    ]


def test_a_workspace_needs_a_process_group_unless_it_is_alone():
    with pytest.raises(ValueError, match="world_size is 2, but must be 1 until"):
        create_allreduce_fusion_workspace(world_size=2, rank=0)
    with pytest.raises(NotImplementedError, match="top_k was given"):
        create_allreduce_fusion_workspace(world_size=1, top_k=8)
    with pytest.raises(TypeError, match="workspace is a Tensor"):
        allreduce_fusion(torch.ones(2, 8), torch.ones(8), 0)
    workspace = create_allreduce_fusion_workspace("trtllm", 1, 0, 16, 64, torch.bfloat16)
    fits = [workspace.is_buffer_size_sufficient(ranks, 10**6, 8192, torch.float32) for ranks in (1, 2)]
    assert fits == [True, False]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(cp_size=2), ValueError, r"partial_o has shape \(3, 1, 8\), but needs \[.., 2, D\]"),
        (dict(partial_o=torch.ones(3, 1, 7)), ValueError, "an even D"),
        (dict(softmax_stats=torch.ones(2, 1, 2)), ValueError, "softmax_stats has shape"),
        (dict(softmax_stats=torch.ones(3, 1, 2).half()), ValueError, "softmax_stats has dtype"),
        (dict(softmax_stats=torch.ones(3, 1, 2, device="meta")), ValueError, "softmax_stats is on meta"),
        (dict(cp_rank=1), ValueError, "cp_rank is 1"),
        (dict(out=torch.ones(3, 1, 8)), TypeError, "must be a pair"),
        (dict(out=(torch.ones(3, 1, 8),) * 2), ValueError, r"out\[1\] has shape"),
        (dict(partial_o=torch.ones(3, 1, 2), out=(torch.ones(3, 1, 2),) * 2), ValueError, r"is also out\[1\]"),
    ],
)
def test_a_bad_exchange_is_refused(change, error, message):
    arguments = dict(partial_o=torch.ones(3, 1, 8), softmax_stats=torch.ones(3, 1, 2), cp_rank=0, cp_size=1)
    with pytest.raises(error, match=message):
        decode_cp_a2a_alltoall(workspace=None, **arguments | change)


def test_apply_swaps_the_sum_and_keeps_the_norm():
    x, residual = torch.randn(2, ROWS, WIDTH)
    workspace = create_allreduce_fusion_workspace(world_size=1)
    with fi_trace.applied({f"all_reduce_h{WIDTH}_ws1_fp32": lambda term: 3 * term}):
        result = allreduce_fusion(x, workspace, 1, residual_in=residual, rms_gamma=x[0])
    assert_matches(result, rms_norm(3 * x.double() + residual, (WIDTH,), x[0].double(), 1e-6))


def test_importing_fi_core_leaves_comm_alone():
    job = run_python("-c", "import sys, fi_core; print('fi_core.comm' in sys.modules)")
    assert job.stdout == "False\n", job.stderr
