"""Each dtype, layout, option and tile compiles two kernels on a GPU, so the tests with a `device` share a few."""

from functools import partial

import pytest
import torch

import fi_core
import fi_moe
from fi_core.testing import assert_matches
from fi_moe import ActivationType
from moe_adapter_cases import BF16, DEEPSEEK, Layer, on, routed_by, run

MANY = 1100  # tokens that give each expert hundreds of rows
RELU2 = ActivationType.Relu2
GPT_OSS = dict(is_biased=True, hidden=160, inner=96)  # off the grid of the scales' tiles, as 2880 is
Ranked = partial(Layer, first=4)
# A layer, and how its weights are arranged.
TRTLLM = {
    "bf16": (Layer, dict(in_blocks=True)),
    "bf16, many rows": (partial(Layer, tokens=MANY, inner=192), dict(in_blocks=True)),
    "bf16 relu2, whole rows": (partial(Layer, activation=RELU2, inner=96), {}),
    "deepseek": (partial(Layer, DEEPSEEK, "fp8_1x128"), dict(is_shuffled=False)),
    "deepseek from bf16": (partial(Layer, DEEPSEEK), dict(is_shuffled=False)),
    "deepseek shuffled, many rows": (partial(Layer, DEEPSEEK, "fp8_1x128", MANY, inner=256), dict(in_blocks=True)),
    "deepseek, a shuffle across the halves": (partial(Layer, DEEPSEEK, "fp8_1x128", inner=72), {}),
    "deepseek, one block deep": (partial(Layer, DEEPSEEK, "fp8_1x128", hidden=128), dict(in_blocks=True)),
    "mxfp8 geglu": (partial(Layer, "mxfp8", "mxfp8", activation=ActivationType.Geglu), {}),
    "fp8": (partial(Layer, "fp8", "fp8"), {}),
    "fp8 relu2, many rows": (partial(Layer, "fp8", "fp8", MANY, RELU2), {}),
    "mxfp4": (partial(Layer, "mxfp4", **GPT_OSS), {}),
    "mxfp4 from mxfp8": (partial(Layer, "mxfp4", "mxfp8", **GPT_OSS), {}),
    "mxfp4, many rows": (partial(Layer, "mxfp4", tokens=MANY, **GPT_OSS), {}),
    "nvfp4": (partial(Layer, "nvfp4", "nvfp4", **GPT_OSS), {}),
    "nvfp4 from bf16": (partial(Layer, "nvfp4", **GPT_OSS), {}),
}
CUTLASS = {
    "bf16": Ranked,
    "fp16 with biases": partial(Ranked, dtype=torch.float16, activation=ActivationType.SwigluBias, **GPT_OSS),
    "fp8": partial(Ranked, "fp8", "fp8"),
    "deepseek": partial(Ranked, DEEPSEEK),
    "mxfp4": partial(Ranked, "mxfp4", is_biased=True, inner=384),
}


def only(result):
    [out] = result if isinstance(result, list) else [result]
    return out


def same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_routed", [False, True], ids=["logits", "ids"])
@pytest.mark.parametrize("case", TRTLLM)
def test_trtllm(case, is_routed, device):
    make, arrangement = TRTLLM[case]
    layer = make()
    if not is_routed:
        layer.ids, layer.weights = routed_by(1, layer.logits, layer.top_k)
    result = run(layer.trtllm(is_routed, **arrangement), device)
    assert isinstance(result, list) == ("fp4" in case)
    layer.check(only(result))


@pytest.mark.parametrize(("is_shuffled", "in_blocks"), [(True, False), (False, True)])
def test_deepseek_takes_either_rearrangement_alone(is_shuffled, in_blocks):
    layer = Layer(DEEPSEEK, "fp8_1x128")
    layer.check(run(layer.trtllm(True, is_shuffled, in_blocks)))


@pytest.mark.parametrize("format", [None, DEEPSEEK, "mxfp8"])
def test_trtllm_shapes_swiglu_without_biases(format):
    layer = Layer(format)
    layer.is_shaped = True
    layer.check(run(layer.trtllm(True)))


@pytest.mark.parametrize("method", range(10))
def test_each_routing_method(method):
    layer, bias = Layer(top_k=1 if method == 3 else 2, tokens=20), torch.randn(8) / 4
    layer.ids, layer.weights = routed_by(method, layer.logits, layer.top_k, bias, *(4, 2) * (method == 2), scale=2.5)
    replay = torch.full((22, layer.top_k), -7, dtype=torch.int16)
    settings = dict(routing_bias=bias, n_group=4, topk_group=2, routed_scaling_factor=2.5, routing_replay_out=replay)
    layer.check(run(layer.trtllm(), routing_method_type=fi_moe.RoutingMethodType(method), **settings))
    assert replay.tolist() == layer.ids.tolist() + [[-7] * layer.top_k] * 2


