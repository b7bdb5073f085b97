"""What `patch` changes, what it refuses, and what reaches the kernels."""

import copy
import importlib.metadata
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import fi_core
from fi_attention.transformers import masks
from fi_attention.transformers.layer import attend
from fi_bench import timers
from fi_bench.groups.transformers_models import Step, row_of
from fi_bench.measure import measure
from fi_core.jit import builder
from fi_core.transformers import patch, register
from transformers_cases import (
    BASE,
    SETTINGS,
    check_against_eager,
    eager,
    new_cache,
    patched,
    prompts,
    seed_weights,
    stepwise_logits,
    with_cache,
)

CPU = torch.device("cpu")
TOKENS, MASK = prompts("left")
INKLING = BASE | dict(
    head_dim=16, swa_head_dim=16, swa_num_attention_heads=4, swa_num_key_value_heads=2, sliding_window_size=5,
    moe_intermediate_size=32, n_routed_experts=4, num_experts_per_tok=2,
)  # fmt: skip


def calls_of(function):
    calls = []

    def record(call, proceed):
        calls.append(call)
        proceed()

    with fi_core.observe(record):
        function()
    return calls


def operators_of(model):
    return {call.operator.name for call in calls_of(lambda: model(TOKENS))}


def address(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("parts", "operators"),
    [
        (None, {"attention", "experts", "rmsnorm"}),
        (["attention"], {"attention"}),
        (["experts", "norms"], {"experts", "rmsnorm"}),
    ],
)
def test_the_chosen_parts_run(parts, operators):
    model = eager("mixtral")
    patch(model, parts)
    assert operators_of(model) == operators


def test_only_installed_parts_are_used(monkeypatch):
    model, real = eager("mixtral"), importlib.metadata.entry_points
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **by: [x for x in real(**by) if x.name != "experts"])
    with pytest.raises(ValueError, match=r"installed ones are \['attention', 'norms'\].*fi-moe"):
        patch(model, ["experts"])
    report = patch(model)
    assert list(report.replaced) == ["attention", "norms"]
    assert operators_of(model) == {"attention", "rmsnorm"}


def test_the_names_work_when_a_model_is_loaded(tmp_path):
    original = eager("gpt_oss")
    original.save_pretrained(tmp_path)
    register()
    model = type(original).from_pretrained(tmp_path, attn_implementation="fi", experts_implementation="fi")
    assert operators_of(model.requires_grad_(False)) == {"attention", "grouped_matmul"}
    torch.testing.assert_close(*(stepwise_logits(x, "left") for x in (model, original)), rtol=1e-4, atol=1e-4)


def test_the_report_says_what_was_kept_and_why():
    model = eager("llama4_text")
    report = patch(model)
    assert report.replaced["attention"] == ("model.layers.0.self_attn", "model.layers.1.self_attn")
    assert str(report) == (
        "attention: replaced 2\n"
        "experts: replaced 0\n"
        "  kept 2: Llama4TextExperts does not use transformers' ExpertsInterface\n"
        "norms: replaced 5\n"
        f"  kept 1: {type(model.model.layers[0].self_attn.qk_norm).__name__} "
        "needs a plain weight vector, and no other tensor"
    )


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_weights_keep_their_names_values_and_identity(kind, tmp_path):
    model = eager(kind, tie_word_embeddings=True)
    before, parameters, random_state = (
        copy.deepcopy(model.state_dict()),
        list(model.parameters()),
        torch.get_rng_state(),
    )
    first, again = patch(model), patch(model)
    assert first == again and torch.equal(torch.get_rng_state(), random_state)
    assert list(model.state_dict()) == list(before)
    assert all(x is y for x, y in zip(model.parameters(), parameters, strict=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "names"), [("mixtral", ["w1", "w2"]), ("gpt_oss", ["w"])])
def test_experts_read_the_models_own_weights(kind, names):
    model = patched(kind)
    calls = [call for call in calls_of(lambda: model(TOKENS)) if names[0] in call.arguments]
    own = {address(weight) for name, weight in model.named_parameters() if name.endswith("_proj")}
    assert {address(call.arguments[name]) for call in calls for name in names} == own != set()


def test_copies_and_new_weights_take_effect():
    model, other, file = patched("mixtral"), eager("mixtral"), io.BytesIO()
    for weight in other.parameters():
        weight.mul_(0.5)
    torch.save(model, file)
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        twin.load_state_dict(other.state_dict())
        torch.testing.assert_close(twin(TOKENS).logits, other(TOKENS).logits, rtol=1e-4, atol=1e-4)
        assert operators_of(twin) == {"attention", "experts", "rmsnorm"}


def test_another_model_changes_only_if_it_shares_the_config():
    model, apart = eager("mixtral"), eager("mixtral")
    sharing = type(model)(model.config).requires_grad_(False)
    patch(model)
    assert (operators_of(apart), operators_of(sharing)) == (set(), {"attention", "experts"})


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_model_may_be_moved_after_the_patch(kind, device):
    late, early = patched(kind).to(device, torch.bfloat16), patched(kind, device, torch.bfloat16)
    torch.testing.assert_close(*(stepwise_logits(model, "left") for model in (late, early)), rtol=0, atol=0)


