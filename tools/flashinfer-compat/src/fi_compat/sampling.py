"""A keyword that SGLang always passes to `softmax`."""

from torch import Tensor

from fi_core import ops, public


@public
def softmax(
    logits: Tensor,
    temperature: float | Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """`fi_core.ops.softmax`."""
    if batch_invariant:
        raise NotImplementedError("batch_invariant is True, but softmax implements only False")
    return ops.softmax(logits, temperature, enable_pdl)
