"""`python -m fi_generate.first_token`: what the block mask saves over prefilling a block at a time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import click
import torch
from torch import Tensor

import fi_core
from fi_dllm import sglang_style_cascade_attention

from .cache import Pages, cached_pass
from .cli import COUNT, Command, draw_prompts
from .config import SHAPES, ModelConfig
from .diffusion.engine import DEFAULT_RULE, DiffusionEngine
from .diffusion.runner import BlockRunner, diffusion_kernel_specs
from .graphs import build_kernels, capture
from .model import Llama
from .scheduler import Chunk, Limits, Request
from .weights import randomize_weights

BLOCK_SIZE = 32


class CascadePrefill:
    """Prefills one request as an engine with no block mask must: a pass of the model for each block.

    On a GPU a pass is one CUDA graph that finds its own block, so the host adds nothing between blocks.
    """

    def __init__(self, runner: BlockRunner) -> None:
        size, page_size, device = runner.blocks.size, runner.limits.page_size, runner.model.device
        if size % page_size:
            raise ValueError(f"page_size must divide the block size {size}, got {page_size}")
        self._runner = runner
        self._first_row = torch.zeros((), dtype=torch.int64, device=device)  # of the next block, in its chunk
        self._one_request = torch.arange(2, dtype=torch.int32, device=device)
        self._next_block: Callable[[], None] = self.store_block
        if device.type == "cuda":
            blank = Request([0] * size, 1)  # capturing runs a block once, so it needs an idle engine
            blank.pages.extend(range(size // page_size))
            runner.prompts.upload([Chunk(blank, 0, size)])
            self._next_block = capture(lambda _: self.store_block(), [1])[1][0].replay

    def __call__(self, chunks: Sequence[Chunk]) -> None:
        [(_, start, stop)] = chunks
        self._runner.prompts.upload(chunks)
        self._first_row.zero_()
        for _ in range(start, stop, self._runner.blocks.size):
            self._next_block()

    def store_block(self) -> None:
        runner, size, page_size = self._runner, self._runner.blocks.size, self._runner.limits.page_size
        chunk = runner.prompts.view(runner.limits.chunk, 1)
        rows = self._first_row + torch.arange(size, device=runner.model.device)
        block = chunk.rows._replace(
            tokens=chunk.tokens[rows], positions=chunk.positions[rows], batch_indices=chunk.batch_indices[:size]
        )
        indptr, prefix_indptr = self._one_request * size, self._one_request * (block.positions[:1] // page_size)

        def attend(q: Tensor, k: Tensor, v: Tensor, pages: Pages) -> Tensor:
            out = sglang_style_cascade_attention(
                q, k, v, indptr, indptr, pages, prefix_indptr, block.page_ids, chunk.last_page_len, page_size
            )
            assert isinstance(out, Tensor)
            return out

        cached_pass(runner.model, runner.cache, block, attend, reads_k=True)
        self._first_row += size


def _kernel_specs(config: ModelConfig, limits: Limits, card: str | fi_core.Card) -> list[fi_core.Spec]:
    runner = BlockRunner(Llama(replace(config, layers=1), torch.bfloat16, "meta"), limits, DEFAULT_RULE, steps=1)
    with fi_core.dry_run(card) as specs:
        CascadePrefill(runner).store_block()
    return [*specs, *diffusion_kernel_specs(config, limits, DEFAULT_RULE, torch.bfloat16, card)]


def _time(engine: DiffusionEngine, store: Callable[[Sequence[Chunk]], None], prompt: list[int]) -> tuple[float, float]:
    """Return the milliseconds until the host has the first block, and those of them that prefill took."""
    engine.add(Request(prompt, BLOCK_SIZE))
    start = time.perf_counter()
    engine.prefill(store)
    prefilled = time.perf_counter()
    list(engine.generate())
    return 1000 * (time.perf_counter() - start), 1000 * (prefilled - start)


@click.command(cls=Command, context_settings={"show_default": True})
@click.argument("lengths", nargs=-1, type=click.IntRange(min=BLOCK_SIZE))
@click.option("--shape", type=click.Choice(["sdar-8b", "sdar-tiny"]), default="sdar-8b")
@click.option("--repeats", type=COUNT, default=2, help="The fastest run counts. The first also warms up.")
@click.option("--build-for", "card", type=click.Choice(list(fi_core.CARDS)), help="Only build this card's kernels.")
@click.option("--bundle", type=click.Path(file_okay=False, path_type=Path), help="With --build-for, the folder.")
def main(lengths: tuple[int, ...], shape: str, repeats: int, card: str | None, bundle: Path | None) -> None:
    """Print the time to the first block of 32 tokens, for one prompt of each of LENGTHS (default 512 2048 8192)."""
    if bundle and not card:
        raise click.UsageError("--bundle needs --build-for")
    lengths, config = lengths or (512, 2048, 8192), replace(SHAPES[shape], block_size=BLOCK_SIZE)
    if ragged := [length for length in lengths if length % BLOCK_SIZE]:
        raise click.UsageError(f"LENGTHS must be whole blocks of {BLOCK_SIZE}, got {ragged[0]}")
    limits = Limits(max_batch=1)
    if card:
        fi_core.build(_kernel_specs(config, limits, card), bundle)
        return
    if on_gpu := torch.cuda.is_available():
        build_kernels(_kernel_specs(config, limits, fi_core.card_of(0)))  # both ways' kernels in one parallel build
    model = Llama(config, torch.bfloat16, "cuda") if on_gpu else Llama(config, torch.float32, "cpu")
    randomize_weights(model)
    engine = DiffusionEngine(model, limits)
    stores = engine.runner.prefill, CascadePrefill(engine.runner)

    click.echo(f"{shape}, blocks of {BLOCK_SIZE}, {torch.cuda.get_device_name(0) if on_gpu else 'CPU'}\n")
    click.echo("| Prompt | Prefill, mask | Prefill, cascade | First token, mask | First token, cascade | Ratio |")
    click.echo("|--:" * 6 + "|")
    for length in lengths:
        [prompt] = draw_prompts(config, 1, length, seed=0)
        mask, cascade = (min(_time(engine, store, prompt) for _ in range(repeats)) for store in stores)
        times = " | ".join(f"{ms:,.0f} ms" for ms in (mask[1], cascade[1], mask[0], cascade[0]))
        click.echo(f"| {length} | {times} | {cascade[0] / mask[0]:.2f} |")


if __name__ == "__main__":
    main(prog_name="python -m fi_generate.first_token")
