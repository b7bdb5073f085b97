import json
import os
import random
from dataclasses import replace

import pytest
import torch
import transformers

import fi_core
from fi_core.observers import list_calls
from fi_core.testing import assert_matches
from fi_generate import (
    SHAPES,
    Checkpoint,
    DownloadError,
    Engine,
    Limits,
    Llama,
    ModelConfig,
    Request,
    Sampling,
    kernel_specs,
    load_weights,
    randomize_weights,
)
from fi_generate.cli import DEMO_MODEL
from fi_generate.runner import Runner
from fi_generate.scheduler import Scheduler
from generate_cases import TINY, command, finish, order_of_tokens, random_requests, seeded_oracle, with_fp8_rounding

LLAMA3_ROPE = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
SMOLLM2_LAYERS = TINY | dict(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=4,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
LLAMA3_LAYERS = TINY | dict(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    rope_theta=500000.0,
    rope_scaling=LLAMA3_ROPE | dict(original_max_position_embeddings=8192),
)


def logits_of(oracle, request, dtype):
    """The logits from which each token of the reply should have been drawn."""
    weights = {name: weight.to(dtype) for name, weight in oracle.named_parameters()}  # RoPE's buffers stay fp32
    tokens = torch.tensor([request.tokens[:-1]], device=oracle.device)
    options = dict(use_cache=False, logits_to_keep=len(request.output))
    return torch.func.functional_call(oracle, weights, (tokens,), options).logits[0]


def finish_keeping_logits(engine, requests):
    """Return each request's logits, and each step's chunk lengths."""
    run, logits, steps = engine.runner.run, {request: [] for request in requests}, []

    def run_and_keep(chunks):
        output = run(chunks)
        steps.append([chunk.stop - chunk.start for chunk in chunks])
        for chunk, row in zip(chunks, output.logits, strict=True):
            if chunk.stop >= chunk.request.prompt_length:
                logits[chunk.request].append(row.clone())
        return output

    engine.runner.run = run_and_keep
    for keys, values in engine.runner.cache:
        keys.fill_(torch.nan)
        values.fill_(torch.nan)
    finish(engine, requests)
    del engine.runner.run  # a cycle would leave its graphs to the collector, which may run during another capture
    return [torch.stack(logits[request]) for request in requests], steps


@pytest.fixture
def tiny_model(device):
    config = replace(SHAPES["smollm2-135m"], vocab_size=TINY["vocab_size"], layers=2, tied_embeddings=False)
    model = Llama(config, torch.float32 if device.type == "cpu" else torch.bfloat16, device)
    randomize_weights(model)
    return model


@pytest.fixture(scope="module")
def smollm2():
    try:
        checkpoint = Checkpoint(DEMO_MODEL)
        return checkpoint, checkpoint.load(torch.float32, "cpu")
    except DownloadError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"needs the network once: {error}")


# Against transformers


def test_greedy_tokens_of_the_real_model_equal_transformers(smollm2):
    checkpoint, model = smollm2
    prompts = [
        "What is the capital of France?",
        "Hi",
        "Rewrite this sentence so that a child understands it: photosynthesis converts light into chemical energy.",
    ]
    requests = [Request(checkpoint.encode(prompt), 20, stop_tokens=checkpoint.stop_tokens) for prompt in prompts]
    outputs = finish(Engine(model, Limits(chunk=24, pages=16)), requests)

    oracle = transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    for prompt, output in zip(prompts, outputs, strict=True):
        turn = {"role": "user", "content": prompt}
        inputs = checkpoint.tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_tensors="pt")
        expected = oracle.generate(**inputs, max_new_tokens=20, do_sample=False)
        assert output == expected[0, inputs["input_ids"].shape[1] :].tolist()
    assert len({request.prompt_length for request in requests}) == 3
    assert min(map(len, outputs)) < max(map(len, outputs)) == 20  # one reply ended itself and one was cut off
    assert model.config == SHAPES["smollm2-135m"]


