"""Models and masks of transformers, against its eager attention."""

import copy
import os
from functools import partial

import pytest
import torch
import transformers
from transformers import masking_utils

from fi_core.testing import assert_matches
from fi_core.transformers import patch, register
from fi_generate.cli import DEMO_MODEL
from transformers_cases import (
    GQA,
    PADDINGS,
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
# How many attention layers, layers of experts and norms are replaced.
COUNTS = {
    "llama": (2, 0, 5),
    "qwen3": (2, 0, 9),
    "gpt_oss": (2, 2, 5),
    "gemma2": (2, 0, 9),
    "deepseek_v2": (2, 1, 9),
    "deepseek_v3": (2, 1, 9),
    "mistral4": (2, 1, 9),
    "deepseek_v32": (2, 1, 9),
    "qwen3_next": (1, 2, 7),
    "qwen3_5_text": (1, 0, 7),
    "mamba2": (0, 0, 3),
    "llama4_text": (2, 0, 5),
    "mistral": (2, 0, 5),
    "granitemoe": (2, 2, 5),
    "mixtral": (2, 2, 5),
}


def counts(report):
    return tuple(map(len, report.replaced.values()))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_each_model_gives_eagers_logits(kind, cache, device):
    report = check_against_eager(eager(kind), partial(stepwise_logits, padding="left", cache=cache), device)
    assert counts(report) == COUNTS[kind]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "right", "holes"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2", "llama4_text"])
def test_any_padding_gives_eagers_logits(kind, padding, cache, device):
    check_against_eager(eager(kind), partial(stepwise_logits, padding=padding, cache=cache), device)


@pytest.mark.parametrize("kind", SETTINGS)
def test_each_model_in_bf16_is_as_close_as_eager(kind):
    check_against_eager(eager(kind), partial(stepwise_logits, padding="left"), CPU, torch.bfloat16)


@pytest.mark.parametrize(
    ("kind", "padding", "cache"),
    [("gpt_oss", "right", "static"), ("gemma2", "holes", "dynamic"), ("mixtral", "left", "dynamic")],
)
def test_the_kernels_give_eagers_logits(kind, padding, cache, kernel_device):
    def run(model):
        tokens, mask = (x[1:] for x in prompts(padding, model.device))
        state = with_cache(model, new_cache(model, cache))
        first = model(tokens[:, :-1], attention_mask=mask[:, :-1], **state)
        second = model(tokens[:, -1:], attention_mask=mask, **state)
        return torch.cat([first.logits, second.logits], 1)[mask.bool()]

    check_against_eager(eager(kind, num_hidden_layers=1), run, kernel_device, torch.float16)


def test_a_padded_query_after_the_text_sees_only_the_text(device):
    tokens, mask = prompts("right", device)
    check_against_eager(eager("llama"), lambda model: model(tokens, attention_mask=mask).logits[:, -1], device)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "deepseek_v3"])
def test_no_mask_and_no_cache(kind, rows, device):
    tokens = prompts("none", device)[0][:rows]
    check_against_eager(eager(kind), lambda model: model(tokens, use_cache=False).logits, device)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_sequences_do_not_see_each_other(kind, device):
    tokens = prompts("none", device)[0]
    positions = torch.tensor([[*range(7), *range(5)], [*range(2), *range(10)], [*range(12)]], device=device)
    inputs = dict(position_ids=positions, use_cache=False)
    check_against_eager(eager(kind), lambda model: model(tokens, **inputs).logits, device)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_bidirectional_attention(kind, padding, device):
    model, (tokens, mask) = eager(kind), prompts(padding, device)
    model.config.is_causal = False
    check_against_eager(model, lambda model: model(tokens, attention_mask=mask).logits[mask.bool()], device)


