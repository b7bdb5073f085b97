"""Joins the scheduler to the runner."""

from collections.abc import Iterator

import torch

import fi_core

from .config import ModelConfig
from .graphs import build_kernels
from .model import Llama
from .runner import Runner, kernel_specs
from .scheduler import Limits, Request, Scheduler


class Engine:
    """Serves requests from a causal model. On a GPU, making it builds every kernel and graph that it will need."""

    def __init__(self, model: Llama, limits: Limits) -> None:
        if model.config.block_size is not None:
            raise ValueError(f"the model has block_size={model.config.block_size}, so it needs a DiffusionEngine")
        self.config = model.config
        self.scheduler = Scheduler(limits)
        self.runner = Runner(model, limits)
        if model.device.type == "cuda":
            build_kernels(kernel_specs(model.config, limits, model.dtype, fi_core.card_of(model.device)))
            with torch.cuda.device(model.device):
                self.runner.capture_graphs()

    def add(self, request: Request) -> None:
        """Queue a request. It joins the running ones, even in the middle of `generate`."""
        check_request(request, self.config)
        self.scheduler.add(request)

    def generate(self) -> Iterator[tuple[Request, int]]:
        """Yield each new token with its request, until no request is left running or waiting."""
        while chunks := self.scheduler.schedule():
            sampled = self.runner.run(chunks).tokens.tolist()  # the step's only wait for the device
            fi_core.check_errors()
            yield from self.scheduler.advance(chunks, sampled)


def check_request(request: Request, config: ModelConfig) -> None:
    if unknown := [token for token in request.tokens if not 0 <= token < config.vocab_size]:
        raise ValueError(f"prompt needs token ids from 0 to {config.vocab_size - 1}, got {unknown[0]}")
    max_positions = config.max_positions - config.max_positions % (config.block_size or 1)
    if request.max_length > max_positions:
        raise ValueError(
            f"prompt and max_new_tokens come to {request.max_length} tokens, but the model takes {max_positions}"
        )
