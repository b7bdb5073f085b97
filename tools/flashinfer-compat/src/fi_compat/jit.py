"""What engines ask of FlashInfer's compiler. Ours is configured through fi-core."""

import logging
from pathlib import Path

import torch

from fi_compat import __version__
from fi_core import card_of

logger = logging.getLogger("flashinfer.jit")

# Nothing is kept there: vLLM names a folder of its own after the last two parts.
FLASHINFER_WORKSPACE_DIR = Path("flashinfer", __version__, "any")


def check_cuda_arch() -> None:
    """Raise RuntimeError if our kernels cannot run on the current GPU."""
    if torch.cuda.is_available():
        card_of(torch.cuda.current_device())


class CompilationContext:
    @staticmethod
    def _normalize_cuda_arch(major: int, minor: int) -> tuple[int, str]:
        """vLLM calls this to learn why `check_cuda_arch` failed. That error already says."""
        return major, str(minor)
