"""Joins the block scheduler to the block runner."""

from collections.abc import Callable, Iterator, Sequence

import torch

import fi_core
from fi_dllm import Rule

from ..engine import check_request
from ..graphs import build_kernels
from ..model import Llama
from ..scheduler import Chunk, Limits, Request, Sampling
from .runner import BlockRunner, diffusion_kernel_specs
from .scheduler import BlockScheduler

DEFAULT_RULE = Rule.threshold(0.95)
DEFAULT_STEPS = 8


def check_sampling(sampling: Sampling) -> None:
    if sampling.top_k is not None or sampling.top_p < 1:
        raise ValueError(f"block diffusion samples with no top_k or top_p, got {sampling}")


class DiffusionEngine:
    """Serves requests from a block-diffusion model, in which `rule` chooses the masks that each step fills.

    The device runs rounds of `steps` steps. Only between rounds does the host see tokens, and requests come and go.
    """

    def __init__(self, model: Llama, limits: Limits, rule: Rule = DEFAULT_RULE, steps: int = DEFAULT_STEPS) -> None:
        self.config = model.config
        self.runner = BlockRunner(model, limits, rule, steps)
        self.scheduler = BlockScheduler(limits, self.runner.blocks)
        if model.device.type == "cuda":
            build_kernels(diffusion_kernel_specs(self.config, limits, rule, model.dtype, fi_core.card_of(model.device)))
            with torch.cuda.device(model.device):
                self.runner.capture_graphs()

    def add(self, request: Request) -> None:
        """Queue a request. It joins the running ones, even in the middle of `generate`."""
        check_request(request, self.config)
        if self.config.mask_id in request.tokens:
            raise ValueError(f"prompt holds the mask id {self.config.mask_id}, which only a reply's blanks may have")
        check_sampling(request.sampling)
        self.scheduler.add(request)

    def generate(self) -> Iterator[tuple[Request, int]]:
        """Yield each new token with its request, until no request is left running or waiting."""
        while requests := self.prefill(self.runner.prefill):
            results = self.runner.run_round(requests)
            fi_core.check_errors()
            settled = []
            for request, (canvas, cached) in zip(requests, results, strict=True):
                settled += self.scheduler.denoised(request, canvas, cached)
            yield from settled

    def prefill(self, store: Callable[[Sequence[Chunk]], None]) -> list[Request]:
        """Admit the requests that fit and have `store` cache their prompts. Return all that are running."""
        device = self.runner.model.device
        while chunks := self.scheduler.schedule():
            store(chunks)
            torch.get_device_module(device).synchronize(device)  # the next upload must not overtake this one
            self.scheduler.prefilled(chunks)
        return list(self.scheduler.running)