def test_sigmoid_weights_may_stay_unnormalised():
    layer = Layer()
    layer.ids, layer.weights = routed_by(6, layer.logits, 2, normalize=False)
    layer.check(run(layer.trtllm(), routing_method_type=6, norm_topk_prob=False))


@pytest.mark.parametrize("is_routed", [False, True], ids=["logits", "ids"])
def test_llama4_weighs_the_input(is_routed, device):
    layer = Layer("fp8", "fp8", top_k=1, tokens=14)
    layer.ids, weights = routed_by(3, layer.logits, 1)
    layer.weights = weights.bfloat16().float() if is_routed else weights
    out = run(layer.trtllm(is_routed), device, routing_method_type=3, use_routing_scales_on_input=True)
    layer.check(out, on_input=True)


@pytest.mark.parametrize("is_routed", [False, True], ids=["logits", "ids"])
def test_without_the_final_sum(is_routed, device):
    layer = Layer()
    rows, weights, places = on("cpu", run(layer.trtllm(is_routed, in_blocks=True), device, do_finalize=False))
    is_local = ((layer.ids >= 2) & (layer.ids < 6)).flatten()
    assert places.dtype is torch.int32 and torch.equal(places != -1, is_local)
    assert weights.dtype is BF16 and weights.is_contiguous()
    assert_matches(weights, layer.weights)
    exact, rounded = (layer.slot_results(flag).flatten(0, 1)[is_local] for flag in (False, True))
    assert_matches(rows[places[is_local]], exact, rounded)


def test_every_form_of_topk_ids(device):
    layer = Layer()
    layer.weights[0] *= -1
    layer.ids[1] = -1
    call = layer.trtllm(True, in_blocks=True)
    out, replay = torch.empty(7, 256, dtype=BF16, device=device), torch.zeros(9, 2, dtype=torch.int16, device=device)
    assert run(call, device, output=out, routing_replay_out=replay) is out
    layer.check(out)
    assert replay.tolist() == layer.ids.tolist() + [[0, 0]] * 2
    words = call.keywords["topk_ids"]
    for form in (
        (layer.ids, layer.weights),
        (layer.ids.long(), layer.weights.bfloat16()),
        words.long(),
        words.T.contiguous().T,
    ):
        same_bits(run(call, device, topk_ids=form), out)


@pytest.mark.parametrize("is_routed", [False, True], ids=["logits", "ids"])
@pytest.mark.parametrize("case", ["mxfp4", "nvfp4 from bf16", "mxfp4 from mxfp8", "nvfp4"])
def test_fp4_hidden_scales_eagerly_and_compiled(case, is_routed, device):
    """They are left out for bf16 states, and may be flat for others."""
    call = TRTLLM[case][0]().trtllm(is_routed)
    given = on(device, call.keywords)
    scales = given.get("hidden_states_scale")
    expected = call.func(**given)
    same_bits(call.func(**given | {"hidden_states_scale": scales if scales is None else scales.flatten()}), expected)
    torch.compiler.reset()
    same_bits(torch.compile(call.func, fullgraph=True, backend="aot_eager")(**given), expected)


@pytest.mark.parametrize("case", CUTLASS)
def test_cutlass(case, device):
    layer = CUTLASS[case]()
    out = torch.empty(7, layer.hidden, dtype=layer.dtype, device=device)
    [result] = run(layer.cutlass(), device, output=out)
    assert result is out
    layer.check(out)


@pytest.mark.parametrize("case", CUTLASS)
def test_cutlass_compiles_whole(case):
    call = CUTLASS[case]().cutlass()
    torch.compiler.reset()
    same_bits(torch.compile(call.func, fullgraph=True, dynamic=True, backend="aot_eager")(**call.keywords), call())


@pytest.mark.parametrize("activation", [ActivationType.Geglu, ActivationType.GegluTanh, RELU2])
def test_cutlass_activations(activation):
    layer = Ranked(activation=activation)
    layer.check(*run(layer.cutlass()))


def test_only_the_first_tensor_parallel_rank_adds_the_last_bias():
    layer = Ranked(is_biased=True)
    call = layer.cutlass()
    layer.check(*run(call, tp_size=2))
    layer.b2 = 0 * layer.b2
    layer.check(*run(call, tp_size=2, tp_rank=1))


