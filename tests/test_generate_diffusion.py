import json
import random
import re
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers

import fi_core
from fi_core.testing import assert_matches
from fi_dllm import Rule
from fi_generate import (
    SHAPES,
    Checkpoint,
    DiffusionEngine,
    Engine,
    Limits,
    Llama,
    ModelConfig,
    Request,
    Sampling,
    diffusion_kernel_specs,
    first_token,
    load_weights,
    randomize_weights,
)
from fi_generate.diffusion.runner import BlockRunner
from generate_cases import TINY, command, finish, order_of_tokens, random_requests, seeded_oracle, with_fp8_rounding
from test_docs import ROOT

MASK = 200  # beyond the tokens of `random_requests`
QWEN3 = TINY | dict(model_type="qwen3", vocab_size=208, head_dim=16, rope_theta=1e6)
# With the head size and group of SDAR-8B, so that every GPU test uses its attention kernels.
WIDE_HEADS = QWEN3 | dict(head_dim=128, num_attention_heads=8, max_position_embeddings=1024)


def seeded_pair(block, settings=QWEN3, dtype=torch.float32, device="cpu"):
    """transformers' Qwen3, and our model with its weights."""
    oracle = seeded_oracle(settings, device)
    oracle.lm_head.weight *= 4  # so that some positions are confident and others are not
    config = ModelConfig.from_hugging_face(settings | dict(model_type="sdar", block_size=block, mask_token_id=MASK))
    model = Llama(config, dtype, device)
    load_weights(model, oracle.state_dict().items())
    return oracle, model


def last_block_logits(oracle, tokens, block, dtype=torch.float32):
    """One pass over the whole sequence, with a dense mask and no cache."""
    blocks = torch.arange(len(tokens), device=oracle.device) // block
    mask = (blocks[:, None] >= blocks)[None, None]
    weights = {name: weight.to(dtype) for name, weight in oracle.named_parameters()}
    options = dict(attention_mask=mask, use_cache=False, logits_to_keep=block)
    return torch.func.functional_call(oracle, weights, torch.tensor([tokens], device=oracle.device), options).logits[0]


def plain_loop(oracle, request, block, rule):
    """The request's greedy reply, and how many masks each step filled."""
    tokens, filled = request.tokens[: request.prompt_length], []
    while len(tokens) < request.max_length:
        tokens += [MASK] * (block - len(tokens) % block)
        while masked := [index for index in range(-block, 0) if tokens[index] == MASK]:
            logits = last_block_logits(oracle, tokens, block).index_fill(1, torch.tensor(MASK), -torch.inf)
            confidence, candidates = logits.softmax(1).max(1)
            entropy = torch.distributions.Categorical(logits=logits).entropy()
            if rule.budget is None:
                masked.sort(key=lambda index: -confidence[index])
                count = 0 if rule.above is None else (confidence[masked] > rule.above).sum()
            else:
                masked.sort(key=lambda index: entropy[index])
                count = (entropy[masked].cumsum(0) <= rule.budget).sum()
            chosen = masked[: max(count, rule.at_least)]
            for index in chosen:
                tokens[index] = int(candidates[index])
            filled.append(len(chosen))
    return tokens[request.prompt_length : request.max_length], filled


def poisoned(engine):
    for pages in engine.runner.cache:
        for tensor in pages:
            tensor.fill_(torch.nan)
    return engine


@pytest.fixture(scope="module")
def model():
    model = Llama(replace(SHAPES["sdar-tiny"], max_positions=66), torch.float32, "cpu")
    randomize_weights(model)
    return model


# Against a plain loop


@pytest.mark.parametrize(
    ("block", "rule", "steps"),
    [
        (4, Rule.threshold(0.4), 8),
        (4, Rule.count(4), 5),  # two steps a block, which reaches the end of the canvas
        (3, Rule.count(2), 1),
        (8, Rule.threshold(0.4, at_least=2), 2),
        (8, Rule.entropy_budget(5.0), 3),
        (1, Rule.count(1), 4),
        (32, Rule.threshold(0.3), 8),
    ],
    ids=str,
)
def test_replies_equal_those_of_a_loop_with_a_dense_mask_and_no_cache(block, rule, steps):
    oracle, model = seeded_pair(block)
    limits = Limits(max_batch=3, chunk=2 * block + 1, pages=48, page_size=5)
    # Prompts within one block, of whole blocks, of several chunks; replies that end on and inside a block.
    requests = random_requests([1, 2 * block, 5 * block + 2, block + 1, 7], [3 * block - 1, 5, 1, 2 * block, 13])
    outputs = finish(poisoned(DiffusionEngine(model, limits, rule, steps)), requests)
    expected, filled = zip(*(plain_loop(oracle, request, block, rule) for request in requests), strict=True)
    assert outputs == list(expected)
    if rule.above or rule.budget:
        counts = {count for steps in filled for count in steps}
        assert rule.at_least in counts and max(counts) > rule.at_least


