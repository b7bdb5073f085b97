"""What the other packages build their parts of `patch` on. It is not for applications."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from fi_core.gpu import gpu_finder

__all__ = ["IMPLEMENTATION", "Change", "Part", "refuse_fp32_on_gpu", "refuse_gradients"]

IMPLEMENTATION = "fi"


class Change(NamedTuple):
    """Modules go by their names in the model, and each that is kept has its reason."""

    replaced: Collection[str]
    kept: Mapping[str, str]
    apply: Callable[[], None]


class Part(Protocol):
    """The module that an entry point names."""

    def register(self) -> None:
        """Add any hooks to transformers' registries."""

    def propose(self, model: Any) -> Change:
        """Change nothing yet, and raise if the model could not run after the change."""


def refuse_fp32_on_gpu(part: str, modules: Mapping[str, torch.nn.Module]) -> None:
    """Raise `ValueError` if a module has fp32 matrices on a GPU."""
    for name, module in modules.items():
        # Sinks and other vectors may stay in fp32 in a 16-bit model.
        matrix = next((weight for weight in module.parameters() if weight.ndim > 1), None)
        if matrix is not None and matrix.dtype is torch.float32 and gpu_finder.get()(matrix):
            raise ValueError(
                f"{name} has dtype torch.float32, but on a GPU our {part} kernels need 16 bits: "
                "load the model with dtype=torch.bfloat16 or torch.float16, or pass parts=['norms']"
            )


def refuse_gradients(part: str, *tensors: torch.Tensor | None) -> None:
    """Raise `ValueError` if autograd would need a backward pass for one of the tensors."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise ValueError(
            f"an input of the {IMPLEMENTATION!r} {part} requires gradients, but the kernels have no backward pass: "
            "call the model under torch.no_grad() or torch.inference_mode()"
        )
