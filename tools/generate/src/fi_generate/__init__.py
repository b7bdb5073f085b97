"""A small engine for Llama-family models: paged cache, chunked prefill, continuous batching and CUDA graphs."""

from .checkpoint import Checkpoint, DownloadError
from .config import SHAPES, ModelConfig
from .engine import Engine
from .model import Llama
from .runner import kernel_specs
from .scheduler import Limits, Request, Sampling
from .weights import load_weights, randomize_weights

__all__ = [
    "SHAPES",
    "Checkpoint",
    "DownloadError",
    "Engine",
    "Limits",
    "Llama",
    "ModelConfig",
    "Request",
    "Sampling",
    "kernel_specs",
    "load_weights",
    "randomize_weights",
]