@pytest.mark.parametrize(
    "changes",
    [
        dict(rope_scaling=LLAMA3_ROPE | dict(original_max_position_embeddings=64)),
        dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True, head_dim=32),
        dict(model_type="qwen2", rope_theta=1e6),
        dict(model_type="mistral", sliding_window=None),
        dict(model_type="qwen3", head_dim=32, rope_theta=1e6),
        dict(model_type="qwen3", head_dim=16, attention_bias=True, tie_word_embeddings=True),
    ],
    ids=["llama3-rope", "biases-tied-wide-heads", "qwen2", "mistral", "qwen3", "qwen3-biases-tied"],
)
def test_fp32_logits_of_a_sharded_folder_match_transformers(changes, tmp_path):
    oracle = seeded_oracle(TINY | changes)
    oracle.save_pretrained(tmp_path, max_shard_size="100KB")
    engine = Engine(Checkpoint(tmp_path).load(torch.float32, "cpu"), Limits(chunk=16, pages=24, page_size=3))
    requests = random_requests([1, 40, 17, 33], [6, 3, 5, 4])
    for request, logits in zip(requests, finish_keeping_logits(engine, requests)[0], strict=True):
        assert_matches(logits, logits_of(oracle, request, torch.float32))


@pytest.mark.parametrize(
    ("settings", "device"),
    [
        pytest.param(TINY | dict(max_position_embeddings=1024), "cpu", id="tiny-cpu"),
        pytest.param(SMOLLM2_LAYERS, "cuda", marks=pytest.mark.gpu, id="smollm2-cuda"),
        pytest.param(LLAMA3_LAYERS, "cuda", marks=pytest.mark.gpu, id="llama3-cuda"),
    ],
)
def test_bf16_logits_are_as_close_as_transformers_own(settings, device, monkeypatch):
    oracle = seeded_oracle(settings, device)
    model = Llama(ModelConfig.from_hugging_face(settings), torch.bfloat16, device)
    load_weights(model, oracle.state_dict().items())
    limits = Limits(max_batch=4, chunk=256, pages=64)
    requests = random_requests([256, 5, 600, 1, 70], [12, 9, 6, 3, 20], model.config.vocab_size)

    with fi_core.record_specs() as used:
        engine = Engine(model, limits)
        monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")  # warm-up has built everything
        all_logits, steps = finish_keeping_logits(engine, requests)

    assert {(256,), (1, 5, 250), (1, 1, 1), (1,)} <= set(map(tuple, steps))  # prefill, mixed, padded and full decode
    for request, logits in zip(requests, all_logits, strict=True):
        assert_matches(logits, logits_of(oracle, request, torch.float32), logits_of(oracle, request, torch.bfloat16))
        assert request.output == logits.argmax(1).tolist()
    if device == "cuda":
        assert sorted(engine.runner.graphs) == [1, 2, 4]
        assert set(used) <= set(kernel_specs(model.config, limits, model.dtype, fi_core.card_of(device)))


@pytest.mark.parametrize(
    ("settings", "dtype", "device"),
    [
        pytest.param(SMOLLM2_LAYERS | dict(vocab_size=200, num_hidden_layers=2), torch.bfloat16, "cpu", id="smollm2"),
        pytest.param(TINY | dict(attention_bias=True, mlp_bias=True), torch.float16, "cpu", id="biases-fp16"),
        pytest.param(TINY | dict(model_type="qwen3", head_dim=32), torch.float32, "cpu", id="qwen3-fp32"),
        pytest.param(SMOLLM2_LAYERS, torch.bfloat16, "cuda", marks=pytest.mark.gpu, id="smollm2-cuda"),
        pytest.param(LLAMA3_LAYERS, torch.bfloat16, "cuda", marks=pytest.mark.gpu, id="llama3-cuda"),
    ],
)
def test_fp8_logits_are_as_close_to_bf16_as_rounding_allows(settings, dtype, device):
    oracle = seeded_oracle(settings, device)
    model = Llama(replace(ModelConfig.from_hugging_face(settings), fp8=True), dtype, device)
    load_weights(model, oracle.state_dict().items())
    requests = random_requests([70, 5], [6, 9], model.config.vocab_size)
    all_logits, _ = finish_keeping_logits(Engine(model, Limits(max_batch=2, chunk=32, pages=64)), requests)
    rounding = with_fp8_rounding(oracle)
    for request, logits in zip(requests, all_logits, strict=True):
        assert logits.dtype is dtype
        assert_matches(logits, logits_of(oracle, request, torch.bfloat16).float(), logits_of(rounding, request, dtype))