@pytest.mark.parametrize("block", [4, 32])  # Hopper's decode kernel, and its prefill kernel
def test_bf16_logits_of_every_step_are_as_close_as_transformers_own(block, device, monkeypatch):
    oracle, model = seeded_pair(block, WIDE_HEADS, torch.bfloat16, device)
    limits, rule = Limits(max_batch=4, chunk=256, pages=64), Rule.count(block // 2)
    requests = random_requests([17 * 32 + 3, 1, 2 * block], [2 * block, 4 * block - 1, block])
    passes = []

    with fi_core.record_specs() as used:
        engine = poisoned(DiffusionEngine(model, limits, rule, steps=4))
        monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")  # warm-up has built everything
        runner = engine.runner

        def run_and_keep(size):
            before = [field.clone() for field in runner.rounds.view(size)[:3]]
            logits = BlockRunner.run_step(runner, size)
            passes.append((list(engine.scheduler.running), *before, logits.clone()))
            return logits

        runner.run_step = run_and_keep
        finish(engine, requests)
        del runner.run_step  # a cycle would leave its graphs to the collector, which may run during another capture

    assert [len(running) for running, *_ in passes] == [3] * 4 + [2] * 4 + [1] * 4
    for request in requests:
        assert len(request.tokens) == request.max_length and MASK not in request.tokens
        rows = []
        for running, *fields in passes:
            if request in running:
                canvas, origin, start, logits = (field[running.index(request)] for field in fields)
                tokens = request.tokens[:start] + canvas[start - origin :][:block].tolist()
                both = (last_block_logits(oracle, tokens, block, dtype) for dtype in (torch.float32, torch.bfloat16))
                rows.append((logits.flatten(), *(logits.flatten() for logits in both)))
        assert_matches(*map(torch.stack, zip(*rows, strict=True)))
    if device.type == "cuda":
        assert sorted(runner.graphs) == [1, 2, 4]
        assert set(used) <= set(
            diffusion_kernel_specs(model.config, limits, rule, model.dtype, fi_core.card_of(device))
        )


def test_fp8_logits_of_a_block_are_as_close_as_rounding_allows():
    oracle, seeded = seeded_pair(4)
    model = Llama(replace(seeded.config, fp8=True), torch.float32, "cpu")
    load_weights(model, oracle.state_dict().items())
    engine = DiffusionEngine(model, Limits(pages=4))
    engine.add(*random_requests([22], [2]))
    [request] = engine.prefill(engine.runner.prefill)
    engine.runner.rounds.upload([request])
    both = (last_block_logits(x, [*request.tokens, MASK, MASK], 4) for x in (oracle, with_fp8_rounding(oracle)))
    assert_matches(engine.runner.run_step(1)[0], *both)


def test_a_cascade_a_block_at_a_time_leaves_the_cache_that_the_mask_does(device):
    def values(dtype, device, cascade=False):
        torch.manual_seed(0)
        oracle, seeded = seeded_pair(32, WIDE_HEADS)
        model = Llama(seeded.config, dtype, device)
        load_weights(model, oracle.state_dict().items())
        engine = DiffusionEngine(model, Limits(max_batch=1, chunk=64, pages=16))
        store = first_token.CascadePrefill(engine.runner) if cascade else engine.runner.prefill
        poisoned(engine).add(*random_requests([160], [1]))
        [request] = engine.prefill(store)
        return engine.runner.cache[-1][1][request.pages[:10].tolist()].flatten(1)

    exact = values(torch.float32, "cpu")
    assert exact.isfinite().all()
    assert_matches(values(torch.bfloat16, device, cascade=True), exact, values(torch.bfloat16, "cpu"))


# The engine


def test_blocks_and_replies_end_at_each_requests_own_pace(model):
    engine = DiffusionEngine(model, Limits(pages=4), Rule.count(1), steps=1)
    requests = random_requests([3, 4, 6], [5, 4, 10])
    rounds, run_round = [], engine.runner.run_round
    engine.runner.run_round = lambda running: rounds.append(running) or run_round(running)
    for request in requests:
        engine.add(request)
    arrivals = [(requests.index(request), len(rounds)) for request, _ in engine.generate()]
    # A step for each mask, and one to commit every block but the last.
    blocks = [(0, 1, 1), (2, 2, 2), (1, 4, 4), (0, 6, 4), (2, 7, 4), (2, 12, 4)]
    assert arrivals == [(index, step) for index, step, tokens in blocks for _ in range(tokens)]
    assert len(engine.scheduler.free_pages) == 4


def test_a_stop_token_ends_a_reply_inside_a_block_but_not_a_prompt():
    engine = DiffusionEngine(seeded_pair(4)[1], Limits(pages=4), Rule.count(4))
    prompt = [3, 1, 4, 1, 5, 9]
    [reply] = finish(engine, [Request(prompt, 20)])
    end = next(index for index in range(2, 20) if reply[index] not in reply[:index] and index % 4 != 1)
    assert prompt[-1] not in reply
    assert finish(engine, [Request(prompt, 20, stop_tokens={prompt[-1], reply[end]})]) == [reply[: end + 1]]


def test_a_request_joins_in_the_middle_of_generation(model):
    engine = DiffusionEngine(model, Limits(pages=4), steps=2)
    early, late = random_requests([5, 9], [16, 3])
    order = order_of_tokens(engine, early, late)
    assert order[0] is order[-1] is early
    assert [early.output, late.output] == finish(engine, random_requests([5, 9], [16, 3]))


def test_draws_depend_on_the_seed_and_not_on_the_batch_or_the_round(model):
    def replies(steps, *settings):
        engine = DiffusionEngine(model, Limits(pages=8), steps=steps)
        return finish(engine, [Request([3, 1, 4], 24, sampling) for sampling in settings])

    hot = Sampling(temperature=5, seed=1)
    greedy, first, other_seed = replies(3, Sampling(), hot, replace(hot, seed=2))
    assert replies(8, hot) == [first] != [other_seed]
    assert replies(8, Sampling(seed=7)) == [greedy]
    assert len(set(first)) > 20  # each position has its own draw


def test_padding_leaves_the_cache_and_other_rows_alone(model):
    engine = poisoned(DiffusionEngine(model, Limits(max_batch=4, pages=2)))
    engine.add(Request([5], 1))
    [request] = engine.prefill(engine.runner.prefill)
    engine.runner.rounds.upload([request], padding=3)
    assert engine.runner.run_step(4).isfinite().all()
    written = engine.runner.cache[0][0].isfinite().any(3).any(2)
    assert written.nonzero().tolist() == [[request.pages[0], slot] for slot in range(4)]


@pytest.mark.parametrize("card", ["a100", "h100"])
@pytest.mark.parametrize("block", [4, 32])
def test_warm_up_lists_the_kernels_of_steps_that_it_did_not_try(block, card):
    config, limits, draw = replace(SHAPES["sdar-8b"], block_size=block, layers=1), Limits(), random.Random(0)
    listed = diffusion_kernel_specs(config, limits, Rule.count(1), torch.bfloat16, card)
    runner = BlockRunner(Llama(config, torch.bfloat16, "meta"), limits, Rule.count(1), steps=8)
    with fi_core.dry_run(card) as used:
        for _ in range(300):
            requests = round(limits.max_batch ** draw.random())
            blocks = max(round((limits.chunk // block) ** draw.random()), requests)
            runner.store(runner.prompts.view(blocks * block, requests))
            runner.run_step(requests)
    assert set(used) <= set(listed)
    assert all("matmul" in spec.kernel for spec in set(listed) - set(used))  # a draw can miss a narrow range of rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 500], 1), "prompt holds the mask id 500"),
        (([1], 1, Sampling(temperature=1, top_k=5)), "no top_k or top_p"),
        (([1], 1, Sampling(temperature=1, top_p=0.5)), "no top_k or top_p"),
        (([1], 64), "65 tokens, but the model takes 64"),  # the last block would pass its 66 positions
        (([1], 4), "needs 3 pages, but the cache has 2"),
    ],
)
def test_an_impossible_request_is_refused(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        DiffusionEngine(model, Limits(pages=2, page_size=3)).add(Request(*arguments))


def test_a_request_that_cached_nothing_still_runs_once(model):
    engine, request = DiffusionEngine(model, Limits(pages=1)), Request([1], 1)
    finish(engine, [request])
    with pytest.raises(ValueError, match="added before"):
        engine.add(request)


def test_each_engine_refuses_the_others_models(model):
    with pytest.raises(ValueError, match="needs a DiffusionEngine"):
        Engine(model, Limits())
    with pytest.raises(ValueError, match="needs a block_size of at least 1, got None"):
        DiffusionEngine(Llama(ModelConfig.from_hugging_face(QWEN3), torch.float32, "cpu"), Limits())
    with pytest.raises(ValueError, match="steps must be at least 1"):
        DiffusionEngine(model, Limits(), steps=0)


# Checkpoints and the command line


def test_sdar_shape_is_what_its_config_gives():
    sizes = dict(vocab_size=151936, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, head_dim=128)
    heads = dict(num_attention_heads=32, num_key_value_heads=8)
    settings = dict(model_type="sdar", rope_theta=1e6, max_position_embeddings=32768, **sizes, **heads)
    assert ModelConfig.from_hugging_face(settings) == SHAPES["sdar-8b"]


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        (dict(block_size=8, mask_token_id=MASK), []),
        ({}, ["--block-size", 8, "--mask-id", MASK]),
        (dict(model_type="qwen3"), ["--block-size", 8, "--mask-id", MASK]),
    ],
    ids=["from-config", "from-options", "typed-as-qwen3"],
)
def test_a_folder_of_sdars_shape_answers_without_running_its_code(changes, options, tmp_path):
    oracle, _ = seeded_pair(8)
    oracle.save_pretrained(tmp_path)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[:207]
    transformers.Qwen2Tokenizer({letter: token for token, letter in enumerate(letters)}, []).save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    for name, more in {
        "config.json": dict(model_type="sdar", auto_map=dict(AutoConfig="own.Config")) | changes,
        "tokenizer_config.json": dict(auto_map=dict(AutoTokenizer=["own.Tokenizer", None])),
    }.items():
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | more))

    result = command(
        "Hello,world", "--model", tmp_path, "--device", "cpu", "--max-new-tokens", 12, "--count", 3, *options
    )
    checkpoint = Checkpoint(tmp_path)
    reply, _ = plain_loop(oracle, Request(checkpoint.encode("Hello,world"), 12), 8, Rule.count(3))
    assert "12 new tokens from 11 prompt tokens" in result.stderr
    assert result.stdout == "".join(map(checkpoint.text_stream(), reply)) + "\n"


