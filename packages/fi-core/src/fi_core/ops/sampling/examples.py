from functools import partial

import torch

from fi_core import ops
from fi_core.examples import Bound, Example, Inputs


def _sampling(make: Inputs) -> Bound:
    logits = 3 * make.normal(7, 32000, dtype=torch.float32)
    return partial(ops.top_k_top_p_sampling_from_logits, logits, 50, 0.9, seed=1, offset=0)


EXAMPLES: dict[str, Example] = {"top-k top-p sampling": _sampling}