def test_the_real_model_answers_in_fp8(smollm2):
    result = command("--fp8", "What is the capital of France?", "--max-new-tokens", 8)
    assert "The capital of France is Paris" in result.stdout
    assert "with FP8 projections" in result.stderr


def test_llama_3_shape_is_what_its_config_gives():
    settings = LLAMA3_LAYERS | dict(num_hidden_layers=32, rms_norm_eps=1e-5)
    assert ModelConfig.from_hugging_face(settings) == SHAPES["llama-3.1-8b"]


def test_streamed_text_holds_back_half_characters(smollm2):
    checkpoint, _ = smollm2
    text = "naïve 🦙 龘 llamas"
    tokens = checkpoint.tokenizer.encode(text)
    pieces = list(map(checkpoint.text_stream(), [*tokens, *checkpoint.stop_tokens]))
    assert "".join(pieces) == text
    assert "" in pieces[: len(tokens)]


# What is refused


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        (dict(model_type="gemma2"), "model_type"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(rope_scaling=dict(type="linear", factor=2.0)), "rope_type"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(model_type="mistral"), "sliding_window"),
        (dict(model_type="qwen2", use_sliding_window=True), "sliding_window"),
        (dict(quantization_config=dict(quant_method="awq")), "quantization_config"),
        (dict(is_causal=False), "is_causal"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(changes, name):
    with pytest.raises(ValueError, match=f"the model has {name}="):
        ModelConfig.from_hugging_face(TINY | changes)


def test_a_model_serves_a_second_engine_but_takes_no_new_weights():
    model = Llama(replace(ModelConfig.from_hugging_face(TINY), fp8=True), torch.float32, "cpu")
    randomize_weights(model)
    first, second = (finish(Engine(model, Limits(pages=2)), random_requests([5], [4])) for _ in range(2))
    assert first == second
    with pytest.raises(ValueError, match="weights are final"):
        randomize_weights(model)


def test_weights_must_fit_the_config():
    model = Llama(ModelConfig.from_hugging_face(TINY), torch.float32, "cpu")
    with pytest.raises(ValueError, match="lacks 20 of the model's weights, such as lm_head.weight"):
        load_weights(model, [("model.norm.weight", torch.ones(64))])
    with pytest.raises(ValueError, match=r"model.norm.weight has shape \(1,\), but the config needs \(64,\)"):
        load_weights(model, [("model.norm.weight", torch.ones(1))])
    with pytest.raises(ValueError, match="q_proj.bias that its config gives no place to"):
        load_weights(model, [("model.layers.0.self_attn.q_proj.bias", torch.ones(64))])


@pytest.mark.parametrize(
    ("prompt", "max_new_tokens", "message"),
    [
        ([], 1, "prompt needs at least 1 token"),
        ([1], 0, "max_new_tokens must be at least 1"),
        ([1, 200], 1, "ids from 0 to 199, got 200"),
        ([-1], 1, "ids from 0 to 199, got -1"),
        ([1], 512, "513 tokens, but the model takes 512"),
        ([1], 33, "needs 3 pages, but the cache has 2"),
    ],
)
def test_an_impossible_request_is_refused(prompt, max_new_tokens, message):
    engine = Engine(Llama(ModelConfig.from_hugging_face(TINY), torch.float32, "cpu"), Limits(pages=2))
    with pytest.raises(ValueError, match=message):
        engine.add(Request(prompt, max_new_tokens))


# The scheduler


def steps_of(limits, requests, token=7):
    """Each step as {request index: (start, stop)}, checking the limits on the way."""
    scheduler, steps = Scheduler(limits), []
    for request in requests:
        scheduler.add(request)
    while chunks := scheduler.schedule():
        owned = [page for request in requests for page in request.pages]
        assert sorted([*owned, *scheduler.free_pages]) == list(range(limits.pages))
        assert all(stop <= len(request.pages) * limits.page_size for request, _, stop in chunks)
        assert sum(stop - start for _, start, stop in chunks) <= limits.chunk
        assert len(chunks) <= limits.max_batch
        steps.append({requests.index(request): (start, stop) for request, start, stop in chunks})
        scheduler.advance(chunks, [token] * len(chunks))
    assert len(scheduler.free_pages) == limits.pages
    return steps


def test_a_long_prompt_is_chunked_beside_decoding():
    steps = steps_of(Limits(chunk=4), random_requests([2, 7], [3, 2]))
    assert steps == [{0: (0, 2), 1: (0, 2)}, {0: (2, 3), 1: (2, 5)}, {0: (3, 4), 1: (5, 7)}, {1: (7, 8)}]


def test_requests_wait_in_order_when_pages_run_out():
    steps = steps_of(Limits(pages=3, page_size=4), random_requests([7, 8, 1], [2, 1, 1]))
    assert steps == [{0: (0, 7)}, {0: (7, 8)}, {1: (0, 8), 2: (0, 1)}]


def test_a_finished_request_makes_room_in_the_batch():
    steps = steps_of(Limits(max_batch=2), random_requests([1, 1, 3], [1, 2, 1]))
    assert steps == [{0: (0, 1), 1: (0, 1)}, {1: (1, 2), 2: (0, 3)}]


def test_a_stop_token_ends_a_reply_but_not_a_prompt():
    request = Request([7, 7, 7], 5, stop_tokens={7})
    assert steps_of(Limits(chunk=2), [request]) == [{0: (0, 2)}, {0: (2, 3)}]
    assert request.output == [7]


def test_a_request_runs_once():
    scheduler, request = Scheduler(Limits()), Request([1], 1)
    scheduler.add(request)
    with pytest.raises(ValueError, match="added before"):
        scheduler.add(request)


@pytest.mark.parametrize("seed", range(10))
def test_every_request_finishes_and_decoding_never_pauses(seed):
    draw = random.Random(seed)
    limits = Limits(max_batch=draw.randint(1, 9), chunk=draw.randint(1, 12), pages=draw.randint(10, 40), page_size=4)
    requests = random_requests(draw.choices(range(1, 30), k=20), draw.choices(range(1, 10), k=20))
    steps = steps_of(limits, requests)
    for index, request in enumerate(requests):
        assert len(request.tokens) == request.max_length
        drawing = [n for n, step in enumerate(steps) if index in step and step[index][1] >= request.prompt_length]
        assert drawing == list(range(drawing[0], drawing[0] + len(request.output)))


# The engine


def test_a_request_joins_in_the_middle_of_generation(tiny_model):
    engine = Engine(tiny_model, Limits(max_batch=2, pages=4))
    early, late = random_requests([5, 9], [4, 2])
    assert order_of_tokens(engine, early, late) == [early, early, late, early, late, early]


def test_each_request_samples_by_its_own_settings(tiny_model):
    engine = Engine(tiny_model, Limits(max_batch=8, pages=16))
    hot = Sampling(temperature=5, seed=1)
    settings = [Sampling(), replace(hot, top_k=1), replace(hot, top_p=1e-6), hot, replace(hot, seed=2), hot]
    requests = [Request([3, 1, 4], 16, sampling) for sampling in settings]
    logits, _ = finish_keeping_logits(engine, requests)
    for request, rows in zip(requests[:3], logits, strict=False):
        assert [row[token] for row, token in zip(rows, request.output, strict=True)] == list(rows.amax(1))
    first, other_seed, same_seed = (request.output for request in requests[3:])
    assert first == same_seed != other_seed
    assert len(set(first)) > 10  # each position has its own draw


def test_padding_leaves_the_cache_and_other_rows_alone(tiny_model):
    limits = Limits(max_batch=4, pages=2)
    runner, scheduler = Runner(tiny_model, limits), Scheduler(limits)
    keys = runner.cache[0][0].zero_()
    scheduler.add(Request([5], 1))
    [chunk] = scheduler.schedule()
    runner.buffer.upload([chunk], padding=3)
    output = runner.forward(runner.buffer.view(4, 4))
    assert output.logits.isfinite().all()
    assert keys.any(3).any(2).nonzero().tolist() == [[chunk.request.pages[0], 0]]


@pytest.mark.parametrize("fp8", [False, True])
def test_a_step_fuses_what_it_can(fp8):
    config = replace(SHAPES["sdar-tiny"], layers=1, fp8=fp8)
    runner = Runner(Llama(config, torch.bfloat16, "meta"), Limits())
    with list_calls() as calls:
        runner.forward(runner.buffer.view(2, 2))
    expected = {
        False: "rmsnorm matmul rope_and_cache attention matmul fused_add_rmsnorm matmul matmul",
        True: "norm matmul rope_and_cache attention quantize matmul add_norm matmul gated_activation matmul",
    }
    names = " ".join(call.operator.name for call in calls)
    assert names == f"get_cache_slots {expected[fp8]} fused_add_rmsnorm matmul sample"
    formats = [call.arguments["w_format"] for call in calls if call.operator.name == "matmul"]
    assert formats == ["fp8_128x128" if fp8 else None] * 4 + [None]
    assert calls[-1].arguments["logits"] is calls[-2].arguments["out"]


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", ["smollm2-135m", "llama-3.1-8b"])
def test_warm_up_lists_the_kernels_of_steps_that_it_did_not_try(shape, fp8):
    config, limits, draw = replace(SHAPES[shape], fp8=fp8), Limits(), random.Random(0)
    listed = kernel_specs(config, limits, torch.bfloat16, "h100")
    with fi_core.dry_run("h100") as used:
        runner = Runner(Llama(replace(config, layers=2), torch.bfloat16, "meta"), limits)
        for _ in range(200):
            requests = round(limits.max_batch ** draw.random())
            tokens = min(requests - 1 + round(limits.chunk ** draw.random()), limits.chunk)
            runner.forward(runner.buffer.view(tokens, requests))
    assert set(used) <= set(listed)
    assert all("matmul" in spec.kernel for spec in set(listed) - set(used))  # a draw can miss a narrow range of rows


# The command line


@pytest.fixture
def no_network(monkeypatch):
    def fail(name, **_):
        raise ConnectionError("no route")

    monkeypatch.setattr("fi_generate.checkpoint.snapshot_download", fail)


def test_random_weights_need_no_network(device, no_network):
    result = command("--random-weights", "--random-prompts", 3, 5, "--max-new-tokens", 4, "--device", device)
    assert result.exit_code == 0, result.output
    assert [token.isdigit() for token in result.stdout.split()] == [True] * 4
    assert "tokens/s: 12 new tokens" in result.stderr
    assert "from 15 prompt tokens" in result.stderr
    assert ("references on the CPU" if device.type == "cpu" else torch.cuda.get_device_name()) in result.stderr


def test_replies_are_printed_in_order(smollm2):
    result = command("What is the capital of France?", "What is the capital of Italy?", "--max-new-tokens", 8)
    france, italy = result.stdout.strip().split("\n\n")
    assert "Paris" in france
    assert "Rome" in italy


def test_a_failed_download_names_the_flag_that_needs_none(no_network):
    result = command()
    assert result.exit_code == 1
    assert "no route" in result.stderr
    assert "--random-weights" in result.stderr


def test_building_for_a_card_needs_only_a_config(tmp_path, monkeypatch):
    builds = []
    monkeypatch.setattr(fi_core, "build", lambda specs, bundle: builds.append((specs, bundle)) or specs)
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM2_LAYERS))
    result = command("--model", tmp_path, "--build-for", "a100", "--bundle", tmp_path / "bundle")
    [(specs, bundle)] = builds
    assert {spec.arch for spec in specs} == {80}
    assert bundle == tmp_path / "bundle"
    assert f"{len(specs)} kernels for a100" in result.stderr


def test_damaged_weights_are_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    (tmp_path / "model.safetensors").write_text("cut short")
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        Checkpoint(tmp_path).load(torch.float32, "cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hello", "--random-weights"], "takes no PROMPTS or --model"),
        (["--random-weights", "gpt2"], "llama-3.1-8b"),
        (["--random-prompts", 1, 1], "needs --random-weights"),
        (["--bundle", "folder"], "needs --build-for"),
        (["--build-for", "h100", "--dtype", "float32"], "a GPU needs bfloat16 or float16"),
        (["--random-weights", "--build-for", "a100", "--bundle", f"{__file__}/folder"], "cannot write kernels"),
        (["--temperature", "nan"], "temperature must be finite"),
        (["--top-p", 0], "top_p must be above 0"),
        (["--seed", -1], "seed must be at least 0"),
        (["--chunk", 0], "--chunk"),
        (["--model", os.path.dirname(__file__)], "has no config.json"),
    ],
)
def test_bad_input_gets_a_message(arguments, message, no_network):
    result = command(*arguments)
    assert result.exit_code != 0
    assert message in result.stderr
