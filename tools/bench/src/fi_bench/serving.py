"""The steps of a busy server, scheduled once so that every contender computes the same tokens."""

import math
import random
from copy import copy
from dataclasses import dataclass
from functools import cached_property

from fi_generate import Chunk, Limits, Request, Sampling, Scheduler


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """A server's first `count` steps with a queue that never empties. Lengths are log-normal about these medians."""

    count: int
    limits: Limits
    sampling: Sampling
    vocab_size: int
    prompt: int
    reply: int

    @cached_property
    def steps(self) -> list[list[Chunk]]:
        rng, scheduler, tokens = random.Random(0), Scheduler(self.limits), range(self.vocab_size)
        kept: dict[Request, Request] = {}  # copies that keep their pages, which a finished request gives up
        steps = []
        for _ in range(self.count):
            while len(scheduler.waiting) + len(scheduler.running) < self.limits.max_batch:
                prompt, reply = (_length(rng, median) for median in (self.prompt, self.reply))
                scheduler.add(Request(rng.choices(tokens, k=prompt), reply, self.sampling))
            chunks = scheduler.schedule()
            for request, _, _ in chunks:
                if request not in kept:
                    kept[request] = copy(request)  # shares the list of tokens, and so sees the reply
                    kept[request].pages = copy(request.pages)
            steps.append([chunk._replace(request=kept[chunk.request]) for chunk in chunks])
            scheduler.advance(chunks, rng.choices(tokens, k=len(chunks)))
        return steps

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for step in self.steps for chunk in step]


def _length(rng: random.Random, median: int) -> int:
    return min(math.ceil(median * rng.lognormvariate(0, 1)), 16 * median)
