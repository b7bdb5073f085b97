"""Whole steps of fi_generate's Llama, from tokens to sampled tokens: on our kernels, and on FlashInfer and cuBLAS."""

import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import cycle
from typing import Any, TypeVar

import torch
from torch import Tensor

from fi_bench.llama_models import SharedLlama, plain_logits, seeded
from fi_bench.llama_peer import FlashInferRunner, Routes
from fi_bench.row import Call, Check, Row
from fi_bench.samplers import check_tokens
from fi_bench.serving import Traffic
from fi_bench.timers import HOST_BATCH
from fi_core.testing import assert_matches
from fi_generate import SHAPES, Chunk, Engine, Limits, Llama, ModelConfig, Output, Request, Runner, Sampling

SAMPLING = Sampling(temperature=0.8, top_k=50, top_p=0.9)
DECODE_PEERS = {"fi-fa2": Routes("fa3", "fa2"), "fi-xqa": Routes("fa3", "xqa")}
PREFILL_PEERS = {"fi-fa2": Routes("fa2", "fa2"), "fi-fa3": Routes("fa3", "fa2")}
MIX_PEERS = {"fi-fa3+fa2": Routes("fa3", "fa2"), "fi-fa3+xqa": Routes("fa3", "xqa")}

MakeRunner = Callable[[Llama], Runner]
_Item = TypeVar("_Item")


