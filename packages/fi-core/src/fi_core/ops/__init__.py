"""Norms, activations and sampling."""

from fi_core.ops.norm import fused_add_rmsnorm, rmsnorm

__all__ = ["fused_add_rmsnorm", "rmsnorm"]
