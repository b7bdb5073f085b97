"""Decides which tokens each step computes and which pages hold them. It touches no tensor."""

import math
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The engine's capacity: requests running at once, tokens computed in one step, and the size of the cache."""

    max_batch: int = 64
    chunk: int = 2048
    pages: int = 2048
    page_size: int = 16

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")

    def pages_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.page_size)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Temperature 0 takes the likeliest token. A seed's draws do not depend on the request's place in a batch."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must be at least 0 and below 2**63, got {self.seed}")


GREEDY = Sampling()


class Request:
    """A prompt and its progress. It ends after `max_new_tokens`, or with the first of `stop_tokens` that it draws."""

    def __init__(
        self, prompt: Sequence[int], max_new_tokens: int, sampling: Sampling = GREEDY, stop_tokens: Collection[int] = ()
    ) -> None:
        if len(prompt) < 1:
            raise ValueError("prompt needs at least 1 token, got none")
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, got {max_new_tokens}")
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + max_new_tokens
        self.sampling = sampling
        self.stop_tokens = stop_tokens
        self.cached = 0  # how many of `tokens` have their keys and values in `pages`
        self.pages = array("i")  # joining arrays for a step is a memcpy; lists convert item by item
        self.draft: list[int] = []  # in block diffusion, what follows `tokens` in a block that still has masks

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Chunk(NamedTuple):
    """The part `request.tokens[start:stop]` of a step: one token in decode, or a piece of the prompt."""

    request: Request
    start: int
    stop: int


class Admission(ABC):
    """First come, first served. A request gets all its pages on admission, so a running one is never evicted."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.free_pages = array("i", range(limits.pages))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def add(self, request: Request) -> None:
        if request.output or request.pages or request in self.waiting:
            raise ValueError("request was added before; each run needs a new Request")
        if (needed := self._pages_needed(request)) > self.limits.pages:
            raise ValueError(
                f"a request of {request.max_length} tokens needs {needed} pages, but the cache has {self.limits.pages}"
            )
        self.waiting.append(request)

    def schedule(self) -> list[Chunk]:
        """Admit the requests that fit, and return the next step's chunks."""
        self._admit()
        chunks, budget = [], self.limits.chunk
        # Prompts finish in order of arrival, so this order serves every decoding request before any prefill.
        for request in self.running:
            if (count := min(self._ready_tokens(request) - request.cached, budget)) > 0:
                chunks.append(Chunk(request, request.cached, request.cached + count))
                budget -= count
        return chunks

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.limits.max_batch:
            needed = self._pages_needed(self.waiting[0])
            if needed > len(self.free_pages):
                return  # letting smaller requests overtake could starve this one
            request = self.waiting.popleft()
            request.pages = self.free_pages[-needed:]
            del self.free_pages[-needed:]
            self.running.append(request)

    def _extend(self, request: Request, tokens: Sequence[int]) -> list[tuple[Request, int]]:
        """Add tokens to a reply until it ends, which frees its pages. Return those that it took."""
        taken = []
        for token in tokens:
            request.tokens.append(token)
            taken.append((request, token))
            if token in request.stop_tokens or len(request.tokens) == request.max_length:
                self.running.remove(request)
                self.free_pages += request.pages
                del request.pages[:]
                break
        return taken

    @abstractmethod
    def _ready_tokens(self, request: Request) -> int:
        """How far the request's chunks may go."""

    @abstractmethod
    def _pages_needed(self, request: Request) -> int: ...


class Scheduler(Admission):
    """For causal models, whose prompts and replies both run as chunks: with no chunk left, all have finished."""

    def advance(self, chunks: Sequence[Chunk], sampled: Sequence[int]) -> list[tuple[Request, int]]:
        """Record a finished step, given the token sampled after each chunk. Return the tokens that count."""
        new_tokens = []
        for (request, _, stop), token in zip(chunks, sampled, strict=True):
            request.cached = stop
            if stop == len(request.tokens):  # or else the prompt goes on
                new_tokens += self._extend(request, [token])
        return new_tokens

    def _ready_tokens(self, request: Request) -> int:
        return len(request.tokens)

    def _pages_needed(self, request: Request) -> int:
        return self.limits.pages_for(request.max_length - 1)  # the last token is never fed back
