"""`moe` and `expert_rows` against the definition in float64, on ordinary and on awkward inputs."""

import dataclasses

import pytest
import torch

import fi_core
from fi_core.testing import assert_matches
from fi_gemm import Quantized
from fi_moe import Routing, expert_rows, moe, prepare_experts, route
from gemm_cases import BF16, E4M3, FP16, surrounded
from moe_cases import CASES, DEEPSEEK, GPT_OSS, PLAIN, Form, Layer
from views import assert_margin_untouched

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero) encountered")
each_model = pytest.mark.parametrize("form", [PLAIN, DEEPSEEK, GPT_OSS], ids=str)
CPU = torch.device("cpu")


def skip_in_the_interpreter(request, form, tokens):
    if "kernel_device" in request.fixturenames and not torch.cuda.is_available():
        if tokens > 60:
            pytest.skip("too slow for Triton's interpreter")
        if form.hidden in ("mxfp8", "nvfp4"):
            pytest.skip("widens to bf16, which Triton's interpreter cannot multiply")


@pytest.mark.parametrize(("form", "tokens"), CASES, ids=str)
def test_forms(form, tokens, any_device, request):
    skip_in_the_interpreter(request, form, tokens)
    layer = Layer(form, any_device)
    assert_margin_untouched(layer.check(*layer.inputs(tokens)))


@pytest.mark.parametrize("form", [DEEPSEEK._replace(hidden="fp8_1x128"), Form("fp8", "fp8")], ids=str)
def test_the_reference_quantises_the_intermediate(form):
    layer = Layer(form, CPU, is_summable=True)
    hidden, real, routing = layer.inputs(4)
    rows, slot_rows = expert_rows(hidden, routing, layer.experts)
    assert_matches(rows[slot_rows], layer.slot_results(real, routing.ids, rounds=True))


@each_model
@pytest.mark.parametrize(("hidden_size", "intermediate_size"), [(2880, 2880), (160, 96)])
def test_sizes_off_the_tiles(form, hidden_size, intermediate_size, device):
    layer = Layer(form, device, 2, hidden_size, intermediate_size)
    layer.check(*layer.inputs(4))


def test_tiny_odd_sizes(any_device):
    layer = Layer(PLAIN, any_device, 3, 21, 5)
    layer.check(*layer.inputs(5, top_k=3))


def test_many_experts(device):
    layer = Layer(PLAIN, device, 384, 64, 32)
    layer.check(*layer.inputs(33, top_k=8))


def test_a_share_of_the_experts(any_device):
    layer = Layer(PLAIN, any_device, first=6)
    hidden, real, routing = layer.inputs(12, experts=18)
    routing.ids[:3] = torch.tensor([[5, 12], [6, 11], [2**31 - 1, -(2**31)]])
    assert not layer.check(hidden, real, routing)[[0, 2]].any()


@each_model
def test_padding_ids_add_nothing(form, any_device):
    layer = Layer(form, any_device)
    hidden, real, routing = layer.inputs(16)
    routing.ids[::2], routing.ids[1, 0] = -1, -1
    routing.weights[routing.ids < 0] = torch.nan
    assert not layer.check(hidden, real, routing)[::2].any()
    routing.ids[:] = -1
    assert not layer.check(hidden, real, routing).any()


@pytest.mark.parametrize("form", [PLAIN, DEEPSEEK], ids=str)
@pytest.mark.parametrize("tokens", [256, 257])
def test_an_expert_chosen_twice_counts_twice(form, tokens, device):
    layer = Layer(form, device)
    hidden, real, routing = layer.inputs(tokens)
    routing.ids[::2, 1] = routing.ids[::2, 0]
    layer.check(hidden, real, routing)


@each_model
@pytest.mark.parametrize("tokens", [12, 2100])
def test_every_token_on_one_expert(form, tokens, device):
    layer = Layer(form, device)
    hidden, real, routing = layer.inputs(tokens)
    routing.ids[:] = 4
    layer.check(hidden, real, routing)


