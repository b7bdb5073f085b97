"""Definitions of routing and experts: the canonical ones, and one for each method and format."""

import pytest
import torch

import fi_trace
from fi_core.testing import assert_matches
from fi_moe import RoutingMethodType, expert_rows, moe, route, trtllm_fp8_block_scale_moe
from gemm_cases import BF16, E4M3, FP32
from moe_cases import CASES, Form, Layer
from trace_cases import command

CPU = torch.device("cpu")
FORMS = list(dict.fromkeys(form for form, _ in CASES))
INPUTS = {
    "routing_logits": ("seq_len num_experts", "float32"),
    "routing_bias": ("num_experts", "bfloat16"),
    "hidden_states": ("seq_len hidden_size", "float8_e4m3fn"),
    "hidden_states_scale": ("num_hidden_blocks seq_len", "float32"),
    "gemm1_weights": ("num_local_experts gemm1_out_size hidden_size", "float8_e4m3fn"),
    "gemm1_weights_scale": ("num_local_experts num_gemm1_out_blocks num_hidden_blocks", "float32"),
    "gemm2_weights": ("num_local_experts hidden_size intermediate_size", "float8_e4m3fn"),
    "gemm2_weights_scale": ("num_local_experts num_hidden_blocks num_intermediate_blocks", "float32"),
    "local_expert_offset": ("", "int32"),
    "routed_scaling_factor": ("", "float32"),
}


def run_of(definition):
    namespace = {}
    exec(definition["reference"], namespace)
    return namespace["run"]


def definition_of(tensors, experts, top_k, method, groups=None, kept_groups=None):
    w2 = tensors[6]
    return trtllm_fp8_block_scale_moe.fi_trace(
        **dict(zip(INPUTS, tensors, strict=False)), num_experts=experts, top_k=top_k, n_group=groups,
        topk_group=kept_groups, intermediate_size=w2.shape[2], local_expert_offset=0, local_num_experts=len(w2),
        routed_scaling_factor=2.5, routing_method_type=method,
    )  # fmt: skip


def model_sized(experts, local, h, i):
    shapes = [(5, experts), (experts,), (5, h), (h // 128, 5)]
    shapes += [(local, 2 * i, h), (local, i // 64, h // 128), (local, h, i), (local, h // 128, i // 128)]
    dtypes = FP32, BF16, *[E4M3, FP32] * 3
    return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in zip(shapes, dtypes, strict=True)]


def test_the_canonical_definitions():
    definition = definition_of(model_sized(256, 32, 7168, 2048), 256, 8, RoutingMethodType.DeepSeekV3, 8, 4)
    assert definition["name"] == "moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048"
    declared = [(key, (" ".join(x["shape"] or ()), x["dtype"])) for key, x in definition["inputs"].items()]
    assert declared == list(INPUTS.items())
    [(key, output)] = definition["outputs"].items()
    assert (key, output["shape"], output["dtype"]) == ("output", ["seq_len", "hidden_size"], "bfloat16")
    assert definition["axes"].keys() == {axis for axes, _ in INPUTS.values() for axis in axes.split()}
    assert definition["op_type"] == "moe"

    renormalized = definition_of(model_sized(128, 128, 2048, 768), 128, 8, RoutingMethodType.Renormalize)
    assert renormalized["name"] == "moe_fp8_block_scale_renorm_topk8_e128_h2048_i768"


def test_the_canonical_run_on_other_scalars_than_the_traced_ones():
    layer = Layer(Form("fp8_128x128", "fp8_1x128"), CPU, first=4)
    hidden, real, _ = layer.inputs(9)
    logits, bias = torch.randn(9, 16), torch.randn(16).div(8).bfloat16()
    tensors = [
        logits,
        bias,
        hidden.data,
        hidden.scales.T,
        layer.w1.data,
        layer.w1.scales,
        layer.w2.data,
        layer.w2.scales,
    ]
    run = run_of(definition_of(tensors, 16, 4, RoutingMethodType.DeepSeekV3, 4, 2))
    routing = route(logits, 4, "deepseek_v3", bias=bias, groups=4, kept_groups=2, scale=1.5)
    assert_matches(run(*tensors, 4, 1.5), *layer.expected(real, routing))


def test_each_method_has_its_own_definitions():
    tensors, names = model_sized(16, 4, 256, 128), set()
    for method in list(RoutingMethodType)[:10]:
        logits, alone = torch.randn(3, 16), route.fi_trace(logits=tensors[0], top_k=1, method=method)
        scalars = [1.0] * ("routed_scaling_factor" in alone["inputs"])
        assert all(map(torch.equal, run_of(alone)(logits, *scalars), route(logits, 1, method)))
        names |= {alone["name"], definition_of(tensors, 16, 1, method)["name"]}
    assert len(names) == 20


@pytest.mark.parametrize("function", [moe, expert_rows])
def test_each_form_has_its_own_definition_which_replays(function, tmp_path):
    with fi_trace.record(tmp_path):
        for form in FORMS:
            layer = Layer(form, CPU, count=3, hidden_size=128, intermediate_size=64)
            hidden, _, routing = layer.inputs(4)
            function(hidden, routing, layer.experts)
    assert len(list(tmp_path.glob("definitions/moe/*.json"))) == len(FORMS)
    assert f"{len(FORMS)} of {len(FORMS)} workloads passed" in command("replay", tmp_path, "--device", "cpu")
