"""A small engine for causal and block-diffusion models: paged cache, chunked prefill, batching and CUDA graphs."""

from .checkpoint import Checkpoint, DownloadError
from .config import SHAPES, ModelConfig
from .diffusion.engine import DiffusionEngine
from .diffusion.runner import diffusion_kernel_specs
from .engine import Engine
from .model import Llama
from .parallel import Ranks, share_of
from .runner import kernel_specs
from .scheduler import Limits, Request, Sampling
from .weights import load_weights, randomize_weights

__all__ = [
    "SHAPES",
    "Checkpoint",
    "DiffusionEngine",
    "DownloadError",
    "Engine",
    "Limits",
    "Llama",
    "ModelConfig",
    "Ranks",
    "Request",
    "Sampling",
    "diffusion_kernel_specs",
    "kernel_specs",
    "load_weights",
    "randomize_weights",
    "share_of",
]