@pytest.mark.parametrize("activation", ["swish", "gelu", "gelu_pytorch_tanh", "relu"])
def test_each_activation_of_experts(activation, device):
    check_against_eager(eager("mixtral", hidden_act=activation), lambda model: model(TOKENS.to(device)).logits, device)


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_another_ranks_experts_add_nothing(activation):
    experts = [model.model.layers[0].mlp.experts for model in (eager("mixtral", hidden_act=activation) for _ in "ab")]
    register()
    experts[0].config._experts_implementation = "fi"
    hidden, ids = torch.randn(3, 64), torch.tensor([[4, 1], [2, 4], [4, 4]])
    weights = torch.rand(3, 2) * (ids < 4)
    torch.testing.assert_close(experts[0](hidden, ids, weights), experts[1](hidden, ids % 4, weights))


class FakeNorm(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = torch.nn.Parameter(torch.ones(64)), 1e-6, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


def rms(x, eps):
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize(
    ("formula", "is_same"),
    [
        (lambda x, weight, eps: x / rms(x, eps) * weight, True),
        (lambda x, weight, eps: x / (rms(x, 0) + eps) * weight, False),
        (lambda x, weight, eps: x / rms(x, 10 * eps) * weight, False),
        (lambda x, weight, eps: x * weight / rms(x * weight, eps), False),
        (lambda x, weight, eps: x.clamp(-99, 99) / rms(x.clamp(-99, 99), eps) * weight, False),
        (lambda x, weight, eps: torch.nn.functional.layer_norm(x, (64,), weight, None, eps), False),
        (lambda x, weight, eps: x / rms(x.mT, eps).mT * weight[:, None], False),
    ],
)
def test_a_norm_is_replaced_only_if_it_computes_the_same(formula, is_same):
    model = eager("llama")
    model.model.norm = FakeNorm(formula)
    report = patch(model)
    assert ("model.norm" in report.replaced["norms"], "model.norm" in report.kept["norms"]) == (is_same, not is_same)


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.BloomForCausalLM(
            transformers.BloomConfig(vocab_size=96, hidden_size=32, n_layer=1, n_head=2)
        ),
        lambda: transformers.T5EncoderModel(transformers.T5Config(vocab_size=96, d_model=32, d_ff=32, num_layers=1)),
        lambda: transformers.DogeForCausalLM(transformers.DogeConfig(**BASE)),
        lambda: transformers.InklingForCausalLM(transformers.InklingTextConfig(**INKLING)),
    ],
    ids=["bloom", "t5", "doge", "inkling"],
)
def test_a_model_with_biased_scores_keeps_its_attention(make):
    report = check_against_eager(seed_weights(make()), lambda model: model(TOKENS, attention_mask=MASK)[0], CPU)
    assert report.kept["attention"] and not report.replaced["attention"]


# Refusals


@pytest.mark.parametrize("parts", [None, ["norms", "experts"]])
def test_fp32_on_a_gpu_is_refused_before_any_change(parts):
    model = eager("mixtral")
    with fi_core.dry_run("h100"), pytest.raises(ValueError, match=r"float32.*need 16 bits.*dtype=torch.bfloat16"):
        patch(model, parts)
    assert operators_of(model) == set()


@pytest.mark.parametrize("part", ["attention", "experts", "norms"])
def test_gradients_are_refused(part):
    model = eager("mixtral").requires_grad_()
    patch(model, [part])
    with pytest.raises(ValueError, match="requires gradients.*no_grad"):
        model(TOKENS)
    with torch.inference_mode():
        logits = model(TOKENS).logits
    assert logits.isfinite().all()


def test_dropout_is_refused():
    model = eager("llama", attention_dropout=0.1)
    patch(model)
    with pytest.raises(ValueError, match="dropout is 0.1"):
        model.train()(TOKENS)


def test_attention_weights_in_the_config_are_refused():
    model = eager("llama")
    model.config.output_attentions = True
    with pytest.raises(ValueError, match="config.output_attentions"):
        patch(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(output_attentions=True), "output_attentions"),
        (dict(position_bias=torch.zeros(1, 4, 12, 12)), "position_bias"),
        (dict(attention_mask=torch.full((3, 1, 12, 12), -1.0)), "holds a bias"),
        (dict(attention_mask=torch.full((3, 1, 12, 12), torch.nan)), "holds a bias"),
        (dict(attention_mask=torch.ones(3, 4, 12, 12, dtype=torch.bool)), "the same for every head"),
        (dict(attention_mask=torch.ones(3, 1, 12, 13, dtype=torch.bool)), r"shape \(3, 1, 12, 13\)"),
        (dict(attention_mask=torch.ones(3, 1, 12, 12, dtype=torch.int64)), "dtype torch.int64"),
        (dict(attention_mask=torch.ones(3, 1, 12, 12, dtype=torch.int32)), "dtype torch.int32"),
    ],
)
def test_what_attention_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        patched("llama")(TOKENS, **options)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_bias_that_the_host_may_not_read_fails_its_row(queries, kernel_device, monkeypatch):
    q, k, v = (torch.randn(3, 2, length, 64).to(kernel_device, torch.float16) for length in (queries, 5, 5))
    mask = q.new_zeros(3, 1, queries, 5)
    monkeypatch.setattr(masks, "is_capturing", lambda: queries > 1)
    expected, _ = attend(None, q, k, v, mask)
    mask[:2, 0, -1, 2] = -1
    out, _ = attend(None, q, k, v, mask)
    assert out[:2].isnan().all() and torch.equal(out[2], expected[2])
    with pytest.raises(ValueError, match="attention: kv_"):
        attend(None, q, k, v, mask) if queries == 1 else fi_core.check_errors()


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="model is a Linear"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="parts is the string"):
        patch(eager("llama"), "norms")