@pytest.mark.gpu
@pytest.mark.parametrize("skew", [0, 2])
def test_experts_of_about_256_rows(skew):
    layer = Layer(PLAIN, torch.device("cuda"), 128, 1032, 248)
    hidden, real, routing = layer.inputs(4096, top_k=8)
    routing.ids.copy_((torch.randn(4096, 128) + skew * torch.randn(128)).topk(8).indices)
    with fi_core.record_specs() as specs:
        layer.check(hidden, real, routing)
    if fi_core.card_of("cuda").arch == 90:
        assert [spec.constants["tokens"] for spec in specs if spec.compiler == "cute"] == [144, 288]


def test_experts_with_no_token_are_not_read(any_device):
    layer = Layer(PLAIN, any_device)
    layer.w1[[0, 3, 5]], layer.w2[[0, 3, 5]] = torch.nan, torch.nan
    layer.prepare()
    hidden, real, (ids, weights) = layer.inputs(12, experts=3)
    layer.check(hidden, real, Routing(2**ids, weights))


def test_an_expert_of_zeros_adds_nothing(any_device):
    layer = Layer(DEEPSEEK, any_device)
    for tensor in layer.w1.data.view(torch.uint8), layer.w1.scales, layer.real_w1:
        tensor[2] = 0
    layer.prepare()
    hidden, real, routing = layer.inputs(12)
    routing.ids[:6, 0], routing.ids[0], hidden[7], real[7] = 2, 2, 0, 0
    out = layer.check(hidden, real, routing)
    assert out.isfinite().all() and not out[[0, 7]].any()


@each_model
def test_no_tokens(form, any_device):
    layer = Layer(form, any_device)
    hidden, _, routing = layer.inputs(0)
    assert moe(hidden, routing, layer.experts).shape == (0, 256)
    assert [x.shape for x in expert_rows(hidden, routing, layer.experts)] == [(0, 256), (0, 2)]


@each_model
@pytest.mark.parametrize("tokens", [12, 2100])
def test_bad_values_stay_in_their_token(form, tokens, any_device, request):
    skip_in_the_interpreter(request, form, tokens)
    layer = Layer(form, any_device)
    hidden, _, routing = layer.inputs(tokens)
    clean = moe(hidden, routing, layer.experts)
    hidden[0, 3], hidden[2], hidden[4], routing.weights[6, 1] = torch.nan, torch.inf, 6e4, torch.nan
    out = moe(hidden, routing, layer.experts)
    assert out[6].isnan().all() and (form.is_shaped or out[0].isnan().all())  # a clamp may drop NaN
    assert torch.equal(out[1::2], clean[1::2]) and torch.equal(out[8:], clean[8:])


def test_long_ids_and_short_weights_with_any_strides(any_device):
    layer = Layer(PLAIN, any_device)
    hidden, real, (ids, weights) = layer.inputs(12)
    ids = ids.long().T.contiguous().T
    ids[0, 0] += 2**32  # no local expert, though its low half names one
    layer.check(hidden, real, (ids, surrounded(weights.to(layer.dtype), "transposed")))


def test_short_ids(any_device):
    layer = Layer(PLAIN, any_device)
    hidden, real, (ids, weights) = layer.inputs(12)
    ids[0, 0] = -1
    layer.check(hidden, real, (ids.short(), weights))


def test_misaligned_states_and_output(any_device):
    layer = Layer(PLAIN, any_device)
    hidden, real, routing = layer.inputs(12)
    out = moe(surrounded(hidden, "transposed"), routing, layer.experts, out=surrounded(hidden, "misaligned"))
    assert_matches(out, *layer.expected(real, routing))
    assert_margin_untouched(out)


def test_the_output_may_be_the_input(any_device):
    layer = Layer(PLAIN, any_device)
    hidden, _, routing = layer.inputs(12)
    expected = moe(hidden, routing, layer.experts)
    assert moe(hidden, routing, layer.experts, out=hidden) is hidden and torch.equal(hidden, expected)


@each_model
def test_rows_without_the_sum(form, any_device):
    layer = Layer(form, any_device, first=1)
    hidden, real, routing = layer.inputs(12, experts=8)
    rows, slot_rows = expert_rows(hidden, routing, layer.experts)
    is_local = (routing.ids >= 1) & (routing.ids < 7)
    assert rows.shape == (24, 256) and (slot_rows[~is_local] == -1).all() and not is_local.all()
    exact, usual = (layer.slot_results(real, routing.ids, rounds)[is_local] for rounds in (False, True))
    assert_matches(rows[slot_rows[is_local]], exact, usual)


