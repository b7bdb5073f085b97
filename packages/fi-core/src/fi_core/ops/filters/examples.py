from functools import partial

from fi_core import ops
from fi_core.examples import Example
from fi_core.ops.sampling.examples import logits, probs

EXAMPLES: dict[str, Example] = {
    "softmax": lambda make: partial(ops.softmax, logits(make), 0.7),
    "top-k mask": lambda make: partial(ops.top_k_mask_logits, logits(make), 50),
    "top-k renormalisation": lambda make: partial(ops.top_k_renorm_probs, probs(make), 50),
    "top-p renormalisation": lambda make: partial(ops.top_p_renorm_probs, probs(make), 0.5),
}