# What reaches the kernels


def after_a_prompt(kind, cache, device, dtype):
    """A model's next step of decoding, and its cache."""
    model, (tokens, mask) = patched(kind, device, dtype), prompts("holes", device)
    cache = new_cache(model, cache)
    model(tokens[:, :-1], attention_mask=mask[:, :-1], **with_cache(model, cache))
    return lambda: model(tokens[:, -1:], attention_mask=mask, **with_cache(model, cache)), cache


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_attention_reads_the_cache_in_place(cache):
    step, cache = after_a_prompt("llama", cache, CPU, torch.float32)
    calls = [call.arguments for call in calls_of(step) if call.operator.name == "attention"]
    for arguments, layer in zip(calls, cache.layers, strict=True):
        assert (address(arguments["k"]), address(arguments["v"])) == (address(layer.keys), address(layer.values))
    assert address(calls[0]["kv_lens"]) == address(calls[1]["kv_lens"]), "the layers share one plan"


@pytest.mark.parametrize(
    ("kind", "padding", "has_bits", "window"),
    [("llama", "left", False, None), ("mistral", "right", False, 4), ("llama", "holes", True, None)],
)
def test_only_a_mask_that_is_no_interval_needs_bits(kind, padding, has_bits, window):
    model, (tokens, mask) = patched(kind), prompts(padding)
    call = next(x for x in calls_of(lambda: model(tokens, attention_mask=mask)) if x.operator.name == "attention")
    assert (call.arguments["mask_bits"] is not None, call.arguments["window"]) == (has_bits, window)


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__.startswith(("_local_scalar_dense", "is_nonzero", "item", "nonzero"))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
def test_a_decode_step_reads_no_tensor_on_the_host(kind, cache):
    step, _ = after_a_prompt(kind, cache, CPU, torch.bfloat16)
    with fi_core.dry_run("h100") as specs, HostReads() as reads:
        step()
    assert specs and reads.count == 0


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_decode_step_does_not_wait_for_the_gpu(cache):
    for mode in "default", "error":  # the first round loads the kernels
        step, _ = after_a_prompt("mixtral", cache, "cuda", torch.bfloat16)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            logits = step().logits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "mixtral", "deepseek_v3"])
def test_transformers_views_reach_hoppers_kernels(kind, padding, cache, monkeypatch):
    if failure := builder.import_failure("cutlass.cute"):
        pytest.skip(f"needs CuTe DSL: {failure}")
    model, misaligned, real = patched(kind, CPU, torch.bfloat16), [], fi_core.gpu.misaligned_views
    monkeypatch.setattr(fi_core.gpu, "misaligned_views", lambda *call: misaligned.append(real(*call)) or misaligned[-1])
    with fi_core.dry_run("h100") as specs:
        stepwise_logits(model, padding, cache)
        model(TOKENS, use_cache=False)
    names = {spec.name for spec in specs}
    assert misaligned and not any(misaligned)
    assert "PrefillAttention" in names and ("DecodeAttention" in names) == (kind != "deepseek_v3")
    assert [
        spec.name for spec in specs if spec.name == "attend" or ".matmul.kernels.general.product" in spec.module
    ] == []
    assert any(".matmul.kernels.hopper" in spec.module for spec in specs) == (kind != "qwen3")


def test_importing_loads_no_transformers():
    script = "import sys, fi_attention, fi_core.transformers, fi_moe; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


# The manual and the benchmark


def test_the_manuals_examples_run(capsys):
    page, names = (Path(__file__).parents[1] / "docs/transformers.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert f"```text\n{capsys.readouterr().out}```" in page
    assert names["tokens"].shape == (1, 7)
    assert names["model"].config._attn_implementation == "fi"


@pytest.mark.parametrize(
    "step",
    [Step(2, 0, 9), Step(2, 9, 1, is_padded=True), Step(2, 9, 1, is_padded=True, is_static=True)],
    ids=["prefill", "decode", "static"],
)
def test_the_benchmarks_contenders_pass_its_check(step, device, monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 2)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    measurement = measure(row_of("tiny", SETTINGS["llama"], step), device)
    assert measurement.untimed == {} and list(measurement.times_us) == ["ours", "sdpa", "(attention only)"]
