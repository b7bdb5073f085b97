"""`python -m fi_generate`."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import click
import torch
from huggingface_hub.utils.tqdm import disable_progress_bars

import fi_core
from fi_dllm import Rule

from .checkpoint import Checkpoint, DownloadError
from .config import SHAPES, ModelConfig
from .diffusion.engine import DEFAULT_RULE, DEFAULT_STEPS, DiffusionEngine, check_sampling
from .diffusion.runner import diffusion_kernel_specs
from .diffusion.scheduler import Blocks, BlockScheduler
from .engine import Engine
from .model import Llama
from .parallel import is_first_process, share_of, torchrun_ranks, torchrun_size
from .runner import kernel_specs
from .scheduler import Limits, Request, Sampling
from .weights import randomize_weights

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_PROMPT = "Explain in a few sentences why the sky is blue."
COUNT = click.IntRange(min=1)


class Command(click.Command):
    """Shows a user's mistake as one message, not as a traceback."""

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except DownloadError as error:
            raise click.ClickException(f"{error}\nWith no network, pass --random-weights or --model FOLDER.") from error
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except (OSError, ValueError, fi_core.KernelUnavailableError) as error:
            raise click.ClickException(str(error)) from error


@click.command(cls=Command, context_settings={"show_default": True})
@click.argument("prompts", nargs=-1)
@click.option("--model", "name", show_default=DEMO_MODEL, help="A Hugging Face name or a folder.")
@click.option("--max-new-tokens", type=COUNT, default=128, help="The longest reply.")
@click.option("--temperature", default=0.0, help="0 takes the likeliest token.")
@click.option("--top-k", type=COUNT, help="Sample from this many of the likeliest tokens.")
@click.option("--top-p", default=1.0, help="Then from the likeliest that sum to this probability.")
@click.option("--seed", default=0, help="Seeds sampling, random weights and random prompts.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), show_default="cuda if there is one")
@click.option("--dtype", type=click.Choice(["bfloat16", "float16", "float32"]), show_default="bfloat16; float32 on cpu")
@click.option("--fp8", is_flag=True, help="Quantise the layers' projections to block FP8.")
@click.option("--max-batch", type=COUNT, default=Limits.max_batch, help="Requests that run at once.")
@click.option("--chunk", type=COUNT, default=Limits.chunk, help="Tokens computed in one step.")
@click.option("--pages", type=COUNT, default=Limits.pages, help="Pages in the KV cache.")
@click.option("--page-size", type=COUNT, default=Limits.page_size, help="Tokens in a page.")
@click.option("--block-size", type=COUNT, show_default="the model's", help="Diffusion: tokens in a block.")
@click.option("--mask-id", type=int, show_default="the model's", help="Diffusion: the token that marks a blank.")
@click.option("--threshold", type=float, show_default="0.95", help="Diffusion: fill blanks above this confidence.")
@click.option("--count", type=COUNT, help="Diffusion: fill this many a step; beside another rule, at least so many.")
@click.option("--entropy-budget", type=float, help="Diffusion: fill the surest blanks within this much entropy.")
@click.option("--round-steps", type=COUNT, show_default=str(DEFAULT_STEPS), help="Diffusion: steps with no host.")
@click.option(
    "--random-weights",
    "shape",
    type=click.Choice(list(SHAPES)),
    is_flag=False,
    flag_value="smollm2-135m",
    help="Run random prompts through seeded weights, with no download. The first shape is the default.",
)
@click.option("--random-prompts", type=(COUNT, COUNT), metavar="COUNT LENGTH", show_default="1 32")
@click.option("--build-for", "card", type=click.Choice(list(fi_core.CARDS)), help="Only build this card's kernels.")
@click.option("--bundle", type=click.Path(file_okay=False, path_type=Path), help="Build into this folder.")
@click.option("--ranks", "build_ranks", type=COUNT, help="Build for a run of so many processes under torchrun.")
def main(
    prompts: tuple[str, ...],
    name: str | None,
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int,
    device: str | None,
    dtype: str | None,
    fp8: bool,
    block_size: int | None,
    mask_id: int | None,
    threshold: float | None,
    count: int | None,
    entropy_budget: float | None,
    round_steps: int | None,
    shape: str | None,
    random_prompts: tuple[int, int] | None,
    card: str | None,
    bundle: Path | None,
    build_ranks: int | None,
    **capacity: int,
) -> None:
    """Answer PROMPTS in one batch. Replies go to stdout, the first as it is written; the speed goes to stderr.

    Under torchrun, the processes share the model's heads and feed-forward width, and only the first prints.
    """
    if shape and (prompts or name):
        raise click.UsageError("--random-weights has no tokenizer or checkpoint, so it takes no PROMPTS or --model")
    if random_prompts and not shape:
        raise click.UsageError("--random-prompts needs --random-weights")
    if bundle and not card:
        raise click.UsageError("--bundle needs --build-for")
    if build_ranks and not card:
        raise click.UsageError("--ranks needs --build-for; to run on several processes, start them with torchrun")
    if card and torchrun_size():
        raise click.UsageError("--build-for takes one process: leave out torchrun, and pass --ranks")
    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("--device cuda needs a GPU, and torch finds none")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device == "cuda" or card is not None
    if on_gpu and dtype == "float32":
        raise click.UsageError("--dtype float32 runs only with --device cpu; a GPU needs bfloat16 or float16")
    number_type = getattr(torch, dtype or ("bfloat16" if on_gpu else "float32"))
    limits, sampling = Limits(**capacity), Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    has_rule = any(option is not None for option in (threshold, count, entropy_budget))
    rule = Rule(at_least=count or 1, above=threshold, budget=entropy_budget) if has_rule else DEFAULT_RULE

    echo: Callable[..., None] = click.echo
    if not is_first_process():
        echo = _say_nothing
        disable_progress_bars()
    checkpoint = None if shape else Checkpoint(name or DEMO_MODEL)
    config = checkpoint.config if checkpoint else SHAPES[str(shape)]
    config = replace(config, fp8=fp8, block_size=block_size or config.block_size)
    if mask_id is not None:
        config = replace(config, mask_id=mask_id)
    if config.block_size is not None:
        BlockScheduler(limits, Blocks.of(config))  # refuses bad options before any large download or build
        check_sampling(sampling)
    elif has_rule or round_steps or mask_id is not None:
        raise click.UsageError("the options marked Diffusion need a block-diffusion model or --block-size")
    share = share_of(config, build_ranks or torchrun_size() or 1)

    if card:
        if config.block_size is None:
            specs = kernel_specs(share, limits, number_type, card)
        else:
            specs = diffusion_kernel_specs(share, limits, rule, number_type, card)
        click.echo(f"{len(fi_core.build(specs, bundle))} kernels for {card} are in {bundle or 'the cache'}", err=True)
        return

    texts: list[Callable[[int], str]]
    if checkpoint is None:
        encoded = draw_prompts(config, *(random_prompts or (1, 32)), seed=seed)
        stop_tokens, texts = frozenset[int](), [lambda token: f"{token} "]
    else:
        checkpoint.config = config
        encoded = [checkpoint.encode(prompt) for prompt in prompts or [DEMO_PROMPT]]
        stop_tokens, texts = checkpoint.stop_tokens, [checkpoint.text_stream() for _ in encoded]
    requests = [
        Request(prompt, max_new_tokens, replace(sampling, seed=seed + index), stop_tokens)
        for index, prompt in enumerate(encoded)
    ]
    with torchrun_ranks(device) as ranks, fi_core.record_specs() as specs:
        if checkpoint is None:
            model = Llama(config, number_type, device, ranks)
            randomize_weights(model, seed)
        else:
            model = checkpoint.load(number_type, device, ranks)
            if not prompts:
                echo(click.style(f"> {DEMO_PROMPT}", bold=True), err=True)
        if config.block_size is None:
            _print_replies(Engine(model, limits), requests, texts, echo)
        else:
            _print_replies(DiffusionEngine(model, limits, rule, round_steps or DEFAULT_STEPS), requests, texts, echo)
    echo(f"Backend: {_backend(model, specs)}", err=True)


def _say_nothing(*message: object, **options: object) -> None:
    pass


def draw_prompts(config: ModelConfig, count: int, length: int, seed: int) -> list[list[int]]:
    draw, tokens = random.Random(seed), [token for token in range(config.vocab_size) if token != config.mask_id]
    return [draw.choices(tokens, k=length) for _ in range(count)]


def _print_replies(
    engine: Engine | DiffusionEngine,
    requests: Sequence[Request],
    texts: Sequence[Callable[[int], str]],
    echo: Callable[..., None],
) -> None:
    """Run all the requests, and print the replies of as many as there are `texts`."""
    for request in requests:
        engine.add(request)
    start, arrivals = time.perf_counter(), []
    for request, token in engine.generate():
        if request is requests[0]:
            arrivals.append(time.perf_counter() - start)
            echo(texts[0](token), nl=False)
    seconds = time.perf_counter() - start
    echo()
    for request, text in zip(requests[1:], texts[1:], strict=False):
        echo("\n" + "".join(map(text, request.output)))

    new, read = sum(len(request.output) for request in requests), sum(request.prompt_length for request in requests)
    speed = f"{new / seconds:,.1f} tokens/s: {new:,} new tokens from {read:,} prompt tokens in {seconds:.2f} s"
    latency = f"First token after {1000 * arrivals[0]:,.0f} ms"
    if len(arrivals) > 1:
        latency += f", then one every {1000 * (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1):.2f} ms"
    echo(f"\n{speed}\n{latency}", err=True)


def _backend(model: Llama, specs: Sequence[fi_core.Spec]) -> str:
    dtype = str(model.dtype).removeprefix("torch.") + " with FP8 projections" * model.config.fp8
    if model.ranks:
        dtype += f", tensor-parallel over {model.ranks.size}"
    if not specs:
        return f"PyTorch references on the CPU, {dtype}"
    kernels = ", ".join(dict.fromkeys(f"{spec.name} ({spec.compiler})" for spec in specs))
    return f"{torch.cuda.get_device_name(model.device)}, {dtype}, kernels {kernels}"
