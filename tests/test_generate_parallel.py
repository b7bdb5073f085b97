"""Tensor parallelism in tools/generate. Each `check_` function runs on every rank of a job."""

import tempfile
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import fi_core
from comm_ranks import run_on_ranks, run_python
from fi_core.testing import assert_matches
from fi_generate import (
    SHAPES,
    Checkpoint,
    DiffusionEngine,
    Engine,
    Limits,
    Llama,
    Ranks,
    Sampling,
    kernel_specs,
    randomize_weights,
    share_of,
)
from fi_generate.runner import Runner
from fi_generate.scheduler import Chunk
from generate_cases import TINY, command, finish, random_requests, seeded_oracle

LIMITS = Limits(max_batch=3, chunk=16, pages=32, page_size=4)
# Two ranks have a KV head each, and four share them in pairs.
DIFFUSION = replace(SHAPES["sdar-tiny"], max_positions=64, head_size=16)
BIASES = dict(qkv_bias=True, output_bias=True, mlp_bias=True)
CAUSAL = replace(DIFFUSION, block_size=None, mask_id=None, **BIASES)


def seeded(config, device, ranks=None, dtype=torch.float32):
    model = Llama(config, dtype, device, ranks)
    randomize_weights(model, seed=3)
    return model


def replies(engine, temperature=0.0):
    sampling = Sampling(temperature=temperature, seed=5)
    return finish(engine, random_requests([21, 2, 7, 5], [3, 6, 2, 4], sampling=sampling))


def prompt_logits(model):
    [request] = random_requests([13], [1])
    request.pages.extend(range(4))
    return Runner(model, LIMITS).run([Chunk(request, 0, 13)]).logits


def check_tokens_equal_one_process(device):
    for config in CAUSAL, replace(CAUSAL, kv_heads=8, tied_embeddings=True):
        ours, whole = (Engine(seeded(config, device, ranks), LIMITS) for ranks in (Ranks(), None))
        for temperature in 0.0, 0.9:
            assert_same(replies(ours, temperature), replies(whole, temperature))


def assert_same(ours, expected):
    assert ours == expected, f"{ours} != {expected}"


def check_diffusion_equals_one_process(device):
    ours, whole = (DiffusionEngine(seeded(DIFFUSION, device, ranks), LIMITS) for ranks in (Ranks(), None))
    assert_same(replies(ours, 0.7), replies(whole, 0.7))


def check_fp8_equals_one_process(device):
    config = replace(CAUSAL, fp8=True, head_size=128)  # every share is whole blocks, which round as in one process
    ours, whole = (Engine(seeded(config, device, ranks), LIMITS) for ranks in (Ranks(), None))
    assert_same(replies(ours), replies(whole))