@pytest.mark.parametrize(
    "pattern",
    [
        lambda device: dict(block_sequence_ids=torch.arange(12, device=device).expand(3, -1) // 4),
        lambda device: dict(or_mask_function=lambda row, head, query, key: key == query + 2),
    ],
    ids=["blocks", "function"],
)
def test_a_pattern_laid_over_the_causal_one(pattern, device):
    tokens, mask = prompts("left", device)

    def run(model):
        embeds = model.model.embed_tokens(tokens)
        made = masking_utils.create_causal_mask(model.config, embeds, mask, None, **pattern(device))
        return model(tokens, attention_mask=made).logits[mask.bool()]

    check_against_eager(eager("llama"), run, device)


@pytest.mark.parametrize("shape", [(3, 1, 12, 12), (1, 1, 12, 12), (3, 1, 1, 12)])
@pytest.mark.parametrize("hidden", [False, "minimum", -torch.inf])
def test_a_callers_own_mask(shape, hidden, device):
    tokens, visible = prompts("none", device)[0], torch.rand(shape, device=device) < 0.5
    visible[..., 3] = True

    def run(model):
        if hidden is False and model.config._attn_implementation == "fi":  # eager would add the flags to the scores
            return model(tokens, attention_mask=visible).logits
        value = hidden if hidden == -torch.inf else torch.finfo(model.dtype).min
        mask = torch.zeros(shape, dtype=model.dtype, device=device).masked_fill(~visible, value)
        return model(tokens, attention_mask=mask).logits

    check_against_eager(eager("llama"), run, device)


def test_an_encoder_and_a_decoder_with_cross_attention(device):
    sizes = dict(encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)
    config = transformers.BartConfig(vocab_size=96, d_model=128, encoder_ffn_dim=32, decoder_ffn_dim=32, **sizes)
    config._attn_implementation = "eager"
    tokens, mask = prompts("right", device)
    report = check_against_eager(
        seed_weights(transformers.BartForConditionalGeneration(config)),
        lambda model: model(tokens, attention_mask=mask, decoder_input_ids=tokens[:, :5]).logits,
        device,
    )
    assert counts(report) == (3, 0, 0)


def test_a_model_that_extends_its_mask():
    sizes = dict(n_routed_experts=2, num_experts_per_tok=2, moe_intermediate_size=32, q_lora_rank=32, o_lora_rank=32)
    kinds = dict(layer_types=["compressed_sparse_attention"] * 2, mlp_layer_types=["moe"] * 2)
    config = transformers.DeepseekV4Config(**GQA | dict(num_key_value_heads=1), **sizes, **kinds, sliding_window=5)
    config._attn_implementation = config._experts_implementation = "eager"
    model, tokens = seed_weights(transformers.DeepseekV4ForCausalLM(config)), prompts("none")[0]
    report = check_against_eager(model, lambda model: model(tokens).logits, CPU)
    assert counts(report)[:2] == (2, 2)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_block_diffusion(padding, device):
    text = GQA | dict(sliding_window=6, global_head_dim=128, num_experts=4, top_k_experts=2, moe_intermediate_size=32)
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, position_embedding_size=8)
    config = transformers.DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=4)
    config._attn_implementation = config._experts_implementation = "eager"
    tokens, mask = prompts(padding, device)
    inputs = dict(
        attention_mask=mask,
        decoder_input_ids=tokens[:, :4],
        decoder_attention_mask=torch.cat([mask, torch.ones_like(mask[:, :4])], 1),
    )
    model = seed_weights(transformers.DiffusionGemmaForBlockDiffusion(config))
    report = check_against_eager(model, lambda model: model(tokens, **inputs).logits, device)
    assert counts(report)[:2] == (5, 4) and counts(report)[2] > 0


# Generation


def forced(row, so_far):
    """Keeps runs in different precisions on one path."""
    return [len(so_far) + row]


def with_every_expert(kind):
    """Each token takes all four, so rounding cannot change the choice, and no hook must replay it."""
    return eager(kind, num_experts_per_tok=4)


def counting_backend(device):
    """Inductor would spend most of a minute on C++ for the CPU."""
    torch.compiler.reset()
    graphs, compiler = [], torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return compiler(graph, inputs)

    return backend, graphs


def generated(model, padding="left", rows=slice(None), **options):
    tokens, mask = (x[rows] for x in prompts(padding, model.device))
    result = model.generate(
        tokens, attention_mask=mask, max_new_tokens=6, do_sample=False, return_dict_in_generate=True,
        output_logits=True, **options,
    )  # fmt: skip
    return result.sequences, torch.stack(result.logits)


