"""The keys of MLA before its weights are absorbed: each head's own part, then the rope part that all heads share."""

from torch import Tensor

from fi_attention.concat import launch, reference
from fi_core import Operator, public
from fi_core.checks import FLOATS, FP8S, check_shape, check_tensor

__all__ = ["concat_mla_k"]

_DTYPES = (*FLOATS, *FP8S)
_concat = Operator("concat_mla_k", reference=reference.concat_keys, launcher=launch.concat_keys, writes=["k"])


@public
def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor) -> None:
    """Fill each head of `k` from `k_nope`, `[tokens, heads, size]`, and then from `k_rope`, `[tokens, 1, size]`."""
    tokens, heads, nope_size = check_tensor("k_nope", k_nope, _DTYPES, 3)
    dtypes = (k_nope.dtype,)
    rope_size = check_tensor("k_rope", k_rope, dtypes, 3)[2]
    check_shape("k_rope", k_rope, dtypes, (tokens, 1, rope_size))
    check_shape("k", k, dtypes, (tokens, heads, nope_size + rope_size))
    _concat(k_nope, k_rope, k)
