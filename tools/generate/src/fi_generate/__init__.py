"""A small engine for causal and block-diffusion models: paged cache, chunked prefill, batching and CUDA graphs."""

from .checkpoint import Checkpoint, DownloadError
from .config import SHAPES, ModelConfig
from .diffusion.engine import DiffusionEngine
from .diffusion.runner import diffusion_kernel_specs
from .engine import Engine
from .graphs import capture
from .model import Linear, Llama
from .parallel import Ranks, share_of
from .runner import Output, Runner, kernel_specs
from .scheduler import Chunk, Limits, Request, Sampling, Scheduler
from .step import Step
from .weights import load_weights, randomize_weights

__all__ = [
    "SHAPES",
    "Checkpoint",
    "Chunk",
    "DiffusionEngine",
    "DownloadError",
    "Engine",
    "Limits",
    "Linear",
    "Llama",
    "ModelConfig",
    "Output",
    "Ranks",
    "Request",
    "Runner",
    "Sampling",
    "Scheduler",
    "Step",
    "capture",
    "diffusion_kernel_specs",
    "kernel_specs",
    "load_weights",
    "randomize_weights",
    "share_of",
]