def check_a_rank_holds_only_its_share(device):
    size, model = dist.get_world_size(), Llama(CAUSAL, torch.float32, device, Ranks())
    layer = model.layers[0]
    weights = [
        x.weight.untyped_storage().nbytes() // 4 // 128 for x in (layer.qkv, layer.output, layer.gate_up, layer.down)
    ]
    assert weights == [(8 // size + 2) * 16, 128 // size, 512 // size, 256 // size]
    assert Runner(model, LIMITS).cache[0][0].shape[2] == 1


def check_a_checkpoint_gives_transformers_logits(device):
    oracle = seeded_oracle(TINY | dict(attention_bias=True, mlp_bias=True))
    with tempfile.TemporaryDirectory() as folder:
        oracle.config.save_pretrained(folder)
        save_file(oracle.state_dict(), f"{folder}/model.safetensors")
        model = Checkpoint(folder).load(torch.float32, device, Ranks())
    [request] = random_requests([13], [1])
    assert_matches(prompt_logits(model), oracle(torch.tensor([request.tokens])).logits[:, -1])


def check_ranks_that_disagree_take_the_first_ones_tokens(device):
    for config, engine in (CAUSAL, Engine), (DIFFUSION, DiffusionEngine):
        model = seeded(config, device, Ranks())
        if dist.get_rank():
            model.lm_head.weight.neg_()
        assert_same(replies(engine(model, LIMITS), 0.9), replies(engine(seeded(config, device), LIMITS), 0.9))


def check_a_share_lists_the_ranks_kernels(device):
    for fp8 in False, True:
        config = replace(SHAPES["llama-3.1-8b"], fp8=fp8, layers=2)
        listed = kernel_specs(share_of(config, dist.get_world_size()), LIMITS, torch.bfloat16, "h100")
        with fi_core.dry_run("h100") as used:
            runner = Runner(Llama(config, torch.bfloat16, "meta", Ranks()), LIMITS)
            for tokens, requests in (3, 3), (16, 2):
                runner.forward(runner.buffer.view(tokens, requests))
        assert set(used) <= set(listed)


@pytest.mark.parametrize("size", [2, 4])
def test_on_gloo(size):
    checks = [check_tokens_equal_one_process, check_diffusion_equals_one_process, check_a_rank_holds_only_its_share]
    if size == 2:
        checks += [
            check_fp8_equals_one_process,
            check_a_checkpoint_gives_transformers_logits,
            check_ranks_that_disagree_take_the_first_ones_tokens,
            check_a_share_lists_the_ranks_kernels,
        ]
    run_on_ranks(checks, size)


def check_graphs_in_16_bits(device):
    """The ranks round their terms, so only a group of one must give exactly one process's tokens."""
    make = partial(seeded, replace(CAUSAL, head_size=128), device, dtype=torch.bfloat16)
    ours, whole = (Engine(make(ranks), LIMITS) for ranks in (Ranks(), None))
    assert ours.runner.graphs
    tokens, everyones = replies(ours, 0.9), [None] * dist.get_world_size()
    dist.all_gather_object(everyones, tokens)
    assert_same(everyones, [replies(whole, 0.9) if len(everyones) == 1 else tokens] * len(everyones))

    ours, whole = (prompt_logits(make(ranks)).float() for ranks in (Ranks(), None))
    assert (ours - whole).norm() < 4 * torch.finfo(torch.bfloat16).eps * whole.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_on_nccl(size):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    run_on_ranks([check_graphs_in_16_bits], size, "cuda")


def test_torchrun_prints_the_same_reply_once(device):
    size = 2 if device.type == "cpu" else 1
    launch = "--nproc-per-node", size, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    options = "--random-weights", "sdar-tiny", "--max-new-tokens", 8, "--temperature", 0.8, "--device", device
    options += "--max-batch", 2, "--chunk", 32
    job = run_python("-m", "torch.distributed.run", *launch, "-m", "fi_generate", *options)
    assert job.returncode == 0, job.stderr
    alone = command(*options)
    assert job.stdout == alone.stdout and len(job.stdout.split()) == 8
    assert job.stderr.count("tokens/s") == job.stderr.count(f"tensor-parallel over {size}") == 1


@pytest.mark.parametrize(
    ("change", "ranks", "message"),
    [
        ({}, 3, "8 query heads, which 3 ranks cannot share"),
        (dict(mlp_size=250), 4, "250 feed-forward features, which 4 ranks cannot share"),
        (dict(q_heads=12, kv_heads=3), 2, "3 KV heads, which must divide 2 ranks or be a multiple"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(change, ranks, message):
    with pytest.raises(ValueError, match=message):
        share_of(replace(CAUSAL, **change), ranks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "9 query heads, which 2 ranks cannot share"),
        (["--ranks", 2], "--ranks needs --build-for"),
        (["--build-for", "h100"], "leave out torchrun"),
    ],
)
def test_mistakes_under_torchrun_get_a_message_before_the_ranks_meet(options, message, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.delattr(dist, "init_process_group")
    result = command("--random-weights", *options)
    assert result.exit_code != 0 and message in result.stderr


def test_building_for_several_ranks_lists_a_shares_kernels(monkeypatch):
    built = []
    monkeypatch.setattr(fi_core, "build", lambda specs, bundle: built.extend(specs) or specs)
    command("--random-weights", "--build-for", "h100", "--ranks", 3, "--max-batch", 2, "--chunk", 8)
    share = replace(SHAPES["smollm2-135m"], q_heads=3, kv_heads=1, mlp_size=512)
    assert built == kernel_specs(share, Limits(max_batch=2, chunk=8), torch.bfloat16, "h100")
