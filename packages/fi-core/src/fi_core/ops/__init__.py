"""Norms, activations and sampling."""

from fi_core.ops.activation import silu_and_mul
from fi_core.ops.norm import fused_add_rmsnorm, rmsnorm

__all__ = ["fused_add_rmsnorm", "rmsnorm", "silu_and_mul"]