def one_step(name: str, config: ModelConfig, batch: int, past: int, new: int) -> Row:
    """The GPU's time for `new` tokens in each request after `past` cached ones. FlashInfer's plan is not timed."""
    length = past + new
    pages = Limits().pages_for(length)
    limits = Limits(max_batch=batch, chunk=max(past, batch * new), pages=max(batch * pages, Limits.pages))
    checked = sorted({0, batch // 2, batch - 1})  # the reference takes a whole pass in fp32 for each

    def request(index: int) -> Request:
        request = Request(random.Random(index).choices(range(config.vocab_size), k=length), 1, SAMPLING)
        request.pages.extend(range(index * pages, (index + 1) * pages))
        return request

    def setup(make_runner: MakeRunner, device: torch.device) -> Call:
        runner, requests = make_runner(seeded(config, device)), list(map(request, range(batch)))
        for each in _unless_dry(requests, device) if past else []:
            _finish(runner, [Chunk(each, 0, past)])
        _finish(runner, [Chunk(each, past, length) for each in requests])  # leaves this step's tables in place
        step = runner.buffer.view(batch * new, batch)
        return lambda tokens: runner.forward(step._replace(tokens=tokens))

    def expect(tokens: Tensor) -> Check:
        tails = tokens.view(batch, new).tolist()
        prompts = [(request(index).tokens[:past] + tails[index], [length - 1]) for index in checked]
        return _expect(seeded(config, tokens.device), prompts, checked)

    peers = DECODE_PEERS if new == 1 else PREFILL_PEERS
    nbytes, flops = _work(config, [[Chunk(Request([0], 1), past, length)] * batch])
    return Row(
        group="e2e",
        name=f"{name} {f'decode {batch}x{length}' if new == 1 else f'prefill {batch}x{new}'}",
        make_inputs=lambda device: (torch.randint(config.vocab_size, [batch * new], dtype=torch.int32, device=device),),
        expect=expect,
        **_contenders(setup, lambda model: Runner(model, limits), peers, limits, length),
        nbytes=nbytes if batch > 1 else 2 * sum(_weights(config)),  # one request is held to the weights alone
        flops=flops,
        picks_weights=True,
    )


def serving_mix(name: str, config: ModelConfig, traffic: Traffic) -> Row:
    """The wall time of a mean step, with uploads, plans, launches and the wait for the tokens.

    Each call is the next step of `traffic`, round and round. What is checked comes from the first time through.
    """
    chunks = traffic.chunks
    longest = max(chunks, key=lambda chunk: chunk.stop)
    checked = dict.fromkeys(chunk.request for chunk in (chunks[0], longest, chunks[-1]))

    def setup(make_runner: MakeRunner, device: torch.device) -> Call:
        runner = make_runner(seeded(config, device))
        kept: dict[Request, list[Output]] = {request: [] for request in checked}
        for step in _unless_dry(traffic.steps, device):
            output = _finish(runner, step)
            for row, chunk in enumerate(step):
                if chunk.request in kept:
                    kept[chunk.request].append(Output(output.logits[row].clone(), output.tokens[row].clone()))
        logits, tokens = zip(*(output for outputs in kept.values() for output in outputs), strict=True)
        first_time, steps = Output(torch.stack(logits), torch.stack(tokens)), cycle(traffic.steps)

        def call(_: Tensor) -> Output:
            _finish(runner, next(steps))
            return first_time

        return call

    def expect(marker: Tensor) -> Check:
        prompts = [(each.tokens, [stop - 1 for request, _, stop in chunks if request is each]) for each in checked]
        return _expect(seeded(config, marker.device), prompts, slice(None))

    nbytes, flops = _work(config, traffic.steps)
    return Row(
        group="e2e",
        name=f"{name} serving mix, a mean step",
        make_inputs=lambda device: (torch.empty(0, device=device),),  # only tells `expect` the device
        expect=expect,
        **_contenders(
            setup, lambda model: Engine(model, traffic.limits).runner, MIX_PEERS, traffic.limits, longest.stop
        ),
        nbytes=nbytes,
        flops=flops,
        host_time=True,
    )


def _contenders(
    setup: Callable[[MakeRunner, torch.device], Call],
    ours: MakeRunner,
    peers: dict[str, Routes],
    limits: Limits,
    longest: int,
) -> dict[str, Any]:
    theirs = partial(FlashInferRunner, limits=limits, sampling=SAMPLING, longest=longest)
    return {
        "ours": partial(setup, lambda source: ours(SharedLlama(source))),
        "peers": {label: partial(setup, partial(theirs, routes=routes)) for label, routes in peers.items()},
    }


def _unless_dry(items: list[_Item], device: torch.device) -> list[_Item]:
    """A dry run takes only the first. One context has the kernels of all, and an engine builds its own."""
    return items[:1] if device.type == "meta" else items


def _finish(runner: Runner, chunks: Sequence[Chunk]) -> Output:
    output = runner.run(chunks)
    if not output.tokens.is_meta:
        output.tokens.tolist()  # as an engine must, before it can schedule the next step
    return output


def _expect(source: Llama, prompts: Sequence[tuple[list[int], list[int]]], rows: list[int] | slice) -> Check:
    exact, usual = (plain_logits(source, prompts, dtype).flatten() for dtype in (torch.float32, torch.bfloat16))

    def check(output: Output) -> None:
        assert_matches(output.logits[rows].flatten(), exact, usual)
        probs = (output.logits.double() / SAMPLING.temperature).softmax(-1)
        check_tokens(probs, output.tokens, top_k=SAMPLING.top_k, top_p=SAMPLING.top_p)

    return check


def _weights(config: ModelConfig) -> tuple[int, int]:
    """The elements of the layers' matrices, and of the output head. Of the embedding, a step reads only its rows."""
    rows = sum(config.qkv_sizes) + config.qkv_sizes[0] + 3 * config.mlp_size
    return config.layers * rows * config.hidden_size, config.vocab_size * config.hidden_size


def _work(config: ModelConfig, steps: Sequence[Sequence[Chunk]]) -> tuple[float, float]:
    """The bytes of weights and cache that a mean step reads, and its FLOPs."""
    (layers, head), (q_size, k_size, v_size) = _weights(config), config.qkv_sizes
    spans = [(start, stop) for step in steps for _, start, stop in step]
    keys, tokens = sum(stop for _, stop in spans), sum(stop - start for start, stop in spans)
    scores = sum((stop - start) * (start + stop + 1) // 2 for start, stop in spans)
    read = len(steps) * (layers + head) + keys * config.layers * (k_size + v_size)
    products = tokens * layers + len(spans) * head + 2 * scores * config.layers * q_size
    return 2 * read / len(steps), 2 * products / len(steps)


@cache
def traffic_of(config: ModelConfig) -> Traffic:
    """As many steps as the timer makes calls, so that a sample is all of them, wherever it starts."""
    limits = Limits(pages=6144)  # 12 GiB for each contender, and enough that no request waits for pages
    return Traffic(
        count=HOST_BATCH, limits=limits, sampling=SAMPLING, vocab_size=config.vocab_size, prompt=512, reply=128
    )


def rows() -> list[Row]:
    name = "llama-3.1-8b"
    config = SHAPES[name]
    return [
        one_step(name, config, batch=1, past=1023, new=1),
        one_step(name, config, batch=64, past=1023, new=1),
        one_step(name, config, batch=1, past=0, new=8192),
        serving_mix(name, config, traffic_of(config)),
    ]