def test_the_sum_follows_the_order_of_the_slots(any_device):
    layer = Layer(PLAIN, any_device)
    hidden, _, (ids, _) = layer.inputs(8, top_k=3)
    ids[:, 1] = ids[:, 0]
    weights = torch.tensor([2.0**40, -(2.0**40), 1], device=any_device).expand(8, 3)  # any other order loses the last
    rows, slot_rows = expert_rows(hidden, (ids, weights), layer.experts)
    assert_matches(moe(hidden, (ids, weights), layer.experts), rows[slot_rows[:, 2]].double())


@each_model
@pytest.mark.parametrize("tokens", [12, 2100])
def test_results_repeat_bit_for_bit(form, tokens, device):
    layer = Layer(form, device)
    hidden, _, routing = layer.inputs(tokens)
    first, *others = (moe(hidden, routing, layer.experts) for _ in range(20 if device.type == "cuda" else 2))
    assert all(torch.equal(first, other) for other in others)


@each_model
def test_batch_invariance(form, device):
    layer = Layer(form, device)
    hidden, real, routing = layer.inputs(700 if device.type == "cuda" else 40)
    whole = layer.check(hidden, real, routing, batch_invariant=True)
    for part in slice(0, 1), slice(17, 30), slice(-1, None):
        alone = moe(hidden[part], [x[part] for x in routing], layer.experts, batch_invariant=True)
        assert torch.equal(alone, whole[part])