def test_interleaved_mxfp4_keeps_large_scales(device):
    layer = CUTLASS["mxfp4"]()
    layer.w2_scales, layer.real_w2 = layer.w2_scales + 30, layer.real_w2 * 2**30
    call = layer.cutlass()
    assert call.keywords["fc2_expert_weights"].shape == layer.w2.shape
    assert call.keywords["quant_scales"][1].shape == (4, 256 // 64, 384 // 128, 16, 4)
    layer.check(*run(call, device))


@pytest.mark.parametrize("activation", [ActivationType.Swiglu, ActivationType.GegluTanh, RELU2])
def test_cute_dsl(activation, device):
    layer = Layer(activation=activation, hidden=200, inner=96)
    layer.check(run(layer.cute_dsl(), device, use_fused_finalize=False))


def test_cute_dsl_takes_floats_for_swiglu(device):
    layer = Layer(tokens=MANY, dtype=torch.float16, inner=160)
    layer.is_shaped, (layer.alpha, layer.beta, layer.limit) = True, torch.tensor([[1.702], [1], [1.5]]).expand(3, 4)
    call, out = layer.cute_dsl(), torch.empty(MANY, 256, dtype=torch.float16, device=device)
    given = on(device, call.keywords) | dict(swiglu_alpha=1.702, swiglu_beta=1, swiglu_limit=1.5)
    assert call.func(**given, moe_output=out) is out
    layer.check(out)
    torch.compiler.reset()
    same_bits(torch.compile(call.func, fullgraph=True, backend="aot_eager")(**given), out)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_fused_topk_deepseek(dtype, device):
    logits, bias = torch.randn(9, 256).to(dtype), torch.randn(256).to(dtype) / 4
    ids, weights = routed_by(2, logits, 8, bias, 8, 4, 2.5)
    values, indices, replay = (torch.zeros(9, 8, dtype=x, device=device) for x in (dtype, torch.int32, torch.int16))
    inputs = on(device, (logits, bias))
    assert fi_moe.fused_topk_deepseek(*inputs, 8, 4, 8, 2.5, values, indices, routing_replay_out=replay) is None
    assert indices.tolist() == replay.tolist() == ids.tolist()
    assert_matches(values, weights)


WAYS = {"cutlass": Layer.cutlass, "cute_dsl": Layer.cute_dsl, "trtllm": partial(Layer.trtllm, is_routed=True)}


def test_padding_ids_add_nothing(device):
    layer = Ranked(tokens=16)
    layer.ids = 4 + layer.ids % 4
    layer.ids[::2], layer.ids[1, 0] = -1, -1
    [out] = run(layer.cutlass(), device)
    layer.check(out)
    assert not out[::2].any() and out[1::2].any(1).all()
    assert not run(layer.cutlass(), device, token_selected_experts=torch.full_like(layer.ids, -1))[0].any()


@pytest.mark.parametrize("tokens", [256, 257])
def test_an_expert_that_is_chosen_twice_counts_twice(tokens, device):
    layer = Ranked(tokens=tokens)
    layer.ids[:, 1] = layer.ids[:, 0]
    layer.check(*run(layer.cutlass(), device))


@pytest.mark.parametrize("way", ["cutlass", "trtllm"])
def test_an_all_zero_fp8_expert_adds_zero(way, device):
    layer = Ranked(DEEPSEEK)
    layer.ids[:, 0], layer.ids[0, 1] = 5, 5
    for tensor in layer.w1.view(torch.uint8), layer.w1_scales, layer.real_w1:
        tensor[1] = 0
    out = only(run(layer.cutlass() if way == "cutlass" else layer.trtllm(True, is_shuffled=False), device))
    layer.check(out)
    assert not out[0].any()


@pytest.mark.parametrize("way", [*WAYS.values(), Layer.trtllm], ids=[*WAYS, "trtllm from logits"])
def test_no_tokens(way, device):
    assert only(run(way(Ranked(tokens=0)), device)).shape == (0, 256)


@pytest.mark.parametrize("case", TRTLLM)
def test_trtllm_reads_weights_where_they_lie(case):
    make, arrangement = TRTLLM[case]
    call, seen = make().trtllm(**arrangement), []
    with fi_core.observe(lambda call, proceed: seen.append(call.arguments)):
        call()
    [arguments] = seen
    passed = {x.data_ptr() for x in arguments.values() if isinstance(x, torch.Tensor)}
    assert {x.data_ptr() for x in call.keywords.values() if isinstance(x, torch.Tensor)} <= passed


def test_each_format_and_layout_has_its_own_definition():
    calls = [make().trtllm(**arrangement) for case, (make, arrangement) in TRTLLM.items() if case != "mxfp4, many rows"]
    calls += [make().cutlass() for make in CUTLASS.values()] + [Ranked().cute_dsl()]
    names = [call.func.fi_trace(**call.keywords)["name"] for call in calls]
    assert len(set(names)) == len(names), names


def test_interleaving_scales_has_a_definition():
    scales = torch.zeros(2, 128, 4, dtype=torch.uint8)
    assert fi_moe.interleave_moe_scales_for_sm90_mixed_gemm.fi_trace(scales=scales)["op_type"] == "rearrange"
