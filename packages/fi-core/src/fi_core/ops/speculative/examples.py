from functools import partial

import torch

from fi_core import ops
from fi_core.examples import Bound, Example, Inputs


def _chain(make: Inputs) -> Bound:
    logits = 3 * make.normal(7, 4, 32000, dtype=torch.float32)
    draft = (logits[:, :3] + make.normal(7, 3, 32000, dtype=torch.float32) / 2).softmax(2)
    inputs = draft, draft.argmax(2).int(), logits.softmax(2)
    return partial(ops.chain_speculative_sampling, *inputs, make.indices(range(7)), seed=1, offset=0)


EXAMPLES: dict[str, Example] = {"speculative sampling": _chain}