@pytest.mark.gpu
@each_model
@pytest.mark.parametrize("tokens", [12, 2100])
def test_one_graph_serves_any_routing(form, tokens):
    layer = Layer(form, torch.device("cuda"))
    hidden, real, routing = layer.inputs(tokens)
    moe(hidden, routing, layer.experts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = moe(hidden, routing, layer.experts)
    for least, most in (0, 6), (5, 6), (-1, 0), (-1, 9), (1, 3):
        routing.ids.random_(least, most)
        graph.replay()
        assert_matches(out, *layer.expected(real, routing))


@pytest.mark.gpu
@pytest.mark.parametrize("form", [PLAIN, DEEPSEEK], ids=str)
def test_a_long_input_takes_under_1_gb_and_no_wait(form):
    layer = Layer(form, torch.device("cuda"), count=8, hidden_size=2048, intermediate_size=768)
    hidden, real, routing = layer.inputs(65536, top_k=8)
    out, before = layer.out(65536), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        moe(hidden, routing, layer.experts, out=out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 10**9
    assert_matches(out[::51], *layer.expected(real[::51], [x[::51] for x in routing]))


@pytest.mark.parametrize("form", [PLAIN, GPT_OSS, Form("fp8", "fp8")], ids=str)
def test_a_whole_layer_compiles_for_any_number_of_tokens(form, device):
    torch.compiler.reset()
    layer = Layer(form, device)

    def run(hidden, logits):
        experts = prepare_experts(layer.w1, layer.w2, **layer.options)
        return moe(hidden, route(logits, 2), experts), moe(hidden, route(logits, 2), layer.experts)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for tokens in 12, 11, 10:
        hidden, logits = layer.inputs(tokens)[0], torch.randn(tokens, 6, device=device)
        assert all(map(torch.equal, compiled(hidden, logits), run(hidden, logits)))


def test_numbers_may_be_floats():
    layer = Layer(GPT_OSS, CPU)
    numbers = dict(alpha=1.702, beta=1, limit=0.5)
    layer.options |= {name: torch.full((6,), float(number)) for name, number in numbers.items()}
    layer.experts = prepare_experts(layer.w1, layer.w2, **layer.options | numbers)
    layer.check(*layer.inputs(5))


def test_alternating_rows_take_their_factors_along():
    layer = Layer(Form("fp8", pairing="alternating"), CPU)
    by_row = 0.5 + torch.rand(6, 256, 1)
    layer.w1 = dataclasses.replace(layer.w1, factor=by_row * layer.w1.factor[:, None, None])
    layer.real_w1 *= by_row
    layer.prepare()
    layer.check(*layer.inputs(5))


def fp8(*shape, factor=None):
    return Quantized("fp8", torch.zeros(shape, dtype=E4M3), factor=factor)


def fp8_blocks(*shape):
    return Quantized("fp8_128x128", torch.zeros(shape, dtype=E4M3), torch.ones(*shape[:-2], 1, 1))


W1, W2 = torch.zeros(4, 16, 32, dtype=BF16), torch.zeros(4, 32, 8, dtype=BF16)
IDS, WEIGHTS = torch.zeros(3, 2, dtype=torch.int32), torch.ones(3, 2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(w1=None), TypeError, "w1 is a NoneType"),
        (dict(w1=W1.byte()), ValueError, "w1 has dtype torch.uint8"),
        (dict(w1=W1[:3]), ValueError, r"w1 has shape \(3, 16, 32\), but needs \(4, 16, 32\)"),
        (dict(w2=W2[0]), ValueError, "w2 has shape"),
        (dict(w1=W1[:0], w2=W2[:0]), ValueError, "none of them empty"),
        (dict(w2=W2.half()), ValueError, "w2 is torch.float16, but needs to be torch.bfloat16"),
        (dict(w2=fp8(4, 32, 8)), ValueError, "w2 is fp8"),
        (dict(b1=torch.zeros(4, 8)), ValueError, r"b1 has shape \(4, 8\), but needs \(4, 16\)"),
        (dict(b2=torch.zeros(32)), ValueError, "b2 has shape"),
        (dict(activation="relu2"), ValueError, r"needs \(4, 8, 32\) for relu2"),
        (dict(activation="tanh"), ValueError, "activation is 'tanh'"),
        (dict(activation="geglu", limit=7.0), ValueError, "limit was given, but only swiglu"),
        (dict(pairing="up_1"), ValueError, "pairing is 'up_1'"),
        (dict(w1=fp8_blocks(4, 16, 32), w2=fp8_blocks(4, 32, 8), pairing="alternating"), ValueError, "pairing is"),
        (dict(alpha=torch.ones(3)), ValueError, r"alpha has shape \(3,\), but needs one element or \(4,\)"),
        (dict(beta="1"), TypeError, "beta is a str"),
        (dict(intermediate_scale=2.0), ValueError, "intermediate_scale was given, but needs weights in fp8"),
        (dict(intermediate_scale=0), ValueError, "intermediate_scale is 0, but must be positive"),
        (dict(limit=-7.0), ValueError, "limit is -7.0, but must be positive"),
        (dict(first_expert=-1), ValueError, "first_expert is -1"),
    ],
)
def test_bad_experts_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        prepare_experts(**dict(w1=W1, w2=W2) | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(hidden=W1[0, :3, :31]), ValueError, r"hidden has shape \(3, 31\), but needs \(tokens, 32\)"),
        (dict(hidden=W1[:1, :3]), ValueError, "hidden has shape"),
        (dict(hidden=W1[0, :3].to(FP16)), ValueError, "hidden has dtype torch.float16, but needs torch.bfloat16"),
        (dict(hidden=fp8(3, 32)), ValueError, "hidden is fp8, but plain weights need a plain tensor"),
        (
            dict(hidden=fp8(3, 32, factor=torch.ones(3, 1)), experts=prepare_experts(fp8(4, 16, 32), fp8(4, 32, 8))),
            ValueError,
            "hidden has a factor of shape",
        ),
        (dict(routing=IDS), TypeError, "routing is a Tensor"),
        (dict(routing=(WEIGHTS, IDS)), ValueError, "routing.ids has dtype"),
        (dict(routing=(IDS[:2], WEIGHTS)), ValueError, r"routing.ids has shape \(2, 2\), but needs 3 rows"),
        (dict(routing=(IDS, WEIGHTS[:, :1])), ValueError, "routing.weights has shape"),
        (dict(routing=(IDS.to("meta"), WEIGHTS)), ValueError, r"ids \(from routing\) is on meta"),
        (dict(experts=(W1, W2)), TypeError, "experts is a tuple"),
        (dict(out=torch.empty(4, 32)), ValueError, r"out has shape \(4, 32\), but needs \(3, 32\)"),
        (dict(out=torch.empty(3, 32).int()), ValueError, "out has dtype"),
    ],
)
def test_bad_calls_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        moe(**dict(hidden=W1[0, :3], routing=(IDS, WEIGHTS), experts=prepare_experts(W1, W2)) | changes)
