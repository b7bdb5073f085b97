"""Norms, activations and sampling."""

from fi_core.ops.activation import silu_and_mul
from fi_core.ops.norm import fused_add_rmsnorm, rmsnorm
from fi_core.ops.sampling import top_k_top_p_sampling_from_logits

__all__ = ["fused_add_rmsnorm", "rmsnorm", "silu_and_mul", "top_k_top_p_sampling_from_logits"]