def test_random_prompts_leave_out_the_mask():
    result = command(
        "--random-weights", "sdar-tiny", "--device", "cpu", "--random-prompts", 9, 255, "--max-new-tokens", 2
    )
    assert "18 new tokens from 2,295 prompt tokens" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["smollm2-135m", "--threshold", 0.9], "need a block-diffusion model"),
        (["smollm2-135m", "--block-size", 4], "needs a mask_id from 0 to 49151, got None"),
        (["sdar-tiny", "--mask-id", 512], "needs a mask_id from 0 to 511, got 512"),
        (["sdar-tiny", "--threshold", 0.9, "--entropy-budget", 1], "may have one"),
        (["sdar-tiny", "--chunk", 3], "chunk must hold a block of 4 tokens"),
        (["sdar-tiny", "--top-k", 3], "no top_k or top_p"),
    ],
)
def test_bad_options_get_a_message_before_a_model_is_made(arguments, message, monkeypatch):
    monkeypatch.delattr("fi_generate.cli.Llama")
    result = command("--random-weights", *arguments)
    assert result.exit_code != 0
    assert message in result.stderr


def test_building_for_a_card_lists_the_diffusion_engines_kernels(monkeypatch):
    built = []
    monkeypatch.setattr(fi_core, "build", lambda specs, bundle: built.extend(specs) or specs)
    command("--random-weights", "sdar-8b", "--build-for", "a100", "--entropy-budget", 1)
    assert built == diffusion_kernel_specs(SHAPES["sdar-8b"], Limits(), Rule.entropy_budget(1), torch.bfloat16, "a100")


def test_the_manuals_example_writes_its_reply():
    section = (ROOT / "docs/generate.md").read_text().partition("## Block diffusion")[2]
    names = {}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    assert len(names["reply"]) == 16 and SHAPES["sdar-tiny"].mask_id not in names["reply"]


def test_the_first_token_measurement_prints_a_row_for_each_length():
    result = command(32, 96, "--shape", "sdar-tiny", "--repeats", 1, program=first_token.main)
    assert [line.split()[1] for line in result.stdout.splitlines()[-2:]] == ["32", "96"]
    assert "whole blocks of 32, got 40" in command(40, program=first_token.main).stderr