@pytest.mark.parametrize("options", [{}, dict(cache_implementation="static"), dict(num_beams=2)], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "deepseek_v32"])
def test_generate_gives_eagers_tokens(kind, options):
    ours, theirs = (generated(model(kind), **options) for model in (patched, eager))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        lambda make: dict(assistant_model=make("llama"), rows=[1]),
        lambda make: dict(prompt_lookup_num_tokens=3, rows=[1], padding="holes"),
        lambda make: dict(prefill_chunk_size=5, cache_implementation="static"),
        lambda make: dict(num_beams=3, cache_implementation="static"),
    ],
    ids=["assistant", "lookup", "chunks", "beams"],
)
def test_other_ways_to_generate_give_eagers_tokens(options):
    ours, theirs = (generated(make("gemma2"), **options(make)) for make in (patched, eager))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_autocast_is_as_close_as_eager():
    ours, theirs, run = patched("llama"), eager("llama"), partial(stepwise_logits, padding="left")
    with torch.autocast("cpu", torch.bfloat16):
        result, baseline = run(ours), run(theirs)
    assert_matches(result.flatten(), run(theirs).flatten(), baseline.flatten())


@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3"])
def test_generate_compiles_one_graph_for_a_static_cache(kind, device):
    backend, graphs = counting_backend(device)
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True

    def run(model):
        is_ours = model.config._attn_implementation == "fi"
        options = dict(compile_config=config) if is_ours else dict(disable_compile=True)
        return generated(model, "holes", cache_implementation="static", prefix_allowed_tokens_fn=forced, **options)[1]

    check_against_eager(with_every_expert(kind), run, device, replays_routing=False)
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_compiled_forward_plans_inside_its_graph(kind, device):
    backend, graphs = counting_backend(device)
    model = with_every_expert(kind)
    tokens, mask = prompts("holes", device)

    def run(model):
        is_ours = model.config._attn_implementation == "fi"
        forward = torch.compile(model.forward, fullgraph=True, backend=backend) if is_ours else model
        cache, results = new_cache(model, "static"), []
        model(tokens[:, :2], attention_mask=mask[:, :2], **with_cache(model, cache))
        if kind == "gpt_oss":  # transformers counts a sliding cache's tokens on the host, so steps would recompile
            return forward(tokens[:, 2:], attention_mask=mask, **with_cache(model, cache)).logits[mask[:, 2:].bool()]
        room = torch.nn.functional.pad(mask, (0, 12))
        for step in range(2, 6):
            results.append(
                forward(tokens[:, step, None].clone(), attention_mask=room, **with_cache(model, cache)).logits
            )
        return torch.cat(results, 1)[mask[:, 2:6].bool()]

    with torch.no_grad():
        check_against_eager(model, run, device, replays_routing=False)
    assert len(graphs) == 1


# A real model


@pytest.fixture(scope="module")
def smollm2():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL, padding_side="left")
    except (OSError, RuntimeError) as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"needs the network once: {error}")
    turns = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Hi")]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")
    return (
        tokenizer,
        inputs,
        partial(transformers.AutoModelForCausalLM.from_pretrained, DEMO_MODEL, dtype=torch.float32),
    )


def test_the_real_model_gives_eagers_tokens(smollm2):
    tokenizer, inputs, load = smollm2
    register()
    model = load(attn_implementation="fi")
    reply = partial(model.generate, **inputs, max_new_tokens=8, do_sample=False)
    by_name = reply()
    model.set_attn_implementation("eager")
    expected = reply()
    report = patch(model)
    ours = reply(cache_implementation="static")
    assert by_name.tolist() == ours.tolist() == expected.tolist()
    assert "Paris" in tokenizer.decode(ours[0])
    assert counts(report) == (30, 0, 61)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.gpu
def test_the_real_model_on_a_gpu_is_as_close_as_eager(smollm2):
    _, inputs, load = smollm2
    inputs = copy.deepcopy(inputs).to("cuda")
    model = load(attn_implementation="eager").requires_grad_(False)
    check_against_eager(model, lambda model: model(**inputs).logits[inputs.attention_mask.bool()], torch.device("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_generate_replays_cuda_graphs(kind):
    """With transformers' own settings for compiling, whose mode is "reduce-overhead"."""
    torch.compiler.reset()

    def run(model):
        is_ours = model.config._attn_implementation == "fi"
        options = dict(cache_implementation="static", disable_compile=not is_ours, prefix_allowed_tokens_fn=forced)
        return generated(model, **options)[1]

    model = with_every_expert(kind)
    check_against_eager(model, run, torch.device("cuda"), replays_routing=False)
